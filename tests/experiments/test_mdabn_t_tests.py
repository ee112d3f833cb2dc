"""MDA-BN's t-tests, compared with the paper's p-values and with SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from experiments.mdabn.t_tests import METRICS, build_t_test_table


def test_published_metrics_give_published_p_values():
    published_means = {  # Tables III and IV
        "MobileNetV2": [93.07, 93.55, 88.84, 97.18, 90.45, 97.43],
        "MDA-BN": [95.38, 95.57, 92.53, 98.14, 93.16, 98.55],
        "Boosted network": [94.92, 95.13, 92.06, 97.69, 92.73, 97.87],
    }
    table = build_t_test_table(
        {name: pd.DataFrame([means], columns=METRICS) for name, means in published_means.items()}
    )
    by_metric = table[table["paired by"] == "metric"]
    assert by_metric["p"].tolist() == pytest.approx([0.004, 0.012], abs=0.001)
    assert table.loc[table["paired by"] == "fold", "p"].isna().all()  # there is one fold


def test_t_tests_by_fold_match_scipy():
    rng = np.random.default_rng(0)
    folds = {
        name: pd.DataFrame(rng.uniform(80, 100, (5, 6)), columns=METRICS).assign(sensitivity=100)
        for name in ("MobileNetV2", "MDA-BN", "Boosted network")
    }
    table = build_t_test_table(folds).set_index(["network", "metric"])
    for name, metric in [("MDA-BN", "accuracy"), ("Boosted network", "auc")]:
        expected = stats.ttest_rel(folds[name][metric], folds["MobileNetV2"][metric])
        assert table.loc[(name, metric), ["t", "p"]].tolist() == pytest.approx(list(expected))
    assert np.isnan(table.loc[("MDA-BN", "sensitivity"), "p"])
