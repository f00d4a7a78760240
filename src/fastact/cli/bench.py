"""Measure the cost of each activation on this machine, and show it beside other machines."""

import sys
from argparse import ArgumentParser, Namespace

from .._files import UserError, check_writable
from ..costs.results import FORMS, Selection, save_results
from . import options, output

ROUND_COUNT, QUICK_ROUND_COUNT = 7, 3
_FLAGS = {
    "--quick": f"only the core activations, in {QUICK_ROUND_COUNT} rounds instead of {ROUND_COUNT}",
    "--full": "print absolute times, out-of-cache costs and the NumPy and libm baselines",
    "--narrower": "also measure this CPU's narrower instruction sets; implies --full",
    "--two-exp-tanh": "also measure tanh computed from two exponentials",
}


def add_arguments(parser: ArgumentParser) -> None:
    for flag, help_text in _FLAGS.items():
        parser.add_argument(flag, action="store_true", help=help_text)
    options.add_selection(parser, "cache, plus memory for --full, csv and --json")
    help_text = "cpu, cuda or both; default: the CPU, and the GPU if there is one"
    parser.add_argument("--device", nargs="+", action="extend", metavar="DEVICE", help=help_text)
    options.add_overview(parser)
    options.add_format(parser, "csv")
    help_text = "save the results to this file, for `compare` and `check`"
    parser.add_argument("--json", type=options.parse_path, metavar="FILE", help=help_text)
    options.add_plot(parser)


def _parse_device(text: str) -> str:
    if (device := {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}.get(text.lower())) is None:
        raise UserError(f"--device must be cpu, cuda or both of them, got {text!r}")
    return device


def _select_devices(arguments: Namespace) -> list[str]:
    from ..costs.gpu import has_gpu

    devices = options.parse_list("--device", arguments.device, _parse_device, [])
    if devices == ["cuda"] and (arguments.narrower or arguments.threads):
        option = "--narrower" if arguments.narrower else "--threads"
        raise UserError(f"{option} applies only to the CPU; remove it or --device cuda")
    return devices or ["cpu", *["cuda"] * has_gpu()]


def _report_gpu_error(error: Exception) -> None:
    """A GPU that the user did not request, such as one that is out of memory, is not fatal."""
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    print(f"fastact: the GPU was not measured ({reason}); --device cpu skips it", file=sys.stderr)


def run_command(arguments: Namespace) -> None:
    from ..costs import charts, measure, tables
    from ..costs.overview import COMMON_FUNCTIONS, CostOverview

    is_full = arguments.full or arguments.narrower
    # The default table shows a fraction of the cases and baselines, so only those are measured.
    needs_all = bool(is_full or arguments.json or arguments.format == "csv")
    names = measure.list_functions() if needs_all or arguments.all else COMMON_FUNCTIONS
    default = Selection(
        measure.CORE_FUNCTIONS if arguments.quick else names,
        forms=FORMS if needs_all else tables.deduplicate(["forward", arguments.form]),
    )
    requested = options.parse_selection(arguments, default)
    extra_sizes = ["memory"] if needs_all and not arguments.sizes else []
    extra_names = ["tanh", "tanh_two_exp"] if arguments.two_exp_tanh else []
    selection = requested._replace(
        functions=tables.deduplicate(["identity", *requested.functions, *extra_names, "relu"]),
        sizes=tables.deduplicate([*requested.sizes, *extra_sizes]),
    )
    if arguments.json:
        check_writable(arguments.json)
    if arguments.plot:
        charts.check_chart_path(arguments.plot)

    devices = _select_devices(arguments)
    rounds = QUICK_ROUND_COUNT if arguments.quick else ROUND_COUNT
    with output.show_progress() as advance:
        results = measure.run_benchmark(
            selection, rounds, advance,
            devices=devices, all_baselines=needs_all, narrower=arguments.narrower,
            on_gpu_error=None if arguments.device else _report_gpu_error,
        )  # fmt: skip
    if arguments.json:
        save_results(results, arguments.json)
    shows_all = bool(arguments.all or arguments.functions or arguments.two_exp_tanh)
    overviews = [CostOverview(results, s, arguments.form, shows_all) for s in requested.sizes]
    if arguments.plot:
        charts.draw_overviews(overviews, arguments.plot)
    if arguments.format == "csv":
        print(tables.format_csv({results.describe_devices(): results}), end="")
    elif is_full:
        definitions = tables.build_definitions_table(selection.functions)
        heading = definitions._replace(title=tables.describe_environment(results))
        output.print_tables([heading, *tables.build_full_tables(results)], arguments.format)
    else:
        output.print_tables([overview.build_table() for overview in overviews], arguments.format)
