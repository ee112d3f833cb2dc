"""The paper's Figures 6 to 10, and the distribution of accuracy over seeds."""

import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax
from sklearn.metrics import auc, roc_curve

from covidjax.heads import ndla
from experiments.bddln import published
from experiments.bddln.protocol import Problem, SeedSweep, record_loss_history
from experiments.presentation import ResultWriter


def write_paper_figures(
    writer: ResultWriter, problem: Problem, paper_sweeps: dict[int, SeedSweep]
) -> None:
    """Write Figures 6 to 10. ``paper_sweeps`` is keyed by the paper's case, 1 or 2."""
    writer.write_figure("figure6", "Features by class", _plot_features(problem))
    for case, sweep in paper_sweeps.items():
        loss_figure = _plot_losses(record_loss_history(problem, sweep.config))
        writer.write_figure(f"figure{6 + case}", f"Loss, case {case}, seed 0", loss_figure)
        roc_figure = _plot_roc_curves(problem, sweep)
        writer.write_figure(f"figure{8 + case}", f"ROC, case {case}, seed 0", roc_figure)


def plot_seed_accuracies(accuracies: dict[str, np.ndarray]) -> Figure:
    """Draw a box plot for each sweep's ``accuracies``, which are in percent, shape (seeds,)."""
    figure = _create_figure(panel_count=1)
    [axes] = figure.axes
    axes.boxplot(list(accuracies.values()), tick_labels=list(accuracies), orientation="horizontal")
    axes.axvline(published.ACCURACY, color="C3", linestyle="--", label="published")
    axes.set_xlabel("Test accuracy, %")
    axes.legend()
    return figure


def _create_figure(panel_count: int) -> Figure:
    figure = Figure(figsize=(3.4 * max(panel_count, 2), 3.6), layout="constrained")
    figure.subplots(1, panel_count)
    return figure


def _plot_features(problem: Problem) -> Figure:
    """Draw box plots by class of the first three features of the training rows."""
    labels = problem.train_labels
    columns = problem.train.features.T
    figure = _create_figure(panel_count=3)
    for dimension, (axes, column) in enumerate(zip(figure.axes, columns, strict=False), start=1):
        axes.boxplot([column[labels == label] for label in np.unique(labels)], sym="+")
        axes.set_xticklabels(problem.classes, parse_math=False)
        axes.set_title(f"Dimension {dimension}")
    return figure


def _plot_losses(history: ndla.History) -> Figure:
    """Draw each member's training and test loss, up to the round at which it stopped."""
    figure = _create_figure(panel_count=3)
    for member, (axes, mapping) in enumerate(zip(figure.axes, ndla.MAPPINGS, strict=True)):
        round_count = history.last_round[member] + 1
        axes.plot(history.loss[member, :round_count], label="training")
        axes.plot(history.validation_loss[member, :round_count], label="test")
        axes.set(title=mapping, xlabel="Round", ylabel="Cross-entropy")
        axes.legend()
    return figure


def _plot_roc_curves(problem: Problem, sweep: SeedSweep) -> Figure:
    """Draw the ROC curves of the three members and of their ensemble, for seed 0."""
    is_positive = problem.test_labels == problem.positive_index
    names = [*ndla.MAPPINGS, "bagged"]
    scores = [*softmax(sweep.member_outputs[0], axis=-1), sweep.class_scores[0]]
    figure = _create_figure(panel_count=4)
    for axes, name, class_scores in zip(figure.axes, names, scores, strict=True):
        curve = roc_curve(is_positive, class_scores[:, problem.positive_index])[:2]
        axes.plot(*curve)
        title = f"{name}: AUC {auc(*curve):.4f}"
        axes.set(title=title, xlabel="1 − specificity", ylabel="Sensitivity")
    return figure
