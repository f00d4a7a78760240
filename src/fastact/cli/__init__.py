"""The `fastact` command line. Each subcommand is a module with `add_arguments` and `run_command`.

Every subcommand's module is imported at startup, so each defers its slow imports to `run_command`.
"""

import argparse
import errno
import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from .. import __version__
from .._files import UserError
from . import accuracy, bench, check, compare, info, plot, source

COMMANDS = (bench, compare, check, accuracy, plot, source, info)
EXIT_ERROR, EXIT_SIGINT, EXIT_SIGPIPE = 2, 130, 141  # a shell reports a signal as 128 + its number


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _parse_and_run(argv: Sequence[str]) -> int:
    parser = _RaisingParser(prog="fastact", description="Fast, accurate activation functions.")
    parser.add_argument("--version", action="version", version=f"fastact {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    if isinstance(sys.stdout, io.TextIOWrapper):  # tables contain σ and × in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        arguments = parser.parse_args(argv)
        return int(arguments.run_command(arguments) or 0)
    finally:
        print(end="", flush=True)  # now, while a write error can still set the exit status


def _is_broken_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def _format_error(error: Exception) -> str:
    if not isinstance(error, UserError | OSError | MemoryError):  # a bug
        return "".join(traceback.format_exception(error)).rstrip()
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    return " ".join(["fastact:", *message.split()])


def _discard_unwritable_output() -> None:
    """Otherwise Python's flush at exit fails again, and changes the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _report_failure(argv: Sequence[str], exit_status: int, message: str) -> int:
    if argv and argv[0] == "check":
        with suppress(OSError):
            check.report_error(argv[1:], exit_status, message.removeprefix("fastact: "))
    return exit_status


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        return _parse_and_run(argv)
    except KeyboardInterrupt:
        return _report_failure(argv, EXIT_SIGINT, "interrupted")
    except Exception as error:  # an uncaught one would exit with 1, which is the gate's "slower"
        if _is_broken_pipe(error):  # the reader, such as `head`, has exited
            return EXIT_SIGPIPE
        message = _format_error(error)
        if sys.stderr:  # None if it is closed, and `print` would then write to stdout
            with suppress(OSError):
                print(message, file=sys.stderr)
        return _report_failure(argv, EXIT_ERROR, message)
    finally:
        _discard_unwritable_output()
