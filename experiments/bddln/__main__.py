"""``python -m experiments.bddln [--data DATA] [--out DIR]``"""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import covidjax
from covidjax.cli import options, runner

logger = logging.getLogger("experiments.bddln")

MAX_DEFAULT_CONFIG_SEED_COUNT = 10  # the default ensemble has ten times the paper's members


def main(
    data: Annotated[Path | None, Option(help="The authors' features, or images.")] = None,
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/bddln"),
    seeds: Annotated[int, Option(min=1, help="The number of seeds in each sweep.")] = 100,
    features: options.Features = None,
    epochs: options.Epochs = None,
    positive: options.Positive = None,
) -> None:
    """Reproduce B-DDLN's tables and figures. Without --data, on synthetic phantoms."""
    runner.configure_compilation_cache()
    from covidjax.heads import dln
    from experiments.bddln import figures, protocol, tables
    from experiments.presentation import open_result_writer, track_steps

    if data is None:
        features = features or "bddln-mini"
    with open_result_writer(out, "B-DDLN", data) as writer:
        source = data or covidjax.write_phantoms(writer.directory / "phantoms")
        dataset = covidjax.load_dataset(source)
        problem = protocol.prepare_problem(dataset, features, epochs, positive)
        logger.info(
            "Training on %s; testing on %s.", problem.train.describe(), problem.test.describe()
        )
        selections = {
            case: protocol.select_config(problem, case)
            for case in track_steps(dln.PAPER_CONFIGS, "Selection", "case {}".format)
        }
        runs = {
            f"case {case}, Table 3": (config, seeds) for case, config in dln.PAPER_CONFIGS.items()
        }
        for case, (config, _) in selections.items():
            runs[f"case {case}, ten-fold"] = config, seeds
        runs["covidjax defaults"] = dln.Config(), min(seeds, MAX_DEFAULT_CONFIG_SEED_COUNT)
        sweeps = {
            name: protocol.run_seed_sweep(problem, *runs[name])
            for name in track_steps(runs, "Seed sweeps")
        }
        paper_sweeps = {case: sweeps[f"case {case}, Table 3"] for case in dln.PAPER_CONFIGS}
        accuracies = tables.compute_sweep_accuracies(problem, sweeps)
        baseline_predictions = protocol.compute_baseline_predictions(problem)

        tables.write_paper_tables(writer, problem, paper_sweeps, baseline_predictions)
        selection_table = tables.build_selection_table(selections)
        writer.write_table("selection", "Settings chosen by ten folds", selection_table)
        writer.write_table("seeds", "Test accuracy over seeds", tables.build_seed_table(accuracies))
        figures.write_paper_figures(writer, problem, paper_sweeps)
        writer.write_figure("seeds", "Spread over seeds", figures.plot_seed_accuracies(accuracies))
    logger.info("\nPublished values are for the authors' data. Tables and figures are in %s.", out)
    if data is None:
        logger.info("For real data: python -m experiments.bddln --data bddln-features/")


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
