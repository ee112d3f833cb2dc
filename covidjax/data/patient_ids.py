"""Patient ids from DICOM headers, which are pseudonymized, and from file names."""

import dataclasses
import hmac
import re
import secrets
from pathlib import PurePosixPath

import pandas as pd

from covidjax.data.dataset import Dataset, ScanDataset, label_connected_components
from covidjax.data.labels import normalize_text
from covidjax.data.sources.manifest_validation import canonicalize_values, validate_manifest
from covidjax.errors import InputError, format_list
from covidjax.storage.cache import PSEUDONYM_NAMESPACE, CacheStore

PLACEHOLDER_ID_PATTERN = (
    r"ANON[A-Z]*|UNKNOWN|NONE|NULL|N/?A|REMOVED|DE-?IDENTIFIED|PATIENT(.?ID)?|[0X\W_]*"
)
KNOWN_ID_PREFIX = "known/"
LEADING_ZEROS_PATTERN = re.compile(r"(?<![\d.])0+(?=\d)")


def pseudonymize_ids(ids: pd.Series, prefix: str) -> pd.Series:
    """Replace each nonempty id by ``prefix`` and an HMAC under this user's secret key.

    An unkeyed hash of a short id could be reversed by brute force.
    """
    with CacheStore(PSEUDONYM_NAMESPACE) as store:
        secret = store.get_values(["secret"]).get("secret") or secrets.token_bytes(32)
        store.put_values({"secret": secret})

    def make_pseudonym(text: str) -> str:
        return f"{prefix}-{hmac.digest(secret, text.encode(), 'sha256').hex()[:12]}" if text else ""

    return ids.map(make_pseudonym)


def derive_patients_from_headers(patient_ids: pd.Series, study_ids: pd.Series) -> pd.Series:
    """Return pseudonyms of the patient ids, or of the study ids where those are uninformative.

    Anonymizers often replace every patient id by a placeholder or by one constant.
    """
    is_uninformative = patient_ids.str.fullmatch(PLACEHOLDER_ID_PATTERN).astype(bool)
    if patient_ids[~is_uninformative].nunique() == 1 and study_ids[~is_uninformative].nunique() > 1:
        is_uninformative[:] = True
    patients = pseudonymize_ids(patient_ids, "patient")
    return patients.where(~is_uninformative, pseudonymize_ids(study_ids, "study"))


def merge_patient_ids(header_ids: pd.Series, directory_ids: pd.Series) -> pd.Series:
    """Give rows that are linked by either id one patient id, the first of their group."""
    primary_ids = header_ids.where(header_ids != "", directory_ids)
    linked_ids = directory_ids.where(directory_ids != "", primary_ids)
    nodes, unique_ids = pd.factorize(pd.concat([primary_ids, linked_ids]))
    components = label_connected_components(nodes.reshape(2, -1), len(unique_ids))
    return primary_ids.groupby(components[nodes[: len(primary_ids)]]).transform("first")


def extract_patients_from_paths(paths: pd.Series, pattern: str) -> pd.Series:
    """Return the first group of ``pattern``, or else its whole match; "" where it does not match.

    The file name is searched first, then the whole path.
    """
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"`patient_from` must be a regular expression, got {pattern}: {error}."
        ) from None

    def extract_patient(path: str) -> str:
        match = expression.search(PurePosixPath(path).name) or expression.search(path)
        return (match[min(expression.groups, 1)] or "") if match else ""

    patient_ids = paths.map(extract_patient)
    if (patient_ids == "").all():
        raise InputError(
            f"`patient_from` is {pattern}, which matches no name, such as "
            f"{format_list(paths, 3)}. Correct the pattern."
        )
    return patient_ids


def assign_patients(data: Dataset, pattern: str) -> Dataset:
    """Take patient ids from the paths that match ``pattern``, without splitting a known patient."""
    paths = data.rows["path"]
    matched_ids = canonicalize_values(extract_patients_from_paths(paths, pattern))
    is_matched = matched_ids != ""
    known_ids = data.rows.get("patient", pd.Series("", paths.index))
    if isinstance(data, ScanDataset) and data.line_numbers is None:
        # A subdirectory is only presumed to be a patient, and the pattern says otherwise.
        directories = (PurePosixPath(path).parts[:-1] for path in paths)
        is_presumed = [name in names for name, names in zip(known_ids, directories, strict=True)]
        known_ids = known_ids.mask(is_matched & pd.Series(is_presumed, paths.index), "")
    # The prefix keeps the known patient "7" apart from an unrelated "7" in a file name.
    prefixed_ids = (KNOWN_ID_PREFIX + known_ids).where(known_ids != "", "")
    patient_ids = merge_patient_ids(matched_ids, prefixed_ids).str.removeprefix(KNOWN_ID_PREFIX)
    rows = validate_manifest(data.rows.assign(patient=patient_ids), data.root)

    notes = [*data.notes, *list_patient_id_notes(rows)]
    if not is_matched.all():
        notes.append(
            f"`patient_from` matches no patient in {(~is_matched).sum()} of {len(paths)} paths: "
            f"{format_list(paths[~is_matched], 3)}."
        )
    for ids, description in [(matched_ids, "ids from `patient_from`"), (known_ids, "known ids")]:
        id_counts = ids[ids != ""].groupby(rows["patient"]).nunique()
        if merged_count := (id_counts > 1).sum():
            notes.append(
                f"{merged_count} patients each combine several {description}, "
                "so that no patient is split."
            )
    return dataclasses.replace(data, rows=rows, notes=tuple(dict.fromkeys(notes)))


def list_patient_id_notes(rows: pd.DataFrame) -> list[str]:
    """Point out patient ids that differ only in leading zeros, which spreadsheets remove."""
    spellings: dict[str, list[str]] = {}
    for patient_id in sorted(set(rows.get("patient", ()))):
        key = LEADING_ZEROS_PATTERN.sub("", normalize_text(patient_id))
        spellings.setdefault(key, []).append(patient_id)
    examples = [" and ".join(map(repr, ids)) for ids in spellings.values() if len(ids) > 1]
    if not examples:
        return []
    return [
        f"Patient ids that differ only in leading zeros count as different patients, in "
        f"{len(examples)} of {len(spellings)} cases: {format_list(examples, 3, '; ')}. If they are "
        "the same patients, spell them alike, or they can be in both training and test data."
    ]
