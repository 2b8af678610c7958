import re

import pytest

from dccbench.errors import InputError
from dccbench.spec.cluster import load_profile
from dccbench.spec.model import load_model
from dccbench.spec.paper import load_paper
from dccbench.spec.presets import bundled
from dccbench.spec.suite import load_suite
from tests.support import TINY


def budget(suite, *settings):
    return load_suite(suite, settings=settings).budget


def test_every_bundled_file_loads():
    for name in bundled("suite"):
        suite = load_suite(name)
        assert suite.description
        assert set(suite.models) <= bundled("model").keys()
    assert all(load_model(name, 224).label for name in bundled("model"))
    assert all(load_profile(name).partition == "" for name in bundled("profile"))


def test_the_suites_cover_every_row_of_the_papers_tables():
    for table in load_paper().tables:
        for row in table.rows:
            assert row.model in load_suite(row.suite).models


@pytest.mark.parametrize("name", ["imagenet", "cifar100", "cifar100-finetune"])
def test_each_budget_value_says_where_it_comes_from(name):
    section = bundled("suite")[name].read_text().partition("[budget]")[2].partition("\n[")[0]
    lines = re.findall(r"^\w+ = .*", section, re.MULTILINE)
    assert len(lines) > 10
    assert [line for line in lines if not re.search("# (stated|inferred)", line)] == []


def test_the_imagenet_budget_in_steps():
    full = budget("imagenet")
    assert (full.total_steps(1_281_167), full.total_warmup_steps(1_281_167)) == (300 * 1251, 5 * 1251)


@pytest.mark.parametrize(
    ("suite", "settings", "steps", "warmup"),
    [
        ("cifar100", [], 9700, 485),
        ("cifar100", ["epochs=20"], 1940, 97),
        ("cifar100", ["epochs=20", "warmup_epochs=5"], 1940, 485),
        ("cifar100", ["steps=200"], 200, 10),
        ("cifar100", ["steps=200", "warmup_steps=0"], 200, 0),
        ("cifar100", ["batch_size=1000"], 5000, 250),
        ("demo", ["epochs=2"], 1562, 156),
    ],
)
def test_a_new_length_keeps_the_warm_ups_share(suite, settings, steps, warmup):
    changed = budget(suite, *settings)
    assert (changed.total_steps(50_000), changed.total_warmup_steps(50_000)) == (steps, warmup)


@pytest.mark.parametrize(
    "setting",
    [
        "lr=1e-3",
        "lr=0.001",
        "lr=.001",
        " lr = 1E-3",
        "budget.lr=1e-3",
        "epochs=100.0",
        "crop=pad",
        'crop="pad"',
    ],
)
def test_spelling_a_value_another_way_changes_nothing(setting):
    assert budget("cifar100", setting).identity() == budget("cifar100").identity()


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "TINY.TOML"
    path.write_text(TINY.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert budget(str(path)) == budget(str(TINY))

    path.write_text(TINY.read_text(), encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        budget(str(path))


def test_paths_in_a_file_are_relative_to_it_and_those_in_flags_to_the_working_folder(tmp_path, monkeypatch):
    path = tmp_path / "suites" / "mine.toml"
    path.parent.mkdir()
    path.write_text(TINY.read_text().replace('"digits"', '"images"').replace("dccnet_nano", "net.toml"))
    monkeypatch.chdir(tmp_path)

    from_file, from_flags = (
        load_suite("suites/mine.toml"),
        load_suite(str(path), data="images", models=["net.toml"]),
    )

    assert (from_file.data, from_file.models) == (
        str(path.parent / "images"),
        (str(path.parent / "net.toml"),),
    )
    assert (from_flags.data, from_flags.models) == (str(tmp_path / "images"), (str(tmp_path / "net.toml"),))


@pytest.mark.parametrize(
    "lines",
    [
        "lr = 1",
        "seed = 3",
        "[budget]\nepochs = 400",
        "[arguments]\ndrop_path_rate = 0.1",
        "[arguments]\npretrained = true",
        "[up_to_size.32]\nimg_size = 64",
    ],
)
def test_a_model_file_cannot_touch_the_budget(tmp_path, lines):
    path = tmp_path / "net.toml"
    path.write_text(f'architecture = "dccnet"\n{lines}\n')
    with pytest.raises(InputError, match=r"net\.toml.*a model cannot set it"):
        load_model(str(path), 224)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("gpu_per_node=1", "Did you mean 'gpus_per_node'"),
        ('account="a\\nrm -rf x"', "line break"),
        ("time_minutes=2:00:00", "time_minutes should be a valid integer"),
        ('sbatch={job_name="x"}', "set by dccbench"),
        ("warning_seconds=3000", "over half"),
    ],
)
def test_profile_mistakes(setting, message):
    with pytest.raises(InputError, match=message):
        load_profile("cpu", [setting])


def test_the_warning_cannot_come_in_a_jobs_first_seconds():
    assert load_profile("cpu", ["time_minutes=1", "warning_seconds=20"]).warning_seconds == 20
    with pytest.raises(InputError, match="no time to start"):
        load_profile("cpu", ["time_minutes=1", "warning_seconds=21"])


def test_a_numeric_account_needs_no_quotes():
    assert load_profile("cpu", ["account=2001234"]).account == "2001234"
