"""An index of the files below a directory, for finding them from incomplete paths."""

import collections
import functools
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from covidjax.data.labels import normalize_class_name, parse_split
from covidjax.data.sheets.parsing import is_image_name
from covidjax.errors import InputError
from covidjax.imaging.scan import IMAGE_SUFFIXES

MAX_ENTRIES = 3_000_000
MAX_PARENT_LEVELS = 3
# A file in such a directory has the name of a scan, but is derived from it.
MASK_DIRECTORY_PATTERN = re.compile(
    r"(?i)(^|[/ _-]|lung)(mask|seg|segmentation|heat[ _-]?map)s?([ _-]?\d+)?/"
)
MASK_NAME_PATTERN = re.compile("(?i)mask|seg")
_SUFFIX_PATTERN = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})$")


class FileIndex:
    """Finds files and directories by path, ignoring case, Unicode form and a missing extension.

    Paths have forward slashes, and results are relative to ``root``. The tree is walked at most
    once, and only when a search needs it. A search for scans skips mask directories, and one
    with ``is_for_masks`` skips the scans.
    """

    def __init__(self, root: Path, is_for_masks: bool = False) -> None:
        self.root = root
        self._is_for_masks = is_for_masks
        self._list_directory = functools.cache(self._index_directory)
        self._get_suffix_table = functools.cache(self._index_suffixes)
        self._get_match_set = functools.cache(lambda path: frozenset(self.find_below(path)))

    def find_exact(self, path: str) -> Sequence[str]:
        """Return the matches of a path that is absolute or relative to the root."""
        directory, name = posixpath.split(path)
        if name in ("", ".", ".."):
            return [path] if name else []
        names = _look_up(self._list_directory(directory), name)
        if name in names:
            return [path]
        return [posixpath.join(directory, match) for match in names]

    def find_below(self, path: str) -> Sequence[str]:
        """Return the matches of a path that is relative to any subdirectory."""
        return _look_up(self._get_suffix_table(path.count("/") + 1), path)

    def find_in_parents(self, path: str) -> Sequence[str]:
        """Return the matches of a path that is relative to a parent of the root."""
        for level in range(1, MAX_PARENT_LEVELS + 1):
            prefix = "../" * level
            if matches := self.find_exact(prefix + path):
                detour = prefix + "/".join(self._real_root.parts[-level:]) + "/"
                return [match.removeprefix(detour) for match in matches]
        return []

    def find_without_prefix(self, path: str) -> Sequence[str]:
        """Return the matches of a path whose first directories were renamed, moved or omitted."""
        while "/" in path and not self._list_directory(posixpath.dirname(path)):
            path = path.partition("/")[2]
            if matches := self.find_exact(path):
                return matches
        return []

    def narrow_matches(self, path: str, hints: Iterable[str]) -> Sequence[str]:
        """Return the results of ``find_below`` that are in every directory named by ``hints``."""
        smallest, *others = sorted([self._get_match_set(path), *self.list_subtrees(hints)], key=len)
        return [match for match in smallest if all(match in other for other in others)]

    def list_subtrees(self, hints: Iterable[str]) -> list[set[str]]:
        """Return, for each of the ``hints`` that names directories, the entries below them."""
        keys = (parse_split(hint) or normalize_class_name(hint) for hint in hints if hint)
        return [self._subtrees[key] for key in keys if key in self._subtrees]

    @functools.cached_property
    def _real_root(self) -> Path:
        return self.root.resolve()

    @functools.cached_property
    def _entries(self) -> list[str]:
        """The visible files and directories. A directory with several links is listed once."""
        entries: list[str] = []
        visited = set(map(str, self._real_root.parents))
        for parent, subdirectories, files in os.walk(self.root, followlinks=True):
            real_parent = os.path.realpath(parent)
            if real_parent in visited:
                subdirectories.clear()
                continue
            visited.add(real_parent)
            subdirectories[:] = sorted(filter(_is_visible, subdirectories))
            prefix = Path(parent).relative_to(self.root).as_posix() + "/"
            is_mask_directory = bool(MASK_DIRECTORY_PATTERN.search(prefix))
            names = list(filter(_is_visible, files + subdirectories))
            if is_mask_directory != self._is_for_masks:
                names = [n for n in names if self._is_for_masks and MASK_NAME_PATTERN.search(n)]
            entries += [prefix.removeprefix("./") + name for name in names]
            if len(entries) > MAX_ENTRIES:
                raise InputError(
                    f"{self.root} has more than {MAX_ENTRIES:,} files, too many to search. "
                    "Give the directory of the scans as `image_directory`."
                )
        return entries

    @functools.cached_property
    def _subtrees(self) -> dict[str, set[str]]:
        """The entries below each directory name, and below each split that such a name contains."""

        @functools.cache
        def list_keys(name: str) -> set[str]:
            return {normalize_class_name(name), *list_split_words(name)}

        subtrees = collections.defaultdict(set)
        for entry in self._entries:
            for name in entry.split("/")[:-1]:
                for key in list_keys(name):
                    subtrees[key].add(entry)
        return subtrees

    def _index_directory(self, directory: str) -> dict[str, list[str]]:
        try:
            return _build_table(os.listdir(self.root / directory), 1)  # noqa: PTH208
        except (OSError, ValueError):  # missing, or not a valid name
            return {}

    def _index_suffixes(self, component_count: int) -> dict[str, list[str]]:
        table = _build_table(self._entries, component_count)
        for key, matches in table.items():
            if len(matches) > 1:  # an id names the file ID/ID.png rather than its directory
                table[key] = list(filter(is_image_name, matches)) or matches
        return table


def list_split_words(name: str) -> list[str]:
    """Return the splits that a file name mentions.

    >>> list_split_words("stage_2_train_labels.csv")
    ['train']
    """
    return [split for word in re.split(r"[\W_]+", name) if (split := parse_split(word))]


def _build_table(paths: Iterable[str], component_count: int) -> dict[str, list[str]]:
    """Key each path by its last components, with and without its image extension."""
    table = collections.defaultdict(list)
    for path in paths:
        key = "/".join(_normalize_path(path).split("/")[-component_count:])
        for variant in {key, _SUFFIX_PATTERN.sub("", key)}:
            table[variant].append(path)
    return table


def _look_up(table: dict[str, list[str]], path: str) -> Sequence[str]:
    return table.get(_normalize_path(path), ())


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
