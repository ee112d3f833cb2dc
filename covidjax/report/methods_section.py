"""A methods section that states only what an evaluation did."""

import dataclasses
import json
import re
from collections.abc import Sequence

from covidjax.evaluation.result import Evaluation
from covidjax.heads import HEADS
from covidjax.inference.card import ModelCard
from covidjax.report import descriptions
from covidjax.report.descriptions import Metrics
from covidjax.report.formatting import format_count, join_words

SPLIT_UNITS = {
    "patient": "No patient was in both a training and a test part of this set.",
    "patient where known": (
        "No patient id was in both a training and a test part of this set, but some samples had "
        "no id."
    ),
    "image": "Patient ids were not used to split the data, so a patient may be on both sides.",
}


def build_methods_paragraphs(evaluation: Evaluation) -> list[str]:
    """Return plain-text paragraphs on the data and design, the models, and the statistics."""
    paragraphs = (
        [
            *_describe_design(evaluation),
            *_describe_external_sets(evaluation),
            *_describe_selection(evaluation),
        ],
        _describe_methods(evaluation),
        _describe_analysis(evaluation.metrics),
    )
    return [" ".join(filter(None, sentences)) for sentences in paragraphs]


def describe_models(cards: Sequence[ModelCard]) -> str:
    """Describe a method from the ``cards`` of its folds, as text that follows its name."""
    classification = f"applied {_describe_head(cards)} to {_describe_features(cards[0])}."
    return f"{classification} {_describe_calibration(cards)}"


def _describe_slice_pooling(cards: Sequence[ModelCard]) -> str:
    """State how the models of ``cards`` turn the scores of a volume's slices into one."""
    rules = dict.fromkeys(
        "the log-mean-exp of their log-odds" if card.get("slice_pooling") else "their mean"
        for card in cards
    )
    return f"It scored a volume's slices separately, and pooled them by {' or '.join(rules)}."


def _describe_design(evaluation: Evaluation) -> list[str]:
    metrics = evaluation.metrics
    design = metrics["design"]
    name, fold_count = design["data_name"], design["fold_count"]
    if descriptions.is_saved_model_test(metrics):
        models = "A saved model was" if len(metrics["methods"]) == 1 else "The saved models were"
        return [
            f"{models} tested, without any refitting, on {name} ({metrics['tested']}).",
            descriptions.describe_training_overlap(metrics),
        ]
    if design["scheme"] == "given split":
        training_data = next(iter(evaluation.method_results.values())).training_data[0]
        sentence = (
            f"The data set {name} was used with its own split: training on "
            f"{training_data.describe()}; and testing on {metrics['tested']}."
        )
    else:
        scheme = f"stratified {fold_count}-fold cross-validation"
        if design["scheme"] == "leave-one-source-out":
            scheme = f"leaving out each of its {fold_count} sources in turn"
        elif design["fold_column"]:
            scheme = f"cross-validation over the {fold_count} given folds ({design['fold_column']})"
        sentence = (
            f"Performance on the data set {name} ({metrics['tested']}) was estimated by {scheme}, "
            "from the pooled test predictions."
        )
        assert evaluation.folds is not None
        if untested_count := evaluation.folds["fold"].isna().sum():
            untested = format_count(untested_count, "more sample")
            sentence += f" The training data also included {untested} without a fold."
    return [
        sentence,
        SPLIT_UNITS.get(design["split_unit"], ""),
        "All fitting, tuning and calibration used training data only.",
        descriptions.describe_training_overlap(metrics),
    ]


def _describe_external_sets(evaluation: Evaluation) -> list[str]:
    test_sets = descriptions.list_evaluations(evaluation)[1:]
    if not test_sets:
        return []
    names = join_words(f"{name} ({s.metrics['tested']})" for name, s in evaluation.external.items())
    sentence = f"The external test, also without refitting, used {names}."
    if not descriptions.is_saved_model_test(evaluation.metrics):
        card = next(iter(test_sets[0].method_results.values())).models[0].card
        sentence = (
            f"For the external test, each method was trained on {_describe_training_set(card)} of "
            f"{evaluation.metrics['design']['data_name']} and applied unchanged to {names}."
        )
    return [sentence, *(descriptions.describe_training_overlap(s.metrics) for s in test_sets)]


def _describe_selection(evaluation: Evaluation) -> list[str]:
    """State the row filters and label maps, with the sets that they applied to."""
    names_by_clause: dict[str, list[str]] = {}
    for test_set in descriptions.list_evaluations(evaluation):
        options = test_set.data.read_options
        clauses = []
        if options.where:
            filters = (f"{name} {' or '.join(values)}" for name, values in options.where.items())
            clauses.append(f"only rows with {join_words(filters)} were used")
        if options.label_map:
            rules = (f"{key} to {name or 'exclusion'}" for key, name in options.label_map.items())
            clauses.append(f"labels were mapped by the first matching rule of: {'; '.join(rules)}")
        for clause in clauses:
            names_by_clause.setdefault(clause, []).append(test_set.metrics["design"]["data_name"])
    return [f"In {join_words(names)}, {clause}." for clause, names in names_by_clause.items()]


def _describe_methods(evaluation: Evaluation) -> list[str]:
    metrics = evaluation.metrics
    sentences = []
    for name, result in evaluation.method_results.items():
        cards = [model.card for model in result.models]
        subject = f"The method {name}"
        if descriptions.is_saved_model_test(metrics):
            subject = f"The model {name}, trained earlier on {_describe_training_set(cards[0])},"
        sentences.append(f"{subject} {describe_models(cards)}")
        test_sets = descriptions.list_evaluations(evaluation)
        if any("suspicious_slice" in item.method_results[name].table for item in test_sets):
            sentences.append(_describe_slice_pooling(cards))
    sentences.append(descriptions.describe_decision_rules(descriptions.list_test_sets(metrics)))
    return sentences


def _describe_training_set(card: ModelCard) -> str:
    counts = card["data"]["samples"]
    classes = ", ".join(f"{count} {name}" for name, count in counts.items())
    return f"{sum(counts.values())} samples ({classes})"


def _describe_head(cards: Sequence[ModelCard]) -> str:
    """Name the head, with the settings that were searched or differ from its defaults."""
    defaults = dataclasses.asdict(HEADS[cards[0]["head"]].config)
    details = []
    for key in cards[0]["head_settings"]:
        # JSON makes a saved model's lists equal to the defaults' tuples.
        values = {json.dumps(card["head_settings"][key]) for card in cards}
        if candidates := cards[0].get("search_grid", {}).get(key):
            details.append(f"{key} chosen from {candidates} by inner cross-validation")
        elif len(values) > 1:
            details.append(f"{key} chosen in each fold")
        elif key != "positive" and values != {json.dumps(defaults.get(key))}:
            details.append(f"{key} {values.pop()}")
    return f"the classifier {cards[0]['head']} ({'; '.join(details) or 'default settings'})"


def _describe_features(card: ModelCard) -> str:
    if card["features"] is None:
        return "precomputed features"
    sizes = (settings.get("image_size") for settings in card["backbones"].values())
    details = [f"input size {size}" for size in dict.fromkeys(sizes) if size]
    if weights := card.get("pretrained_weights"):
        details.append(f"pretrained weights from {weights}")
    if epochs := card.get("epochs"):
        details.append(f"trained for at most {format_count(epochs, 'epoch')}")
    elif weights:
        details.append("frozen")
    region = "the lungs" if card["region"] == "lungs" else "the whole image"
    if card["region"] != "lungs" and card["preprocessing"] and card["preprocessing"]["masked"]:
        region = "the image inside its mask"
    return f"{card['features']} features of {region}" + (
        f" ({', '.join(details)})" if details else ""
    )


def _describe_calibration(cards: Sequence[ModelCard]) -> str:
    count = sum(card["calibrated_on"] > 0 for card in cards)
    if not count:
        return "Its probabilities were not calibrated."
    folds = "" if count == len(cards) else f", in {count} of {len(cards)} folds"
    return (
        "Its probabilities were calibrated by temperature scaling with class biases, on held-out "
        f"predictions for the training data{folds}."
    )


def _describe_analysis(metrics: Metrics) -> list[str]:
    sentences = []
    if metrics["positive"] is not None:
        sentences.append(f"The positive class was {metrics['positive']}.")
    if len(metrics["classes"]) > 2:
        sentences.append("The AUC is the mean over the classes, each against the rest.")
        sentences.append("The multiclass Brier score is halved, to lie between 0 and 1.")
    summary = metrics["statistics"]["summary"]
    sentences.append(summary)
    for name, external in metrics["external"].items():
        parts = re.split(r"(?<=\.) (?=[A-Z])", external["statistics"]["summary"])
        if new_sentences := [part for part in parts if part not in summary]:
            sentences.append(f"For {name}: {' '.join(new_sentences)}")
    if (repeat_count := metrics["design"]["repeat_count"]) > 1:
        scope = ", but not the external test," if metrics["external"] else ""
        sentences.append(
            f"The evaluation{scope} was repeated with {repeat_count} seeds, for the mean and "
            "standard deviation of each metric; all other results are those of the first seed."
        )
    versions = join_words(f"{name} {version}" for name, version in metrics["versions"].items())
    return [*sentences, f"The analysis used {versions}, with seed {metrics['seed']}."]
