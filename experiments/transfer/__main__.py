"""``python -m experiments.transfer [DATA...] [--out DIR]``"""

import logging
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer
from typer import Argument, Option

import covidjax
from covidjax.cli import options, runner

logger = logging.getLogger("experiments.transfer")


def main(
    paths: Annotated[
        list[Path] | None, Argument(metavar="DATA...", help="One dataset per source.")
    ] = None,
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/transfer"),
    design: Annotated[
        bool, Option(help="Compare the default's alternatives, without any held-out rows.")
    ] = False,
    seed: options.Seed = 0,
) -> None:
    """Write the matrix of training source against test source, for each method.

    Without DATA, it runs on two sources of synthetic phantoms.
    """
    if paths and len({path.resolve() for path in paths}) < max(len(paths), 2):
        raise covidjax.InputError(
            f"DATA must be two or more different datasets, got {', '.join(map(str, paths))}."
        )
    runner.configure_compilation_cache()
    from experiments.presentation import open_result_writer
    from experiments.transfer import protocol, sources

    dataset_paths: list[Path | None] = [*paths] if paths else [None]
    with open_result_writer(out, "transfer", *dataset_paths) as writer:
        paths = paths or sources.write_marked_phantoms(writer.directory / "phantoms", seed)
        datasets = sources.load_sources(paths, is_design=design)
        variants = protocol.DESIGN_VARIANTS if design else protocol.VARIANTS
        table = pd.DataFrame(protocol.evaluate_transfer(variants, datasets, seed))
        writer.write_table("pairs", "Each pair of sources; five folds within a source", table)
        matrix = table.pivot_table("AUC", ["method", "trained on"], "tested on", sort=False)
        writer.write_table("matrix", "AUC by test source", matrix.reset_index())
        between = table[table["trained on"] != table["tested on"]].groupby("method", sort=False)
        writer.write_table("mean", "Mean AUC between sources", between["AUC"].mean().reset_index())
    logger.info("\nThe tables are in %s.", out)


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
