"""A run's lock, on file systems that lock on one node only or keep a crashed node's lock."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from dccbench.cluster.status import read_status
from dccbench.records import lock
from dccbench.records.formats import Job
from dccbench.records.jobs import Queue
from tests.support import FIXTURES, ROOT, wait_until

# On another machine, with a record lock that is not seen from here.
OTHER_NODE = """
import os, sys, pathlib
from dccbench.records import lock
lock._machine, lock.TOUCH_EVERY_S, os.lockf = lambda: "other", 0.05, lambda *arguments: None
with lock.hold(pathlib.Path(sys.argv[1])) as acquired:
    print(acquired, flush=True)
    sys.stdin.read()
"""
# What a crashed node leaves on NFS, and all that the first release took.
RECORD_LOCK = """
import os, sys
file = open(sys.argv[1], "ab")
os.lockf(file.fileno(), os.F_LOCK, 0)
print(True, flush=True)
sys.stdin.read()
"""


@contextmanager
def holder(program, path, acquires=True):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, path], cwd=ROOT, **pipes) as process:
        assert process.stdout.readline() == f"{acquires}\n"
        yield process


def can_hold(path):
    with lock.hold(path) as acquired:
        return acquired


def leave_claim(folder):
    """Job 41_2 made it on another node, after one restart."""
    return shutil.copyfile(FIXTURES / "claim-v1" / "claim.json", folder / ".lock.claim1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lock"


def test_two_nodes_keep_each_other_out_for_as_long_as_one_lives(path):
    with holder(OTHER_NODE, path):
        (claim,) = path.parent.glob(".*")
        os.utime(claim, (0, 0))
        wait_until(lambda: lock.is_held(path))
        assert not can_hold(path)

    with lock.hold(path) as acquired, holder(OTHER_NODE, path, acquires=False):
        assert acquired
    assert list(path.parent.iterdir()) == [path]


def test_a_stalled_owner_that_was_taken_over_ends_itself(path, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_S", -60)
    with holder(OTHER_NODE, path) as other, lock.hold(path) as acquired:
        assert acquired
        assert other.wait(180) == -signal.SIGKILL


def test_a_stalled_owner_ends_itself_even_if_its_successor_has_gone(path, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_S", -60)
    with holder(OTHER_NODE.replace("with lock", "lock.EXPIRY_S = -60\nwith lock"), path) as other:
        other.send_signal(signal.SIGSTOP)
        assert can_hold(path)
        other.send_signal(signal.SIGCONT)
        assert other.wait(180) == -signal.SIGKILL


def test_a_crashed_nodes_lock_expires(path):
    claim = leave_claim(path.parent)
    with holder(RECORD_LOCK, path):
        assert not can_hold(path)
        os.utime(claim, (0, 0))
        assert not lock.is_held(path)
        assert can_hold(path)
        assert can_hold(path)


@pytest.mark.parametrize(("task", "restarts", "takes_over"), [(2, 2, True), (2, 1, False), (3, 2, False)])
def test_only_the_same_job_requeued_takes_over_at_once(path, monkeypatch, task, restarts, takes_over):
    leave_claim(path.parent)
    for name, value in {"ARRAY_JOB_ID": 41, "ARRAY_TASK_ID": task, "RESTART_COUNT": restarts}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with holder(RECORD_LOCK, path):
        assert can_hold(path) == takes_over


def test_a_claim_ends_with_a_job_that_has_left_the_queue(tmp_path):
    out = shutil.copytree(FIXTURES / "queued-v1", tmp_path / "out")
    (folder,) = out.glob("runs/*")
    leave_claim(folder)
    lock.expire(folder / "lock", "6_0")
    assert [status.state for status in read_status(out, Queue()).runs] == ["running"]

    Job(job_id="41_2", log_prefix="slurm/logs/41_2_").write(folder)
    assert [status.state for status in read_status(out, Queue()).runs] == ["cancelled"]
    lock.expire(folder / "lock", "41_2")
    assert can_hold(folder / "lock")


def test_a_process_of_the_first_release_is_respected(path):
    with holder(RECORD_LOCK, path):
        assert lock.is_held(path)
        assert not can_hold(path)
    assert can_hold(path)


def test_a_killed_owner_on_this_machine_frees_it_at_once(path):
    with holder(OTHER_NODE.replace("lock._machine,", "# "), path) as owner:
        assert not can_hold(path)
        owner.kill()
    assert can_hold(path)


def test_a_claim_that_is_still_being_written_counts(path):
    (path.parent / ".lock.claim1").touch()
    assert not can_hold(path)


def test_a_wait_outlasts_a_signal_and_a_process_does_not_get_its_own_lock_twice(path, monkeypatch):
    monkeypatch.setattr(lock, "RETRY_S", 0.01)
    previous = signal.signal(signal.SIGUSR2, lambda *_: other.stdin.close())
    with holder(RECORD_LOCK, path) as other:
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2)).start()
        with lock.hold(path, wait=True) as acquired:
            signal.signal(signal.SIGUSR2, previous)
            assert acquired
            assert lock.is_held(path)
            assert not can_hold(path)
