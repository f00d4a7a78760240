"""Define and parse the options that several subcommands share."""

import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import fastact as fa
from fastact_kernels.threads import MAX_THREADS

from .._files import UserError
from ..costs import calls, lookup
from ..costs.results import FORMS, MAX_ELEMENTS, Selection

FUNCTION_HELP = "a built-in such as gelu, or your own function as file.py:name or module:name"
_DTYPE_ALIASES = {
    "float16": ("f16", "fp16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("f32", "fp32", "single"),
    "float64": ("f64", "fp64", "double"),
}
_DTYPE_NAMES = ", ".join(_DTYPE_ALIASES)


def parse_path(text: str) -> Path:
    if text == "-":
        raise ArgumentTypeError("'-' is not supported; pass a path")
    return Path(os.path.expanduser(text))


def load_function(name: str, forms: Iterable[str] = FORMS) -> Any:
    """Return the function `name`. A user's is called in each of `forms`, since `fuse` is lazy."""
    with redirect_stdout(sys.stderr):  # keeps what a user's file prints out of the tables
        try:
            function = lookup.find_function(name)
        except lookup.FunctionLoadError as error:
            raise UserError(str(error)) from None
        try:
            for form in forms if lookup.is_user_function(name) else ():
                calls.make_call(function, calls.BufferPool(), form, "float32", calls.ROW_LENGTH)()
        except Exception as error:
            raise UserError(f"{name} cannot be called: {type(error).__name__}: {error}") from None
    return function


def parse_function_name(text: str) -> str:
    """Return the canonical name. A user's function keeps its location, to differ from built-ins."""
    if path := lookup.parse_file_path(text):
        with suppress(ValueError):  # on another Windows drive
            path = Path(os.path.relpath(path.resolve()))  # so each side of the gate finds its copy
        text = f"{path.as_posix()}:{text.rpartition(':')[2]}"
    function = load_function(text)
    return text if lookup.is_user_function(text) else str(function.name)


def _parse_dtype(text: str) -> str:
    for name, aliases in _DTYPE_ALIASES.items():
        if text.lower() in (name, *aliases):
            if name == "bfloat16" and not find_spec("ml_dtypes"):
                raise UserError(f"--dtype {text} needs ml_dtypes: pip install ml_dtypes")
            return name
    raise UserError(f"--dtype must be one of {_DTYPE_NAMES}, got {text!r}")


def parse_size(text: str) -> str:
    """Return "cache", "memory", or the decimal form of a count such as 4096, 2^20, 1e6 or 64k."""
    size = text.lower().replace("**", "^").replace("_", "")
    if size in ("cache", "memory"):
        return size
    count = 0.0
    if power := re.fullmatch(r"(\d{1,9})\^(\d{1,2})", size):
        count = int(power[1]) ** int(power[2]) if len(size) < 9 else 0
    elif number := re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d+)?)([kmg]?)", size):
        count = float(number[1]) * 1024 ** " kmg".index(number[2] or " ")
    if not 1 <= count <= MAX_ELEMENTS or count % 1 or size.startswith("0"):  # as from "4,096"
        expected = "cache, memory, or 1 to 2^28 elements (4096, 2^20, 64k)"
        raise UserError(f"--sizes must be {expected}, got {text!r}")
    return str(int(count))


def _parse_thread_count(text: str) -> int:
    if text.lower() == "all":
        return get_default_thread_count()
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_THREADS):
        raise UserError(f"--threads must be all, or 1 to {MAX_THREADS}, got {text!r}")
    return int(text)


def get_default_thread_count() -> int:
    try:
        return fa.get_num_threads()
    except ValueError as error:  # FASTACT_NUM_THREADS is invalid
        raise UserError(str(error)) from None


def parse_list[T](
    option: str, texts: Sequence[str] | None, parse: Callable[[str], T], default: Iterable[T]
) -> list[T]:
    """Return the distinct values in `texts`, which are separated by spaces or commas."""
    words = []
    for text in texts or ():
        path = lookup.parse_file_path(text)  # a file's name may contain both separators
        words += [text] if path and os.path.isfile(path) else text.replace(",", " ").split()
    if texts and not words:
        raise UserError(f"{option} needs at least one value, got {' '.join(texts)!r}")
    return list(dict.fromkeys(map(parse, words) if words else default))


def parse_selection(arguments: Namespace, default: Selection) -> Selection:
    return Selection(
        parse_list("--functions", arguments.functions, parse_function_name, default.functions),
        parse_list("--dtype", arguments.dtype, _parse_dtype, default.dtypes),
        parse_list("--sizes", arguments.sizes, parse_size, default.sizes),
        parse_list("--threads", arguments.threads, _parse_thread_count, default.threads),
        default.forms,
    )


def add_selection(
    parser: ArgumentParser, default_sizes: str, threads: str = "thread counts, or all"
) -> None:
    sizes = "cache (half of L2), memory, or element counts such as 2^20"
    for option, metavar, help_text in (
        ("--functions", "NAME", f"{FUNCTION_HELP}; default: all built-ins"),
        ("--dtype", "DTYPE", f"{_DTYPE_NAMES}; default: float32 and float16"),
        ("--sizes", "SIZE", f"{sizes}; default: {default_sizes}"),
        ("--threads", "N", f"{threads}; default: 1"),
    ):
        parser.add_argument(option, nargs="+", action="extend", metavar=metavar, help=help_text)


def add_dtype(parser: ArgumentParser) -> None:
    help_text = f"one of {_DTYPE_NAMES}; default: float32"
    parser.add_argument("--dtype", type=_parse_dtype, default="float32", help=help_text)


def add_choice(parser: ArgumentParser, option: str, help_text: str, *choices: str) -> None:
    """Add a case-insensitive option. The first of `choices` is the default."""
    help_text += f"; default: {choices[0]}"
    parser.add_argument(option, choices=choices, default=choices[0], type=str.lower, help=help_text)


def add_format(parser: ArgumentParser, *extra_formats: str) -> None:
    add_choice(parser, "--format", "the output format", "text", "markdown", *extra_formats)


def add_overview(parser: ArgumentParser) -> None:
    help_text = "a row for every function, instead of the common ones that fit on a screen"
    parser.add_argument("--all", action="store_true", help=help_text)
    parser.add_argument(
        "--derivative", dest="form", action="store_const", const="derivative", default="forward",
        help="show the cost of each derivative instead",
    )  # fmt: skip


def add_plot(parser: ArgumentParser) -> None:
    help_text = "draw a chart to this .png, .svg or .pdf file"
    parser.add_argument("--plot", type=parse_path, metavar="FILE", help=help_text)
