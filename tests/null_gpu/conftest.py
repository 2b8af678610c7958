import json
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass

import pytest

from tests.cluster.conftest import _slurm_folder
from tests.cluster.local_slurm import PROGRAMS, running_cluster
from tests.null_gpu.build import build, obstacle


@dataclass
class Ended:
    code: int
    out: str
    err: str
    process_id: int
    # What the stand-in noted, as (process, detail) by event.
    events: dict[str, list[tuple[int, str]]]

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def gpus_taken(self):
        return sorted(gpu for _, gpu in self.events["context"])


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(reason)
    return build(tmp_path_factory.mktemp("null-gpu"))


@pytest.fixture
def python_on_gpu(stand_in, tmp_path):
    """Run Python on GPUs in exclusive mode. No fork may call CUDA, and no work may escape a capture."""

    def run(*arguments, code=0, **variables):
        log = tmp_path / "null-gpu.log"
        log.write_text("")
        own = {"NULL_GPU_LOG": log, "NULL_GPU_EXCLUSIVE": tmp_path, **variables}
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=inherited | stand_in | {name: str(value) for name, value in own.items()},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        out, err = process.communicate()
        events = defaultdict(list)
        for line in log.read_text().splitlines():
            process_id, event, detail = line.split(maxsplit=2)
            events[event].append((int(process_id), detail))
        assert process.returncode == code, err + out
        assert not events["inherited"]
        assert not events["escaped"]
        return Ended(process.returncode, out, err, process.pid, events)

    return run


@pytest.fixture
def on_gpu(python_on_gpu):
    return lambda *arguments, **options: python_on_gpu("-m", "dccbench", *arguments, **options)


@pytest.fixture
def cluster():
    with _slurm_folder(PROGRAMS, "slurm-wlm munge") as folder, running_cluster(folder):
        yield
