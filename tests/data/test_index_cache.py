import os

import pytest

from dccbench.data.cache import INDEX_VERSION, index_folder
from dccbench.data.dataset import open_dataset
from tests.data import layouts
from tests.data.layouts import IDS, encode, made_up, picture, write


@pytest.fixture(autouse=True)
def cache_everything(monkeypatch):
    monkeypatch.setattr("dccbench.data.cache.MIN_ROWS", 0)


def fingerprint(root):
    return open_dataset(str(root)).spec.fingerprint


@pytest.mark.parametrize("layout", [layouts.ilsvrc, layouts.webdataset])
def test_a_second_open_scans_nothing_and_the_source_is_never_written(tmp_path, monkeypatch, layout):
    root = layout(tmp_path, made_up())
    files = set(root.rglob("*"))
    first = fingerprint(root)
    monkeypatch.delattr("dccbench.data.sources.tar.Tar.files")
    monkeypatch.delattr("dccbench.data.content_order._by_files")
    assert fingerprint(root) == first
    assert set(root.rglob("*")) == files


@pytest.mark.parametrize("layout", [layouts.folders, layouts.ilsvrc])
def test_an_edit_that_keeps_size_and_modification_time_is_seen(tmp_path, layout):
    pictures = made_up(kind="BMP")
    root = layout(tmp_path, pictures)
    first, times = fingerprint(root), {file: file.stat().st_mtime_ns for file in root.rglob("*")}
    pictures.train[0] = IDS[2], encode(picture(99), "BMP")
    layout(tmp_path, pictures)
    for file, time in times.items():
        os.utime(file, ns=(time, time))
    assert fingerprint(root) != first


@pytest.mark.parametrize(
    "damage", [lambda c: b"", lambda c: c[:-40], lambda c: c[:200] + b"\xff" * 8 + c[208:]]
)
def test_a_damaged_index_is_built_again(tmp_path, damage):
    root = layouts.ilsvrc(tmp_path, made_up())
    first, indexes = fingerprint(root), list(index_folder().iterdir())
    assert len(indexes) == 6
    for file in indexes:
        write(file, damage(file.read_bytes()))
    assert fingerprint(root) == first


def test_another_version_of_the_index_is_not_read(tmp_path, monkeypatch):
    root = layouts.ilsvrc(tmp_path, made_up())
    first, old_folder = fingerprint(root), index_folder()
    monkeypatch.setattr("dccbench.data.cache.INDEX_VERSION", INDEX_VERSION + 1)
    assert fingerprint(root) == first
    assert index_folder() != old_folder
    assert len(list(index_folder().iterdir())) == 6


def test_an_unwritable_cache_only_warns(tmp_path, monkeypatch, caplog):
    root = layouts.ilsvrc(tmp_path / "data", made_up())
    first = fingerprint(root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(write(tmp_path / "a file", "")))
    assert fingerprint(root) == first
    assert "Set XDG_CACHE_HOME" in caplog.text


def test_old_indexes_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("dccbench.data.cache.MAX_FILES", 3)
    fingerprint(layouts.ilsvrc(tmp_path, made_up()))
    assert len(list(index_folder().iterdir())) == 3
