"""The results table of docs/speed.md and its bar chart. The page calls a baseline a "peer"."""

import re
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from experiments.benchmark.timing import BenchmarkResult, Speedup

COLUMNS = ("Name", "Job", "covidjax", "Fastest peer", "Speed-up", "Compile", "Memory")
TITLE_COLUMN = COLUMNS.index("Job")
SPEEDUP_COLUMN = COLUMNS.index("Speed-up")
# Group 1 is the table's body.
TABLE_PATTERN = re.compile(r"^\| Name \| Job \|.*\n\|---.*\n((?:\|.*\n)*)", re.MULTILINE)
FASTER_COLOR = "#1b6ca8"
SLOWER_COLOR = "#b3362b"

Row = list[str]  # one cell for each of COLUMNS


def format_rows(job_name: str, result: BenchmarkResult) -> list[Row]:
    """Return a row for each covidjax variant, compared with the fastest baseline."""
    rows: list[Row] = []
    for variant, speedups in result["speed_up"].items():
        title = "" if rows else f"{result['title']}, per {result['unit']}"
        variant_cell = _format_measurement(result, variant)
        if len(result["speed_up"]) > 1:
            variant_cell = f"{variant}: {variant_cell}"
        comparison_cells = ["", ""]
        if speedups:
            baseline = min(speedups, key=lambda name: result["milliseconds"][name])
            comparison_cells = [
                f"{baseline}: {_format_measurement(result, baseline)}",
                _format_speedup(speedups[baseline]),
            ]
        compile_seconds = result["compile_seconds"][variant]
        compile_cell = "" if compile_seconds is None else f"{compile_seconds:.1f} s"
        memory_cell = f"{result['megabytes'][variant]:.0f} MB"
        rows.append(
            [f"`{job_name}`", title, variant_cell, *comparison_cells, compile_cell, memory_cell]
        )
    return rows


def _format_measurement(result: BenchmarkResult, implementation_name: str) -> str:
    """Format an implementation's time to three significant digits, and any accuracy."""
    milliseconds = result["milliseconds"][implementation_name]
    accuracy = result["accuracy"][implementation_name]
    if milliseconds < 999:
        text = f"{milliseconds:.3g} ms"
    else:
        seconds = float(f"{milliseconds / 1e3:.3g}")  # parsed again to avoid exponent notation
        text = f"{seconds:g} s"
    return text if accuracy is None else f"{text}, {100 * accuracy:.1f} % right"


def _format_speedup(speedup: Speedup) -> str:
    text = f"{speedup['value']:.2f}×"
    if speedup["low"] < speedup["high"]:
        text += f" ({speedup['low']:.2f}–{speedup['high']:.2f})"
    return text


def update_page(
    page_file: Path, results: Mapping[str, BenchmarkResult], job_names: list[str]
) -> None:
    """Replace the rows of the jobs in ``results``, and redraw the chart next to ``page_file``.

    Rows are sorted in the order of ``job_names``, and the rows of unlisted jobs are removed.
    """
    text = page_file.read_text(encoding="utf-8")
    [match] = TABLE_PATTERN.finditer(text)
    unchanged_names = set(job_names) - set(results)
    old_rows = map(_parse_row, match[1].splitlines())
    rows = [row for row in old_rows if _get_job_name(row) in unchanged_names]
    for job_name, result in results.items():
        rows += format_rows(job_name, result)
    rows.sort(key=lambda row: job_names.index(_get_job_name(row)))
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page_file.write_text(text[: match.start(1)] + body + text[match.end(1) :], encoding="utf-8")
    # Only a job's first row has a title, so each job with a baseline gets one bar.
    chart_rows = [row for row in rows if row[TITLE_COLUMN] and row[SPEEDUP_COLUMN]]
    _plot_speedups(chart_rows).savefig(page_file.with_suffix(".png"), dpi=110)


def _parse_row(line: str) -> Row:
    return [cell.strip() for cell in line.split("|")[1:-1]]


def _get_job_name(row: Row) -> str:
    return row[0].strip("`")


def _plot_speedups(rows: list[Row]) -> Figure:
    """Draw each row's speed-up as a bar that starts at 1, on a logarithmic axis."""
    job_names = [_get_job_name(row) for row in rows]
    speedups = [float(row[SPEEDUP_COLUMN].partition("×")[0]) for row in rows]
    colors = [FASTER_COLOR if speedup >= 1 else SLOWER_COLOR for speedup in speedups]
    figure = Figure(figsize=(7, 1 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(job_names, [speedup - 1 for speedup in speedups], left=1, color=colors)
    axes.bar_label(bars, [f"{speedup:.3g}×" for speedup in speedups], padding=3, fontsize=9)
    axes.set(xscale="log", xlim=(0.1, 100), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["½", "1", "2", "5", "10", "20", "50"])
    axes.set_xlabel("Times as fast as the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
