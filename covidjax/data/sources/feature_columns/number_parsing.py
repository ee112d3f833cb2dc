"""Parsing of text cells as numbers, with either decimal separator, and as booleans."""

import contextlib
import re

import numpy as np
import pandas as pd

BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "yes", "t", "y", "wahr", "vrai", "verdadero", "vero", "1"), 1.0),
    **dict.fromkeys(("false", "no", "f", "n", "falsch", "faux", "falso", "0"), 0.0),
}
MISSING_VALUE_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "none")
LEADING_GROUP = r"[-+]?[1-9]\d{0,2}"
# By decimal separator: the thousands separators that go with it.
THOUSANDS_SEPARATORS = {".": "[,' \xa0\u202f]", ",": "[.' \xa0\u202f]"}
GROUPED_NUMBERS = {
    decimal: rf"{LEADING_GROUP}(?:{thousands}\d{{3}})+(?:[{decimal}]\d+)?"
    for decimal, thousands in THOUSANDS_SEPARATORS.items()
}
# By decimal separator: the numbers that have only one reading. "1,234" has two.
UNAMBIGUOUS_DECIMALS = {
    decimal: re.compile(
        rf"(?!{LEADING_GROUP}[.,]\d{{3}}$)([-+]?\d*|{LEADING_GROUP}({thousands}\d{{3}})+)"
        rf"[{decimal}]\d+([eE][-+]?\d+)?"
    )
    for decimal, thousands in THOUSANDS_SEPARATORS.items()
}
NUMBER_LIKE_PATTERN = r"[-+]?(?:\d{1,3}(?:[., ]\d{3})+(?:[.,]\d+)?|\d*[.,]?\d+ ?%?)"


def parse_columns(sheet: pd.DataFrame, delimiter: str | None = None) -> dict[str, np.ndarray]:
    """Parse each column as float64. Text becomes NaN, and an ambiguous number becomes infinity.

    Where no cell tells how to read "1,234", the file's ``delimiter`` does, if it is known.

    >>> parse_columns(pd.DataFrame({"a": ["1,250", "0,5"], "b": ["TRUE", "false"]}))
    {'a': array([1.25, 0.5 ]), 'b': array([1., 0.])}
    """
    separators = {name: _find_decimal_separators(cells.tolist()) for name, cells in sheet.items()}
    sheet_separators = set().union(*separators.values())
    return {
        str(name): _parse_column(cells, separators[name], sheet_separators, delimiter)
        for name, cells in sheet.items()
    }


def is_text_column(cells: pd.Series, numbers: np.ndarray) -> bool:
    """Return whether most of the ``cells`` that have a value could not be parsed as ``numbers``."""
    is_unparsed = np.isnan(numbers)
    if not is_unparsed.any():
        return not numbers.any() and cells.str.lower().eq("f").all()  # "female", not "false"
    text_count = (~cells[is_unparsed].str.lower().isin(MISSING_VALUE_WORDS)).sum()
    return text_count >= (~is_unparsed).sum()


def _find_decimal_separators(cells: list[str]) -> set[str]:
    """Return the separators that some cell proves to be decimal separators."""
    return {
        separator
        for separator, pattern in UNAMBIGUOUS_DECIMALS.items()
        if any(pattern.fullmatch(cell) for cell in cells if separator in cell)
    }


def _parse_column(
    cells: pd.Series, column_separators: set[str], sheet_separators: set[str], delimiter: str | None
) -> np.ndarray:
    """Parse ``cells``, given the decimal separators that the column and its sheet prove."""
    separators = column_separators or sheet_separators
    if separators == {","} and not column_separators:
        # "1.234" may be grouped, or be pasted from a program that writes decimal points.
        return _convert_cells(cells, cells.str.replace(".", "?").str.replace(",", "."))
    if "," not in column_separators:
        with contextlib.suppress(ValueError):
            return cells.to_numpy(object).astype(np.float64)
    if not column_separators and delimiter == ";":  # Excel's delimiter where decimals have commas
        separators = separators | {","}
    elif not separators and delimiter != "," and cells.str.count(",").eq(1).all():
        separators = {","}  # a fixed count of decimals; grouped counts below 1,000 have no comma
    if len(separators) != 1 or (separators == {","} and not cells.str.contains(",").any()):
        return _convert_cells(cells, cells)
    [decimal] = separators
    is_grouped = cells.str.fullmatch(GROUPED_NUMBERS[decimal])
    ungrouped = cells[is_grouped].str.replace(THOUSANDS_SEPARATORS[decimal], "", regex=True)
    return _convert_cells(cells, cells.mask(is_grouped, ungrouped).str.replace(decimal, "."))


def _convert_cells(cells: pd.Series, texts: pd.Series) -> np.ndarray:
    """Convert ``texts``, which are the ``cells`` with decimal points and without grouping."""
    try:
        return texts.to_numpy(object).astype(np.float64)
    except ValueError:
        words = cells.str.lower()
    if words.isin([*BOOLEAN_WORDS, *MISSING_VALUE_WORDS]).all():
        return words.map(BOOLEAN_WORDS).to_numpy(np.float64, na_value=np.nan)
    numbers = pd.to_numeric(texts, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return np.where(np.isnan(numbers) & cells.str.fullmatch(NUMBER_LIKE_PATTERN), np.inf, numbers)
