"""`run DIR/studies/NAME.json`, with the launcher that users get."""

import json
import shutil

import pytest

from dccbench.records.study import read_studies
from tests.support import FAULTY, FIXTURES, TINY, refused, results, run_folders, succeed

pytestmark = pytest.mark.usefixtures("as_users_launch")

SHORT = ("--set", "steps=2", "--set", "batch_size=8")


def record_in(out):
    (path,) = out.glob("studies/*.json")
    return path


def names(out):
    return [folder.name for folder in run_folders(out)]


@pytest.mark.slow
def test_a_record_gives_the_runs_that_the_flags_would_though_the_files_have_changed(tmp_path, digit_folders):
    mine = shutil.copytree(FAULTY.parent, tmp_path / "mine")
    (suite := mine / "study.toml").write_text(
        'extends = "tiny.toml"\nmodels = ["faulty.toml"]\nmatch = {params = "gfnet_nano"}'
    )
    flags = (*SHORT, "--data", digit_folders, "--search", "lr=1e-3,1e-2")
    out, typed = tmp_path / "out", tmp_path / "typed"
    succeed("run", suite, *flags, "--out", out)
    shutil.copytree(out, typed)
    succeed("run", suite, *flags, "--models", "faulty,dccnet_nano", "--seeds", "1", "--out", typed)

    suite.unlink()
    (mine / "faulty.py").write_text("raise SystemExit('edited')")
    done = succeed("run", record_in(out), "--models", "faulty,dccnet_nano", "--seeds", "1")

    assert done.err.count("already finished") == 2
    assert names(out) == names(typed)
    assert [each["train_loss"] for each in results(out)] == [each["train_loss"] for each in results(typed)]
    assert [arm.run_names for arm in read_studies([out])[0].arms] == [
        arm.run_names for arm in read_studies([typed])[0].arms
    ]


def test_moved_data_is_asked_for_and_other_data_is_refused(tmp_path, digit_folders):
    data, out = shutil.copytree(digit_folders, tmp_path / "data"), tmp_path / "out"
    succeed("run", TINY, *SHORT, "--data", data, "--out", out)
    moved = data.rename(tmp_path / "moved")

    assert "Give --data" in refused("run", record_in(out))
    assert "does not hold the images" in refused("run", record_in(out), "--data", "digits")
    assert "another study" in refused("run", record_in(out), "--set", "lr=1")
    assert "no such record" in refused("run", out / "studies" / "typo.json")
    succeed("run", record_in(out), "--data", moved)
    assert "over the limit" in refused("run", record_in(out), "--seeds", ",".join(map(str, range(1001))))
    succeed("run", record_in(out), "--seeds", "1")
    assert [each["seed"] for each in results(out)] == [0, 1]


def test_a_fine_tuning_study_keeps_its_starting_weights(tmp_path):
    succeed("run", TINY, *SHORT, "--out", tmp_path / "first")
    (start,) = run_folders(tmp_path / "first")
    succeed("run", TINY, *SHORT, "--init", start, "--out", (out := tmp_path / "out"))

    succeed("run", record_in(out), "--seeds", "1")
    assert [each["spec"]["init"]["seed"] for each in results(out)] == [0, 0]
    assert "other weights" in refused("run", record_in(out), "--init", start / "weights.safetensors")


def test_a_record_of_version_1_is_extended_from_what_its_runs_show(tmp_path):
    out = shutil.copytree(FIXTURES / "study-v1" / "outputs", tmp_path / "out")
    (before,), earlier = read_studies([out]), names(out)

    succeed("run", record_in(out), "--models", "small", "--seeds", "7")

    (after,) = read_studies([out])
    (new,) = set(names(out)) - set(earlier)
    assert (after.name, after.rule) == (before.name, before.rule)
    assert [arm.key for arm in after.arms] == [arm.key for arm in before.arms]
    assert new.startswith("small-seed7")
    assert json.loads(record_in(out).read_text())["format_version"] == 2
    assert "Give a model file" in refused("run", record_in(out), "--models", "m.py:Mixer")
