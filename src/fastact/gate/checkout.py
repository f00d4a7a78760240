"""The git operations of `check --base-ref`: locate the working tree, and export a ref."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from .._files import UserError


def _run_git(directory: Path, *arguments: str, error_message: str, **variables: str) -> str:
    command, environment = ["git", *arguments], os.environ | variables
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UserError(f"{error_message} ({reason})")
    return os.fsdecode(process.stdout).removesuffix("\n")


def find_root() -> Path:
    message = f"--base-ref must be run inside a git checkout, not in {Path.cwd()}"
    return Path(_run_git(Path(), "rev-parse", "--show-toplevel", error_message=message)).resolve()


def list_files(root: Path, *options: str) -> list[str]:
    names = _run_git(root, "ls-files", "-z", *options, error_message=f"git cannot list {root}")
    return list(filter(None, names.split("\0")))


def export_ref(root: Path, ref: str, output_directory: Path) -> None:
    """Write the files at `ref` to `output_directory`, without modifying the checkout at `root`."""
    message = f"--base-ref: git does not know the ref {ref!r}; a shallow clone may need `git fetch`"
    arguments = ["rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"]
    commit = _run_git(root, *arguments, error_message=message)
    # Not `git archive`, which omits the files marked export-ignore: often the tests.
    with tempfile.TemporaryDirectory() as index_directory:
        index, message = os.path.join(index_directory, "index"), f"git cannot export {ref!r}"
        prefix = f"--prefix={output_directory}/"
        for step in (["read-tree", commit], ["checkout-index", "-a", prefix]):
            _run_git(root, *step, error_message=message, GIT_INDEX_FILE=index)
    # Build tools generate a git-ignored version file, which many packages need in order to import.
    for name in list_files(root, "--others", "--ignored", "--exclude-standard", "--directory"):
        copy = output_directory / name
        is_in_package = copy.with_name("__init__.py").exists()
        if copy.name in ("_version.py", "version.py") and is_in_package and not copy.exists():
            shutil.copy(root / name, copy)
