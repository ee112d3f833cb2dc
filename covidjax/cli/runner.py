"""Process setup for commands: logging, error reporting and the compilation cache."""

import ast
import gc
import logging
import os
import re
import shlex
import sqlite3
import sys
from collections.abc import Callable

from covidjax.errors import InputError
from covidjax.runtime.progress import console

# The flag of each parameter that a library message may name in backticks.
FLAGS = {
    "by": "--by",
    "columns": "--column",
    "coordinator": "--coordinator",
    "epochs": "--epochs",
    "external": "--external",
    "features": "--features",
    "fold_column": "--fold-column",
    "folds": "--folds",
    "head": "--head",
    "head_options": "--head-option",
    "hosts": "--hosts",
    "image_directory": "--image-directory",
    "label_map": "--label-map",
    "method": "--method",
    "methods": "--method",
    "model": "--model",
    "patient_from": "--patient-from",
    "per": "--per",
    "pixel_range": "--pixel-range",
    "positive": "--positive",
    "rank": "--rank",
    "region": "--region",
    "repeats": "--repeats",
    "seed": "--seed",
    "sensitivity": "--sensitivity",
    "skip_unreadable": "--skip-unreadable",
    "split": "--split",
    "weights": "--weights",
    "where": "--where",
    "window": "--window",
}


def convert_parameters_to_flags(message: str) -> str:
    """Rewrite the Python parameters that a library message names as command-line flags.

    >>> convert_parameters_to_flags("Use `split='source'` or `skip_unreadable=True`, not `folds`.")
    'Use --split source or --skip-unreadable, not --folds.'
    >>> convert_parameters_to_flags("Pass `columns={'label': NAME}`; `a.png` is missing.")
    'Pass --column label=NAME; `a.png` is missing.'
    >>> convert_parameters_to_flags("`label_map={'No Finding': 'normal', 'todo': None}`")
    "--label-map 'No Finding=normal' --label-map todo="
    """

    def format_flag(match: re.Match[str]) -> str:
        flag, value = FLAGS[match[1]], match[2]
        if value in (None, "True"):
            return flag
        if value.startswith("{"):
            return " ".join(f"{flag} {shlex.quote(item)}" for item in _format_items(value))
        return flag + " " + value.strip("'")

    return re.sub(rf"`({'|'.join(FLAGS)})(?:=([^`]*))?`", format_flag, message)


def _format_items(source: str) -> list[str]:
    """Return KEY=VALUE for each item in the source of a dictionary, which may have placeholders."""

    def format_node(node: ast.expr | None) -> str:
        if isinstance(node, ast.List):
            return ",".join(map(format_node, node.elts))
        if isinstance(node, ast.Constant):
            return "" if node.value is None else str(node.value)
        return ast.unparse(node) if node else ""

    try:
        dictionary = ast.parse(source, mode="eval").body
    except SyntaxError:  # a value contains a backtick
        return [source]
    assert isinstance(dictionary, ast.Dict)
    items = zip(dictionary.keys, dictionary.values, strict=True)
    return [f"{format_node(key)}={format_node(value)}" for key, value in items]


class _ConsoleHandler(logging.Handler):
    """Prints log messages without markup, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        console.out(convert_parameters_to_flags(record.getMessage()), style=style, highlight=False)


def run_program(program: Callable[[], object]) -> None:
    """Run ``program``, and report invalid input as one message with exit status 1."""
    for name in ("covidjax", "experiments"):
        logger = logging.getLogger(name)
        logger.handlers = [_ConsoleHandler()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # read errors are reported anyway
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    gc.set_threshold(1_000_000)  # imports and tracing create many objects, and free few
    try:
        program()
    except (InputError, OSError) as error:
        sys.exit(f"Error: {convert_parameters_to_flags(str(error))}")
    except sqlite3.Error as error:
        sys.exit(f"Error: the cache failed ({error}). Set COVIDJAX_CACHE to a new directory.")
    finally:
        gc.freeze()  # skips the final garbage collection at exit


def configure_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache. Call this before JAX is imported."""
    from covidjax.storage.cache import QUOTA_FRACTIONS, get_cache_directory, get_size_limit

    max_bytes = int(QUOTA_FRACTIONS["compilations"] * get_size_limit())
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # a user's own directory is not limited
        directory = get_cache_directory() / "compilations"
        # An entry whose write was interrupted has no access time, and makes JAX reject new entries.
        for entry in directory.glob("jit_*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(max_bytes)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # less to lower and to store
