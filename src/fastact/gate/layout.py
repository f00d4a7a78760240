"""Find a source tree's packages from its build configuration, without running any of it.

A setting that is malformed or computed is ignored. If a side then imports an installed copy,
`SourceTree.check_imports` raises.
"""

import ast
import configparser
import glob
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

# Settings below `tool` that name directories whose contents are top-level packages.
_SOURCE_DIRECTORY_KEYS = (
    "setuptools.packages.find.where",
    "pdm.build.package-dir",
    "uv.build-backend.module-root",
    "maturin.python-source",
    "whey.source-dir",
    "py-build-cmake.module.directory",
)


class PackageSource(NamedTuple):
    path: str  # relative to the project's directory
    installed_path: str = ""  # relative to site-packages


def is_project(directory: Path) -> bool:
    return any((directory / name).is_file() for name in ("pyproject.toml", "setup.cfg", "setup.py"))


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8"))
    except (OSError, ValueError):
        return {}


def _get_setting(table: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _get_values[Value](table: Any, dotted_key: str, value_type: type[Value]) -> list[Value]:
    """Return the values of a setting that is one `value_type` or a list of them."""
    setting = _get_setting(table, dotted_key)
    values = setting if isinstance(setting, list) else [setting]
    return [value for value in values if isinstance(value, value_type)]


def _get_items(table: Any, dotted_key: str) -> list[tuple[str, str]]:
    """Return the string entries of a setting that is a table."""
    items = [item for value in _get_values(table, dotted_key, dict) for item in value.items()]
    return [item for item in items if all(isinstance(part, str) for part in item)]


def read_project_name(directory: Path) -> str:
    return str(_get_setting(_read_toml(directory / "pyproject.toml"), "project.name") or "")


def _parse_package_dir(items: Iterable[tuple[str, str]]) -> list[PackageSource]:
    return [PackageSource(path, package.replace(".", "/")) for package, path in items]


def _parse_package_paths(paths: Iterable[str]) -> list[PackageSource]:
    return [PackageSource(path, PurePosixPath(path).name) for path in paths]


def _parse_hatch(build: Any) -> Iterator[PackageSource]:
    for table in (_get_setting(build, "targets.wheel"), build):
        yield from _parse_package_paths(_get_values(table, "packages", str))
        for key in ("sources", "dev-mode-dirs"):
            yield from map(PackageSource, _get_values(table, key, str))
        for key in ("sources", "force-include"):
            yield from (PackageSource(*item) for item in _get_items(table, key))


def _parse_pyproject(tool: Any) -> Iterator[PackageSource]:
    yield from _parse_hatch(_get_setting(tool, "hatch.build"))
    yield from _parse_package_dir(_get_items(tool, "setuptools.package-dir"))
    for key in _SOURCE_DIRECTORY_KEYS:
        yield from map(PackageSource, _get_values(tool, key, str))
    for package in _get_values(tool, "poetry.packages", dict):
        yield PackageSource(str(package.get("from", "")), str(package.get("to", "")))
    key = "scikit-build.wheel.packages"
    yield from _parse_package_paths(_get_values(tool, key, str))
    for installed_path, path in _get_items(tool, key):
        yield PackageSource(path, installed_path)


def _read_setup_cfg(path: Path) -> Iterator[PackageSource]:
    parser = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, ValueError):
        parser.read(path, "utf-8")
    entries = parser.get("options", "package_dir", fallback="").replace(",", "\n").splitlines()
    pairs = [entry.split("=", 1) for entry in entries if "=" in entry]
    yield from _parse_package_dir((name.strip(), value.strip()) for name, value in pairs)
    if where := parser.get("options.packages.find", "where", fallback="").strip():
        yield PackageSource(where)


def _read_setup_py(path: Path) -> Iterator[PackageSource]:
    try:
        module = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(module):
        if isinstance(node, ast.keyword) and node.arg == "package_dir":
            with suppress(ValueError, TypeError):
                arguments = {node.arg: ast.literal_eval(node.value)}
                yield from _parse_package_dir(_get_items(arguments, node.arg))


def _find_member_projects(directory: Path, tool: Any) -> Iterator[Path]:
    """Yield the workspace members and path dependencies, which have their own configurations."""

    def expand_patterns(key: str) -> list[Path]:
        patterns = _get_values(tool, key, str)
        names = [name for pattern in patterns for name in glob.glob(pattern, root_dir=directory)]
        return [directory / name for name in sorted(names)]

    excluded = expand_patterns("uv.workspace.exclude")
    yield from (path for path in expand_patterns("uv.workspace.members") if path not in excluded)
    for key in ("uv.sources", "poetry.dependencies"):
        for table in _get_values(tool, key, dict):
            for dependency in table.values():
                yield from (directory / path for path in _get_values(dependency, "path", str))


def _find_sources(root: Path, project_directories: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    """Yield the absolute `path` and the `installed_path` of each existing source below `root`."""
    pending, visited = list(project_directories), set[Path]()
    while pending:
        directory = pending.pop(0).resolve()
        if directory in visited or not (directory.is_relative_to(root) and directory.is_dir()):
            continue
        visited.add(directory)
        tool = _read_toml(directory / "pyproject.toml").get("tool")
        pending += _find_member_projects(directory, tool)
        sources = [
            *_parse_hatch(_read_toml(directory / "hatch.toml").get("build")),
            *_parse_pyproject(tool),
            *_read_setup_cfg(directory / "setup.cfg"),
            *_read_setup_py(directory / "setup.py"),
        ]
        # Every backend's defaults, and the only layouts that flit has.
        sources += [] if (directory / "src/__init__.py").exists() else [PackageSource("src")]
        for source in (*sources, PackageSource("")):
            path = directory / source.path
            if path.exists() and path.resolve().is_relative_to(root):
                yield path, source.installed_path


def find_import_directories(
    root: Path, project_directories: Iterable[Path], link_directory: Path
) -> list[Path]:
    """Return the `sys.path` entries that import the projects in `project_directories` from `root`.

    A package that the build renames gets a symbolic link in `link_directory`.
    """
    directories = []
    for path, installed_path in _find_sources(root, project_directories):
        parts = PurePosixPath(installed_path.strip("/")).parts
        directory = Path(*path.parts[: -len(parts) or None])
        if not parts or (directory.joinpath(*parts) == path and directory.is_relative_to(root)):
            directories.append(directory)
        # Below another link, the new one would be written into the source tree.
        elif (link := link_directory.joinpath(*parts)).resolve().is_relative_to(link_directory):
            with suppress(OSError):  # Windows may deny symbolic links
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path, target_is_directory=path.is_dir())
                directories.append(link_directory)
    return list(dict.fromkeys(path.resolve() for path in directories))
