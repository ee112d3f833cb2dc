"""``python -m experiments.mdabn [--data DATA] [--out DIR]``"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import pandas as pd
import typer
from typer import Option

import covidjax
from covidjax.cli import options, runner
from covidjax.storage.atomic_write import write_csv

if TYPE_CHECKING:
    from covidjax.backbones import Backbone

logger = logging.getLogger("experiments.mdabn")

FOLD_COUNT = 5
PHANTOM_PATIENTS_PER_MODALITY = 15
DEFAULT_PHANTOM_EPOCHS = 2


def write_mixed_phantoms(directory: Path) -> Path:
    """Write X-ray and CT phantoms with one manifest and no split, and return ``directory``."""
    tables = []
    for seed, modality in enumerate(("xray", "ct")):
        manifest = covidjax.write_phantoms(
            directory / modality, PHANTOM_PATIENTS_PER_MODALITY, modality, seed=seed
        )
        rows = pd.read_csv(manifest).drop(columns="split")
        prefix = f"{modality}/"
        tables.append(rows.assign(path=prefix + rows["path"], patient=prefix + rows["patient"]))
    write_csv(pd.concat(tables), directory / "manifest.csv")
    return directory


def main(
    data: Annotated[Path | None, Option(help="Images, ideally with a modality column.")] = None,
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/mdabn"),
    folds: Annotated[
        int, Option(min=1, max=FOLD_COUNT, help="How many of the folds to run.")
    ] = FOLD_COUNT,
    ablation_folds: Annotated[int, Option(min=0, help="How many of those to ablate on.")] = 1,
    epochs: options.Epochs = None,
    weights: options.Weights = None,
    positive: options.Positive = None,
) -> None:
    """Reproduce MDA-BN's tables. Without --data, a short run on synthetic phantoms."""
    runner.configure_compilation_cache()
    from covidjax.data.duplicates import assign_duplicate_groups
    from covidjax.data.splits import make_folds
    from covidjax.data.validation import validate_dataset
    from covidjax.inference.methods import resolve_method
    from experiments.mdabn import protocol, t_tests
    from experiments.presentation import open_result_writer, track_steps
    from experiments.scoring import require_positive_class

    if data is None:
        epochs = epochs or DEFAULT_PHANTOM_EPOCHS
    ablation_folds = min(ablation_folds, folds)
    with open_result_writer(out, "MDA-BN", data) as writer:
        source = data or write_mixed_phantoms(writer.directory / "phantoms")
        dataset = assign_duplicate_groups(validate_dataset(covidjax.load_dataset(source)))
        positive_class = require_positive_class(dataset, positive)
        method = resolve_method(dataset, "mdabn", epochs=epochs, weights=weights)
        all_folds = make_folds(dataset, "patient", FOLD_COUNT, seed=0)

        def evaluate_networks(
            backbones: dict[str, "Backbone"], fold_count: int
        ) -> dict[str, protocol.NetworkResult]:
            results = {}
            for name in track_steps(backbones, "Networks"):
                backbone = backbones[name]
                if epochs:
                    backbone = backbone.with_epochs(epochs)
                results[name] = protocol.evaluate_network(
                    backbone, method, dataset, all_folds[:fold_count], positive_class
                )
            return results

        classes = dataset.classes
        results = evaluate_networks(protocol.COMPARED_BACKBONES, folds)
        table = protocol.build_network_table(results, classes, positive_class, folds)
        writer.write_table("networks", f"{folds} of {FOLD_COUNT} folds by patient", table)
        fold_tables = {
            name: protocol.build_fold_table(result, classes, positive_class)
            for name, result in results.items()
        }
        writer.write_table("folds", "MDA-BN by fold", fold_tables["MDA-BN"])
        writer.write_table("t-tests", "Paired t-tests", t_tests.build_t_test_table(fold_tables))
        if ablation_folds:
            results |= evaluate_networks(protocol.ABLATED_BACKBONES, ablation_folds)
            table = protocol.build_network_table(results, classes, positive_class, ablation_folds)
            title = f"Ablations, {ablation_folds} of {FOLD_COUNT} folds"
            writer.write_table("ablations", title, table)
    logger.info("\nPublished values are for the authors' data. The tables are in %s.", out)
    if data is None:
        logger.info("For real data: python -m experiments.mdabn --data mixed.csv")


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
