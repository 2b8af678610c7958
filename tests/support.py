"""Helpers that tests in several folders share."""

import contextlib
import csv
import hashlib
import io
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from dccbench.cli.app import main
from dccbench.records.curve import read_curve

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SHARED = ROOT.parent / "shared"
TINY = FIXTURES / "tiny" / "tiny.toml"
BRAKED = FIXTURES / "tiny" / "braked.toml"
FAULTY = FIXTURES / "tiny" / "faulty.toml"

TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data in ../shared is absent")


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed")


@dataclass
class Done:
    code: int
    out: str
    err: str


def cli(*args):
    """Run the command line in this process, which saves importing torch again."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["dccbench", *map(str, args)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exited,
    ):
        main()
    return Done(exited.value.code or 0, out.getvalue(), err.getvalue())


def succeed(*args):
    done = cli(*args)
    assert done.code == 0, done.err
    return done


def refused(*args):
    """Return the message of a command that must end with status 2, in a line or two."""
    done = cli(*args)
    assert done.code == 2, done.err
    assert len(done.err.strip().splitlines()) <= 2, done.err
    return done.err


def start(*args, launcher=(), env=None, stderr=subprocess.STDOUT, **popen):
    """Start the command line as a process of its own."""
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "dccbench", *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        **popen,
    )


def fork(*args, log, before=lambda: None):
    """Start the command line in a copy of this process, which leads a new group and has torch loaded."""

    def child():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.argv = ["dccbench", *map(str, args)]
        sys.stdout = sys.stderr = log.open("w", buffering=1)
        before()
        main()

    import torch

    # OpenMP's threads do not survive a fork, and the child would wait for them.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    torch.set_num_threads(threads)
    return process


def wait_until(condition, timeout_s=180, every_s=0.2):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every_s)
    return value


def run_folders(out):
    return sorted(Path(out).glob("runs/*/"))


def results(out):
    return [json.loads(path.read_text()) for path in sorted(Path(out).glob("runs/*/result.json"))]


def statuses(out):
    return json.loads(succeed("status", out, "--json").out)


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def outcome(out):
    """All that an unbroken run and a resumed one must share, bit for bit."""
    keys = ("steps", "top1", "top5", "train_loss", "batch_fingerprint", "pixel_checksum")
    assert results(out), "no run finished"
    return {
        folder.name: (
            hashlib.sha256((folder / "weights.safetensors").read_bytes()).hexdigest(),
            (folder / "metrics.csv").read_text(),
            [point.model_dump(exclude={"images_per_second"}) for point in read_curve(folder)],
            tuple(result[key] for key in keys),
        )
        for folder, result in zip(run_folders(out), results(out), strict=True)
    }
