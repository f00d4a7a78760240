"""The command line's error type, and atomic writing of its output files."""

import os
import re
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

_DESCRIPTOR_PATH = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")
_MAX_SYMLINKS = 40  # Linux's limit


class UserError(Exception):
    """A bad argument or file. The command line prints it as one line and exits with status 2."""


def _find_stream(path: Path) -> int | Path | None:
    """Return the descriptor, device or pipe behind `path`, which must not be replaced, or None."""
    link = path
    for _ in range(_MAX_SYMLINKS):  # `realpath` would also follow a descriptor's link to its file
        link = Path(os.path.realpath(link.parent), link.name)
        if match := _DESCRIPTOR_PATH.fullmatch(str(link)):
            return int(match["number"]) if match["process"] in (None, str(os.getpid())) else path
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    if path.exists() and not path.is_file():
        return path
    for descriptor in (1, 2):  # as in `--json log >> log`
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def check_writable(path: Path) -> None:
    """Raise if `path` cannot be written, so that a command fails before a long measurement."""
    if path.is_dir():
        raise UserError(f"cannot write {path}: it is a directory; pass a file name")
    if isinstance(stream := _find_stream(path), int):
        try:
            os.write(stream, b"")
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None
        return
    directory = Path(os.path.realpath(path)).parent
    if not stream and not directory.is_dir():
        raise UserError(f"cannot write {path}: there is no directory {directory}; create it")
    if not stream and not os.access(directory, os.W_OK):
        raise UserError(f"cannot write {path}: {directory} is read-only; use another directory")
    if path.exists() and not os.access(path, os.W_OK):
        raise UserError(f"cannot write {path}: it is read-only; change its mode or the name")


def _copy_permissions(original: Path, replacement: Path) -> None:
    status = original.stat()
    if sys.platform != "win32":
        for user, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # changing the owner needs a privilege
                os.chown(replacement, user, group)
    if replacement.stat().st_gid == status.st_gid:
        shutil.copystat(original, replacement)  # includes the access control list
        os.utime(replacement)
    else:  # the group changed, so limit its permissions to those of "others"
        mode = stat.S_IMODE(status.st_mode)
        replacement.chmod(mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3))


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a regular file atomically, keeping its permissions, or append to a stream."""
    if (stream := _find_stream(path)) is not None:
        is_descriptor = isinstance(stream, int)  # keeps its own offset and append mode
        with open(stream, "wb" if is_descriptor else "ab", closefd=not is_descriptor) as file:
            file.write(content)
        return
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".fastact-{os.urandom(8).hex()}.tmp")
    mode = 0o600 if path.exists() else 0o666  # private until `_copy_permissions`
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
        if path.exists():
            _copy_permissions(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
