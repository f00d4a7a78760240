"""The environments of the gate's two sides, base and head, and a check of what each imported.

If both sides imported the same installed package, any slowdown would pass.
"""

import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from .._files import UserError
from . import checkout, layout

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# A pool's threads wait for each other, so one preempted thread can multiply a call's time.
# NUMBA_NUM_THREADS is absent: it is a limit, above which `numba.set_num_threads` raises.
THREAD_COUNT_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "FASTACT_NUM_THREADS"),
)


class Side:
    """A Python interpreter with its installed packages."""

    def __init__(self, label: str, python: str = sys.executable) -> None:
        self.label, self.python = label, python
        self.working_directory, self.environment = Path.cwd(), dict(os.environ)
        self.set_thread_count(1)

    def set_thread_count(self, thread_count: int) -> None:
        """Set the default size of the workers' BLAS, OpenMP and fastact thread pools."""
        self.environment |= dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count))

    def check_imports(self, module_files: Mapping[str, str]) -> None:
        """Raise if a worker imported a module that does not belong to this side."""


def _is_in_site_packages(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


def _list_import_paths(files: Iterable[str]) -> Iterator[PurePath]:
    """Yield the paths that the Python files in `files` could have relative to `sys.path`."""
    sources = {PurePath(name) for name in files if name.endswith(".py")}
    for source in sources:
        for root in source.parents:
            if root / "__init__.py" not in sources:
                yield source.relative_to(root)


def _normalize_name(distribution_name: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution_name).lower()


def _read_direct_url(distribution: metadata.Distribution) -> Any:
    return json.loads(distribution.read_text("direct_url.json") or "{}")


class Project:
    """The current git checkout: `head` is its working tree, and `base` an export of `ref`."""

    def __init__(self, ref: str, temporary_directory: Path) -> None:
        self.root, directory = checkout.find_root(), temporary_directory.resolve()
        (base_root := directory / "base").mkdir()
        checkout.export_ref(self.root, ref, base_root)
        base_files = [str(path.relative_to(base_root)) for path in base_root.rglob("*.py")]
        head_files = checkout.list_files(self.root, "--recurse-submodules")
        self.import_paths = {*_list_import_paths(base_files), *_list_import_paths(head_files)}
        self.base = SourceTree(ref, self, base_root, directory / "base-links")
        self.head = SourceTree("the working tree", self, self.root, directory / "head-links")

    def is_source(self, path: Path) -> bool:
        """Whether `path` is in the working tree, but not in a virtual environment there."""
        prefix = Path(sys.prefix).resolve()
        if self.root in prefix.parents and path.is_relative_to(prefix):
            return False
        return path.is_relative_to(self.root) and not _is_in_site_packages(path)

    def _find_origin(self, distribution: metadata.Distribution) -> Path | None:
        """Return the working tree's directory that `distribution` was installed from, if any."""
        origin = _read_direct_url(distribution)
        if "dir_info" not in origin:
            return None
        directory = Path(url2pathname(urlsplit(origin.get("url", "")).path)).resolve()
        return directory if directory.is_relative_to(self.root) else None

    @cached_property
    def installed_directories(self) -> list[Path]:
        """The working tree's directories that were installed, as by `pip install ./python`."""
        return sorted(filter(None, map(self._find_origin, metadata.distributions())))

    @cached_property
    def installed_files(self) -> set[Path]:
        """The files installed from this project, including extensions without Python source."""
        paths, name = set[Path](), _normalize_name(layout.read_project_name(self.root))
        for distribution in metadata.distributions():
            has_same_name = name and _normalize_name(distribution.name or "") == name
            if self._find_origin(distribution) or has_same_name:
                # An editable install's Python files are import hooks, which both sides load.
                is_editable = _read_direct_url(distribution).get("dir_info", {}).get("editable")
                for file in distribution.files or ():
                    if not (is_editable and file.suffix == ".py"):
                        paths.add(Path(str(file.locate())).resolve())
        return paths


class SourceTree(Side):
    """This interpreter, with the sources below `root` ahead of the installed packages."""

    def __init__(self, label: str, project: Project, root: Path, link_directory: Path) -> None:
        super().__init__(label)
        self._project, self.root = project, root
        self.working_directory = cwd = self.translate_path(Path())
        cwd.mkdir(parents=True, exist_ok=True)
        # First what an editable install or PYTHONPATH names, then the build configuration's paths.
        sources = filter(project.is_source, (Path(entry).resolve() for entry in sys.path))
        paths = list(map(self.translate_path, sources))
        installed = map(self.translate_path, project.installed_directories)
        projects = [cwd, *filter(layout.is_project, cwd.parents), root, *installed]
        paths += layout.find_import_directories(root, projects, link_directory)
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        entries = [*map(str, filter(Path.is_dir, paths)), *map(os.path.abspath, inherited)]
        self.environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(entries))

    def translate_path(self, path: Path) -> Path:
        """Return this side's counterpart of `path`, a path in the working tree."""
        if not path.resolve().is_relative_to(checkout_root := self._project.root):
            raise UserError(f"{path} is outside the checkout {checkout_root}; pass a path in it")
        return self.root / path.resolve().relative_to(checkout_root)

    def _is_foreign(self, module: str, file: Path) -> bool:
        """Whether `file` belongs to the other side, or to an installed copy of the project."""
        project = self._project
        if not _is_in_site_packages(file):
            if file.is_relative_to(self.root) or file.is_relative_to(_STANDARD_LIBRARY):
                return False
            if project.is_source(file):
                return True
        depth = module.count(".") + 1 + (file.name == "__init__.py")
        is_copy = PurePath(*file.parts[-depth:]) in project.import_paths
        return is_copy or file in project.installed_files

    def check_imports(self, module_files: Mapping[str, str]) -> None:
        for module, file in module_files.items():
            if self._is_foreign(module, Path(self.working_directory, file).resolve()):
                raise UserError(
                    f"{self.label} did not run its own code: it imported {module} from {file}. "
                    "Add that module's source directory to PYTHONPATH; code that needs a build "
                    "step cannot be compared"
                )
