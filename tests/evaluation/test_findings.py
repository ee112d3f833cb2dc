"""Each sentence of the findings follows from the numbers that it is derived from."""

import pytest

from covidjax.evaluation import findings

UNDEFINED = {"value": None, "low": None, "high": None}


def make_estimate(low, high):
    return {"value": (low + high) / 2, "low": low, "high": high}


def list_findings(auc=(0.9, 0.99), accuracy=(0.8, 0.9), sensitivity=(0.7, 0.9), **overrides):
    metrics = {
        "auc": make_estimate(*auc) if auc else UNDEFINED,
        "balanced_accuracy": make_estimate(*accuracy),
        "per_class": {"COVID": {"sensitivity": make_estimate(*sensitivity)}},
    }
    shortcuts = {}
    if baseline := overrides.get("baseline"):
        shortcuts["border"] = {
            "balanced_accuracy": make_estimate(baseline - 0.05, baseline + 0.05),
            "chance": {"balanced_accuracy": 0.5},
        }
    card = {"positive": "COVID", "sensitivity": overrides.get("target")}
    return findings.list_method_findings("m", metrics, shortcuts, card)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, []),
        ({"auc": None}, []),
        ({"auc": (0.33, 0.48)}, ["m is below chance, with an AUC of 40.5 % (33.0–48.0)"]),
        ({"auc": (0.0, 0.0)}, ["m is below chance"]),
        ({"auc": (0.45, 0.65)}, ["m is not distinguishable from chance"]),
        ({"auc": (0.4, 0.5)}, ["m is not distinguishable from chance"]),
        ({"baseline": 0.55}, []),
        ({"baseline": 0.79}, []),
        ({"baseline": 0.85}, ["m is not clearly more accurate than a model of the outer eighth"]),
        ({"baseline": 0.93}, ["m is less accurate than a model of the outer eighth"]),
        ({"target": 0.9}, []),
        ({"target": 0.95}, ["m is below the target sensitivity of 95 %, at 80.0 %"]),
        (
            {"sensitivity": (0, 0), "target": 0.9},
            ["m classifies no sample of COVID correctly", "m is below the target sensitivity"],
        ),
    ],
)
def test_method_findings(arguments, expected):
    actual = list_findings(**arguments)
    assert len(actual) == len(expected)
    assert all(map(str.startswith, actual, expected))


@pytest.mark.parametrize(
    ("external_auc", "expected"),
    [
        (
            make_estimate(0.6, 0.7),
            ["The AUC of m falls from 85.0 % (80.0–90.0) to 65.0 % (60.0–70.0) on b."],
        ),
        (make_estimate(0.7, 0.81), []),
        (make_estimate(0.95, 0.99), []),
        (UNDEFINED, []),
    ],
)
def test_external_findings(external_auc, expected):
    external = {"b": {"methods": {"m": {"auc": external_auc}}}}
    actual = findings.list_external_findings({"m": {"auc": make_estimate(0.8, 0.9)}}, external)
    assert actual == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ""),
        ({"patients_across_split": 1}, "The data puts one patient in"),
        ({"patients_across_split": 2}, "The data puts 2 patients in"),
        ({"stress": {"method": "m", "gap": make_estimate(0.02, 0.1)}}, "adds 6.0 points"),
        ({"stress": {"method": "m", "gap": make_estimate(-0.02, 0.1)}}, ""),
        ({"stress": {"method": "m", "gap": UNDEFINED}}, ""),
        ({"duplicates": [["a", "b"]]}, "One sample appears more than once. See a and b."),
        (
            {"duplicates": [["a", "b"], ["c", "d"]], "duplicates_across": {"label": [1]}},
            "2 samples appear more than once: 1 under different labels. See c and d.",
        ),
    ],
)
def test_audit_findings(overrides, expected):
    audit = {"shortcuts": {}, "patients_across_split": 0, "duplicates": [], "duplicates_across": {}}
    text = " ".join(findings.list_audit_findings(audit | overrides))
    assert expected in text
    assert bool(text) == bool(expected)
