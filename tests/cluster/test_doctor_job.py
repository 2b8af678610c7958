"""`doctor --cluster` against a real SLURM."""

import json

import pytest

from dccbench.cluster import doctor, scheduler
from tests.cluster.small_jobs import NOT_YET
from tests.support import cli, refused, succeed, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


def ask(out, *settings, flags=()):
    slurm = [f"--slurm={setting}" for setting in ("cpus_per_task=1", *settings)]
    done = cli("doctor", "--cluster", "cpu", "--out", out, "--json", *slurm, *flags)
    assert done.code == 1, done.err
    return {finding["check"]: finding for finding in json.loads(done.out)["findings"]}


def test_two_nodes_reach_each_other_and_say_what_they_lack(tmp_path):
    setup = "setup=['export CC=no-such-compiler GLOO_SOCKET_IFNAME=lo']"
    found = ask(tmp_path, "nodes=2", setup, flags=("--data", tmp_path / "not mounted"))

    assert {name for name, finding in found.items() if finding["state"] == "failed"} == {"compiler", "data"}
    assert "not mounted" in found["data"]["detail"]
    assert found["ranks"]["detail"] == "2 ranks agree on a sum on 2 node(s)"
    assert found["back end axes"]["state"] == "passed"
    assert "sweep" not in succeed("status", tmp_path).out


def test_a_job_that_dies_is_a_finding(tmp_path):
    (finding,) = ask(tmp_path, """setup=['echo "no such module"', 'exit 3']""").values()

    assert "gave no answer: no such module" in finding["detail"]
    assert "_log.out" in finding["fix"]


def test_a_job_that_never_starts_is_a_finding_and_is_cancelled(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "QUEUE_MINUTES", 0)

    assert "did not start" in ask(tmp_path, NOT_YET)["job"]["detail"]
    wait_until(lambda: not scheduler.active_jobs(tmp_path))
    assert "nowhere" in refused("doctor", "--cluster=cpu", "--slurm=partition=nowhere", "--out", tmp_path)
