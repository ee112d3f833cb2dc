"""The audit's finding for a column that alone predicts the class."""

import numpy as np
import pandas as pd
import pytest

import covidjax
from covidjax.report.terminal_tables import format_audit_summary

CLASS_INDICES = np.arange(120) % 2


def audit_columns(directory, **columns):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 50))).add_prefix("f")
    table = noise.assign(**columns, label=np.array(["COVID", "normal"])[CLASS_INDICES])
    table.to_csv(directory / "a.csv", index=False)
    return covidjax.audit(directory / "a.csv")


@pytest.mark.parametrize(
    "values",
    [
        CLASS_INDICES + np.random.default_rng(1).normal(0, 0.1, 120),
        CLASS_INDICES ^ (np.arange(120) < 5),
        CLASS_INDICES + 2 * np.random.default_rng(1).integers(0, 3, 120),
    ],
    ids=["score", "copy with errors", "interleaved codes"],
)
def test_predictive_column_is_named_in_finding(tmp_path, values):
    [finding] = audit_columns(tmp_path, ward=values).results["findings"]
    assert "from the feature 'ward' alone" in finding


def test_report_names_every_predictive_column(tmp_path):
    scores = CLASS_INDICES + np.random.default_rng(1).normal(0, 0.1, 120)
    audit = audit_columns(tmp_path, dose=scores, days=-scores)
    assert set(audit.results["shortcuts"]["single_feature"]["columns"]) == {"dose", "days"}
    assert format_audit_summary(audit.results).renderables[0].row_count == 1
    covidjax.write_report(audit, tmp_path / "report")
    [page] = (tmp_path / "report").glob("*.html")
    assert "Best single feature" in page.read_text("utf-8")


def test_moderately_informative_column_is_no_finding(tmp_path):
    values = 1.5 * CLASS_INDICES + np.random.default_rng(1).normal(size=120)
    results = audit_columns(tmp_path, opacity=values).results
    assert results["shortcuts"]["single_feature"]["accuracy"]["value"] > 0.65
    assert results["findings"] == []


def test_column_that_separates_by_chance_is_no_finding(tmp_path):
    features = np.random.default_rng(0).normal(size=(14, 8000))
    is_separating = features[::2].min(axis=0) > features[1::2].max(axis=0)
    assert is_separating.any()
    np.savez(tmp_path / "a.npz", features=features, label=CLASS_INDICES[:14])
    assert covidjax.audit(tmp_path / "a.npz").results["findings"] == []
