"""The kernel cache: a private, size-limited directory of checksummed byte strings.

An entry is one file, which is replaced atomically, so readers and writers need no lock. Every
failure of the file system counts as a miss.
"""

import hashlib
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

from .source_digest import get_source_digest

MAX_BYTES = 2**28
SHARD_COUNT = 64  # subdirectories with equal shares of MAX_BYTES; a write scans only its own
_CHECKSUM_BYTES = 32
# Entries, and temporary files, which a killed writer leaves. No other file is ever deleted.
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(bin|[0-9a-f]{16}\.tmp)")


class CacheUnavailableError(OSError):
    """The message says why this process does not use the cache."""


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to a file. Windows' mode bits do not show that."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _get_directory() -> Path:
    """Return the directory, which may not exist yet, or raise `OSError` if it must not be used."""
    if (setting := os.environ.get("FASTACT_CACHE_DIR")) == "":
        raise CacheUnavailableError("FASTACT_CACHE_DIR is empty")
    try:
        if setting is None:
            from platformdirs import user_cache_dir

            setting = user_cache_dir("fastact", appauthor=False)
        directory = Path(setting).expanduser()
        # The profile's access control list is what excludes other users on Windows.
        if sys.platform == "win32" and not directory.resolve().is_relative_to(
            Path.home().resolve()
        ):
            raise CacheUnavailableError(f"{directory} is outside the user profile {Path.home()}")
    except RuntimeError as error:  # there is no home directory
        raise CacheUnavailableError(str(error)) from error
    with suppress(FileNotFoundError):
        if not _is_private(directory.stat()):
            raise CacheUnavailableError(f"another user owns or can write to {directory}")
    return directory


def _get_entry_path(key: str) -> Path:
    directory = _get_directory()
    if (source_digest := get_source_digest()) is None:
        raise CacheUnavailableError("fastact's source files are missing or changed after import")
    digest = hashlib.sha256(f"{source_digest}{key}".encode()).digest()
    return directory / f"{digest[0] % SHARD_COUNT:02}" / f"{digest.hex()}.bin"


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Include the name, so that an entry is invalid under any other key."""
    return hashlib.sha256(path.name.encode() + content).digest()


def read_entry(key: str) -> bytes | None:
    """Return the content that was written for `key`, or None if it is absent or corrupt."""
    try:
        with open(path := _get_entry_path(key), "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read(MAX_BYTES // SHARD_COUNT)
    except OSError:
        return None
    if checksum != _compute_checksum(path, content):
        return None
    with suppress(OSError):  # a read-only cache still serves hits
        os.utime(path)  # eviction is in order of modification time
    return content


def write_entry(key: str, content: bytes) -> None:
    """Store `content`, if possible. The checksum detects a write that a crash left incomplete."""
    if _CHECKSUM_BYTES + len(content) > MAX_BYTES // SHARD_COUNT:
        return
    with suppress(OSError):
        path = _get_entry_path(key)
        for directory in (path.parent.parent, path.parent):
            directory.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private(directory.stat()):
                return
        temporary = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            with open(temporary, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.write(_compute_checksum(path, content) + content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        _evict_entries(path.parent)


def _list_files(shard: Path) -> list[tuple[int, int, str]]:
    """Return the modification time, size and path of each of the cache's files in `shard`."""
    files = []
    with suppress(FileNotFoundError), os.scandir(shard) as entries:
        for entry in entries:
            if _FILE_NAME.fullmatch(entry.name):
                with suppress(FileNotFoundError):  # another process evicted or renamed it
                    status = entry.stat()
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
    return files


def _evict_entries(shard: Path) -> None:
    """Delete the least recently used files that exceed the shard's share of `MAX_BYTES`."""
    total_bytes = 0
    for _, size, path in sorted(_list_files(shard), reverse=True):
        total_bytes += size
        if total_bytes > MAX_BYTES // SHARD_COUNT:
            with suppress(OSError):
                os.unlink(path)


def describe_cache() -> str:
    """Return the directory and its size, or the reason why the cache is not used."""
    try:
        directory = _get_entry_path("").parent.parent
        shards = (directory / f"{index:02}" for index in range(SHARD_COUNT))
        total_bytes = sum(size for shard in shards for _, size, _ in _list_files(shard))
    except OSError as error:
        return f"off: {error}"
    return f"{directory}, {total_bytes / 2**20:.1f} of {MAX_BYTES // 2**20} MiB"
