"""Render tables of strings for a terminal or as Markdown, and format the numbers in them.

Cells can come from file names or result files, so they are never interpreted as markup.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

MISSING = "–"
NOISY_MARK = "~"
_NOTE_WIDTH = 120
_GROUP_SEPARATOR = "  "


class ColumnGroup(NamedTuple):
    """A heading of two lines over consecutive numeric columns."""

    name: str
    detail: str
    column_count: int


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_column_count: int = 1  # these are left-aligned; the remaining columns are numeric
    column_groups: Sequence[ColumnGroup] = ()  # if any, they cover all columns but the first
    summary_rows: Sequence[list[str]] = ()  # only with `column_groups`


def format_number(value: float) -> str:
    if value < 1:
        return f"{value:#.2g}"
    return f"{value:#.3g}".rstrip(".") if value < 999 else f"{value:.0f}"


def format_ratio(ratio: float | None) -> str:
    if ratio is None:
        return MISSING
    return f"{ratio:.{2 if ratio < 0.095 else 1 if ratio < 9.95 else 0}f}×"


def sanitize_text(text: str) -> str:
    """Replace line breaks, terminal escapes and other control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def _format_column_groups(table: Table) -> Iterator[list[str]]:
    """Yield the lines of the first column and of each group, padded to a common width."""
    rows = [list(map(sanitize_text, r)) for r in (table.header, *table.rows, *table.summary_rows)]
    width = max(len(row[0]) for row in rows)
    yield [text.ljust(width) for text in ("", "", *(row[0] for row in rows))]
    start = 1
    for group in table.column_groups:
        indices = range(start, start := start + group.column_count)
        widths = {index: max(5, *(len(row[index]) for row in rows)) for index in indices}
        lines = [sanitize_text(group.name), sanitize_text(group.detail)]
        lines += [" ".join(row[index].rjust(widths[index]) for index in indices) for row in rows]
        width = max(map(len, lines))
        yield [line.rjust(width) for line in lines]


def _format_grouped_table(table: Table, max_width: int) -> Iterator[str]:
    """Yield the table's lines. The groups beyond `max_width` continue in a table below."""
    labels, *groups = _format_column_groups(table)
    parts = [labels]
    for group in groups:
        if len(parts[-1][0] + _GROUP_SEPARATOR + group[0]) > max_width and parts[-1] is not labels:
            parts.append(labels)
        parts[-1] = list(map(_GROUP_SEPARATOR.join, zip(parts[-1], group, strict=True)))
    for index, lines in enumerate(parts):
        rule, body_end = "─" * len(lines[0]), 3 + len(table.rows)
        summary = [rule, *lines[body_end:]] if table.summary_rows else []
        yield from [""] * (index > 0) + [*lines[:3], rule, *lines[3:body_end], *summary]


def _build_rich_table(table: Table) -> Any:
    import rich.box
    import rich.table

    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for index, name in enumerate(map(sanitize_text, table.header)):
        is_text = index < table.text_column_count
        grid.add_column(name, justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(sanitize_text, row))
    return grid


def print_tables(tables: Iterable[Table]) -> None:
    import rich.console

    class PipeConsole(rich.console.Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # Rich would exit with status 1, which is the gate's "slower"

    console = PipeConsole(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    for table in tables:
        console.print(f"\n{sanitize_text(table.title)}", style="bold")
        if table.column_groups:
            lines = _format_grouped_table(table, console.width)
            console.print("\n".join(map(str.rstrip, lines)), soft_wrap=True)
        elif table.rows:
            console.print(_build_rich_table(table))
        for line in table.note.splitlines():
            console.print(sanitize_text(line), style="dim", width=min(console.width, _NOTE_WIDTH))


def escape_markdown(text: str) -> str:
    """An underscore inside a word is not markup, so it is left unescaped."""
    markup = r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", sanitize_text(text).strip())


def _flatten_header(table: Table) -> list[str]:
    """Markdown has one header row, so a group's heading goes into its first column."""
    header, index = list(table.header), 1
    for group in table.column_groups:
        header[index] = f"{group.name} ({group.detail}) {header[index]}"
        index += group.column_count
    return header


def format_markdown(tables: Iterable[Table]) -> str:
    blocks = []
    for table in tables:
        if table.title:
            blocks.append(f"**{escape_markdown(table.title)}**")
        if table.rows:
            cells = _flatten_header(table), *table.rows, *table.summary_rows
            header, *rows = ([*map(escape_markdown, row)] for row in cells)
            rule = (["---"] * table.text_column_count + ["--:"] * len(header))[: len(header)]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
        blocks += map(escape_markdown, table.note.splitlines())
    return "\n\n".join(blocks)
