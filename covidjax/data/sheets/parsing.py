"""Parsing of a sheet's text into cells: its separator, and its header if it has one."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from covidjax.data.labels import normalize_column_name
from covidjax.data.sheets import decoding
from covidjax.errors import InputError
from covidjax.imaging.scan import IMAGE_SUFFIXES

MAX_TITLE_LINES = 50
SAMPLE_LINE_COUNT = 200
SEPARATORS = "\t;,|"  # in order of preference, as cells may contain decimal commas and findings
NameSets = Sequence[Collection[str]]
Records = dict[int, list[str]]  # line number -> cells


class _Layout(NamedTuple):
    """The separator, and the index of the first line after any title."""

    line_index: int
    separator: str
    has_header: bool = True


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def parse_sheet(path: Path, known_names: NameSets, min_column_count: int) -> pd.DataFrame:
    """Return the nonempty rows as text, indexed by line number.

    Args:
        path: A delimited text file or an Excel workbook.
        known_names: For each kind of column that identifies a header, its normalized names.
        min_column_count: The highest column number that the user refers to, or 0.

    Returns:
        A table with the header's names or, if there is no header, the column names "1", "2", ...
        Its ``attrs["delimiter"]`` is a text file's separator, which tells how to read "1,234".
    """
    try:
        is_workbook = decoding.is_workbook(path)
        text = _select_worksheet(path, known_names) if is_workbook else decoding.read_text(path)
        lines = _sample_lines(text)
        if not any(char.isalnum() for line in lines for char in line):
            raise InputError(f"{path} is empty. It needs a header row, and one row per sample.")
        layout = _find_header(lines, known_names, "," if is_workbook else ",;\t|")
        if layout is None:
            separator = "," if is_workbook else _infer_separator(lines, min_column_count)
            layout = _infer_layout(lines, separator)
        records = _split_records(text, layout)
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}). Check its quotes.") from error
    if layout.has_header:
        header = records.pop(min(records))
    else:
        if layout.separator == " ":
            records = _join_split_cells(records, min_column_count)
        header = [str(index + 1) for index in range(max(map(len, records.values())))]
    if not records:
        raise InputError(f"{path} has a header but no rows. Add one row per sample.")
    column_count = len(header)
    for line_number, cells in records.items():
        if any(cells[column_count:]):
            raise InputError(
                f"Row {line_number} of {path} has more cells than the header. "
                f"Put quotes around values that contain {layout.separator!r}."
            )
    rows = [(cells + [""] * column_count)[:column_count] for cells in records.values()]
    table = pd.DataFrame(rows, index=list(records), columns=header, dtype=str)
    table.attrs["delimiter"] = None if is_workbook else layout.separator
    return table


def _sample_lines(text: str) -> list[str]:
    return text.split("\n", SAMPLE_LINE_COUNT)[:SAMPLE_LINE_COUNT]


def _split_line(line: str, separator: str) -> list[str]:
    reader = csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _split_records(text: str, layout: _Layout) -> Records:
    lines = itertools.islice(io.StringIO(text), layout.line_index, None)
    body = (line.replace("\t", " ").strip() for line in lines) if layout.separator == " " else lines
    reader = csv.reader(body, delimiter=layout.separator, skipinitialspace=True, strict=True)
    records = enumerate(([cell.strip() for cell in row] for row in reader), layout.line_index + 1)
    return {line_number: cells for line_number, cells in records if any(cells)}


def _select_worksheet(path: Path, known_names: NameSets) -> str:
    """Return the only worksheet that has a known header or, if none has, the only worksheet."""
    texts = decoding.read_worksheets(path)
    titles = [t for t, text in texts.items() if _find_header(_sample_lines(text), known_names, ",")]
    titles = titles or list(texts)
    if len(titles) > 1:
        raise InputError(
            f"In {path}, the worksheets {', '.join(titles)} each list samples. Keep one."
        )
    return texts[titles[0]] if titles else ""


def _find_header(lines: list[str], known_names: NameSets, separators: str) -> _Layout | None:
    """Return the first line and separator that give the most kinds of known column names."""

    def score_layout(layout: _Layout) -> tuple[int, bool]:
        cells = _split_line(lines[layout.line_index], layout.separator)
        names = set() if any(map(is_image_name, cells)) else set(map(normalize_column_name, cells))
        return sum(not names.isdisjoint(name_set) for name_set in known_names), len(names) > 1

    indices = range(min(len(lines), MAX_TITLE_LINES))
    best = max(itertools.starmap(_Layout, itertools.product(indices, separators)), key=score_layout)
    return best if score_layout(best)[0] else None


def _infer_separator(lines: list[str], min_column_count: int) -> str:
    """Return the first separator that divides most lines, or else a space."""
    lines = [line.strip(" ") for line in lines if line.strip()]
    for separator in SEPARATORS:
        rows = [_split_line(line, separator) for line in lines]
        # In "a.png Edema|Mass", the bar separates findings.
        rows = [cells for cells in rows if not any(map(is_image_name, cells[0].split()[:-1]))]
        if sum(len(cells) > 1 for cells in rows) > len(lines) / 2:
            return separator
    is_file_list = min_column_count < 2 and all(map(is_image_name, lines[1:]))
    return "," if is_file_list else " "


def _infer_layout(lines: list[str], separator: str) -> _Layout:
    """Skip any title, and take the next line as a header unless it resembles the rows below it."""
    rows = {index: _split_line(line, separator) for index, line in enumerate(lines)}
    rows = {index: cells for index, cells in rows.items() if any(cells)}
    is_single_column = all(sum(map(bool, cells)) < 2 for cells in rows.values())
    first_index = next(
        index
        for index, cells in rows.items()
        if is_single_column or sum(map(bool, cells)) > 1 or any(map(is_image_name, cells))
    )
    first_row, *other_rows = (cells for index, cells in rows.items() if index >= first_index)

    def mask_digits(cell: str) -> str:
        return re.sub(r"\d+", "0", cell)

    columns = itertools.zip_longest(*other_rows, fillvalue="")
    is_repeated = any(
        cell and mask_digits(cell) in map(mask_digits, column)
        for cell, column in zip(first_row, columns, strict=False)
    )
    return _Layout(first_index, separator, not (is_repeated or any(map(is_image_name, first_row))))


def _join_split_cells(records: Records, min_column_count: int) -> Records:
    """Rejoin the cells of a space-separated list that contain unquoted spaces.

    The file name aligns the rows. Extra words before it belong to the first cell, as in COVIDx's
    ``COVID 1 COVID(1).png``. Extra words at the end belong to the last cell if its first word
    determines them, as in ``No Finding``; otherwise they are optional columns.
    """
    name_indices = {
        line_number: next((i for i, cell in enumerate(cells) if is_image_name(cell)), None)
        for line_number, cells in records.items()
    }
    first_index = min((index for index in name_indices.values() if index is not None), default=0)
    aligned = {}
    for line_number, cells in records.items():
        word_count = 1 + (name_indices[line_number] or first_index) - first_index
        aligned[line_number] = [" ".join(cells[:word_count]), *cells[word_count:]]
    last_index = max(min(map(len, aligned.values())), min_column_count) - 1
    endings = {tuple(cells[last_index:]) for cells in aligned.values()}
    first_word_counts = collections.Counter(ending[:1] for ending in endings)
    if last_index <= first_index or max(first_word_counts.values()) > 1:
        return aligned
    return {n: [*cells[:last_index], " ".join(cells[last_index:])] for n, cells in aligned.items()}
