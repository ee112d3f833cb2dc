"""The data file of a format whose header is a separate file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from covidjax.imaging.readers.stack import DecodeError
from covidjax.imaging.scan import ANALYZE_SUFFIXES, ITK_SUFFIXES, NRRD_SUFFIXES, has_suffix

MAX_HEADER_BYTES = 1_000_000


def list_content_files(files: Iterable[Path]) -> list[Path]:
    """Return ``files``, each followed by any others that determine its pixels."""
    return [path for file in files for path in (file, *find_data_files(file))]


def find_data_files(header_file: Path) -> list[Path]:
    """Return the files that an Analyze, NRRD or MetaImage header refers to; else an empty list.

    Raises:
        DecodeError: If the data file is missing, or is outside the header's directory.
    """
    if has_suffix(header_file, ANALYZE_SUFFIXES):
        suffixes = (".IMG", ".MAT") if header_file.suffix.isupper() else (".img", ".mat")
        data_file, affine_file = map(header_file.with_suffix, suffixes)  # SPM writes the second
        return [_check_exists(data_file), *filter(Path.is_file, [affine_file])]
    if not has_suffix(header_file, ITK_SUFFIXES):
        return []
    data_files = []
    for name in _read_data_file_names(header_file):
        if re.match(r"LIST\b|.*%\d*d", name):
            raise DecodeError("it has one data file per slice; save it with a single data file")
        if Path(name).anchor or ".." in Path(name).parts:
            raise DecodeError(
                "its data file is outside its directory; move that file beside the header, and "
                "correct the header"
            )
        data_files.append(_check_exists(header_file.parent / name))
    return data_files


def _read_data_file_names(header_file: Path) -> list[str]:
    """Read the header's field for the data file, which SimpleITK does not expose."""
    with header_file.open("rb") as file:
        prefix = file.read(MAX_HEADER_BYTES)
    if has_suffix(header_file, NRRD_SUFFIXES):
        header = re.split(rb"\n\r?\n", prefix, maxsplit=1)[0]
        names = re.findall(rb"(?i)[\r\n]data ?file: ([^\r\n]*)", header)
        is_complete = len(header) < MAX_HEADER_BYTES
    else:  # a MetaImage header ends with this field
        names = re.findall(rb"(?m)^[ \t]*ElementDataFile\s*[=:](.*)", prefix)[:1]
        is_complete = bool(names)
        names = [name for name in names if name.strip() not in (b"LOCAL", b"Local", b"local")]
    if not is_complete:
        raise DecodeError("its header is corrupt or truncated")
    return [os.fsdecode(name.strip()) for name in names]


def _check_exists(data_file: Path) -> Path:
    if not data_file.is_file():
        raise DecodeError(f"its data file {data_file.name} is missing; copy it beside the header")
    return data_file
