"""File names for the images that are copied into the cache."""

import re
from pathlib import Path


def sanitize_stem(name: str | Path) -> str:
    """Return the stem of a file name, shortened and restricted to portable characters."""
    return re.sub(r"[^\w.%-]+", "_", Path(name).stem)[:100]
