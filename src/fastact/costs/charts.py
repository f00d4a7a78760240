"""Draw the charts of `bench --plot`, `compare --plot` and `plot`.

Matplotlib is an optional dependency, so it is imported only inside functions.
"""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np

from .._files import UserError, check_writable, write_atomically
from .overview import CostOverview
from .render import sanitize_text
from .results import Results
from .tables import compare_files, deduplicate

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")
_MARKERS = "osD^vPX"
_LINE_STYLES = ("-", "--", "-.", ":")  # so that coinciding curves all stay visible
_CURVE_POINT_COUNT = 2801
# The cost table's layout, in inches.
_CELL_WIDTH, _ROW_HEIGHT, _GROUP_GAP, _MARGIN = 0.62, 0.225, 0.14, 0.2
_CHARACTER_WIDTH = 0.075
_NOTE_COLOR = "0.35"


def check_chart_path(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"cannot draw {path}: its name must end in one of {', '.join(_SUFFIXES)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UserError(f"drawing {path} needs matplotlib: pip install matplotlib") from None


def _create_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def _save_figure(figure: Any, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower())
    write_atomically(path, content.getvalue())


def _escape_label(text: str) -> str:
    """Matplotlib parses $…$ as TeX."""
    return sanitize_text(text).replace("$", r"\$")


def _create_panels(names: list[str], titles: list[str], heading: str) -> tuple[Any, Any]:
    """Return a figure and its axes, one per title, with a row for each function in `names`."""
    figure = _create_figure(max(8, 1.8 + 3 * len(titles)), 2.2 + 0.24 * len(names))
    figure.suptitle(_escape_label(heading), wrap=True)
    panels = figure.subplots(1, len(titles), sharex=True, sharey=True, squeeze=False)[0]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(_escape_label(title), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
        for row in range(0, len(names), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
    panels[0].set_yticks(range(len(names)), map(_escape_label, names))
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    return figure, panels


def _get_cost_color(cost: float | None) -> Any:
    """Grey at 1×, and on a logarithmic scale blue towards 0.25× and red towards 16×."""
    from matplotlib import colormaps

    if cost is None:
        return "white"
    if (cost := round(cost, 1)) == 1:  # cells with equal text get equal colours
        return "0.96"
    if cost < 1:
        return colormaps["Blues"](-math.log2(max(cost, 0.25)) / 2 * 0.55)
    return colormaps["OrRd"](min(math.log2(cost) / 4, 1) ** 1.2 * 0.72)


def _draw_overview(axes: Any, overview: CostOverview, top: float) -> tuple[float, float]:
    """Draw the table from `top` downwards, in inches. Return its right and bottom edges."""
    from matplotlib.patches import Rectangle

    def draw_text(x: float, row: float, text: str, align: str = "center", **style: Any) -> None:
        y = top + row * _ROW_HEIGHT
        axes.text(x, y, _escape_label(text), ha=align, va="center", **{"fontsize": 9} | style)

    table, first_row = overview.build_table(), 5
    summary_row = first_row + len(table.rows) + 0.4
    labeled_rows = [
        *((first_row + index, row) for index, row in enumerate(table.rows)),
        *((summary_row + index, row) for index, row in enumerate(table.summary_rows)),
    ]
    draw_text(0, 0.5, table.title, "left", fontsize=11, weight="bold")
    left = _CHARACTER_WIDTH * max(len(row[0]) for _, row in labeled_rows)
    for position, row in labeled_rows:
        draw_text(left, position, row[0], "right")
    cell_index = 0
    for column in overview.columns:
        left += _GROUP_GAP
        width = max(_CELL_WIDTH, 0.9 / len(column.series))  # the machine's name must fit
        center = left + width * len(column.series) / 2
        draw_text(center, 2.1, column.name, fontsize=11, weight="bold")
        draw_text(center, 3, column.detail, color=_NOTE_COLOR)
        for dtype in column.series:
            cell_index += 1
            draw_text(left + width / 2, 4, table.header[cell_index])
            for index, name in enumerate(overview.functions):
                color = _get_cost_color(overview.get_cost(column, dtype, name))
                corner = left, top + (first_row + index - 0.5) * _ROW_HEIGHT
                axes.add_patch(Rectangle(corner, width, _ROW_HEIGHT, fc=color, ec="white"))
            for position, row in labeled_rows:
                draw_text(left + width * 0.82, position, row[cell_index], "right")
            left += width
    axes.hlines(top + (summary_row - 0.7) * _ROW_HEIGHT, 0, left, color="0.5", linewidth=0.8)
    notes = overview.list_notes()
    for index, note in enumerate(notes):
        position = summary_row + len(table.summary_rows) + 0.4 + 0.8 * index
        draw_text(0, position, note, "left", fontsize=8, color=_NOTE_COLOR)
    text_width = max(0.1 * len(table.title), *(0.06 * len(note) for note in notes))
    return max(left, text_width), top + (position + 0.5) * _ROW_HEIGHT


def draw_overviews(overviews: Sequence[CostOverview], path: Path) -> None:
    """Draw the cost tables as heat maps, one below the other."""
    from matplotlib.figure import Figure

    figure = Figure(dpi=110)
    axes = figure.add_axes((0, 0, 1, 1))
    width, bottom = 0.0, 0.0
    for overview in overviews:
        right, bottom = _draw_overview(axes, overview, bottom + _MARGIN)
        width = max(width, right)
    axes.set(xlim=(-_MARGIN, width + _MARGIN), ylim=(bottom + _MARGIN, 0))
    axes.set_axis_off()
    figure.set_size_inches(width + 2 * _MARGIN, bottom + _MARGIN)
    _save_figure(figure, path)


def draw_comparison(files: dict[str, Results], path: Path) -> None:
    """Draw absolute times: relative costs would penalize a machine for a faster identity."""
    from matplotlib.ticker import LogLocator

    comparisons = list(compare_files(files))
    names = deduplicate(name for comparison in comparisons for name in comparison.functions)
    titles = [comparison.title for comparison in comparisons]
    figure, panels = _create_panels(names, titles, "Time for f: further left is faster")
    for axes, comparison in zip(panels, comparisons, strict=True):
        for label in comparison.files:
            records, index = [comparison.get(label, name) for name in names], [*files].index(label)
            summary = f"{label}: {comparison.format_mean_speedup(label)}"
            axes.plot(
                [record.ns_per_element if record else np.nan for record in records],
                range(len(names)),
                _MARKERS[index % len(_MARKERS)], color=f"C{index}", alpha=0.8, markersize=5,
                label=_escape_label(label if label == comparison.reference_label else summary),
            )  # fmt: skip
        axes.set(xscale="log", xlabel="ns per element")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(axis="x", alpha=0.4)
        labels = [line.get_label() for line in axes.lines]  # by default, "_name" would be omitted
        axes.legend(
            axes.lines, labels, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=8.5
        )
        axes.set_title(_escape_label(comparison.title), fontsize=10, pad=12 + 13 * len(files))
    _save_figure(figure, path)


def _draw_curve(axes: Any, function: Any, x_limit: float, **style: Any) -> None:
    x = np.linspace(-x_limit, x_limit, _CURVE_POINT_COUNT)
    y = function(x)
    with np.errstate(invalid="ignore"):
        steps = np.pad(abs(np.diff(y)), 1)
    # Draw a discontinuity as a gap, not as a steep line.
    y[1:][(steps[1:-1] > 0.1) & (steps[1:-1] > 5 * (steps[:-2] + steps[2:]))] = np.nan
    axes.plot(x, y, **style)
    axes.grid(alpha=0.3)


def _clip_y_axis(axes: Any, y_limit: float) -> None:
    """Keep a fast-growing curve from flattening the others."""
    low, high = np.clip(axes.dataLim.intervaly, -y_limit, y_limit)
    if low < high:
        margin = (high - low) / 20
        axes.set_ylim(low - margin, high + margin)


def draw_overlay(functions: Mapping[str, Any], path: Path) -> None:
    """Draw all `functions` in one panel, and their derivatives in another."""
    figure = _create_figure(10, 4.6)
    value_axes, derivative_axes = figure.subplots(1, 2)
    for index, function in enumerate(functions.values()):
        style = {"color": f"C{index}", "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)]}
        _draw_curve(value_axes, function, 4, **style)
        _draw_curve(derivative_axes, function.grad, 4, **style)
    for axes, title in ((value_axes, "f(x)"), (derivative_axes, "f′(x)")):
        axes.set(title=title, xlabel="x")
        _clip_y_axis(axes, 5)
    labels = list(map(_escape_label, functions))
    figure.legend(value_axes.lines, labels, loc="outside lower center", ncols=5, frameon=False)
    _save_figure(figure, path)


def draw_gallery(functions: Mapping[str, Any], path: Path) -> None:
    """Draw each of the built-in `functions` and its derivative in a separate panel."""
    column_count = 5
    row_count = math.ceil(len(functions) / column_count)
    figure = _create_figure(3 * column_count, 0.4 + 2.3 * row_count)
    for panel_number, (name, function) in enumerate(functions.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        _draw_curve(axes, function, 7, linestyle="-")
        _draw_curve(axes, function.grad, 7, linestyle="--")
        axes.set_title(f"{name}\n{fill(function.summary.definition, 40)}", fontsize=9)
        _clip_y_axis(axes, 7.5)
    figure.legend(axes.lines, ["f", "f′"], loc="outside lower center", ncols=2, frameon=False)
    _save_figure(figure, path)
