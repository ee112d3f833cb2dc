"""Records of what was left out of a dataset, and their summary for ``Dataset.notes``."""

import collections
from collections.abc import Iterable
from typing import Literal, NamedTuple

from covidjax.errors import format_list

OTHER_BODY_PART_REASON = "an image of another body part"
PLURALS = {"file": "files", "frame": "frames", "directory": "directories"}


class Exclusion(NamedTuple):
    """One item that is not a scan. ``reason`` completes the sentence "It is ..."."""

    path: str
    reason: str
    unit: Literal["file", "frame", "directory"] = "file"


def summarize_exclusions(exclusions: Iterable[Exclusion]) -> list[str]:
    """Return one sentence per reason, with a count and the first few paths.

    >>> summarize_exclusions([Exclusion("b", "a localizer"), Exclusion("a", "a localizer")])
    ['Left out 2 files, as a localizer: a, b.']
    """
    groups = collections.defaultdict(list)
    for path, reason, unit in exclusions:
        groups[reason, unit].append(path)
    return [
        f"Left out {len(paths)} {unit if len(paths) == 1 else PLURALS[unit]}, as {reason}: "
        f"{format_list(sorted(set(paths)), 3)}."
        for (reason, unit), paths in sorted(groups.items())
    ]
