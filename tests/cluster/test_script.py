"""What every job's script does around its Python, on a real SLURM."""

import json
import os
import shutil
import signal
import sys
from functools import partial

import pytest

from dccbench.cluster import scheduler
from dccbench.cluster.status import sweep_status
from dccbench.records import lock
from dccbench.records.jobs import LAUNCH_MARK
from dccbench.runtime.signals import StopSignals
from tests.cluster.local_slurm import slurm
from tests.cluster.small_jobs import NOT_YET, log_text, needing_launches, queue, wait_for_the_end
from tests.support import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM], ids=["USR2", "TERM"])
def test_a_signal_that_comes_while_a_job_loads_reaches_its_handler(tmp_path, number):
    class SignalOnLoading:
        def __reduce__(self):
            return signal.raise_signal, (number,)

    def received(_):
        with StopSignals().caught() as stop:
            print("received", stop.received)

    queue(tmp_path, partial(received, SignalOnLoading()), "setup=['echo from setup']")
    wait_for_the_end(tmp_path)

    assert log_text(tmp_path).startswith(f"{LAUNCH_MARK}\nfrom setup\n")
    assert f"received {number}" in log_text(tmp_path)


def test_a_job_outlasts_four_time_limits(tmp_path):
    """submitit alone gives up after three. Only the last is waited for: SLURM's own warning."""

    def near_the_limit(launch):
        if launch < 4:
            signal.raise_signal(signal.SIGUSR2)
        else:
            os.system("scontrol update JobId=$SLURM_JOB_ID TimeLimit=15")

    queue(tmp_path, needing_launches(5, near_the_limit), "warning_seconds=900")
    wait_for_the_end(tmp_path)

    assert "launch 5 began" in log_text(tmp_path)
    assert "TIME LIMIT" not in log_text(tmp_path)


def test_a_warning_during_the_setup_lines_is_not_missed(tmp_path):
    # SLURM looks at time limits every 30 s, and warns once.
    slow = "scontrol update JobId=$SLURM_JOB_ID TimeLimit=15; sleep 35"
    setup = f"""setup=['set -eu', '[ -n "${{SLURM_RESTART_COUNT-}}" ] || {{ {slow}; }}']"""
    queue(tmp_path, needing_launches(2), "warning_seconds=900", setup)

    wait_until(lambda: "launch 2 began" in log_text(tmp_path), 600, every_s=1)


def test_a_job_in_a_container_is_requeued_though_the_controller_is_busy(tmp_path):
    # Like a container, it has none of SLURM's commands, starts elsewhere, and is signalled as it starts.
    wrapper = program(tmp_path / "a container", 'kill -USR2 $$; kill -TERM $$; cd /; PATH=/none "$@"')
    program(tmp_path / "scontrol", f'mkdir {tmp_path}/failed && exit 1\nexec {shutil.which("scontrol")} "$@"')

    def warn(launch):
        import dccbench

        print(os.environ["PATH"], os.environ["FROM_SRUN"], dccbench.__file__)
        signal.raise_signal(signal.SIGUSR2)

    settings = (
        f"setup=['export PATH={tmp_path}:$PATH HERE={tmp_path}']",
        f"""python='"$HERE/{wrapper.name}" {sys.executable}'""",
        "srun_options=--export=ALL,FROM_SRUN=1",
    )
    queue(tmp_path / "out", needing_launches(2, warn), *settings)
    wait_for_the_end(tmp_path / "out")

    assert f"/none 1 {tmp_path}/out/slurm/" in log_text(tmp_path / "out")
    assert "launch 2 began" in log_text(tmp_path / "out")
    assert (tmp_path / "failed").exists()


@pytest.mark.parametrize("export", ["", "NONE"])
def test_no_variable_overrules_the_script_or_reaches_the_ranks(tmp_path, monkeypatch, export):
    steering = {
        **{"SBATCH_EXPORT": "NONE", "SBATCH_GRES": "gpu:2", "SBATCH_GPUS_PER_NODE": "2"},
        **{"SBATCH_MEM_PER_NODE": "7", "SBATCH_MEM_PER_CPU": "7", "SBATCH_ARRAY_INX": "0-3"},
        **{"SBATCH_PARTITION": "main", "SBATCH_JOB_NAME": "mine", "SBATCH_SIGNAL": "INT@5"},
        **{"SRUN_EXPORT_ENV": "NONE", "SLURM_GPUS": "2", "SLURM_HINT": "none", "SQUEUE_PARTITION": "main"},
        **{"MASTER_PORT": "29500", "SUBMITIT_PREEMPT_SIGNAL": "USR1"},
    }
    seen = tmp_path / "seen.json"
    settings = (
        "partition=scavenge",
        "memory_gb=1",
        "setup=['export MINE=1']",
        f'sbatch={{export="{export}"}}',
    )
    with monkeypatch.context() as patch:
        for name, value in steering.items():
            patch.setenv(name, value)
        # submitit read its variable when it was imported.
        patch.setattr("submitit.JobEnvironment.USR_SIG", "USR1")
        job_id = queue(tmp_path, lambda: seen.write_text(json.dumps(dict(os.environ))), *settings)
        assert steering.items() <= os.environ.items()
        wait_for_the_end(tmp_path)

    variables = json.loads(seen.read_text())
    assert not variables.items() & steering.items()
    assert variables["MINE"] == "1"
    asked = slurm("squeue", "-htall", f"-j{job_id}", "-o%i %P %m %b %j")
    assert asked == f"{job_id} scavenge 1G N/A {scheduler.job_name(tmp_path)}"
    assert "--signal=USR2@180" in next(tmp_path.glob("slurm/*/logs/*.sh")).read_text()


def test_the_shell_says_where_a_job_goes_if_the_profile_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "scavenge")
    monkeypatch.setenv("SBATCH_ACCOUNT", "our-lab")
    job_id = queue(tmp_path, print, NOT_YET)

    assert slurm("squeue", "-h", f"-j{job_id}", "-o%P %a") == "scavenge our-lab"
    assert scheduler.cancel(tmp_path) == [job_id]


def test_a_cancelled_job_stays_cancelled_and_is_waited_out(tmp_path):
    first = queue(tmp_path, needing_launches(2))
    wait_until(lambda: "launch 1 began" in log_text(tmp_path))
    scheduler.cancel(tmp_path)

    # It is still in the queue, waiting to be killed.
    assert scheduler.settled_jobs(tmp_path) == {}
    assert (sweep_status(tmp_path).job_id, sweep_status(tmp_path).state) == (first, "cancelled")
    assert "launch 2" not in log_text(tmp_path)


def test_a_requeued_job_takes_the_lock_that_it_left_on_another_node(tmp_path):
    def call():
        launch = int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1
        lock._machine, lock.EXPIRY_S = lambda: f"node {launch}", 10**6
        with lock.hold(tmp_path / "lock") as acquired:
            print(f"launch {launch}: {acquired}")
            while launch == 1:
                signal.pause()

    job_id = queue(tmp_path, call)
    wait_until(lambda: "launch 1: True" in log_text(tmp_path))
    slurm("scontrol", "requeue", job_id)
    wait_for_the_end(tmp_path)

    assert "launch 2: True" in log_text(tmp_path)
