"""Selection of the sheet that describes a directory."""

import contextlib
import re
from pathlib import Path

from covidjax.data.labels import normalize_text
from covidjax.data.read_options import ReadOptions
from covidjax.data.sheets.decoding import is_sheet
from covidjax.data.sources.manifest import read_sheet
from covidjax.errors import InputError, format_list

IMAGE_DIRECTORY_PATTERN = re.compile(r"(images?|imgs?|scans)([ _-]?\d+)?")
METADATA_STEMS = ("metadata", "labels")


def find_manifest(directory: Path) -> Path | None:
    """Return the file ``manifest.csv``, ``.tsv`` or ``.xlsx``, which may be compressed."""
    pattern = r"manifest\.(csv|tsv|xlsx)(\.\w+)?"
    files = _list_sheets(directory)
    return next((file for file in files if re.fullmatch(pattern, file.name.lower())), None)


def find_sheet(directory: Path, options: ReadOptions) -> Path | None:
    """Return the manifest or, if the subdirectories are not classes, the sheet of labels."""
    if manifest := find_manifest(directory):
        return manifest
    has_class_layout = _list_subdirectories(directory) and not has_image_directory(directory)
    if has_class_layout and not (options.columns or options.image_directory):
        return None
    files = _list_sheets(directory)
    candidates = [file for file in files if file.name.lower().partition(".")[0] in METADATA_STEMS]
    if len(candidates) != 1:
        ranks = {file: _rank_sheet(file, options) for file in candidates or files}
        candidates = [file for file, rank in ranks.items() if rank == max(1, *ranks.values())]
    if len(candidates) > 1:
        raise InputError(
            f"In {directory}, {format_list(file.name for file in candidates)} could each list the "
            "samples. Pass one of those files instead of the directory."
        )
    return candidates[0] if candidates else None


def has_image_directory(directory: Path) -> bool:
    """Return True if a subdirectory is named like ``images``."""
    return any(map(IMAGE_DIRECTORY_PATTERN.fullmatch, _list_subdirectories(directory)))


def _list_subdirectories(directory: Path) -> list[str]:
    return [normalize_text(entry.name) for entry in directory.glob("[!._]*") if entry.is_dir()]


def _list_sheets(directory: Path) -> list[Path]:
    """Return the sheets, without hidden files and Excel's lock files."""
    return sorted(file for file in directory.glob("[!.~]*") if is_sheet(file) and file.is_file())


def _rank_sheet(file: Path, options: ReadOptions) -> int:
    """Return 2 for a sheet with a label column, 1 for another table, and 0 for prose or a list."""
    with contextlib.suppress(InputError):
        sheet = read_sheet(file, columns=options.columns)
        if len(sheet.columns) > 1 and (".txt" not in file.name.lower() or "path" in sheet):
            return 1 + ("label" in sheet)
    return 0
