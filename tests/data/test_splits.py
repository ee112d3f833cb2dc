"""Train and test splits that a manifest defines."""

import numpy as np
import pandas as pd
import pytest
from dataset_files import load_csv_text

from covidjax import Dataset, InputError
from covidjax.data.splits import MAX_GROUPS_PER_CLASS, get_given_fold, make_folds


def test_patient_leakage_error_reports_row_numbers(tmp_path):
    text = "path,label,patient,split\n\na.png,x,7,train\nb.png,x,7,test\n"
    dataset = load_csv_text(tmp_path, text)
    with pytest.raises(InputError, match=r"7 \(row 3, 4\)"):
        get_given_fold(dataset)


def test_folds_of_many_patients_are_stratified_and_keep_patients_whole():
    patients = np.arange(3 * MAX_GROUPS_PER_CLASS).repeat(2)
    labels = np.where(patients % 600 == 0, "COVID", "normal")
    data = Dataset(pd.DataFrame({"label": labels, "patient": patients.astype(str)}))
    test_masks = np.array([fold.test for fold in make_folds(data, "patient", 5, seed=0)])
    assert (test_masks.sum(axis=0) == 1).all()
    assert (test_masks[:, ::2] == test_masks[:, 1::2]).all()
    assert (test_masks[:, labels == "COVID"].sum(axis=1) == 2).all()
    np.testing.assert_allclose(test_masks.mean(axis=1), 0.2, atol=0.005)
