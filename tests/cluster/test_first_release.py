"""Jobs that the first release queued. They run their own copy of the code, and only need to be found."""

import hashlib
import json
import shutil

import pytest

from tests.cluster.local_slurm import slurm
from tests.cluster.small_jobs import wait_for_the_end
from tests.support import FIXTURES, TINY, statuses, succeed, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


def queue_as_it_did(out, record, commands):
    """Keep the stored record but for its id, which this cluster has to choose."""
    stored = json.loads(record.read_text())
    logs = (out / stored["log_prefix"]).parent
    logs.mkdir(parents=True)
    is_task = "_" in stored["job_id"]
    job_id = slurm(
        *("sbatch", "--parsable", "--hold", *(["--array=0"] if is_task else [])),
        f"--job-name=dccbench-{hashlib.sha256(bytes(out.resolve())).hexdigest()[:12]}",
        f"--output={logs}/{'%A_%a' if is_task else '%j'}_0_log.out",
        f"--wrap=echo 'dccbench: launching'; cd {logs.parent}; {commands}",
    ) + ("_0" if is_task else "")
    log_prefix = stored["log_prefix"].replace(f"/{stored['job_id']}_", f"/{job_id}_")
    record.write_text(json.dumps(stored | {"job_id": job_id, "log_prefix": log_prefix}))
    return job_id


def test_status_submit_and_cancel_know_its_runs_and_sweeps(tmp_path):
    out = shutil.copytree(FIXTURES / "queued-v1", tmp_path / "out")
    run_record, sweep_record = sorted(out.glob("*/*/job.json"))
    run = queue_as_it_did(out, run_record, "echo no such module; exit 1")
    sweep = queue_as_it_did(out, sweep_record, "touch finished; sleep 900")

    assert [(status["state"], status["job_id"]) for status in statuses(out)] == [("pending", run)]
    assert f"Scaling sweep, job {sweep}: pending" in succeed("status", out).out
    assert "in the queue" in succeed("submit", TINY, "--cluster", "cpu", "--out", out).out
    assert f"already in the queue as job {sweep}" in succeed("scaling", "--cluster", "cpu", "--out", out).out

    slurm("scontrol", "release", f"{run},{sweep}")
    wait_until(lambda: statuses(out)[0]["reason"] == "no such module", every_s=1)
    wait_until(lambda: f"job {sweep}: finished" in succeed("status", out).out, every_s=1)
    assert f"Cancelled 1 job(s): {sweep}." in succeed("cancel", out).out
    wait_for_the_end(out)
