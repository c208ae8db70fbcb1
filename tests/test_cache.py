import errno
import os
import stat
import time
from pathlib import Path

import pytest
from safety.processes import needs_posix

from poolkit import cache


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("POOLKIT_CACHE_DIR", str(tmp_path))
    return Path(cache.directory())


def test_entries_come_back():
    cache.write("key", b"line\r\nends\n\x1a")
    assert (cache.read("key"), cache.read("other")) == (b"line\r\nends\n\x1a", None)


def test_writing_an_entry_that_is_being_read_leaves_one_whole_entry(folder):
    cache.write("key", b"code")
    with next(folder.iterdir()).open("rb"):
        cache.write("key", b"code")
    assert (cache.read("key"), cache.usage().entries) == (b"code", 1)


@needs_posix
def test_entries_are_private(folder):
    cache.write("key", b"code")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_every_truncation_and_flipped_byte_is_a_miss(folder):
    cache.write("key", b"some machine code")
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            assert cache.read("key") is None


def test_an_entry_under_anothers_name_is_a_miss(folder):
    cache.write("a", b"1")
    cache.write("b", b"2")
    first, second = folder.iterdir()
    first.replace(second)
    assert cache.read("a") is cache.read("b") is None


@needs_posix
def test_an_entry_that_others_may_write_is_a_miss(folder):
    cache.write("key", b"code")
    next(folder.iterdir()).chmod(0o666)
    assert cache.read("key") is None


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("step", ["makedirs", "open", "replace"])
def test_a_failed_write_is_silent_and_leaves_nothing(monkeypatch, step, error):
    def fail(*args, **kwargs):
        raise OSError(error, os.strerror(error))

    with monkeypatch.context() as patch:
        patch.setattr(os, step, fail)
        cache.write("key", b"code")
    assert cache.usage() == (0, 0)


def test_writing_keeps_the_cache_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    monkeypatch.setattr(cache, "_WRITES_PER_PRUNE", 4)
    for number in range(1000):
        cache.write(str(number), bytes(1000))
    assert cache.usage().entries < 150


def test_pruning_drops_the_oldest_and_clearing_spares_other_files(folder):
    cache.write("old", bytes(100))
    os.utime(next(folder.iterdir()), (1, 1))
    cache.write("new", bytes(100))
    (folder / "notes.txt").write_text("not ours")
    cache.prune(200)
    assert (cache.read("old"), cache.read("new")) == (None, bytes(100))
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_the_cache_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("POOLKIT_CACHE_DIR", "off")
    cache.write("key", b"code")
    assert cache.directory() is cache.read("key") is None


def test_the_source_version_follows_edits_and_is_withheld_during_them(monkeypatch, tmp_path):
    source = tmp_path / "generators" / "deep" / "kernel.py"
    source.parent.mkdir(parents=True)
    versions = []
    for text in ("x = 1", "x = 2"):
        time.sleep(0.02)  # a tick of the file system's clock
        source.write_text(text)
        monkeypatch.setattr(cache, "_IMPORTED_NS", time.time_ns())
        versions.append(cache.source_version.__wrapped__(str(tmp_path)))
    assert None not in versions
    assert versions[0] != versions[1]
    monkeypatch.setattr(cache, "_IMPORTED_NS", 0)
    assert cache.source_version.__wrapped__(str(tmp_path)) is None
