"""The style, fonts, layout and encoding of figures, at the size of a journal's column."""

import contextlib
import dataclasses
import functools
import io
import math
import tempfile
import textwrap
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import matplotlib.style
from fontTools import subset
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.textpath import TextToPath

from covidjax.report.markup import normalize_line

DPI = 300
# Okabe and Ito's palette for color vision deficiency, without its yellow. Line styles differ too.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
LINE_STYLES = ("-", (0, (5, 1.5)), (0, (4, 1, 1, 1)), (0, (1.5, 1)))
LINE_HEIGHT = 0.14  # of text, in inches like the next three
MARGINS = (0.55, 0.42, 0.12, 0.08)  # of each panel: left, bottom, right and top
PANEL_WIDTHS = {1: 3.4, 2: 3.4, 3: 2.35}  # by the number of columns
MIN_PANEL_SIDE = 1.68
STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.labelspacing": 0.25,
    "pdf.fonttype": 42,  # TrueType; publishers reject the default, Type 3
    "text.parse_math": False,  # a name may contain dollar signs
}
FULL_FONT = "DejaVu Sans"  # bundled with Matplotlib
ASCII_FONT = "covidjax ASCII"
CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "WenQuanYi Zen Hei",
    "Microsoft YaHei",
    "Malgun Gothic",
    "Arial Unicode MS",
)


@contextlib.contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply the report's style instead of the user's. Figures must be drawn and encoded in it."""
    families, _ = _register_fonts()
    with matplotlib.style.context(["default", STYLE | {"font.family": families}]):
        yield


def wrap_name(name: str, width: int) -> str:
    """Wrap ``name`` at ``width`` columns. A character that no font has becomes its code point."""
    text = "".join(c if _has_glyph(c) else f"[U+{ord(c):04X}]" for c in normalize_line(name))
    is_wide = any(unicodedata.east_asian_width(character) == "W" for character in text)
    return textwrap.fill(text, width // 2 if is_wide else width, break_on_hyphens=False)


def measure_width(text: str) -> float:
    """Return the width in inches of the longest line of ``text``."""
    measure, font = TextToPath().get_text_width_height_descent, font_manager.FontProperties()
    return max((measure(line, font, False)[0] for line in text.splitlines()), default=0) / 72


def count_lines(text: str) -> int:
    return len(text.splitlines())


def create_panels(
    panel_count: int,
    title_line_count: int = 0,
    extra_bottom: float = 0,
    extra_left: float = 0,
    legend_line_count: int = 0,
    max_column_count: int = 3,
) -> tuple[Figure, list[Axes]]:
    """Return a figure with square panels. A fixed layout avoids the extra draw of a layout engine.

    Args:
        panel_count: The number of panels.
        title_line_count: The lines of text to reserve above each panel.
        extra_bottom: Inches to reserve below each panel, for long tick labels.
        extra_left: Inches to reserve left of each panel, likewise.
        legend_line_count: The lines of text to reserve below the label of the x-axis.
        max_column_count: At most 3.
    """
    column_count = 2 if panel_count == 4 else min(panel_count, max_column_count)
    row_count = math.ceil(panel_count / column_count)
    left, bottom, right, top = MARGINS
    side = max(PANEL_WIDTHS[column_count] - left - extra_left - right, MIN_PANEL_SIDE)
    legend_height = legend_line_count * LINE_HEIGHT + 0.05 * bool(legend_line_count)
    left, bottom = left + extra_left, bottom + extra_bottom + legend_height
    panel_width = left + side + right
    panel_height = bottom + side + top + title_line_count * LINE_HEIGHT
    width, height = column_count * panel_width, row_count * panel_height
    figure = Figure(figsize=(width, height))
    for index in range(panel_count):
        row, column = divmod(index, column_count)
        x, y = column * panel_width + left, height - (row + 1) * panel_height + bottom
        axes = figure.add_axes((x / width, y / height, side / width, side / height))
        # Otherwise every draw measures the tick labels to position the axis labels.
        axes.yaxis.set_label_coords((LINE_HEIGHT + 0.03 - left) / side, 0.5)
        axes.xaxis.set_label_coords(0.5, (LINE_HEIGHT + 0.03 + legend_height - bottom) / side)
    return figure, figure.axes


def encode_png(figure: Figure, dpi: int = DPI) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=dpi, pil_kwargs={"compress_level": 4})
    return stream.getvalue()


def write_pdf(figure: Figure, file: Path) -> None:
    """Write ``figure`` without a date, so that the same run gives the same bytes."""
    figure.savefig(file, format="pdf", dpi=DPI, metadata={"CreationDate": None})


def _has_glyph(character: str) -> bool:
    families, _ = _register_fonts()
    files = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in families)
    return character.isascii() or any(
        font_manager.get_font(file).get_char_index(ord(character)) for file in files
    )


@functools.cache
def _register_fonts() -> tuple[list[str], tempfile.TemporaryDirectory[str]]:
    """Return the font families in order of preference, and the directory that holds the first.

    Matplotlib subsets a TrueType font for each PDF. With ``FULL_FONT`` that takes three quarters of
    the time, so the usual characters come from a subset that is made once.
    """
    options = subset.Options(legacy_kern=True, notdef_outline=True)
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=range(128), text="–−")
    directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    file = str(Path(directory.name, "font.ttf"))
    source = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    with subset.load_font(str(source), options, dontLoadGlyphNames=True) as font:
        subsetter.subset(font)
        subset.save_font(font, file, options)
    manager = font_manager.fontManager
    manager.ttflist.append(font_manager.FontEntry(fname=file, name=ASCII_FONT))
    families = [ASCII_FONT, FULL_FONT]
    for name in CJK_FONTS:
        if entries := [entry for entry in manager.ttflist if entry.name == name]:
            # Matplotlib warns on each lookup of a family that has no regular weight.
            entry = min(entries, key=lambda entry: manager.score_weight(entry.weight, "normal"))
            families.append(f"covidjax {name}")
            manager.ttflist.append(dataclasses.replace(entry, name=families[-1], weight="normal"))
    return families, directory
