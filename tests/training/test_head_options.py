"""Settings of a head that the user gives."""

import dataclasses

import numpy as np
import pytest

import covidjax
from covidjax.heads import HEADS
from covidjax.heads.options import parse_head_options


@pytest.mark.parametrize("head_name", HEADS)
def test_every_setting_parses_from_its_text(head_name):
    expected = dataclasses.asdict(HEADS[head_name].config)
    texts = {name: str(value).replace("'", "") for name, value in expected.items()}
    assert parse_head_options(head_name, texts) == expected


def test_options_reach_the_fitted_head(write_table):
    options = {"n_hidden": np.int64(7), "penalty": 2}
    model = covidjax.train(write_table(), head="rvfl", head_options=options)
    assert model.head_state.input_weights.shape == (7, 6)
    assert model.card["head_settings"]["penalty"] == 2


def test_fixed_setting_is_not_searched(write_table):
    options = {"n_enhancement": 9, "n_windows": 2, "penalty": [1, 10]}
    card = covidjax.train(write_table(), head="bls-paper", head_options=options).card
    assert card["head_settings"]["n_enhancement"] == 9
    assert card["search_score"] > 0.9
    assert card["search_grid"] == {"lambda1": [1e-3, 1.0]}


def test_each_compared_method_takes_the_settings_that_its_head_has(write_table):
    options = {"n_hidden": 7, "gamma": "0.1"}
    result = covidjax.evaluate(write_table(), ["fusion", "dcnet-e"], head_options=options, folds=2)
    settings = [m["settings"]["head_settings"] for m in result.metrics["methods"].values()]
    assert (settings[0]["gamma"], settings[1]["n_hidden"]) == (0.1, 7)
    assert "--head-option=n_hidden=7" in result.metrics["command"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": 5}, "no setting 'nodes'. Choose from: kind, n_hidden"),
        ({"n_hidden": "many"}, "n_hidden should be a valid integer"),
        ({"n_hidden": 2.5}, "n_hidden should be a valid integer"),
        ({"n_hidden": 0}, "n_hidden must be >= 1"),
        ({"n_hidden": 10**9}, "n_hidden must be <= 200000"),
        ({"penalty": "nan"}, "penalty must be finite"),
        (["n_hidden=5"], "must be a dictionary"),
    ],
)
def test_invalid_options_are_rejected(write_table, options, message):
    with pytest.raises(covidjax.InputError, match=message):
        covidjax.train(write_table(), head="rvfl", head_options=options)
