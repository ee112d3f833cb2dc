"""The cases among an export's DICOM files: finished frontal radiographs and axial volumes."""

import collections
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pandas as pd

from covidjax.data.exports.case import Case
from covidjax.data.exports.dicom_metadata import read_dicom_metadata
from covidjax.data.exports.dicom_series import Volume, group_volumes
from covidjax.data.exports.exclusions import OTHER_BODY_PART_REASON, Exclusion
from covidjax.data.exports.unreadable_files import attach_unreadable_files
from covidjax.errors import format_list

STUDY_KEY_COLUMNS = ["label_group", "patient_id", "issuer", "study"]


class Selection(NamedTuple):
    """The result of ``select_cases``.

    Attributes:
        cases: The cases, in no particular order.
        headers: The metadata of each file, by file index.
        exclusions: What was left out.
        notes: Sentences that count what was inferred.
    """

    cases: list[Case]
    headers: pd.DataFrame
    exclusions: list[Exclusion]
    notes: list[str]


def select_cases(files: pd.DataFrame, root: Path, labelled: bool) -> Selection:
    """Read the headers of ``files``, leave out what is not a case, and group the CT slices.

    Args:
        files: By file index, the ``path``; ``is_discovered``, which is false for a file that the
            user listed; and ``line_number`` and ``label_group``, which are equal within a volume.
        root: The directory that relative paths are resolved against.
        labelled: If false, a listed file that is not a case is returned with an error.
    """
    files = files.assign(directory=[str(PurePosixPath(path).parent) for path in files["path"]])
    records = read_dicom_metadata([root / path for path in files["path"]])
    records["file_index"] = files.index[records["file_index"]]
    records = records.join(files, on="file_index")
    _skip_superseded_images(records)
    volumes = _group_slices(records)

    included = records[records["skip_reason"] == ""]
    others = included.drop([index for volume in volumes for index in volume.indices])
    is_frame = others["frame_index"] >= 0
    stacks = [Volume(frames.index, "") for _, frames in others[is_frame].groupby("file_index")]
    record_counts = records["file_index"].value_counts()
    cases = [
        _make_volume_case(records.loc[indices], record_counts, error)
        for indices, error in volumes + stacks
    ]
    cases += map(Case, others["file_index"][~is_frame])
    headers = records.drop_duplicates("file_index").set_index("file_index")
    cases = attach_unreadable_files(cases, headers)
    notes = _describe_inferences(included, volumes, cases)

    skipped = records.drop(included.index)
    is_whole_file = ~skipped["file_index"].isin(included["file_index"])
    exclusions = [
        Exclusion(path, reason, "frame")
        for path, reason in skipped[~is_whole_file][["path", "skip_reason"]].to_numpy()
    ]
    skipped_files = skipped[is_whole_file].drop_duplicates("file_index")
    columns = ["file_index", "path", "skip_reason", "is_discovered"]
    for file_index, path, reason, is_discovered in skipped_files[columns].to_numpy():
        if is_discovered or labelled:
            exclusions.append(Exclusion(path, reason))
        else:
            cases.append(Case(file_index, error=f"it is {reason}"))
    return Selection(cases, headers, exclusions, notes)


def _group_slices(records: pd.DataFrame) -> list[Volume]:
    """Return the volumes, and set the ``skip_reason`` of the slices that only accompany them."""
    is_groupable = records["is_slice"] & (records["is_discovered"] | (records["frame_index"] >= 0))
    is_groupable &= records["skip_reason"] == ""
    if not is_groupable.any():
        return []
    volumes, skip_reasons = group_volumes(records[is_groupable])
    records.loc[skip_reasons.index, "skip_reason"] = skip_reasons
    indices = [index for volume in volumes for index in volume.indices]
    is_in_volume = records.index.to_series().isin(indices)
    has_volume = _has_match_in_study(records, is_in_volume, STUDY_KEY_COLUMNS)
    has_volume |= records["file_index"].isin(records["file_index"][indices])
    is_single = is_groupable & ~is_in_volume
    _set_skip_reason(records, is_single & has_volume, "a single slice in a study with a volume")
    return volumes


def _set_skip_reason(records: pd.DataFrame, selection: pd.Series, reason: str) -> None:
    records.loc[selection & (records["skip_reason"] == ""), "skip_reason"] = reason


def _has_match_in_study(records: pd.DataFrame, is_match: pd.Series, keys: list[str]) -> pd.Series:
    """Return whether each record shares its ``keys`` and a known study with one that matches."""
    is_match = is_match & (records["study"] != "")
    return is_match.groupby([records[key] for key in keys]).transform("any")


def _skip_superseded_images(records: pd.DataFrame) -> None:
    """Skip raw, secondary and abdominal images, but only in a study that has a better one."""
    is_finished = (records["skip_reason"] == "") & ~records["is_raw"] & ~records["is_unreadable"]
    keys = [*STUDY_KEY_COLUMNS, "modality"]
    is_primary = is_finished & ~records["is_secondary"]
    has_primary = _has_match_in_study(records, is_primary, keys) | (
        (records["modality"] == "") & _has_match_in_study(records, is_primary, STUDY_KEY_COLUMNS)
    )
    is_superseded = records["is_secondary"] & records["is_discovered"] & has_primary
    _set_skip_reason(records, is_superseded, "a secondary capture or a reprocessed copy")
    has_twin = records["is_raw"] & _has_match_in_study(records, is_finished, keys)
    _set_skip_reason(records, has_twin, "the raw version of a finished image")
    is_abdominal = records["may_extend_to_chest"]
    has_chest = _has_match_in_study(records, is_primary & ~is_abdominal, keys)
    _set_skip_reason(records, is_abdominal & has_chest, OTHER_BODY_PART_REASON)


def _make_volume_case(slices: pd.DataFrame, record_counts: pd.Series, error: str) -> Case:
    file_indices = slices["file_index"].tolist()
    if slices["frame_index"].iloc[0] < 0:
        return Case(min(file_indices), series_files=tuple(file_indices), error=error)
    is_whole_file = len(slices) == record_counts[file_indices[0]]
    frames = () if is_whole_file else tuple(sorted(slices["frame_index"].tolist()))
    return Case(file_indices[0], frames=frames, error=error)


def _describe_inferences(
    records: pd.DataFrame, volumes: list[Volume], cases: list[Case]
) -> list[str]:
    stack_counts = collections.Counter(case.file_index for case in cases if case.frames)
    split_files = [index for index, count in stack_counts.items() if count > 1]
    files = records.drop_duplicates("file_index").set_index("file_index")
    first_slices = [
        volume.indices[0] for volume in volumes if records["series"][volume.indices].nunique() > 1
    ]
    abdominal_files = files[files["may_extend_to_chest"]].drop_duplicates("series")
    inferences = {
        "Series tagged as abdominal are used, as their study names the chest": abdominal_files[
            "path"
        ],
        "Raw images are used, as their study has no finished one": files["path"][files["is_raw"]],
        "Multi-frame files are split into several volumes": files["path"][split_files],
        "Volumes are assembled from slices with different series UIDs": records["directory"][
            first_slices
        ],
    }
    return [
        f"{text} ({len(paths)}): {format_list(paths, 3)}."
        for text, paths in inferences.items()
        if len(paths)
    ]
