"""Find a built-in function by its name, or a user's function by `module:name` or `file.py:name`.

The gate's worker runs this file with another version of fastact, so it uses only the public API.
"""

import runpy
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import fastact


class FunctionLoadError(Exception):
    """The function cannot be imported or fused."""


class FunctionNotFoundError(FunctionLoadError):
    """The function does not exist. The gate skips it, as the other version may have added it."""


def is_user_function(name: str) -> bool:
    return ":" in name


def parse_file_path(name: str) -> Path | None:
    """Return the path in `file.py:name`, or None if `name` has another form."""
    location = name.rpartition(":")[0]
    return Path(location).expanduser() if location.lower().endswith(".py") else None


def get_source_path(name: str) -> Path:
    """Return the file of a user's function that `find_function` has already loaded."""
    path = parse_file_path(name) or sys.modules[name.rpartition(":")[0]].__file__
    return Path(path or "/").resolve()


@cache
def _load_namespace(location: str, path: Path | None) -> dict[str, Any]:
    if path and not path.is_file():
        raise FunctionNotFoundError(f"there is no file {path}")
    # Python would prepend this directory. Appending it shadows no installed package.
    sys.path.append(str(path.resolve().parent if path else Path.cwd()))
    try:
        return runpy.run_path(str(path)) if path else vars(import_module(location))
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{location}.".startswith(f"{error.name}."):
            message = f"there is no module {location}; a file's name must end in .py"
            raise FunctionNotFoundError(message) from None
        message = f"{location} fails to load: {type(error).__name__}: {error}"
        raise FunctionLoadError(message) from None


@cache
def _load_user_function(name: str, working_directory: Path) -> Any:
    location, _, attribute = name.rpartition(":")
    path = parse_file_path(name)
    namespace = _load_namespace(location, path and working_directory / path)
    if attribute not in namespace:
        raise FunctionNotFoundError(f"{location} has no {attribute!r}; name a top-level function")
    if not callable(function := namespace[attribute]):
        raise FunctionLoadError(f"{name} is not a function: its type is {type(function).__name__}")
    try:
        return function if hasattr(function, "backward") else fastact.fuse(function)  # type: ignore[attr-defined,unused-ignore]
    except (TypeError, ValueError) as error:
        raise FunctionLoadError(f"{name}: {error}") from None


def find_function(name: str) -> Any:
    """Return the function `name`. A user's plain NumPy function is passed through `fuse`."""
    if is_user_function(name):
        return _load_user_function(name, Path.cwd())
    try:
        return fastact.get(name)
    except ValueError as error:
        raise FunctionNotFoundError(str(error).removeprefix("get: ")) from None
