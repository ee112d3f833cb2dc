"""Names and sentences that describe an evaluation, each derived from its ``metrics``."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from covidjax.evaluation.result import Evaluation
from covidjax.report.formatting import format_count, join_words

Metrics: TypeAlias = dict[str, Any]  # the content of metrics.json, or a value of its "external"

SAMPLING_UNITS = {
    "patient": "patients",
    "patient where known": "patients, counting each sample without a patient id as one",
    "image": "individual cases, because the data has no patient ids",
}


def list_test_sets(metrics: Metrics) -> list[Metrics]:
    """Return the metrics of the evaluation's own test set, then those of each external set."""
    return [metrics, *metrics["external"].values()]


def list_evaluations(evaluation: Evaluation) -> list[Evaluation]:
    """Return the evaluation of each set in ``list_test_sets``."""
    return [evaluation, *evaluation.external.values()]


def is_saved_model_test(metrics: Metrics) -> bool:
    return metrics["design"]["scheme"] == "saved model"


def get_title(metrics: Metrics) -> str:
    """Return the title of the whole evaluation."""
    design = metrics["design"]
    if is_saved_model_test(metrics):
        model_count = len(metrics["methods"])
        return f"Test of {'a saved model' if model_count == 1 else f'{model_count} saved models'}"
    title = "Test on the given split"
    if design["scheme"] == "cross-validation":
        title = f"{design['fold_count']}-fold cross-validation"
    elif design["scheme"] == "leave-one-source-out":
        title = "Leave-one-source-out validation"
    return f"{title} and external test" if metrics["external"] else title


def get_set_name(metrics: Metrics) -> str:
    """Return the name of one test set, with how it was tested."""
    return "{data_name} ({scheme})".format_map(metrics["design"])


def attribute_to_sets(test_sets: Sequence[Metrics], describe: Callable[[Metrics], str]) -> str:
    """Return each distinct text of ``describe`` once, with its sets' names if they differ."""
    names_by_text: dict[str, dict[str, None]] = {}
    for metrics in test_sets:
        names_by_text.setdefault(describe(metrics), {})[get_set_name(metrics)] = None
    if len(names_by_text) == 1:
        return next(iter(names_by_text))
    return " ".join(
        f"For {join_words(names)}, {text[0].lower()}{text[1:]}"
        for text, names in names_by_text.items()
    )


def describe_intervals(test_sets: Sequence[Metrics]) -> str:
    """State what the confidence intervals of ``test_sets`` treat as independent."""

    def describe_set(metrics: Metrics) -> str:
        unit = SAMPLING_UNITS[metrics["statistics"]["unit"]]
        return f"The 95 % intervals cover the sampling of {unit}."

    return attribute_to_sets(test_sets, describe_set)


def format_thresholds(method: dict[str, Any]) -> str:
    """Format the range of the folds' thresholds in percent, or return "" if there are none.

    >>> format_thresholds({"thresholds": [0.31, None, 0.0025]})
    '0.25–31'
    """
    thresholds = sorted(value for value in method["thresholds"] if value is not None)
    bounds = thresholds[:1] + thresholds[-1:]
    return "–".join(
        dict.fromkeys(f"{100 * value:.{3 if value < 0.999 else 6}g}" for value in bounds)
    )


def describe_thresholds(method: dict[str, Any]) -> str:
    """Return a phrase for the thresholds of one of ``metrics["methods"]``; "" if it has none."""
    fold_count = len(method["thresholds"])
    count = sum(value is not None for value in method["thresholds"])
    if not count:
        return ""
    text = f"{format_thresholds(method)} %"
    if count < fold_count:
        return f"{text} in {count} of {fold_count} folds"
    return f"{text} over {count} folds" if count > 1 else text


def describe_decision_rules(test_sets: Sequence[Metrics]) -> str:
    """Return a sentence for each distinct decision rule, with its methods and their thresholds.

    All external sets are tested with the same models. Their rules are stated if they differ from
    those of the first set.
    """
    thresholds_by_rule: dict[tuple[str, str], dict[str, str]] = {}
    for scope, metrics in (("", test_sets[0]), (" in the external test", test_sets[-1])):
        for name, method in metrics["methods"].items():
            rule, thresholds = method["decision_rule"], describe_thresholds(method)
            if thresholds_by_rule.get(("", rule), {}).get(name) != thresholds:
                thresholds_by_rule.setdefault((scope, rule), {})[name] = thresholds
    sentences = []
    for (scope, rule), texts in thresholds_by_rule.items():
        values = "; ".join(
            f"{name}: {text}" if len(texts) > 1 else text for name, text in texts.items() if text
        )
        suffix = f" ({values})" if values else ""
        sentences.append(f"The decision rule of {join_words(texts)}{scope} was {rule}{suffix}.")
    return " ".join(sentences)


def describe_training_overlap(metrics: Metrics) -> str:
    """Count the samples that overlap with the training data, or return "" if there are none."""
    if kept_count := metrics["design"]["kept_overlap_count"]:
        return (
            f"In {metrics['design']['data_name']}, {kept_count} of the tested samples matched the "
            "training data, so its results may be too high."
        )
    count = len(metrics["training_overlap"])
    if not count:
        return ""
    return (
        f"{format_count(count, 'sample')} of {metrics['design']['data_name']} "
        f"{'was' if count == 1 else 'were'} left out for overlap with the training data."
    )
