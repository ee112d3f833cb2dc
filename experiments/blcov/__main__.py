"""``python -m experiments.blcov [--data DATA] [--out DIR]``"""

import dataclasses
import importlib.util
import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import covidjax
from covidjax.cli import runner

logger = logging.getLogger("experiments.blcov")


def main(
    data: Annotated[Path | None, Option(help="Images, or their radiomics table.")] = None,
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/blcov"),
    readings: Annotated[bool, Option(help="Also compare other bin widths and wavelets.")] = False,
) -> None:
    """Reproduce BLCov's tables and figures. Without --data, on synthetic phantoms."""
    runner.configure_compilation_cache()
    from covidjax.data.dataset import FeatureTable, ScanDataset
    from experiments.blcov import feature_variants, protocol, reporting
    from experiments.presentation import open_result_writer, track_steps

    with open_result_writer(out, "BLCov", data) as writer:
        source = data or covidjax.write_phantoms(
            writer.directory / "phantoms", patients=60, modality="ct"
        )
        dataset = covidjax.load_dataset(source)
        if data is None:
            dataset = dataclasses.replace(dataset, rows=dataset.rows.drop(columns="split"))
        if readings and isinstance(dataset, FeatureTable):
            raise covidjax.InputError(f"--readings needs images, got the feature table {source}.")
        protocol.list_tasks(dataset)  # raises before feature extraction if patients are too few
        feature_table = protocol.make_feature_table(dataset)
        tasks = protocol.list_tasks(feature_table)
        task_results: reporting.TaskResults = []
        for task in track_steps(tasks, "Tasks", lambda task: f"{task.name}, by {task.split}"):
            results = {
                name: protocol.evaluate_classifier(task, protocol.CLASSIFIER_HEADS[name])
                for name in track_steps(protocol.CLASSIFIER_HEADS, "Classifiers")
            }
            task_results.append((task, results))

        dataset_name = reporting.identify_dataset(feature_table)
        table = reporting.build_accuracy_table(task_results, dataset_name)
        writer.write_table("comparison", "Accuracy, %", table)
        table = reporting.build_class_table(task_results, dataset_name)
        writer.write_table("classes", "CCBLS by class, %", table)
        table = protocol.measure_fit_times(feature_table)
        writer.write_table("timing", "Time to fit", table)
        writer.write_figure("timing", "Time to fit", reporting.plot_fit_times(table))
        if readings and isinstance(dataset, ScanDataset):
            table = feature_variants.compare_variants(dataset, tasks[0])
            writer.write_table("readings", "Readings of the paper, by image", table)
        figure = reporting.plot_confusion_and_roc(task_results)
        writer.write_figure("confusion-roc", "CCBLS", figure)
        if importlib.util.find_spec("umap"):
            representations = protocol.compute_representations(feature_table)
            writer.write_figure("umap", "UMAP", reporting.plot_umap(representations, feature_table))
        else:
            logger.warning("The UMAP panels need: pip install -e '.[umap]'")
    logger.info("\nTables and figures are in %s.", out)
    if data is None:
        logger.info("For real data: python -m experiments.blcov --data covid-ct/")


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
