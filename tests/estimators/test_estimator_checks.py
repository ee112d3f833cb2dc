"""scikit-learn's estimator checks. The other estimators differ from these only in config."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from covidjax import estimators

FAST_ESTIMATORS = [estimators.RVFLClassifier(8), estimators.CCRCClassifier()]
SLOW_ESTIMATORS = [
    estimators.DLNClassifier(),
    estimators.BaggedDLNClassifier(9),
    estimators.CCBLSClassifier(2, 2, 4, group_size=4),
    estimators.KernelRidgeClassifier(),
    estimators.CCRAE(4),
]
pytestmark = pytest.mark.filterwarnings("ignore:partial_fit cannot continue from fit")


def get_expected_failures(estimator):
    reason = "Row sampling ignores weights, and results are float32; the check requires 1e-7."
    return {"check_sample_weight_equivalence_on_dense_data": reason}


@pytest.fixture(autouse=True)
def _enable_array_api_check(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")


@parametrize_with_checks(FAST_ESTIMATORS, expected_failed_checks=get_expected_failures)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(SLOW_ESTIMATORS, expected_failed_checks=get_expected_failures)
def test_slow_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)
