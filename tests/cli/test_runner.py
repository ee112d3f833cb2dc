"""Library messages name Python parameters, and the command line shows them as its flags."""

import ast
import re
from pathlib import Path

import typer

import covidjax
from covidjax.cli import commands, runner

PACKAGE = Path(covidjax.__file__).parent


def list_library_messages():
    """Return the literal text of each raise statement and logging call outside the CLI."""
    messages = []
    for file in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("cli/*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            is_log_call = isinstance(node, ast.Call) and ast.unparse(node).startswith("logger.")
            if isinstance(node, ast.Raise) or is_log_call:
                constants = (item for item in ast.walk(node) if isinstance(item, ast.Constant))
                messages.append("".join(str(constant.value) for constant in constants))
    assert len(messages) > 100
    return messages


def test_library_messages_contain_no_flags():
    assert [text for text in list_library_messages() if re.search(r"--[a-z]", text)] == []


def test_parameters_in_library_messages_have_flags():
    names = set(re.findall(r"`(\w+)[`=]", " ".join(list_library_messages())))
    assert "weights" in names
    assert names <= set(runner.FLAGS)


def test_flag_table_lists_existing_options():
    group = typer.main.get_command(commands.app)
    parameters = [p for command in [group, *group.commands.values()] for p in command.params]
    assert set(runner.FLAGS.values()) <= {flag for p in parameters for flag in p.opts}


def test_command_error_names_flag(run_module, write_table, tmp_path):
    arguments = "evaluate", write_table(), "--folds", 1, "--out", tmp_path / "report"
    result = run_module("covidjax", *arguments, check=False)
    assert result.stderr.endswith("Error: --folds must be at least 2, got 1.\n")
