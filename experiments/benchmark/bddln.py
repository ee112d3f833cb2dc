"""B-DDLN's classifier, case 1, against NumPy with the pseudoinverse hoisted out of the loop."""

from collections.abc import Callable

import jax
import numpy as np

from covidjax.estimators import BaggedDLNClassifier
from covidjax.heads import dln
from experiments.benchmark.timing import Implementations, Job, make_blas_baselines
from experiments.benchmark.workload import Inputs, load_training_data

CONFIG = dln.PAPER_CONFIGS[1]
MAPPINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda errors: errors,
    "tanh": np.tanh,
    "sinh": np.sinh,
}
SINGLE_FIT_SEED_COUNT = 30  # the round count varies widely by seed, so times are averaged


def fit_numpy_bddln(features: np.ndarray, labels: np.ndarray, seed: int) -> list[int]:
    """Train the three members by equation 25, in the dtype of ``features``.

    Args:
        features: Shape (rows, feature_count).
        labels: Class indices, shape (rows,).
        seed: The seed of the row sampling and the initial weights.

    Returns:
        Each member's number of update rounds.
    """
    rng = np.random.default_rng(seed)
    dtype = features.dtype
    class_indices = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    class_count = len(class_indices)
    max_class_size = round((CONFIG.max_class_ratio or 1) * min(map(len, class_indices)))
    round_counts = [0] * CONFIG.n_members
    member_settings = zip(
        *map(CONFIG.get_member_values, ("n_hidden", "alpha", "mapping", "threshold")), strict=True
    )
    for member, (node_count, alpha, mapping, threshold) in enumerate(member_settings):
        row_indices = np.concatenate(
            [rng.permutation(indices)[:max_class_size] for indices in class_indices]
        )
        one_hot = np.eye(class_count, dtype=dtype)[labels[row_indices]]
        targets = 2 * one_hot - 1
        input_weights = rng.uniform(-1, 1, (features.shape[1], node_count)).astype(dtype)
        hidden = features[row_indices] @ input_weights
        hidden /= 1 + np.abs(hidden)
        pseudoinverse = np.linalg.pinv(hidden)
        output_weights = rng.uniform(-1, 1, (node_count, class_count)).astype(dtype)
        for _ in range(CONFIG.max_rounds):
            outputs = hidden @ output_weights
            outputs /= 1 + np.abs(outputs)
            mean_logsumexp = np.log(np.exp(outputs).sum(axis=1)).mean()
            loss = mean_logsumexp - (one_hot * outputs).sum() / len(row_indices)
            if loss < threshold:
                break
            next_outputs = outputs - alpha * MAPPINGS[mapping](outputs - targets)
            output_weights = pseudoinverse @ (next_outputs / (1 - np.abs(next_outputs)))
            round_counts[member] += 1
    return round_counts


def _make_job(title: str, inputs: Inputs, seed_count: int, is_batched: bool) -> Job:
    """Return a job that fits ``seed_count`` seeds, in a single covidjax call if ``is_batched``."""
    features, labels, source_name = load_training_data(inputs)
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    weights = np.ones(len(labels), np.float32)
    keys = jax.vmap(jax.random.key)(np.arange(seed_count))
    unbatched_keys = list(keys)

    def fit_head(key: jax.Array) -> dln.State:
        return dln.fit(key, features, targets, weights, CONFIG)

    def fit_estimators() -> None:
        for seed in range(seed_count):
            BaggedDLNClassifier.from_paper(1, random_state=seed).fit(features, labels)

    def run_baseline() -> None:
        for seed in range(seed_count):
            fit_numpy_bddln(features, labels, seed)

    variants: Implementations
    if is_batched:
        variants = {"function": lambda: fit_head(keys)}
    else:
        variants = {
            "function": lambda: list(map(fit_head, unbatched_keys)),
            "estimator": fit_estimators,
        }
    baselines = make_blas_baselines("NumPy", run_baseline)
    return Job(f"{title} ({source_name}, float32)", variants, baselines, seed_count, "fit")


def make_single_fit_job(inputs: Inputs) -> Job:
    return _make_job("One B-DDLN fit", inputs, SINGLE_FIT_SEED_COUNT, is_batched=False)


def make_hundred_seeds_job(inputs: Inputs) -> Job:
    return _make_job("100 B-DDLN seeds", inputs, seed_count=100, is_batched=True)


def make_thousand_seeds_job(inputs: Inputs) -> Job:
    job = _make_job("1,000 B-DDLN seeds", inputs, seed_count=1000, is_batched=True)
    return job._replace(baselines={}, is_long_running=True)
