"""Compiled kernels on disk. The cache only ever saves time: whatever is wrong with it counts as a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
import time
from typing import NamedTuple

from poolkit.system import host

__all__ = ["clear", "directory", "usage"]

MAX_BYTES = 128 << 20
_SUFFIX = ".kernel"
_DIGEST_BYTES = 16
_WRITES_PER_PRUNE = 64
_IMPORTED_NS = time.time_ns()


class Usage(NamedTuple):
    entries: int
    bytes: int


def directory() -> str | None:
    """Where kernels are kept, or None if POOLKIT_CACHE_DIR is "off"."""
    root = os.environ.get("POOLKIT_CACHE_DIR")
    if root == "off":
        return None
    root = root or os.path.join(host.cache_home(), "poolkit")
    return os.path.join(os.path.expanduser(root), "kernels")


def usage() -> Usage:
    """How many files the cache holds, and their size."""
    files = _files()
    return Usage(len(files), sum(status.st_size for _, status in files))


def clear() -> None:
    """Delete every cached kernel. Other processes may go on using the cache meanwhile."""
    for path, _ in _files():
        _remove(path)


def read(key: str) -> bytes | None:
    """What `write` stored under this key, if it is intact and nobody else could have written it."""
    folder = directory()
    if folder is None:
        return None
    name = _name(key)
    try:
        with open(os.path.join(folder, name), "rb", buffering=0) as file:
            if not host.is_private(file.fileno()):  # entries are run as machine code
                return None
            entry = file.read()
    except OSError:
        return None
    checksum, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if checksum == _checksum(name, content) else None


def write(key: str, content: bytes) -> None:
    """Store an entry, if the disk allows. Readers see all of it or nothing."""
    folder = directory()
    if folder is None:
        return
    name = _name(key)
    draft = os.path.join(folder, f"{name[0]}-draft-{os.getpid()}-{threading.get_ident()}-{name}")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(_checksum(name, content) + content)
        os.replace(draft, os.path.join(folder, name))
    except OSError:  # on Windows, also if another process is reading the same entry
        _remove(draft)
    # The name is as good as a die, and unlike a counter it also works for many short-lived processes.
    # Looking at a sixteenth of the entries keeps the pause short.
    if int(name[1:5], 16) % _WRITES_PER_PRUNE == 0:
        prune(MAX_BYTES // 16, prefix=name[0])


def prune(max_bytes: int, prefix: str = "") -> None:
    """Of the entries whose names start so, delete those used longest ago until the rest fit."""
    kept = 0
    for path, status in sorted(_files(prefix), key=lambda file: -max(file[1].st_atime, file[1].st_mtime)):
        kept += status.st_size
        if kept > max_bytes:
            _remove(path)


@functools.cache
def source_version(*paths: str) -> str | None:
    """A stamp that changes with any Python file at these paths within the package.

    None if one was edited after poolkit was imported, since the code that runs may be of either version.
    """
    package = os.path.dirname(__file__)
    try:
        stamps = sorted(stamp for path in paths for stamp in _stamps(os.path.join(package, path)))
    except OSError:  # a frozen or zipped application has no files to go by
        return None
    now = time.time_ns()
    if not stamps or any(_IMPORTED_NS < changed <= now for _, _, *times in stamps for changed in times):
        return None
    return _name(repr(stamps))


def _stamps(path: str) -> list[tuple[str, int, int, int]]:
    if path.endswith(".py"):
        status = os.stat(path)
        # Installers set the modification time to what they like, and on Windows no edit changes `ctime`.
        return [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)]
    with os.scandir(path) as entries:
        sources = [e.path for e in entries if e.name.endswith(".py") or (e.is_dir() and e.name[0] != "_")]
    return [stamp for source in sources for stamp in _stamps(source)]


def _name(key: str) -> str:
    return hashlib.blake2b(key.encode(), digest_size=_DIGEST_BYTES).hexdigest() + _SUFFIX


def _checksum(name: str, content: bytes) -> bytes:
    # With the name in it, a whole entry that was copied over another does not pass.
    return hashlib.blake2b(name.encode() + content, digest_size=_DIGEST_BYTES).digest()


def _files(prefix: str = "") -> list[tuple[str, os.stat_result]]:
    files = []
    if (folder := directory()) is not None:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(prefix) and entry.name.endswith(_SUFFIX):
                    with contextlib.suppress(OSError):  # another process has just removed it
                        files.append((entry.path, entry.stat()))
    return files


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
