"""`scaling --cluster` against a real SLURM."""

import shutil

import pytest

from dccbench.cluster import scheduler
from dccbench.records.scaling import Scaling
from tests.support import ROOT, cli, read_csv, refused, succeed, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


def submit(out, *flags):
    smallest = ("--quick", "--max-tokens", "196", "--slurm", "cpus_per_task=1")
    return ("scaling", *smallest, "--cluster", "cpu", "--out", out, *flags)


def test_a_sweep_requeues_itself_at_the_time_limit_and_finishes(tmp_path):
    # The first launch starts within the warning's time, however fast the machine.
    limit = "scontrol update JobId=$SLURM_JOB_ID TimeLimit=$((SLURM_RESTART_COUNT ? 60 : 15))"
    done = succeed(
        *submit(tmp_path, "--slurm", "warning_seconds=900", "--slurm", f"setup=['{limit}']", "--wait")
    )

    assert "Measured on" in done.out
    record = Scaling.read(tmp_path)
    assert record.finished
    (log,) = tmp_path.glob("slurm/*/logs/*_log.out")
    assert "Resuming after 1 of 18" in log.read_text()
    assert log.read_text().count("[1/18]") == 1
    assert len(read_csv(tmp_path / "scaling.csv")) == 5
    assert "finished (see" in succeed("status", tmp_path).out


def test_a_job_times_a_users_mixer_as_it_was_when_submitted(tmp_path):
    folder = shutil.copytree(ROOT / "docs" / "example", tmp_path / "mine")
    removal = f"setup=['rm -r {folder}']"
    succeed(*submit(tmp_path, "--models", folder / "pool_nano.toml", "--slurm", removal, "--wait"))

    *_, row = read_csv(tmp_path / "scaling.csv")
    assert (row["mixer"], row["status"], folder.exists()) == ("pool_nano", "ok", False)


def test_a_waiting_sweep_shows_in_status_and_can_be_cancelled(tmp_path):
    succeed(*submit(tmp_path, "--slurm", 'sbatch={begin="now+1hour"}'))
    wait_until(lambda: "pending (BeginTime)" in succeed("status", tmp_path).out)

    (job_id,) = scheduler.active_jobs(tmp_path)
    assert f"already in the queue as job {job_id}" in succeed(*submit(tmp_path)).out
    assert "Cancelled 1 job(s)" in succeed("cancel", tmp_path).out
    assert "cancelled" in succeed("status", tmp_path).out


def test_a_failed_sweep_ends_the_wait_with_its_cause(tmp_path):
    done = cli(*submit(tmp_path, "--slurm", """setup=['echo "no such module"', 'exit 3']""", "--wait"))

    assert done.code == 1
    assert "failed (no such module)" in done.err


def test_a_sweep_asks_for_one_gpu_whatever_the_profile(tmp_path):
    script = succeed("scaling", "--cluster", "two-nodes", "--dry-run", "--out", tmp_path / "out").out

    assert {"--nodes=1", "--gpus-per-node=1", "--ntasks-per-node=1"} <= set(script.split())
    assert "nowhere" in refused(*submit(tmp_path / "out", "--slurm", "partition=nowhere"))
    assert not (tmp_path / "out").exists()
