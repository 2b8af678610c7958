"""How often SLURM is asked, and where."""

import shutil
from types import SimpleNamespace

import pytest

from dccbench.cluster import scheduler
from dccbench.errors import InputError
from dccbench.spec.cluster import load_profile
from tests.support import FIXTURES


def test_ten_minutes_of_waiting_for_a_job_to_end_take_few_questions(tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr(
        scheduler, "time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    )
    monkeypatch.setattr(scheduler, "call", lambda *arguments, cluster: "7|COMPLETING|None\n")

    with pytest.raises(InputError, match="job 7 is still ending"):
        scheduler.settled_jobs(tmp_path)
    assert sum(pauses) > 600
    assert len(pauses) < 25


def test_a_stored_site_outranks_the_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "another")
    assert scheduler.cluster_of(tmp_path) == "another"

    shutil.copytree(FIXTURES / "site-v1", tmp_path / "slurm")
    assert scheduler.cluster_of(tmp_path) == "remote"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        (r'python="apptainer exec\nx.sif python"', "one line"),
        ("srun_options=--container-image='x", "left open"),
        ('tables_sbatch={dependency="singleton"}', "tables_sbatch.dependency is set by dccbench"),
        ('tables_sbatch={clusters="other"}', "tables_sbatch.clusters is set by dccbench"),
    ],
)
def test_a_profile_that_would_break_the_script_is_refused(setting, cause):
    with pytest.raises(InputError, match=cause):
        load_profile("cpu", [setting])
