"""Attribution of files without a readable header to the CT series that they may be part of."""

import collections
import os
import re
from pathlib import PurePosixPath

import pandas as pd

from covidjax.data.exports.case import Case
from covidjax.errors import format_list
from covidjax.imaging.scan import DICOM_SUFFIXES


def attach_unreadable_files(cases: list[Case], headers: pd.DataFrame) -> list[Case]:
    """Add each unreadable file, and an error, to every series of its directory that may own it.

    Any other unreadable file remains a case, which validation reports. ``headers`` has a row of
    metadata for each file index.
    """
    headers = headers[headers["is_discovered"] & (headers["skip_reason"] == "")]
    locations = headers.groupby(["line_number", "directory"]).ngroup().to_dict()
    unreadable = collections.defaultdict(list)  # location -> file indices
    for index in headers.index[headers["is_unreadable"]]:
        unreadable[locations[index]].append(index)
    # A slice that is the only readable file of its directory may be all that is left of a series.
    readable = headers[~headers["is_unreadable"]]
    sole_files = readable.drop_duplicates(["line_number", "directory"], keep=False)
    sole_slices = set(sole_files.index[sole_files["is_slice"] & (sole_files["frame_index"] < 0)])

    attached: set[int] = set()

    def attach_files(case: Case) -> Case:
        members = case.series_files or tuple({case.file_index} & sole_slices)
        candidates = [i for key in sorted({locations[i] for i in members}) for i in unreadable[key]]
        if not candidates:
            return case
        missing = _match_series(headers.loc[list(members)], headers.loc[candidates])
        if not missing:
            return case
        attached.update(missing)
        names = [PurePosixPath(path).name for path in headers["path"][missing]]
        error = (
            f"{len(missing)} of {len(members) + len(missing)} files of the series cannot be read "
            f"({format_list(names, 3)}); export it again"
        )
        return Case(case.file_index, (*members, *missing), error=error)

    cases = list(map(attach_files, cases))
    return [case for case in cases if case.file_index not in attached]


def _match_series(slices: pd.DataFrame, candidates: pd.DataFrame) -> list[int]:
    """Return the ``candidates`` with the series UID of ``slices``, or else a similar name."""
    stems = list(map(_get_stem, slices["path"]))
    if len(stems) == 1:
        stems = [re.sub(r"\d+\D*$", "", stems[0])]
    prefix = os.path.commonprefix(stems).rstrip("0123456789abcdef")  # noqa: RUF071  # not paths
    series_uids = slices["series"].unique()

    def is_match(path: str, series_uid: str) -> bool:
        if series_uid and len(series_uids) == 1:
            return series_uids[0].startswith(series_uid)  # the file may end within the UID
        return _get_stem(path).startswith(prefix)

    matches = list(map(is_match, candidates["path"], candidates["series"]))
    return candidates.index[matches].tolist()


def _get_stem(path: str) -> str:
    file = PurePosixPath(path.lower())
    return file.stem if file.suffix in DICOM_SUFFIXES else file.name
