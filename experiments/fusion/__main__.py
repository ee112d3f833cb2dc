"""``python -m experiments.fusion [--ct DATA --xray DATA] [--out DIR]``"""

import logging
import tempfile
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer
from typer import Option

import covidjax
from covidjax.cli import options, runner

logger = logging.getLogger("experiments.fusion")


def main(
    ct: Annotated[Path | None, Option(help="A CT dataset, such as COVID-CT.")] = None,
    xray: Annotated[Path | None, Option(help="An X-ray dataset, such as COVIDGR.")] = None,
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/fusion"),
    seeds: Annotated[int, Option(min=1, help="The number of seeds for the folds.")] = 3,
    features: options.Features = None,
    head: options.Head = None,
    weights: options.Weights = None,
    region: options.Region = None,
) -> None:
    """Evaluate the default method. An omitted dataset is replaced by synthetic phantoms."""
    runner.configure_compilation_cache()
    from covidjax.data.duplicates import assign_duplicate_groups
    from covidjax.data.validation import validate_dataset
    from covidjax.inference.methods import resolve_method
    from experiments.fusion import protocol
    from experiments.presentation import open_result_writer

    with (
        open_result_writer(out, "fusion", ct, xray) as writer,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        datasets = {}
        for modality, path in {"ct": ct, "xray": xray}.items():
            source = path or covidjax.write_phantoms(
                writer.directory / modality, patients=30, modality=modality
            )
            data = validate_dataset(covidjax.load_dataset(source, skip_unreadable=True))
            datasets[modality] = assign_duplicate_groups(data)
        for modality, other_modality in (("ct", "xray"), ("xray", "ct")):
            data = datasets[modality]
            method = resolve_method(
                data, features=features, head=head, weights=weights, region=region
            )
            data = method.drop_lungless_scans(data)
            table = pd.DataFrame(protocol.evaluate_splits(method, data, seeds))
            writer.write_table(f"{modality}-accuracy", f"{method.name} on {modality}", table)
            data = protocol.assign_holdout_split(data)
            model = covidjax.train(
                data, features=features, head=head, weights=weights, region=region
            )
            test_data = data.subset(data.in_split("test"))
            rows = protocol.evaluate_robustness(
                model, test_data, datasets[other_modality], Path(temporary_directory)
            )
            writer.write_table(f"{modality}-reactions", "Untouched part, in %", pd.DataFrame(rows))
    logger.info("\nThe tables are in %s.", out)


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
