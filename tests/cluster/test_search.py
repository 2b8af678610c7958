"""A search through a real SLURM. Runs share jobs, or are copied in finished, to spare imports of torch."""

import shutil

import pytest

import dccbench
from dccbench.cluster import scheduler
from dccbench.records.folder import read_runs
from tests.cluster.local_slurm import slurm
from tests.cluster.small_jobs import NOT_YET, log_text, wait_for_the_end
from tests.support import FAULTY, TINY, statuses, succeed, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


@pytest.fixture(scope="module")
def asked(digit_folders):
    return {
        "data": digit_folders,
        "models": FAULTY,
        "seeds": [0, 1],
        "budget": {"steps": 3, "batch_size": 16},
        "search": {"lr": [1e-3, 1e-2, 1e30]},
    }


@pytest.fixture(scope="module")
def local(tmp_path_factory, asked):
    dccbench.run(TINY, out=(out := tmp_path_factory.mktemp("local")), **asked)
    return out


@pytest.fixture
def submit(tmp_path, asked):
    def with_profile(*settings, jobs=3, **more):
        return dccbench.submit(TINY, cluster="cpu", slurm=settings, jobs=jobs, out=tmp_path, **asked, **more)

    return with_profile


def copy_runs(local, out, wanted):
    for run in filter(wanted, read_runs(local)):
        shutil.copytree(run.folder, out / "runs" / run.folder.name, dirs_exist_ok=True)


def end_the_trials(local, out, submitted):
    """Their job finds them finished."""
    copy_runs(local, out, lambda run: run.spec.is_trial)
    slurm("scontrol", "update", f"JobId={submitted.runs[0].job_id}", "StartTime=now")


def finals(out):
    return [(status["state"], status["reason"]) for status in statuses(out) if not status["is_trial"]]


def tables(out):
    return {path.name: path.read_bytes() for path in (out / "tables").iterdir()}


def test_one_command_ends_in_the_local_tables_with_one_staged_copy(tmp_path, local, submit):
    submitted = submit(f"stage_to={tmp_path}/disk")
    assert ([run.is_trial for run in submitted.runs], submitted.later_runs) == ([True] * 3, 2)
    assert f"Job {submitted.next_job_id} queues the final runs" in succeed("status", tmp_path).out
    wait_for_the_end(tmp_path)

    assert finals(tmp_path) == [("finished", None)] * 2
    assert tables(tmp_path) == tables(local)
    assert len(list(tmp_path.glob("disk/*/train"))) == 1
    assert "faulty: chose lr=" in log_text(tmp_path)


def test_cancelled_between_the_stages_it_waits_and_then_ends_in_the_local_tables(tmp_path, local, submit):
    copy_runs(local, tmp_path, lambda run: run.spec.is_trial and not run.has_lost)
    submitted = submit("cpu_tasks_per_node=2", f"tables_{NOT_YET}", jobs=1)
    (diverging,) = (run.job_id for run in submitted.runs if run.job_id)
    wait_until(lambda: not scheduler.queued_jobs(tmp_path)[diverging].is_active, 900, every_s=1)
    assert scheduler.queued_jobs(tmp_path)[diverging].state == "COMPLETED"
    assert finals(tmp_path) == [("pending", f"job {submitted.next_job_id} will queue it")] * 2

    succeed("cancel", tmp_path)
    assert [status.state for status in submitted.wait()] == ["cancelled"] * 2
    assert not scheduler.active_jobs(tmp_path)

    assert [run.state for run in submit(wait=True).runs] == ["finished"] * 3 + ["queued"] * 2
    wait_for_the_end(tmp_path)
    assert tables(tmp_path) == tables(local)


def test_a_node_that_cannot_submit_says_so_and_a_waiting_command_goes_on(
    tmp_path, local, submit, monkeypatch
):
    (programs := tmp_path / "bin").mkdir()
    (programs / "sbatch").write_text(
        "#!/bin/sh\necho 'sbatch: error: Access/permission denied' >&2; exit 1\n"
    )
    (programs / "sbatch").chmod(0o755)
    submitted = submit(NOT_YET, f"setup=['PATH={programs}:$PATH']")
    end_the_trials(local, tmp_path, submitted)
    wait_for_the_end(tmp_path)

    assert [state for state, _ in finals(tmp_path)] == ["stopped"] * 2
    for text in (log_text(tmp_path), succeed("status", tmp_path).out):
        assert "a compute node could not submit" in text
        assert "Access/permission denied" in text
        assert "Submit again" in text

    monkeypatch.setattr(scheduler.JobHandle, "wait", lambda *arguments: None)
    assert all(status.job_id in scheduler.active_jobs(tmp_path) for status in submitted.wait())
    assert [state for state, _ in finals(tmp_path)] == ["pending"] * 2
    succeed("cancel", tmp_path)


def test_cancelling_some_trials_by_hand_queues_no_other_arm(tmp_path, local, asked):
    two_arms = asked | {"grid": {"mixup": [0.8, 1]}, "out": tmp_path}
    submitted = dccbench.submit(TINY, cluster="cpu", slurm=NOT_YET, jobs=3, **two_arms)
    again = dccbench.submit(TINY, cluster="cpu", slurm=NOT_YET, jobs=3, **two_arms)
    assert (again.next_job_id, len(scheduler.active_jobs(tmp_path))) == (submitted.next_job_id, 3)

    slurm("scancel", submitted.runs[-1].job_id)
    end_the_trials(local, tmp_path, submitted)
    wait_for_the_end(tmp_path)
    assert finals(tmp_path) == [("cancelled", "not queued: the search was cancelled")] * 2


def test_a_dry_run_shows_both_stages_and_writes_nothing(tmp_path):
    flags = ("--models", FAULTY, "--search", "lr=1e-3,1e-2", "--seeds", "0,1,2", "--jobs", 2, "--dry-run")
    shown = succeed("submit", TINY, "--cluster", "cpu", "--out", tmp_path, *flags).out

    assert shown.count("trial, to queue") == 2
    assert "queues 3 final run(s)" in shown
    assert ("#SBATCH --cpus-per-task=4" in shown, "--array" in shown) == (True, False)
    assert not list(tmp_path.iterdir())
