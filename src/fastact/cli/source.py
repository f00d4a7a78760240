"""Print a kernel's assembly, or its complete CUDA source."""

from argparse import ArgumentParser, Namespace
from operator import attrgetter

from fastact_kernels.ir.program import Program

from .._files import UserError
from .._frontend.definition import DerivativeMode
from ..costs.calls import lookup_dtype
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    help_text = f"{options.FUNCTION_HELP}; append .grad or .backward for a derivative"
    parser.add_argument("name", metavar="NAME", help=help_text)
    options.add_choice(parser, "--backend", "the code generator", "cpu", "cuda")
    options.add_dtype(parser)


def get_program(full_name: str, dtype: str) -> Program:
    """Return the program for `[location:]name[.derivative_mode]`, with default parameters."""
    location, colon, qualified_name = full_name.rpartition(":")
    name, _, mode = qualified_name.partition(".")
    function = options.load_function(location + colon + name)
    if not hasattr(function, "schema"):
        raise UserError(f"{full_name} has no fastact kernel; pass a built-in or fusible function")
    modes = [each.attribute for each in DerivativeMode if hasattr(function, each.attribute)]
    modes += ["grad.grad"] * ("grad" in modes)
    if mode and mode not in modes:
        raise UserError(f"{name} has no derivative mode {mode!r}; use one of {', '.join(modes)}")
    function = attrgetter(mode)(function) if mode else function
    try:
        program: Program = function.dispatcher.get_default_program(lookup_dtype(dtype))
    except TypeError as error:
        raise UserError(str(error)) from None
    return program


def run_command(arguments: Namespace) -> None:
    from .._dispatch.dispatcher import get_backend

    program = get_program(arguments.name, arguments.dtype)
    print(get_backend(arguments.backend == "cuda").render_source(program))
