"""``python -m experiments.dcnet [--data DATA] [--out DIR]``"""

import logging
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from matplotlib.figure import Figure
from typer import Option

import covidjax
from covidjax.cli import options, runner

logger = logging.getLogger("experiments.dcnet")

PAPER_BACKBONES = {"Net-0": "dcnet-net0", "Net-1": "dcnet"}
DEFAULT_PHANTOM_EPOCHS = 3


def plot_training_curves(histories: dict[str, pd.DataFrame]) -> Figure:
    """Draw a panel per metric, with a curve per network. A history has a row per epoch."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    metrics = next(iter(histories.values())).columns
    for axes, metric in zip(figure.subplots(1, 3), metrics, strict=True):
        for name, history in histories.items():
            axes.plot(history.index + 1, history[metric], ".-", label=name)
        axes.set(xlabel="epoch", ylabel=str(metric).replace("_", " "))
    axes.legend(frameon=False)
    return figure


def main(
    data: Annotated[Path | None, Option(help="Images, such as COVID-CT.")] = None,
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/dcnet"),
    seeds: Annotated[int, Option(min=1, help="The number of seeds for each head.")] = 10,
    features: options.Features = None,
    epochs: options.Epochs = None,
    weights: options.Weights = None,
    positive: options.Positive = None,
) -> None:
    """Reproduce DC-Net's tables and curves. Without --data, a short run on synthetic phantoms."""
    runner.configure_compilation_cache()
    from covidjax.data.dataset import ScanDataset
    from covidjax.data.duplicates import assign_duplicate_groups
    from covidjax.data.validation import validate_dataset
    from covidjax.heads import dense
    from covidjax.inference.methods import resolve_method
    from covidjax.inference.pooling import extract_pooled_features
    from covidjax.training.backbone_trainer import train_network
    from experiments.dcnet import protocol
    from experiments.presentation import open_result_writer, track_steps
    from experiments.scoring import require_positive_class

    if data is None:
        epochs = epochs or DEFAULT_PHANTOM_EPOCHS
    with open_result_writer(out, "DC-Net", data) as writer:
        source = data or covidjax.write_phantoms(
            writer.directory / "phantoms", patients=60, modality="ct"
        )
        dataset = assign_duplicate_groups(validate_dataset(covidjax.load_dataset(source)))
        if not isinstance(dataset, ScanDataset):
            raise covidjax.InputError(f"--data must be images, got the feature table {source}.")
        split = protocol.make_split(dataset, require_positive_class(dataset, positive))
        backbones = {features: features} if features else PAPER_BACKBONES
        histories = {}
        rows = []
        for name in track_steps(backbones, "Networks"):
            method = resolve_method(
                dataset,
                "dcnet-r",
                features=backbones[name],
                head="dense",
                epochs=epochs,
                weights=weights,
            )
            assert method.backbone is not None
            extractor, dense_state, histories[name] = train_network(
                method.backbone,
                split.train,
                split.validation_mask,
                seed=0,
                initial_variables=method.initial_variables,
            )
            class_scores = dense.scores(dense_state, extract_pooled_features(extractor, split.test))
            rows.append({"network": name} | split.compute_test_metrics(np.asarray(class_scores)))
        writer.write_table("networks", "Each network under its own dense layer", pd.DataFrame(rows))
        writer.write_figure("training", "Training curves", plot_training_curves(histories))
        # The remaining tables use the network that was trained last.
        title = f"On the features of the trained {name}, {seeds} seeds"
        table = protocol.compare_classifiers(split, extractor, seeds)
        writer.write_table("classifiers", title, table)
        table = protocol.measure_time_per_image(split, extractor)
        writer.write_table("time", "Time per image", table)
    logger.info("\nPublished values are for a private dataset. Tables and figures are in %s.", out)
    if data is None:
        logger.info("For real data: python -m experiments.dcnet --data covid-ct/")


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
