"""The files and frames of one image or volume in an export."""

from typing import NamedTuple


class Case(NamedTuple):
    """One row of the scan index.

    Attributes:
        file_index: The index of the file that represents it.
        series_files: The indices of a series' files, from head to feet; empty for a single file.
        frames: The indices of its frames, if it is only part of a multi-frame file.
        error: Why it must not be used, or "".
    """

    file_index: int
    series_files: tuple[int, ...] = ()
    frames: tuple[int, ...] = ()
    error: str = ""
