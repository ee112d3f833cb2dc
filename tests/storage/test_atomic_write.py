"""Atomic replacement of output directories."""

import pytest

import covidjax
from covidjax.storage.atomic_write import write_directory_atomically


def test_write_replaces_only_unmodified_output_of_same_kind(tmp_path):
    def write_output(text, kind="report"):
        with write_directory_atomically(tmp_path / "out", kind) as staging_directory:
            (staging_directory / "a.txt").write_text(text)

    write_output("first")
    write_output("second")
    with pytest.raises(TypeError):
        write_output(None)  # fails inside the block
    with pytest.raises(covidjax.InputError, match="not part of a previous model"):
        write_output("third", kind="model")
    assert (tmp_path / "out/a.txt").read_text() == "second"

    (tmp_path / "out/a.txt").write_text("edited")
    with pytest.raises(covidjax.InputError, match=r"a\.txt"):
        write_output("fourth")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_write_conflict_saves_output_to_fallback_path(tmp_path):
    def write_with_conflict():
        with write_directory_atomically(tmp_path / "out", "report") as staging_directory:
            (staging_directory / "a.txt").write_text("new output")
            (tmp_path / "out").write_text("user file")

    with pytest.raises(covidjax.InputError, match=r"The output is in .*out-\w+ instead"):
        write_with_conflict()
    assert [file.read_text() for file in tmp_path.glob("out-*/a.txt")] == ["new output"]
    assert (tmp_path / "out").read_text() == "user file"
