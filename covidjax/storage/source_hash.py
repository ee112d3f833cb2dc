"""Hashes of this package's code, so that a code change invalidates cached results."""

import ast
import functools
import importlib.util
import threading
from pathlib import Path

from covidjax.storage.cache import hash_values

_parse_lock = threading.Lock()  # ast.parse is not thread-safe in early releases of Python 3.11


@functools.cache
def hash_source(*module_names: str) -> str:
    """Hash the code of the modules ``module_names``, including all submodules of a package.

    File names, imports, comments and docstrings are excluded, so moving a file keeps the hash.

    Raises:
        ModuleNotFoundError: If a module has no source file, because its hash would never change.
    """
    files = [file for name in module_names for file in _list_source_files(name)]
    if not files:
        raise ModuleNotFoundError("hash_source requires at least one module name, got none.")
    with _parse_lock:
        return hash_values(*sorted(filter(None, map(_dump_code, files))))


def _list_source_files(module_name: str) -> list[Path]:
    spec = importlib.util.find_spec(module_name)
    files = []
    if spec and spec.submodule_search_locations:
        roots = map(Path, spec.submodule_search_locations)
        files = [file for root in roots for file in root.rglob("*.py")]
    elif spec and spec.origin and spec.origin.endswith(".py"):
        files = [Path(spec.origin)]
    if not files:
        raise ModuleNotFoundError(f"Cannot hash {module_name!r}: it has no source file.")
    return files


@functools.cache
def _dump_code(file: Path) -> str:
    """Return the syntax tree of ``file`` as text, without imports and docstrings."""

    def strip_statements(node: ast.stmt | ast.Module) -> None:
        if hasattr(node, "body"):
            node.body = [statement for statement in node.body if _should_hash_statement(statement)]
            for statement in node.body:
                strip_statements(statement)

    tree = ast.parse(file.read_bytes())
    strip_statements(tree)
    return "".join(map(ast.dump, tree.body))


def _should_hash_statement(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return not is_docstring and not isinstance(statement, ast.Import | ast.ImportFrom)
