"""The first version of a study's record, with its trials. Never edit the sample."""

import json
import shutil

import pytest

import dccbench
from dccbench.records.study import read_studies
from tests.records.test_stored_v1 import assert_kept
from tests.support import FIXTURES, succeed

SAMPLE = FIXTURES / "study-v1"


def test_every_field_is_read_and_the_name_is_kept():
    (path,) = SAMPLE.glob("outputs/studies/*.json")
    (study,) = read_studies([SAMPLE / "outputs"])

    assert study.name == path.stem
    assert_kept(json.loads(path.read_text()), study.model_dump(mode="json"))


def test_its_trials_choices_and_questions_need_no_suite_file():
    results = dccbench.load_results(SAMPLE / "outputs")

    assert list(results.search.state) == ["finished", "diverged"] * 2
    assert list(results.summary.lr) == [0.05] * 2
    (compared,) = results.comparisons.itertuples()
    assert (compared.question, compared.margin) == ("Does the offset help?", 1.0)
    assert compared.difference == pytest.approx(100 * (102 - 106) / 360)


@pytest.mark.slow
def test_its_suite_finds_all_its_runs_again(tmp_path):
    out = shutil.copytree(SAMPLE / "outputs", tmp_path / "outputs")
    done = succeed("run", SAMPLE / "tuned.toml", "--out", out)

    assert "step 1/" not in done.err
    assert len(list(out.glob("runs/*"))) == 6
    assert len(read_studies([out])) == 1
