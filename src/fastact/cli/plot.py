"""Draw activations and their derivatives."""

from argparse import ArgumentParser, Namespace

from .._files import UserError
from ..costs.calls import is_unary_elementwise
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    help_text = f"{options.FUNCTION_HELP}; default: all built-ins, in separate panels"
    parser.add_argument("names", nargs="*", metavar="NAME", help=help_text)
    help_text = "the .png, .svg or .pdf file to write"
    parser.add_argument(
        "--output", "-o", type=options.parse_path, required=True, metavar="FILE", help=help_text
    )


def run_command(arguments: Namespace) -> None:
    from ..costs import charts, measure

    functions, built_ins = {}, measure.list_functions()
    for name in options.parse_list("NAME", arguments.names, options.parse_function_name, built_ins):
        if is_unary_elementwise(function := options.load_function(name)):
            functions[name] = function
        elif arguments.names:
            raise UserError(f"{name} has no curve to draw; pass elementwise functions of one array")
    charts.check_chart_path(arguments.output)
    (charts.draw_overlay if arguments.names else charts.draw_gallery)(functions, arguments.output)
