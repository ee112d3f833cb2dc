"""Normalization of class names, and selection of the positive class."""

import pandas as pd
import pytest

from covidjax import InputError, load_dataset
from covidjax.data.labels import find_class_index, is_covid_name


@pytest.mark.parametrize(
    "name",
    ["COVID", "Covid-19", "CT_COVID", "covid19 positive", "SARS-CoV-2", "COVID+", "2019-nCoV"],
)
def test_is_covid_name_accepts_spelling_variants(name):
    assert is_covid_name(name)


@pytest.mark.parametrize(
    "name",
    ["non-COVID", "CT_NonCOVID", "noncovid", "NO_COVID", "not covid", "covid-negative", "COVID-",
     "COVID19_neg", "covid-free", "NONCOVID19", "No_findings", "normal", "nCOVID", "coronal", "1"],
)  # fmt: skip
def test_is_covid_name_rejects_negated_and_unrelated_names(name):
    assert not is_covid_name(name)


def test_find_class_index_requires_unambiguous_match():
    assert find_class_index(["COVID mild", "COVID severe"]) is None
    assert find_class_index(["COVID", "Pneumonia"], "pneumonia") == 1
    with pytest.raises(InputError, match="must be one of a, b; got 'c'"):
        find_class_index(["a", "b"], "c")


def test_label_matching_ignores_punctuation_except_signs(tmp_path):
    labels = ["COVID-19", "COVID-19", "covid_19", "Covid 19.", "PCR+", "PCR-"]
    columns = {"path": [f"{index}.png" for index in range(6)], "label": labels}
    pd.DataFrame(columns).to_csv(tmp_path / "list.csv", index=False)
    dataset = load_dataset(tmp_path / "list.csv")
    assert dataset.rows["label"].tolist() == ["COVID-19"] * 4 + ["PCR+", "PCR-"]
    assert dataset.label_indices(["pcr-", "pcr+", "covid19"]).tolist() == [2, 2, 2, 2, 1, 0]
    assert find_class_index(dataset.classes, "covid 19") == 0
