"""Aggregation of the predictions for the scans of one study."""

import numpy as np
import pandas as pd

from covidjax.data.dataset import Dataset
from covidjax.errors import InputError


def aggregate_study_predictions(table: pd.DataFrame, data: Dataset) -> pd.DataFrame:
    """Merge a ``table`` with one row per scan of ``data`` into one row per study.

    Probabilities are averaged within a modality. Between modalities, the more confident one is
    used, as in MDA-BN. A scan that is unreadable or has no study keeps its own row.
    """
    metadata = data.rows.reindex(columns=["patient", "study", "modality"], fill_value="")
    if (metadata["study"] == "").all():
        raise InputError("`per='study'` needs DICOM files, or a manifest with a 'study' column.")
    # Pseudonyms of DICOM study UIDs are globally unique. Other study ids may restart per patient.
    is_globally_unique = metadata["study"].str.fullmatch("(study-[0-9a-f]+)?")
    if ambiguous_count := (~is_globally_unique & (metadata["patient"] == "")).sum():
        raise InputError(
            f"{ambiguous_count} scans have a study but no patient, and patients may share a study "
            "number. For `per='study'`, give each study its 'patient'."
        )
    is_separate = (metadata["study"] == "") | (table["error"] != "")
    separate_ids = pd.Series(np.where(is_separate, np.arange(len(metadata)), -1))
    studies = table.groupby([metadata["patient"], metadata["study"], separate_ids], sort=False)
    probability_columns = table.filter(regex="^p_").columns
    records = []
    for (_, study, _), scans in studies:
        means = scans[probability_columns].groupby(metadata["modality"]).mean()
        most_confident = means.iloc[means.to_numpy().max(axis=1).argmax()]
        records.append(
            {"path": "; ".join(scans["path"]), "study": study}
            | most_confident.to_dict()
            | {"unfamiliar": scans["unfamiliar"].max(), "error": scans["error"].iloc[0]}
        )
    return pd.DataFrame(records).astype({"unfamiliar": "boolean"})
