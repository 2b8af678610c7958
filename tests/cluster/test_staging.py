"""Copying data to a node's disk."""

import signal
from pathlib import Path

from dccbench.cluster.staging import stage
from dccbench.records import lock
from dccbench.runtime.signals import StopSignals


def test_each_form_of_one_data_set_is_found_where_it_was_staged(tmp_path):
    folder, disk, fingerprint = tmp_path / "unpacked", str(tmp_path / "disk"), "f" * 64
    archives = [tmp_path / "python.tar.gz", tmp_path / "binary.tar.gz"]
    folder.mkdir()
    for file in (folder / "train", *archives):
        file.write_text(file.name)

    for _ in range(2):
        assert Path(stage(str(archives[0]), disk, fingerprint, lambda: False)).read_text() == "python.tar.gz"
        assert Path(stage(str(folder), disk, fingerprint, lambda: False), "train").read_text() == "train"
        assert Path(stage(str(archives[1]), disk, fingerprint, lambda: False)).read_text() == "binary.tar.gz"


def test_a_signal_ends_a_copy_or_the_wait_for_one_and_the_job_reads_the_original(tmp_path, monkeypatch):
    data, disk = tmp_path / "data.tar", tmp_path / "disk"
    data.write_text("whole")
    monkeypatch.setattr("dccbench.cluster.staging.CHUNK_BYTES", 1)

    assert stage(str(data), str(disk), "f", iter([False, False, True, True]).__next__) == str(data)
    assert [path.read_text() for path in disk.glob("*/data.tar")] == ["w"]

    monkeypatch.setattr("time.sleep", lambda seconds: signal.raise_signal(signal.SIGUSR2))
    with lock.hold(next(disk.glob("*.lock"))), StopSignals().caught() as stop:
        assert stage(str(data), str(disk), "f", lambda: bool(stop.received)) == str(data)

    staged = Path(stage(str(data), str(disk), "f", lambda: False))
    assert (staged.parents[1], staged.read_text()) == (disk, "whole")
