"""``python -m experiments.coverage [--trials N] [--out DIR]``"""

import logging
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer
from typer import Option

from covidjax.cli import options, runner
from covidjax.storage.atomic_write import write_directory_atomically

logger = logging.getLogger("experiments.coverage")


def main(
    trials: Annotated[int, Option(min=1, help="The number of test sets per setting.")] = 2000,
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/coverage"),
    seed: options.Seed = 0,
) -> None:
    """Simulate the coverage of the confidence intervals and the level of the paired tests."""
    from experiments.coverage import protocol
    from experiments.presentation import ResultWriter

    with write_directory_atomically(out, "coverage experiment") as staging_directory:
        columns = []
        for number, name in enumerate(protocol.SETTINGS, start=1):
            logger.info("Simulating setting %s, %d of %d.", name, number, len(protocol.SETTINGS))
            columns.append(protocol.simulate_setting(name, trials, seed))
        percentages = pd.concat(columns, axis=1)
        writer = ResultWriter(staging_directory, "synthetic scores")
        for name, title in protocol.TABLE_TITLES.items():
            writer.write_table(name, title, percentages.loc[name].reset_index())
    logger.info("\nThe tables are in %s.", out)


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
