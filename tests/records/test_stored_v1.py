"""What the first release stored must open, whole, for ever. Never edit the samples."""

import json
import shutil

import pytest

from dccbench.records.correct import Correct
from dccbench.records.costs import Costs
from dccbench.records.folder import read_metrics, read_runs
from dccbench.records.formats import Failure, Job, Planned, Progress, Result
from dccbench.records.spectrum import Spectrum
from dccbench.spec.cluster import load_profile
from tests.support import FIXTURES, read_csv, refused, results, statuses, succeed

SAMPLES = FIXTURES / "v1" / "runs-and-files"


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(SAMPLES / "outputs", tmp_path / "outputs")


def assert_kept(stored, read):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_kept(value, read[key])
    elif isinstance(stored, list):
        for pair in zip(stored, read, strict=True):
            assert_kept(*pair)
    else:
        assert read == stored


@pytest.mark.parametrize("kind", [Planned, Result, Failure, Progress, Job, Correct, Spectrum, Costs])
def test_every_field_of_every_record_is_read(kind):
    paths = list(SAMPLES.rglob(kind.FILE_NAME))
    assert paths
    for path in paths:
        assert_kept(json.loads(path.read_text()), kind.read(path.parent).model_dump(mode="json"))


def test_runs_keep_their_names_states_and_scores(out):
    runs = read_runs(out)
    (finished,) = (run for run in runs if run.result)

    assert [run.spec.name for run in runs] == [run.folder.name for run in runs]
    assert sorted(status["state"] for status in statuses(out)) == ["failed", "finished", "stopped"]
    assert [epoch.step for epoch in read_metrics(finished.folder)] == [11, 22, 24]
    scored = json.loads(succeed("eval", finished.folder, "--data", "digits", "--json").out)
    assert scored["top1"] == finished.result.top1


def test_the_suite_skips_its_finished_run_and_resumes_its_stopped_one(out, tmp_path):
    done = succeed("run", SAMPLES / "suite.toml", "--out", out, "--device", "cpu")
    succeed("run", SAMPLES / "suite.toml", "--out", tmp_path / "fresh", "--device", "cpu")

    assert "already finished" in done.err
    assert "resuming from step 14" in done.err
    for old, new in zip(results(out), results(tmp_path / "fresh"), strict=True):
        assert old["batch_fingerprint"] == new["batch_fingerprint"]
        assert old["train_loss"] == pytest.approx(new["train_loss"], rel=1e-3)
    assert {row["seeds"] for row in read_csv(out / "tables" / "summary.csv")} == {"0", "2"}


def test_the_profile_opens():
    profile = load_profile(str(SAMPLES / "profile.toml"))
    assert (profile.nodes, profile.account, profile.setup) == (2, "vision", ("module load cuda",))


def test_a_newer_format_asks_for_an_upgrade(out):
    (path,) = out.glob("runs/*/result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 999}))
    assert "Upgrade dccbench" in refused("tables", out)
