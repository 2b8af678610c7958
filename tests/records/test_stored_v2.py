"""Version 2 of checkpoints and of run records, and the first version of curves. Never edit the samples."""

import json
import shutil

import pytest

from dccbench.records.curve import read_curve
from dccbench.records.folder import read_runs
from dccbench.records.formats import Planned, Result
from tests.records.test_stored_v1 import SAMPLES, assert_kept
from tests.support import FIXTURES, run_folders, succeed

OUTPUTS = FIXTURES / "v2" / "outputs"


def test_a_run_from_published_weights_keeps_its_name_and_every_field():
    (run,) = (run for run in read_runs(OUTPUTS) if run.result)

    assert (run.spec.name, run.spec.init.name) == (run.folder.name, "deit_tiny_patch16_224.fb_in1k")
    for kind in (Planned, Result):
        stored = json.loads((run.folder / kind.FILE_NAME).read_text())
        assert stored["format_version"] == 2
        assert_kept(stored, kind.read(run.folder).model_dump(mode="json"))
    lines = (run.folder / "curve.jsonl").read_text().splitlines()
    assert_kept(list(map(json.loads, lines)), [point.model_dump() for point in read_curve(run.folder)])


def test_the_checkpoint_resumes_with_its_curve(tmp_path):
    old = shutil.copytree(OUTPUTS, tmp_path / "old")
    flags = ("run", SAMPLES / "suite.toml", "--seeds", "1", "--out")

    assert "resuming from step 14" in succeed(*flags, old).err
    succeed(*flags, tmp_path / "fresh")

    resumed, fresh = (
        [point.loss for point in read_curve(run_folders(out)[-1])] for out in (old, tmp_path / "fresh")
    )
    assert len(resumed) == 24
    assert resumed == pytest.approx(fresh, rel=1e-3)
