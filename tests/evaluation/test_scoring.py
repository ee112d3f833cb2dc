"""The paired differences, subgroups and description of the statistics in ``metrics.json``."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.multitest import multipletests

from covidjax.data.dataset import Dataset
from covidjax.evaluation.scoring import score_results
from covidjax.evaluation.statistics_description import describe_statistics
from experiments.coverage.populations import Setting, draw_outcomes


def test_differences_are_corrected_and_subgroups_count_classes():
    methods = draw_outcomes(Setting((0.5, 0.5), 200), np.random.default_rng(0))
    labels = methods["calibrated"].labels
    data = Dataset(pd.DataFrame({"site": np.where(labels, "b", "a")}))
    model = SimpleNamespace(classes=["normal", "COVID"], card={"threshold": None})
    results = {
        name: SimpleNamespace(outcomes=outcomes, test_data=data, models=[model])
        for name, outcomes in methods.items()
    }
    scores = json.loads(json.dumps(score_results(results, "COVID", ["site"], 0), allow_nan=False))
    for name in scores["statistics"]["intervals"]:
        family = pd.DataFrame(pair[name] for pair in scores["differences"])
        expected = multipletests(family["p_value"], method="holm")[1]
        np.testing.assert_allclose(family["p_adjusted"], expected)
    subgroup = scores["methods"]["calibrated"]["subgroups"]["site"]["b"]
    assert subgroup["class_counts"] == {"normal": 0, "COVID": labels.sum()}
    assert subgroup["auc"]["value"] is None
    assert set(subgroup) - {"count", "class_counts"} == set(scores["statistics"]["intervals"])


@pytest.mark.parametrize(
    ("patients", "duplicate_ids", "unit", "phrase"),
    [
        (None, [0, 1, 2], "image", "treated as independent (3 "),
        (["", "", ""], [0, 1, 2], "image", "treated as independent (3 "),
        (None, [0, 0, 2], "image", "duplicates were assigned to the same cluster (2 "),
        (["a", "a", "b"], [0, 1, 2], "patient", "by patient (2 "),
        (["a", "a", "b"], [0, 1, 1], "patient", "same cluster (1 independent unit)"),
        (["a", "a", ""], [0, 1, 2], "patient where known", "without an id (1 of 3)"),
    ],
)
def test_description_names_the_independent_units(patients, duplicate_ids, unit, phrase):
    rows = pd.DataFrame({"patient": patients} if patients else {}, index=range(3))
    statistics = describe_statistics(Dataset(rows, duplicate_group_ids=np.array(duplicate_ids)), 1)
    assert statistics["unit"] == unit
    assert phrase in statistics["summary"]
    assert ("patient" in json.dumps(statistics)) == (unit != "image")
    assert ("Obuchowski" in statistics["summary"]) == ("(3 " not in phrase)


@pytest.mark.parametrize("method_count", [1, 2, 3])
def test_description_mentions_only_the_tests_that_were_made(method_count):
    summary = describe_statistics(Dataset(pd.DataFrame(index=range(3))), method_count)["summary"]
    assert ("t-test" in summary) == (method_count > 1)
    assert ("Holm" in summary) == (method_count > 2)
