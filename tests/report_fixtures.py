"""Feature tables and evaluations that the tests of the report share."""

import functools

import numpy as np
import pandas as pd

import covidjax

# Each contains syntax of LaTeX, Markdown, a spreadsheet, Rich or Matplotlib.
POSITIVE_CLASS = "$x^2$ a_b 5% & #1"
UNSAFE_CLASSES = (POSITIVE_CLASS, "=1+1 <b>|{~}\\", "[bold]肺炎 Ковид é")
UNSAFE_COLUMN = "ward_#"
UNSAFE_SUBGROUPS = ("[a] *b* --c", '@d "e" `f`')
UNSAFE_MODEL_NAMES = ("_ridge $a$", "[elm] & co")


def make_feature_table(classes=("COVID", "normal"), seed=0, **columns):
    """Return 40 patients with 3 rows each. ``columns`` are added, or removed if they are None."""
    patient_ids = np.arange(120) // 3
    labels = patient_ids % len(classes)
    features = np.random.default_rng(seed).normal(size=(120, 6)) + 1.5 * np.eye(6)[labels]
    table = pd.DataFrame(features).add_prefix("feature_")
    table = table.assign(
        label=np.array(classes)[labels], patient=[f"{seed}-{i}" for i in patient_ids]
    )
    table = table.assign(**columns)
    return table.drop(columns=[name for name, value in columns.items() if value is None])


@functools.cache
def evaluate_unsafe_models(base_directory):
    """Test two saved models on one set, and on an external set that has 3 training rows."""
    directory = base_directory / "unsafe"
    directory.mkdir()
    subgroups = {UNSAFE_COLUMN: np.repeat(UNSAFE_SUBGROUPS, 60)}
    training = make_feature_table(UNSAFE_CLASSES)
    training.to_csv(directory / "training.csv", index=False)
    for name, head in zip(UNSAFE_MODEL_NAMES, ("ridge", "elm"), strict=True):
        options = {"sensitivity": 0.9} if head == "ridge" else {}
        model = covidjax.train(
            directory / "training.csv", head=head, positive=POSITIVE_CLASS, **options
        )
        model.save(directory / name)
    make_feature_table(UNSAFE_CLASSES, 1, **subgroups).to_csv(
        directory / "test_#1.csv", index=False
    )
    external = pd.concat([training[:3], make_feature_table(UNSAFE_CLASSES, 2)])
    external.drop(columns="patient").to_csv(directory / "=site $2$ {é}.csv", index=False)
    return covidjax.evaluate(
        directory / "test_#1.csv",
        model=[directory / name for name in UNSAFE_MODEL_NAMES],
        external=directory / "=site $2$ {é}.csv",
        by=UNSAFE_COLUMN,
    )
