"""A site with accounting: two real clusters, and the limits of a QoS."""

import getpass
import signal

import pytest

from dccbench.cluster import scheduler
from tests.cluster.local_slurm import slurm
from tests.cluster.small_jobs import NOT_YET, log_text, needing_launches, queue, wait_for_the_end
from tests.support import TINY, cli, refused, statuses, succeed, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("limits")]

REMOTE = 'sbatch={clusters="remote",begin="now+1hour"}'
# Without DenyOnLimit, SLURM accepts a job that is under the minimum and never starts it.
LIMITS = {
    "gpu": ("MinTRESPerJob=cpu=2", "Flags=DenyOnLimit"),
    "silent": ("MinTRESPerJob=cpu=2",),
    "few": ("MaxSubmitJobsPerUser=2",),
}


@pytest.fixture(scope="module")
def limits(site):
    for name, limit in LIMITS.items():
        slurm("sacctmgr", "-i", "add", "qos", name, "set", *limit)
    slurm("sacctmgr", "-i", "add", "account", "lab")
    slurm("sacctmgr", "-i", "add", "user", getpass.getuser(), "account=lab", "qos=normal,gpu,few")
    for name in LIMITS:
        slurm("sacctmgr", "-i", "add", "account", f"only-{name}")
        slurm("sacctmgr", "-i", "add", "user", getpass.getuser(), f"account=only-{name}", f"qos={name}")
    wait_until(lambda: "only-few" in slurm("scontrol", "show", "assoc_mgr", f"users={getpass.getuser()}"))


def submit(out, *settings, seeds="0"):
    flags = [part for setting in settings for part in ("--slurm", setting)]
    return ("submit", TINY, "--cluster", "cpu", "--out", out, "--seeds", seeds, *flags)


def asked(out, columns):
    return set(slurm("squeue", "-h", f"--name={scheduler.job_name(out)}", f"-o{columns}").splitlines())


def test_every_command_follows_the_jobs_to_another_cluster(tmp_path):
    succeed(*submit(tmp_path, REMOTE, seeds="0,1"))

    assert not slurm("squeue", "-h")
    wait_until(lambda: {(s["state"], s["reason"]) for s in statuses(tmp_path)} == {("pending", "BeginTime")})
    assert succeed(*submit(tmp_path, REMOTE, seeds="0,1")).out.count("in the queue") == 2
    assert "has jobs on the cluster remote" in refused(*submit(tmp_path))
    assert "name it" in refused(*submit(tmp_path, 'sbatch={clusters="remote,dccbench"}'))
    assert "Cancelled 3 job(s)" in succeed("cancel", tmp_path).out
    assert not scheduler.active_jobs(tmp_path, "remote")

    succeed(*submit(tmp_path, "account=lab", NOT_YET))
    assert "Cancelled 2 job(s)" in succeed("cancel", tmp_path).out
    assert not slurm("squeue", "-h")


def test_a_job_on_the_cluster_that_the_shell_names_requeues_itself(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CLUSTERS", "remote")
        queue(tmp_path, needing_launches(2, lambda launch: signal.raise_signal(signal.SIGUSR2)))
    assert scheduler.cluster_of(tmp_path) == "remote"
    wait_for_the_end(tmp_path)

    assert "launch 2 began" in log_text(tmp_path)


def test_the_tables_job_keeps_the_constraint_and_leaves_the_qos_and_gpus(tmp_path):
    gpus = 'sbatch={gpus-per-task=1,begin="now+1hour"}'
    done = succeed(*submit(tmp_path, "account=lab", "qos=gpu", "constraint=fast", gpus))

    assert asked(tmp_path, "%q %f %C") == {"gpu fast 2", "normal fast 1"}
    scripts = [path.read_text() for path in tmp_path.glob("slurm/*/logs/*_submission.sh")]
    assert sorted("--gpus-per-task" in script for script in scripts) == [False, True]
    assert "A last job" in done.out
    succeed("cancel", tmp_path)


def test_a_site_that_takes_no_tables_job_still_gets_the_runs(tmp_path):
    done = succeed(*submit(tmp_path, "account=only-gpu", "qos=gpu", NOT_YET))

    assert "No job will write the tables" in done.err
    assert "A last job" not in done.out
    assert list(scheduler.active_jobs(tmp_path)) == [statuses(tmp_path)[0]["job_id"]]
    succeed("cancel", tmp_path)

    succeed(*submit(tmp_path, "account=only-gpu", "qos=gpu", NOT_YET, 'tables_sbatch={account="lab"}'))
    assert asked(tmp_path, "%a %q") == {"only-gpu gpu", "lab normal"}
    succeed("cancel", tmp_path)


def test_a_tables_job_that_never_starts_holds_up_neither_the_wait_nor_a_later_one(tmp_path):
    done = cli(*submit(tmp_path, "account=only-silent", "qos=silent", "setup=['exit 3']"), "--wait")
    assert done.code == 1
    (stuck,) = scheduler.active_jobs(tmp_path)

    succeed(*submit(tmp_path, "account=lab", NOT_YET))
    assert asked(tmp_path, "%E") == {"(null)", f"afterany:{statuses(tmp_path)[0]['job_id']}(unfulfilled)"}
    assert stuck in succeed("cancel", tmp_path).out


def test_a_limit_on_submitted_jobs_is_found_by_a_dry_run_and_spares_the_runs_that_fit(tmp_path):
    settings = ("account=only-few", "qos=few", NOT_YET)
    for flags in (["--dry-run"], []):
        message = refused(*submit(tmp_path, *settings, seeds="0,1,2"), *flags)
        assert "refuses 3 more job(s)" in message
        assert "MaxSubmit" in message
    assert not scheduler.active_jobs(tmp_path)

    assert "No job will write the tables" in succeed(*submit(tmp_path, *settings, seeds="0,1")).err
    assert succeed(*submit(tmp_path, *settings, seeds="0,1")).out.count("in the queue") == 2
    assert "Cancelled 2 job(s)" in succeed("cancel", tmp_path).out
