"""`submit`, `status` and `cancel` against a real SLURM, when nothing goes wrong in a job."""

import os
import shutil
from pathlib import Path

import pytest

from dccbench.cluster import scheduler
from dccbench.spec.presets import bundled
from tests.cluster.local_slurm import MAX_ARRAY_SIZE, free_ports, slurm
from tests.cluster.small_jobs import wait_for_the_end
from tests.support import (
    BRAKED,
    ROOT,
    TINY,
    cli,
    outcome,
    read_csv,
    refused,
    results,
    run_folders,
    start,
    statuses,
    succeed,
    wait_until,
)

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

NOT_YET = ("--slurm", 'sbatch={begin="now+1hour"}')


def submit(out, *flags):
    return ("submit", TINY, "--cluster", "cpu", "--out", out, *flags)


def tables(out):
    return {path.name: path.read_bytes() for path in (out / "tables").iterdir()}


def test_jobs_give_the_local_weights_and_tables_from_an_awkward_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = tmp_path / """it's a "run" $(touch PWNED) `touch PWNED` #1: [x]"""
    model = shutil.copy(ROOT / "models" / "gfnet_nano.toml", tmp_path / "my $(touch PWNED) 'net'.toml")
    models = ("--models", model)

    done = succeed(*submit(out, *models, "--wait"))
    succeed("run", TINY, "--out", tmp_path / "local", *models)

    assert outcome(out) == outcome(tmp_path / "local")
    assert tables(out) == tables(tmp_path / "local")
    assert "net" in done.out
    assert not list(tmp_path.rglob("PWNED"))
    assert "queued" not in succeed(*submit(out, *models)).out


def test_queued_jobs_ignore_later_edits_and_a_last_job_writes_the_tables(tmp_path):
    checkout, out = tmp_path / "checkout", tmp_path / "out"
    for name in ("dccbench", "benchmark", "models", "slurm", "results", "tests/fixtures/tiny"):
        shutil.copytree(ROOT / name, checkout / name)
    suite, model = (checkout / path.relative_to(ROOT) for path in (TINY, BRAKED))
    flags = ("--cluster", "cpu", "--out", out, "--models", model, *NOT_YET)
    submitting = start("submit", suite, *flags, cwd=checkout, env={"PYTHONPATH": str(checkout)})
    assert submitting.wait() == 0, submitting.stdout.read()

    for path in (checkout / "dccbench/training/loop.py", model.with_suffix(".py"), model, suite):
        path.write_text("raise SystemExit('edited')")
    for job_id in scheduler.active_jobs(out):
        slurm("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    wait_for_the_end(out)

    assert [row["seeds"] for row in read_csv(out / "tables" / "summary.csv")] == ["1"]


def test_a_stored_study_of_a_users_network_goes_on_in_a_job_without_its_files(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build(num_classes, img_size):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(3 * img_size**2, num_classes))\n"
    )
    (model := tmp_path / "net.toml").write_text('architecture = "net.py:build"')
    succeed("run", TINY, "--models", model, "--set", "steps=2", "--out", (out := tmp_path / "out"))
    for path in tmp_path.glob("net.*"):
        path.unlink()

    (record,) = out.glob("studies/*.json")
    succeed("submit", record, "--cluster", "cpu", "--seeds", "0,1", "--wait")
    assert [(each["model"], each["seed"], each["steps"]) for each in results(out)] == [
        ("net", 0, 2),
        ("net", 1, 2),
    ]


def test_submitting_again_adds_only_new_runs_and_cancel_keeps_to_its_folder(tmp_path):
    mine, other = tmp_path / "mine", tmp_path / "other"
    succeed(*submit(mine, "--seeds", "0,1", "--slurm", "max_parallel=1", *NOT_YET))
    first = {status["seed"]: status["job_id"] for status in statuses(mine)}
    assert "ArrayTaskThrottle=1" in slurm("scontrol", "show", "job", first[0])

    again = succeed(*submit(mine, "--seeds", "0,1,2", *NOT_YET))
    assert (again.out.count("in the queue"), again.out.count("queued as")) == (2, 1)
    assert {status["seed"]: status["job_id"] for status in statuses(mine)}.items() > first.items()
    wait_until(lambda: {(s["state"], s["reason"]) for s in statuses(mine)} == {("pending", "BeginTime")})

    shutil.copytree(mine, tmp_path / "copy")
    succeed(*submit(other, *NOT_YET))
    assert "no jobs" in succeed("cancel", tmp_path / "copy").out
    succeed("cancel", mine)
    assert {status["state"] for status in statuses(mine)} == {"cancelled"}
    assert not scheduler.active_jobs(mine)
    assert [status["state"] for status in statuses(other)] == ["pending"]
    succeed("cancel", other)


def test_fine_tuning_waits_for_the_run_that_makes_its_weights(tmp_path):
    out = tmp_path / "out"
    succeed(*submit(out, *NOT_YET))
    (source,) = statuses(out)
    succeed(*submit(out, "--init", out, "--set", "lr=1e-4"))
    wait_until(lambda: "Dependency" in {status["reason"] for status in statuses(out)})

    for job_id in scheduler.active_jobs(out):
        slurm("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    wait_for_the_end(out)

    inits = [result["spec"]["init"] for result in results(out)]
    assert sorted(init["budget"]["lr"] if init else 0 for init in inits) == [0, 2e-3]
    assert source["run"] in [folder.name for folder in run_folders(out)]


def test_two_nodes_with_staged_data_train_as_one_rank_does(tmp_path, digit_folders):
    data = ("--data", digit_folders, "--set", "batch_size=21")
    setup = f"setup=['export NODE_DISK={tmp_path}/disk-$SLURM_JOB_NUM_NODES']"
    profile = ("--slurm", "nodes=2", "--slurm", "stage_to=$NODE_DISK", "--slurm", setup)
    succeed(*submit(tmp_path / "two", *data, *profile, "--wait"))
    succeed("run", TINY, "--out", tmp_path / "one", *data)

    (two,), (one,) = results(tmp_path / "two"), results(tmp_path / "one")
    assert two["launches"][0]["hardware"]["ranks"] == 2
    for key in ("batch_fingerprint", "pixel_checksum", "evaluated"):
        assert two[key] == one[key]
    assert two["train_loss"] == pytest.approx(one["train_loss"], rel=1e-4)
    assert len(list(tmp_path.glob("disk-2/*/*/*/*.png"))) == len(list(digit_folders.rglob("*.png")))


def test_a_failed_job_ends_the_wait_with_its_cause_and_log(tmp_path):
    done = cli(*submit(tmp_path, "--set", "lr=1e30", "--wait"))

    assert done.code == 1
    (status,) = statuses(tmp_path)
    assert status["state"] == "failed"
    assert "NaN" in status["reason"]
    assert status["reason"] in done.err
    assert status["log"].endswith("_log.out")


def test_a_job_that_dies_in_its_set_up_lines_shows_their_last_words(tmp_path):
    setup = """setup=['echo "module cuda not found"', 'exit 3']"""
    done = cli(*submit(tmp_path, "--slurm", setup, "--wait"))

    assert done.code == 1
    assert "failed: module cuda not found" in done.err


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("partition=nowhere", "nowhere"),
        ("nodes=3", "node"),
        ("gpus_per_node=8", "node configuration"),
        ("time_minutes=99999", "time limit"),
        ("sbatch={frobnicate=true}", "frobnicate"),
    ],
)
def test_impossible_requests_are_refused_with_nothing_queued(tmp_path, setting, cause):
    assert cause in refused(*submit(tmp_path / "out", "--slurm", setting))
    assert not scheduler.active_jobs(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_tables_job_that_slurm_refuses_is_only_a_warning(tmp_path):
    for flags in (["--dry-run"], []):
        done = succeed(*submit(tmp_path, "--slurm", "tables_partition=nowhere", *NOT_YET, *flags))
        assert "tables_partition" in done.err
    assert "Cancelled 1 job(s)" in succeed("cancel", tmp_path).out


def test_a_dry_run_tests_the_whole_array(tmp_path):
    seeds = ",".join(map(str, range(MAX_ARRAY_SIZE + 1)))

    assert "refuses 11 more job(s)" in refused(*submit(tmp_path, "--seeds", seeds, "--dry-run"))


def test_without_a_controller_a_dry_run_still_prints_and_nothing_blames_the_profile(tmp_path, monkeypatch):
    settings = Path(os.environ["SLURM_CONF"]).read_text().splitlines()
    settings = [line for line in settings if not line.startswith(("SlurmctldPort", "MessageTimeout"))]
    closed = [f"SlurmctldPort={free_ports(1)[0]}", "MessageTimeout=1"]
    (tmp_path / "slurm.conf").write_text("\n".join([*settings, *closed, ""]))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))

    done = succeed(*submit(tmp_path / "out", "--dry-run"))
    assert "#SBATCH --nodes=1" in done.out
    for message in (done.err, refused(*submit(tmp_path / "out"))):
        assert "SLURM cannot be reached" in message
        assert "partition" not in message


def test_an_error_halfway_through_submitting_leaves_nothing_queued(tmp_path, monkeypatch):
    def full_disk(folder, spec):
        raise OSError(28, "No space left on device", str(folder))

    monkeypatch.setattr("dccbench.cluster.runs.prepare", full_disk)

    assert "No space left" in refused(*submit(tmp_path, "--seeds", "0,1"))
    assert not scheduler.active_jobs(tmp_path)


def test_slurm_accepts_each_bundled_profile_that_fits_the_cluster(tmp_path):
    for name in bundled("profile").keys() - {"eight-gpus", "two-nodes"}:
        done = succeed("submit", TINY, "--cluster", name, "--out", tmp_path, "--dry-run")
        assert "#SBATCH --nodes=1" in done.out
    assert not scheduler.active_jobs(tmp_path)
