"""Markdown and LaTeX tables, read back by a Markdown parser and by pdfLaTeX."""

import shutil
import string
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report_fixtures import UNSAFE_MODEL_NAMES, UNSAFE_SUBGROUPS, evaluate_unsafe_models

from covidjax.report import markup
from covidjax.report.table_files import write_tables
from covidjax.report.tables import Row, Table


def compile_latex(directory):
    """Compile ``all.tex``, assert that nothing exceeds a page, and return the text of the PDF."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("requires pdflatex and pdftotext")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    result = subprocess.run(command, cwd=directory, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout
    assert "Overfull" not in result.stdout
    assert "Float too large" not in result.stdout
    command = ["pdftotext", "-layout", "all.pdf", "-"]
    return subprocess.check_output(command, cwd=directory, encoding="utf-8")


def compile_table(table, directory):
    markup.write_text(markup.format_latex_table(table, "table"), directory / "table.tex")
    markup.write_text(markup.format_latex_document(["table"]), directory / "all.tex")
    return compile_latex(directory)


@given(st.text(string.punctuation + "aé肺 ", min_size=1).map(str.strip))
@example("\\|")
@example("[a](b) <i>&amp;</i> ~~c~~ **d** `e`")
def test_markdown_cell_parses_as_its_literal_text(text):
    table = Table("Title", "", [text, "Value"], [Row("", text, [("1.0", "(0.5–2.0)")])])
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(markup.format_markdown_table(table))
    cells = [token.children for token in tokens if token.type == "inline"][1:]
    assert all(child.type == "text" for cell in cells for child in cell)
    actual = ["".join(child.content for child in cell) for cell in cells]
    assert actual == [text, "Value", text, "1.0 (0.5–2.0)"]


def test_latex_header_is_wrapped_between_words():
    table = Table("Title", "", ["", "radiography (cross-validation)"], [Row("", "a", [("1", "")])])
    assert " & radiography \\\\\n & (cross-validation) " in markup.format_latex_table(table, "a")


def test_line_breaks_and_undecodable_bytes_stay_in_one_cell():
    assert markup.escape_markdown("a\nb\udce9") == r"a b\\xe9"
    assert markup.escape_latex("a\n\nb\udce9") == r"a  b\textbackslash{}xe9"


@pytest.mark.slow
def test_latex_prints_every_punctuation_character(tmp_path):
    texts = [f"{c}{c}x{c}" for c in string.punctuation.replace("'", "")] + [r"\input{x}", "!`é"]
    rows = [Row("", text, [("1", "")]) for text in texts]
    actual = compile_table(Table("Title", "5 % of #1", ["Name", "Value"], rows), tmp_path)
    assert set(texts) <= set(actual.split())
    assert "5 % of #1" in actual


@pytest.mark.slow
def test_latex_fits_a_wide_and_long_table_on_pages(tmp_path):
    cells = [("98.4", "(97.0–99.4)")] * 9
    rows = [Row("w" * 99 + str(index // 30), f"row{index}", cells) for index in range(100)]
    table = Table("Title", "A note. " * 60, ["m" * 40] * 10, rows)
    actual = compile_table(table, tmp_path).split()
    assert [word for word in actual if word.startswith("row")] == [row.label for row in rows]
    assert actual.count("98.4") == 900


@pytest.mark.slow
def test_latex_of_an_evaluation_compiles_with_unsafe_names(tmp_path, tmp_path_factory):
    write_tables(evaluate_unsafe_models(tmp_path_factory.getbasetemp()), tmp_path / "tables")
    actual = compile_latex(tmp_path / "tables")
    for expected in (*UNSAFE_MODEL_NAMES, *UNSAFE_SUBGROUPS, "=1+1 <b>|{~}\\", "[U+80BA][U+708E]"):
        assert expected in actual
