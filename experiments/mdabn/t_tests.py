"""The t-tests of MDA-BN and its boosted network against MobileNetV2.

The paper does not say what it pairs. Pairing the fold means of its six metrics reproduces both of
its p-values. Metrics of the same predictions are not independent samples, so each metric is also
tested alone, paired by fold.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import stats

BASELINE = "MobileNetV2"
METRICS = ["accuracy", "f1", "specificity", "sensitivity", "precision", "auc"]
PUBLISHED_P_VALUES = {"MDA-BN": 0.004, "Boosted network": 0.012}


def build_t_test_table(fold_tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return two-sided paired t-tests against ``BASELINE``: the paper's, and one per metric.

    Args:
        fold_tables: For each network, a table with a row per fold and the columns ``METRICS``.
    """
    rows = []
    for name, published_p_value in PUBLISHED_P_VALUES.items():
        differences = fold_tables[name][METRICS] - fold_tables[BASELINE][METRICS]
        comparison = {"network": name, "against": BASELINE}
        rows.append(
            comparison
            | {"metric": "all six", "paired by": "metric"}
            | _run_t_test(differences.mean())
            | {"published p": published_p_value}
        )
        rows += [
            comparison | {"metric": metric, "paired by": "fold"} | _run_t_test(differences[metric])
            for metric in METRICS
        ]
    return pd.DataFrame(rows)


def _run_t_test(differences: pd.Series) -> dict[str, float]:
    """Test whether the mean is 0. With one pair, or no variance, t and p are undefined."""
    differences = differences.dropna()
    t_statistic = p_value = np.nan
    if differences.std() > 1e-9:  # in percentage points; less is rounding error
        t_statistic, p_value = stats.ttest_1samp(differences, 0)
    return {"pairs": len(differences), "gain": differences.mean(), "t": t_statistic, "p": p_value}
