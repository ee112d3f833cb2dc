"""Resolution of a sheet's file names and ids to the files on disk."""

import collections
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from covidjax.data.sheets.file_index import FileIndex, list_split_words
from covidjax.data.sources.manifest import list_auxiliary_columns
from covidjax.errors import InputError, format_list

# If several files have a listed name, directories named like these cells select one.
HINT_COLUMNS = ["split", "label", "patient", "study", "source"]
ID_SUFFIX_PATTERN = re.compile(r"_(study|image)$")  # SIIM's ids have it, and its files do not
IN_SUBDIRECTORIES = "in subdirectories"
WITHOUT_PREFIX = "without their first directories"


class Match(NamedTuple):
    """The paths that a listed name may refer to, and how they were found, for the summary."""

    paths: Sequence[str] = ()
    method: str = ""


class PathResolver:
    """Finds the files that the sheet at ``sheet_path`` lists. Results are relative to ``root``."""

    def __init__(
        self, sheet_path: Path, image_directory: Path | None, is_for_masks: bool = False
    ) -> None:
        self.sheet_path = sheet_path
        self.image_directory = image_directory
        self.root = image_directory or sheet_path.parent.absolute()
        self._index = FileIndex(self.root, is_for_masks)
        self._sheet_index = FileIndex(sheet_path.parent.absolute())

    def find_matches(self, name: str) -> Match:
        """Return the result of the first method that finds ``name``, from strict to tolerant."""
        path = posixpath.normpath(name) if ".." not in name else name
        if paths := self._index.find_exact(path):
            if paths == [path]:
                return Match([name])
            return Match(paths, "by adding an extension or ignoring case")
        if paths := self._index.find_below(path):
            return Match(paths, IN_SUBDIRECTORIES)
        if not self.image_directory and (paths := self._index.find_in_parents(path)):
            return Match(paths, "relative to a parent directory")
        if paths := self._index.find_without_prefix(path):
            return Match(paths, WITHOUT_PREFIX)
        if self.image_directory and (paths := self._sheet_index.find_exact(path)):
            absolute_paths = [(self._sheet_index.root / path).as_posix() for path in paths]
            return Match(absolute_paths, "beside the sheet")
        stem = ID_SUFFIX_PATTERN.sub("", name)
        return self.find_matches(stem) if stem and stem != name else Match()

    def resolve_column(self, sheet: pd.DataFrame, column: str, notes: list[str]) -> list[str]:
        """Return each row's path. A file that is not found keeps its name, for validation."""
        names = sheet[column].str.replace("\\", "/").tolist()
        names, matches = self._match_rows(sheet, names)
        hints = sheet.filter(HINT_COLUMNS).to_numpy(object)
        # Where directories reuse names, a single match may be another scan than the missing one.
        has_reused_names = any(len(m.paths) > 1 and m.method == IN_SUBDIRECTORIES for m in matches)
        sheet_hints = [] if "split" in sheet else list_split_words(self.sheet_path.name)
        paths = []
        paths_by_method = collections.defaultdict(list)
        names_by_path: dict[str, str] = {}
        for line_number, name, match, row_hints in zip(
            sheet.index, names, matches, hints, strict=True
        ):
            if has_reused_names and self._is_contradicted(match, [*row_hints, *sheet_hints]):
                paths.append(name)
                continue
            paths.append(self._select_path(name, match, row_hints, line_number))
            first_name = names_by_path.setdefault(paths[-1], name)
            if match.method == WITHOUT_PREFIX and first_name != name:
                raise InputError(
                    f"In {self.sheet_path}, {first_name} and {name} would both be {paths[-1]}. "
                    "Give the directory that contains their directories as `image_directory`."
                )
            if match.method:
                paths_by_method[match.method].append(paths[-1])
        if self.image_directory and column == "path" and not any(m.paths for m in matches):
            raise InputError(
                f"`image_directory` is {self.root}, which has none of the files in "
                f"{self.sheet_path}, such as {format_list(names, 3)}. Correct it, or select the "
                "column of file names with `columns={'path': NAME}`."
            )
        for method, found_paths in paths_by_method.items():
            example = Path(found_paths[0])
            notes.append(
                f"{len(found_paths)} of {len(paths)} {column}s were found {method}, such as "
                f"{example.name if example.is_absolute() else example.as_posix()}."
            )
        return paths

    def _match_rows(self, sheet: pd.DataFrame, names: list[str]) -> tuple[list[str], list[Match]]:
        """Return the names, joined to a directory column if that finds files, and their matches."""
        for column in list_auxiliary_columns(sheet, "directory"):
            directories = sheet[column].str.replace("\\", "/").tolist()
            joined = [n and posixpath.join(d, n) for d, n in zip(directories, names, strict=True)]
            matches = self._match_names(joined)
            if any(match.paths for match in matches) and not self._are_complete(names, matches):
                return joined, matches
        return names, self._match_names(names)

    def _are_complete(self, names: list[str], joined_matches: list[Match]) -> bool:
        """Whether ``names`` exist as they are, unlike those that are joined to a directory."""
        is_inexact = all(match.method or not match.paths for match in joined_matches)
        return is_inexact and all(map(self._index.find_exact, names))

    def _match_names(self, names: list[str]) -> list[Match]:
        matches = {name: self.find_matches(name) if name else Match() for name in set(names)}
        return [matches[name] for name in names]

    def _is_contradicted(self, match: Match, hints: Sequence[str]) -> bool:
        """Whether a search found one file, and it is outside a directory that ``hints`` name."""
        if match.method != IN_SUBDIRECTORIES or len(match.paths) > 1:
            return False
        return any(match.paths[0] not in subtree for subtree in self._index.list_subtrees(hints))

    def _select_path(self, name: str, match: Match, hints: Sequence[str], line_number: int) -> str:
        """Return the only match, using the row's cells and the sheet's name to decide."""
        if len(match.paths) < 2:
            return match.paths[0] if match.paths else name
        if match.method == IN_SUBDIRECTORIES:
            for all_hints in (hints, [*hints, *list_split_words(self.sheet_path.name)]):
                if len(paths := self._index.narrow_matches(name, all_hints)) == 1:
                    return paths[0]
        raise InputError(
            f"In row {line_number} of {self.sheet_path}, {name!r} could be any of "
            f"{format_list(sorted(match.paths), 4)}. Select the directory with `image_directory` "
            "or `columns={'directory': NAME}`, or list complete paths with their extensions."
        )
