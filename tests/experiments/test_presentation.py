import io

from rich.console import Console

from covidjax.runtime import progress
from experiments import presentation


def test_nested_steps_show_progress_bars_and_log_lines(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal, lines = io.StringIO(), []
    monkeypatch.setattr(progress, "console", Console(file=terminal, force_terminal=True))
    monkeypatch.setattr(presentation.logger, "info", lambda text, *args: lines.append(text % args))
    pairs = [
        (task, head)
        for task in presentation.track_steps("ab", "Tasks")
        for head in presentation.track_steps([1, 2], "Heads", "head {}".format)
    ]
    assert pairs == [("a", 1), ("a", 2), ("b", 1), ("b", 2)]
    assert lines[:3] == ["Tasks, 1 of 2: a", "Heads, 1 of 2: head 1", "Heads, 2 of 2: head 2"]
    assert "Tasks" in terminal.getvalue()
    assert "2/2" in terminal.getvalue()
