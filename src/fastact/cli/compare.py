"""Show what activations cost on the recorded machines and yours, or compare result files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .._files import UserError
from ..costs.results import FASTACT, Results, load_results
from . import options, output


def add_arguments(parser: ArgumentParser) -> None:
    help_text = "from `fastact bench --json`: one is shown beside the recorded machines, "
    help_text += "and several are compared with the first"
    parser.add_argument("files", nargs="*", type=options.parse_path, metavar="FILE", help=help_text)
    help_text = "cache, memory, or an element count that the file has; default: cache"
    parser.add_argument("--size", type=options.parse_size, help=help_text)
    options.add_overview(parser)
    help_text = "print every time, and its cost relative to identity"
    parser.add_argument("--full", action="store_true", help=help_text)
    options.add_format(parser, "csv")
    options.add_plot(parser)


def _load_files(paths: list[Path]) -> dict[str, Results]:
    """Return the files by label."""
    files, has_unique_stems = {}, len({path.stem for path in paths}) == len(paths)
    for path in paths:
        files[path.stem if has_unique_stems else str(path)] = results = load_results(path)
        if not any(m.implementation == FASTACT for m in results.measurements):
            raise UserError(f"{path} has no measurements of fastact; run `fastact bench --json`")
    return files


def _select_size(requested: str | None, results: Results | None) -> str:
    sizes = ["cache", "memory"]
    if results:
        sizes = [
            *dict.fromkeys(m.size for m in results.measurements if m.implementation == FASTACT)
        ]
    if requested and requested not in sizes:
        raise UserError(f"--size {requested} was not measured; pass one of {', '.join(sizes)}")
    return requested or ("cache" if "cache" in sizes else sizes[0])


def run_command(arguments: Namespace) -> None:
    from ..costs import charts, tables
    from ..costs.overview import CostOverview
    from ..costs.recorded import load_recorded_files

    files = _load_files(tables.deduplicate(arguments.files))
    if arguments.plot:
        charts.check_chart_path(arguments.plot)
    if len(files) <= 1 and not arguments.full and arguments.format != "csv":
        results = next(iter(files.values()), None)
        size = _select_size(arguments.size, results)
        overview = CostOverview(results, size, arguments.form, arguments.all)
        if arguments.plot:
            charts.draw_overviews([overview], arguments.plot)
        output.print_tables([overview.build_table()], arguments.format)
        return
    if arguments.size:
        raise UserError("--size does not apply to --full, csv or several files; remove it")
    files = files or load_recorded_files()
    if arguments.plot:
        charts.draw_comparison(files, arguments.plot)
    if arguments.format == "csv":
        print(tables.format_csv(files), end="")
    else:
        output.print_tables(tables.build_comparison_tables(files, arguments.full), arguments.format)
