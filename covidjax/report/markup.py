"""Tables as Markdown and LaTeX, in which every name stays literal text."""

import itertools
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from covidjax.report.tables import Row, Table, group_rows, join_cell
from covidjax.storage.path_text import escape_surrogates

# Also covers Pandoc's math, citations, subscripts and superscripts.
MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*_\[\]<>|&#$~^@]")
LATEX_REPLACEMENTS = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "`": r"\textasciigrave{}",
    '"': r"\symbol{34}",
    # At the start of a row, these would be arguments of the preceding \\.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "–": "--",
    "−": "$-$",
    "±": r"$\pm$",
}
LIGATURE_CHARACTERS = "-,'"  # two of a kind form a dash or a quotation mark
# A character that the engine has no glyph for is an error in pdfLaTeX, and blank in the others.
UNICODE_MACRO = r"""\providecommand{\unicodechar}[2]{\ifdefined\Umathchar
  \iffontchar\font\string"#2 #1\else[U+#2]\fi
  \else\ifcsname u8:\detokenize{#1}\endcsname#1\else[U+#2]\fi\fi}"""
MAX_LINE_COUNT = 40  # of one float, including its headers and note
MAX_LABEL_WIDTH = 24  # in characters, like the next three
MAX_HEADER_WIDTH = 16
MAX_WORD_WIDTH = 32
MAX_TABLE_WIDTH = 80  # beyond this, each interval goes below its value


def write_text(text: str, file: Path) -> None:
    file.write_text(escape_surrogates(text), encoding="utf-8")


def escape_markdown(text: str) -> str:
    r"""Escape ``text`` for the middle of a line or a table cell.

    >>> print(escape_markdown("a_b | <c>"))
    a\_b \| \<c\>
    """
    return MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", normalize_line(text))


def escape_latex(text: str) -> str:
    r"""Escape ``text`` for pdfLaTeX, XeLaTeX and LuaLaTeX. The result may need ``UNICODE_MACRO``.

    >>> print(escape_latex("[a_b] 5 % --é"))
    {[}a\_b{]} 5 \% -\mbox{}-\unicodechar{é}{00E9}
    """
    parts = []
    for character, following in itertools.pairwise(normalize_line(text) + " "):
        if character in LATEX_REPLACEMENTS:
            parts.append(LATEX_REPLACEMENTS[character])
        elif not character.isascii():
            parts.append(rf"\unicodechar{{{character}}}{{{ord(character):04X}}}")
        else:
            is_ligature = character in LIGATURE_CHARACTERS and character == following
            parts.append(character + r"\mbox{}" * is_ligature)
    return "".join(parts)


def normalize_line(text: str) -> str:
    """Return ``text`` with composed accents, and a space for each control character."""
    return re.sub(r"[\0-\x1f\x7f-\x9f]", " ", unicodedata.normalize("NFC", escape_surrogates(text)))


def format_markdown_table(table: Table) -> str:
    """Return a title, a pipe table and a note."""
    column_count = len(table.headers)
    rows = [list(map(escape_markdown, table.headers)), [":--"] + ["--:"] * (column_count - 1)]
    for group, members in group_rows(table.rows):
        if group:
            rows.append([f"**{escape_markdown(group.strip())}**"] + [""] * (column_count - 1))
        for row in members:
            rows.append(list(map(escape_markdown, [row.label, *map(join_cell, row.cells)])))
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"**{table.title}**\n\n{body}\n\n{escape_markdown(table.note)}\n"


def format_latex_table(table: Table, name: str) -> str:
    """Return booktabs floats that each fit a page. The first has the label ``tab:name``."""
    is_stacked = _estimate_width(table) > MAX_TABLE_WIDTH
    header = _format_latex_lines([_wrap_text(text, MAX_HEADER_WIDTH) for text in table.headers])
    max_line_count = MAX_LINE_COUNT - len(header) - len(_wrap_text(table.note, MAX_TABLE_WIDTH))
    lines = []
    for index, body in enumerate(_paginate_body(table, is_stacked, max_line_count)):
        caption = rf"\caption{{{table.title}.}}\label{{tab:{name}}}"
        lines += [
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{table.title}, continued.}}" if index else caption,
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{@{{}}l{'c' * (len(table.headers) - 1)}@{{}}}}",
            r"\toprule",
            *header,
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\par\smallskip{{\footnotesize {escape_latex(table.note)}\par}}",
            r"\end{table}",
        ]
    preamble = [r"% Requires \usepackage[T1]{fontenc} and \usepackage{booktabs,graphicx}."]
    if any(r"\unicodechar" in line for line in lines):
        preamble.append(UNICODE_MACRO)
    return "\n".join(preamble + lines) + "\n"


def format_latex_document(table_names: Sequence[str]) -> str:
    """Return a document that inputs the files ``table_names`` from its own directory."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\ifdefined\Umathchar % LuaLaTeX or XeLaTeX: this font also has Greek and Cyrillic",
        r"  \usepackage{fontspec}\IfFontExistsTF{DejaVu Serif}{\setmainfont{DejaVu Serif}}{}",
        r"\else\usepackage[T1]{fontenc}\usepackage{lmodern}\fi",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}",
        *(rf"\input{{{name}.tex}}" for name in table_names),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"


def _wrap_text(text: str, width: int) -> list[str]:
    """Wrap at spaces. Only a word of more than ``MAX_WORD_WIDTH`` is divided."""
    line = normalize_line(text)
    word_width = min(max(map(len, line.split()), default=0), MAX_WORD_WIDTH)
    return textwrap.wrap(line, max(width, word_width), break_on_hyphens=False)


def _split_into_lines(row: Row, is_stacked: bool) -> list[list[str]]:
    """Return the lines of each column of ``row``."""
    cells = [list(filter(None, cell)) for cell in row.cells]
    label = _wrap_text(row.label, MAX_LABEL_WIDTH)
    return [label, *(cells if is_stacked else [[join_cell(cell)] for cell in row.cells])]


def _estimate_width(table: Table) -> int:
    """Return the width in characters of the rows, with intervals beside their values."""
    columns = zip(*(_split_into_lines(row, False) for row in table.rows), strict=True)
    return sum(2 + max(map(len, itertools.chain(*column)), default=0) for column in columns)


def _paginate_body(table: Table, is_stacked: bool, max_line_count: int) -> Iterator[list[str]]:
    """Yield the LaTeX lines of each float. A group that fits one is not divided."""
    page: list[str] = []
    for group, rows in group_rows(table.rows):
        heading = [r"\midrule"] + [
            rf"\multicolumn{{{len(table.headers)}}}{{@{{}}l}}{{\textit{{{escape_latex(line)}}}}} \\"
            for line in _wrap_text(group, MAX_TABLE_WIDTH)
        ]
        blocks = [_format_latex_lines(_split_into_lines(row, is_stacked)) for row in rows]
        if page and len(page) + len(heading) + sum(map(len, blocks)) > max_line_count:
            yield page
            page = []
        page += heading
        for index, block in enumerate(blocks):
            if index and len(page) + len(block) > max_line_count:
                yield page
                page = list(heading)
            page += [*block[:-1], block[-1] + "[2pt]" * is_stacked]
    yield page


def _format_latex_lines(columns: Sequence[Sequence[str]]) -> list[str]:
    lines = itertools.zip_longest(*columns, fillvalue="")
    return [" & ".join(map(escape_latex, line)) + r" \\" for line in lines]
