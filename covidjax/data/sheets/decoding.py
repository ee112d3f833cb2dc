"""The text of a sheet: decompression, character encodings and Excel workbooks."""

import bz2
import contextlib
import csv
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covidjax.errors import InputError, format_list

if TYPE_CHECKING:
    from openpyxl.cell import Cell

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
EXCEL_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_ROWS = 2_000_000
MAX_BYTES = 4_000_000_000


@contextlib.contextmanager
def _open_zip_member(path: Path) -> Iterator[Any]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if is_sheet(Path(name))]
        names = [name for name in names if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise InputError(
                f"{path} must contain one sheet, got {len(names)}: {format_list(names)}. "
                "Unpack it, and pass the sheet."
            )
        with archive.open(names[0]) as file:
            yield file


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def is_sheet(path: Path) -> bool:
    """Return True for the name of a workbook or of delimited text, such as ``a.csv.gz``."""
    name = path.stem if path.suffix.lower() in DECOMPRESSORS else path.name
    return is_workbook(path) or name.lower().endswith(TEXT_SUFFIXES)


def read_text(path: Path) -> str:
    """Return the decompressed and decoded text of a file, with normalized line endings."""
    import charset_normalizer

    open_file = DECOMPRESSORS.get(path.suffix.lower(), lambda path: path.open("rb"))
    try:
        with open_file(path) as file:
            file.seek(MAX_BYTES)  # measures compressed content in constant memory
            if file.read(1):
                raise InputError(
                    f"{path} has more bytes than the limit of {MAX_BYTES:,}. "
                    "Save a feature table as .npz instead."
                )
            file.seek(0)
            content = file.read()
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as e:
        raise InputError(f"Cannot read {path}: {e}. Check the file, or copy it again.") from e
    # Ids and punctuation make a sheet unlike prose, so the plausibility threshold is disabled.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=EXCEL_ENCODINGS, threshold=float("inf"), preemptive_behaviour=False
    )
    # Not best(), which reads a few Chinese labels in valid UTF-8 as Windows-1252.
    match = max(matches, key=lambda match: match.encoding == "utf_8", default=None)
    if match is None:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252. Save it as 'CSV UTF-8'.")
    text = str(match).replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_ROWS:
        raise InputError(f"{path} has more rows than the limit of {MAX_ROWS:,}. Use a subset.")
    return text


def read_worksheets(path: Path) -> dict[str, str]:
    """Return each nonempty worksheet as CSV text, by its title."""
    import openpyxl

    texts = {}
    try:
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with contextlib.closing(workbook):
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some writers store wrong dimensions
                stream = io.StringIO()
                records = (map(_format_cell, row) for row in sheet.rows)
                csv.writer(stream, lineterminator="\n").writerows(records)
                texts[sheet.title] = stream.getvalue()
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{path} is not a valid Excel file. Save it again as .xlsx or CSV."
        ) from error
    return {title: text for title, text in texts.items() if text.strip(',"\n')}


def _format_cell(cell: "Cell") -> str:
    """Return the text that Excel displays: a number with the format 000 keeps its leading zeros."""
    text = "" if cell.value is None else " ".join(str(cell.value).splitlines())
    is_padded = text.isdigit() and set(cell.number_format) == {"0"}
    return text.zfill(len(cell.number_format)) if is_padded else text
