"""Identify the source code that this process runs, for the keys of the kernel cache."""

import hashlib
import os
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from .. import IMPORT_TIME_NS

_PACKAGES = "fastact_kernels", "fastact"
_verified_specs: dict[str, Any] = {}  # by module name; reloading a module replaces its spec


@cache
def _hash_sources() -> str:
    digest = hashlib.sha256()
    for spec in filter(None, map(find_spec, _PACKAGES)):
        for root in spec.submodule_search_locations or ():
            for directory, subdirectories, names in os.walk(root):
                subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
                for name in sorted(names):
                    if name.endswith(".py") and not name.startswith("."):  # an editor's lock file
                        with open(path := os.path.join(directory, name), "rb", 0) as file:
                            source = file.read()
                        digest.update(ascii((path.removeprefix(root), len(source))).encode())
                        digest.update(source)
    return digest.hexdigest()


def _is_loaded_from_current_source(spec: Any) -> bool:
    if not str(getattr(spec, "origin", None)).endswith(".py"):
        return False
    status = os.stat(spec.origin)
    # An installer may preserve the modification time. On Windows, ctime is the creation time.
    return (status.st_mtime_ns if sys.platform == "win32" else status.st_ctime_ns) < IMPORT_TIME_NS


def get_source_digest() -> str | None:
    """Return a digest of both packages' files, or None if those may not be the code that runs.

    That is so if a loaded module has no source file, or if its file changed after the import.
    """
    try:
        digest = _hash_sources()
        for name, module in sys.modules.copy().items():
            if name.startswith("fastact") and name.partition(".")[0] in _PACKAGES:
                spec = getattr(module, "__spec__", None)
                if _verified_specs.get(name) is not spec:
                    if not _is_loaded_from_current_source(spec):
                        return None
                    _verified_specs[name] = spec
    except OSError:
        return None
    return digest
