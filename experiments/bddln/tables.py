"""The paper's tables, with published and measured values side by side.

``paper_sweeps`` holds the seed sweep of each of the paper's two configurations, keyed by its case.
"""

import numpy as np
import pandas as pd
from scipy.stats import f_oneway

from covidjax.heads import dln
from covidjax.metrics.classification import compute_unweighted_metrics
from experiments.bddln import published
from experiments.bddln.protocol import Problem, SeedSweep, Selection
from experiments.presentation import ResultWriter


def write_paper_tables(
    writer: ResultWriter,
    problem: Problem,
    paper_sweeps: dict[int, SeedSweep],
    baseline_predictions: dict[str, np.ndarray],
) -> None:
    """Write Tables 1 to 5.

    Args:
        writer: The destination.
        problem: The data.
        paper_sweeps: The results of each case.
        baseline_predictions: Each baseline's predicted class indices, shape (test_rows,).
    """
    writer.write_table("table1", "Table 1: one-way ANOVA", build_anova_table(problem))
    table = _build_confusion_table(problem, paper_sweeps)
    writer.write_table("table2", "Table 2: confusion matrices", table)
    table = _build_member_table(problem, paper_sweeps)
    writer.write_table("table3", "Table 3: single networks", table)
    table = _build_network_table(problem, paper_sweeps)
    writer.write_table("table4", "Table 4: networks (– is quoted only)", table)
    table = _build_classifier_table(problem, paper_sweeps, baseline_predictions)
    writer.write_table("table5", "Table 5: classifiers (not COVID is positive)", table)


def build_anova_table(problem: Problem) -> pd.DataFrame:
    """Return a one-way ANOVA by class of the first three features of the training rows."""
    labels = problem.train_labels
    features = problem.train.features[:, : len(published.ANOVA_F)].astype(np.float64)
    feature_count = features.shape[1]
    groups = [features[labels == label] for label in np.unique(labels)]
    within_sum_of_squares = sum(len(group) * group.var(axis=0) for group in groups)
    anova = f_oneway(*groups)
    table = {
        "dimension": range(1, feature_count + 1),
        "SS groups": len(features) * features.var(axis=0) - within_sum_of_squares,
        "SS error": within_sum_of_squares,
        "df": f"{len(groups) - 1}, {len(labels) - len(groups)}",
        "F": anova.statistic,
        "published F": published.ANOVA_F[:feature_count],
        "p": anova.pvalue,
        "published p": published.ANOVA_P[:feature_count],
    }
    return pd.DataFrame(table)


def build_selection_table(selections: dict[int, Selection]) -> pd.DataFrame:
    """Return each member's selected hyperparameters and validation accuracy, for each case."""
    return pd.concat(
        pd.DataFrame(_get_config_columns(case, config) | {"validation accuracy": 100 * accuracies})
        for case, (config, accuracies) in selections.items()
    )


def compute_sweep_accuracies(
    problem: Problem, sweeps: dict[str, SeedSweep]
) -> dict[str, np.ndarray]:
    """Return each sweep's test accuracies in percent, shape (seeds,)."""
    return {name: _compute_accuracy(problem, sweep.predictions) for name, sweep in sweeps.items()}


def build_seed_table(accuracies: dict[str, np.ndarray]) -> pd.DataFrame:
    """Summarize each sweep's ``accuracies``, and count the seeds that reach the published one."""
    rows = []
    for name, values in accuracies.items():
        minimum, maximum = np.percentile(values, [0, 100])
        rows.append(
            {
                "settings": name,
                "seeds": len(values),
                "mean": values.mean(),
                "sd": values.std(),
                "worst": minimum,
                "best": maximum,
                f"seeds at {published.ACCURACY:.2f}": (values.round(4) >= published.ACCURACY).sum(),
            }
        )
    return pd.DataFrame(rows)


def _compute_accuracy(problem: Problem, predictions: np.ndarray) -> np.ndarray:
    """Return the accuracy in percent of class indices of shape (..., test_rows)."""
    return 100 * (predictions == problem.test_labels).mean(axis=-1)


def _get_config_columns(case: int, config: dln.Config) -> dict[str, object]:
    """Return the table columns that hold each member's hyperparameters."""
    fields = {"mapping": "mapping", "n": "n_hidden", "α": "alpha", "threshold": "threshold"}
    columns = {header: config.get_member_values(field) for header, field in fields.items()}
    return {"case": case, **columns}


def _get_ensemble_predictions(paper_sweeps: dict[int, SeedSweep]) -> dict[str, np.ndarray]:
    """Return (seeds, test_rows) class indices, keyed by the row names of Tables 4 and 5."""
    return {f"B-DDLN, case {case}": sweep.predictions for case, sweep in paper_sweeps.items()}


def _build_confusion_table(problem: Problem, paper_sweeps: dict[int, SeedSweep]) -> pd.DataFrame:
    """Return the confusion matrix of the positive class against all others, a row per cell."""
    is_positive = problem.test_labels == problem.positive_index
    names = ["other", problem.classes[problem.positive_index]]
    rows = []
    for case, sweep in paper_sweeps.items():
        is_predicted_positive = sweep.predictions == problem.positive_index
        for actual, predicted in np.ndindex(2, 2):
            counts = ((is_positive == actual) & (is_predicted_positive == predicted)).sum(axis=1)
            rows.append(
                {
                    "case": case,
                    "truth": names[actual],
                    "prediction": names[predicted],
                    "seed 0": counts[0],
                    "mean of seeds": counts.mean(),
                    "published": published.CONFUSION_MATRIX[actual][predicted],
                }
            )
    return pd.DataFrame(rows)


def _build_member_table(problem: Problem, paper_sweeps: dict[int, SeedSweep]) -> pd.DataFrame:
    """Return each ensemble member's training rounds and test accuracy over the seeds."""
    case_tables = []
    for case, sweep in paper_sweeps.items():
        accuracies = _compute_accuracy(problem, sweep.member_outputs.argmax(axis=-1))
        result_columns = {
            "median rounds": np.median(sweep.history.last_round, axis=0),
            "published rounds": published.MEMBER_ROUNDS[case],
            "accuracy": accuracies.mean(axis=0),
            "sd": accuracies.std(axis=0),
            "published": published.MEMBER_ACCURACY[case],
        }
        case_tables.append(pd.DataFrame(_get_config_columns(case, sweep.config) | result_columns))
    return pd.concat(case_tables)


def _build_network_table(problem: Problem, paper_sweeps: dict[int, SeedSweep]) -> pd.DataFrame:
    """Return each network's published accuracy, and the measured one if it was trained."""
    predictions = _get_ensemble_predictions(paper_sweeps)
    if problem.dense_predictions is not None:
        predictions["ResNet"] = problem.dense_predictions
    accuracies = {
        name: _compute_accuracy(problem, predicted).mean()
        for name, predicted in predictions.items()
    }
    rows = [
        (name, accuracies.get(name), published_accuracy)
        for name, published_accuracy in published.NETWORK_ACCURACY.items()
    ]
    return pd.DataFrame(rows, columns=["network", "accuracy", "published"])


def _build_classifier_table(
    problem: Problem,
    paper_sweeps: dict[int, SeedSweep],
    baseline_predictions: dict[str, np.ndarray],
) -> pd.DataFrame:
    """Return each classifier's metrics, as the paper defines them.

    The non-COVID class counts as positive, and the AUC is computed from hard votes.
    """
    binary_labels = (problem.test_labels != problem.positive_index).astype(int)

    def compute_metrics(predicted: np.ndarray) -> list[float]:
        votes = np.eye(2)[(predicted != problem.positive_index).astype(int)]
        overall, per_class = compute_unweighted_metrics(binary_labels, votes)
        rates = [per_class[key][1] for key in ("f1", "precision", "specificity", "sensitivity")]
        return [100 * overall["accuracy"], *rates, overall["kappa"], overall["auc"]]

    predictions = _get_ensemble_predictions(paper_sweeps)
    predictions |= {name: predicted[None] for name, predicted in baseline_predictions.items()}
    rows = []
    for name, seed_predictions in predictions.items():
        seed_metrics = [compute_metrics(predicted) for predicted in seed_predictions]
        rows.append([name, "ours", *np.mean(seed_metrics, axis=0)])
        rows.append([name, "published", *published.CLASSIFIER_RESULTS[name]])
    columns = ["classifier", "from", *published.CLASSIFIER_METRICS]
    return pd.DataFrame(rows, columns=columns).round(4)
