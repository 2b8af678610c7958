"""Version 4 of runs, version 2 of studies and version 3 of sweeps. Never edit the samples."""

import json
import shutil

import pytest

from dccbench.records.behaviour import Behaviour
from dccbench.records.folder import read_runs
from dccbench.records.formats import Planned, Result
from dccbench.records.scaling import Scaling
from dccbench.records.study import StudyRecord
from tests.records.test_stored_v1 import assert_kept
from tests.support import FIXTURES, results, succeed

OUTPUTS = FIXTURES / "v4" / "outputs"


@pytest.mark.parametrize(
    ("kind", "pattern", "version"),
    [
        (Planned, "v4/outputs/runs/*/spec.json", 4),
        (Result, "v4/outputs/runs/*/result.json", 4),
        (Behaviour, "v4/outputs/runs/*/behaviour.json", 1),
        (StudyRecord, "v4/outputs/studies/*.json", 2),
        (Scaling, "scaling-v3/scaling.json", 3),
    ],
)
def test_every_field_is_read(kind, pattern, version):
    (path,) = FIXTURES.glob(pattern)
    stored = json.loads(path.read_text())
    assert stored["format_version"] == version
    assert_kept(stored, kind.load(path).model_dump(mode="json"))


def test_the_run_keeps_its_name_and_its_study_goes_on_from_the_kept_code(tmp_path, monkeypatch):
    (run,) = read_runs(OUTPUTS)
    assert run.spec.name == run.folder.name

    monkeypatch.setenv("HOME", str(tmp_path))
    out = shutil.copytree(OUTPUTS, tmp_path / "outputs")
    (record,) = out.glob("studies/*.json")
    assert "already finished" in succeed("run", record, "--seeds", "0,1").err
    assert [(each["seed"], each["spec"]["budget"]["optimizer"]) for each in results(out)] == [
        (0, "lion"),
        (1, "lion"),
    ]
    assert list(out.glob("studies/*.json")) == [record]
