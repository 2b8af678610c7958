"""The user's model leads the report, and takes its place among the published ones."""

import shutil
import subprocess
import sys
import zipfile

import pytest

import dccbench
from dccbench.cluster.submission import snapshot_code
from dccbench.records.published import published_files
from tests.made_up_runs import launch, store_study
from tests.report_views import labels, plots, written
from tests.support import ROOT, read_csv, succeed

FIELD = {"dccnet_nano": 40, "pooling_nano": 30, "attention_nano": 50}
FLAGS = {"search": ["lr=1e-3,2e-3,4e-3"]}


def top1(run):
    return (
        FIELD.get(run.model.name, 45) + run.seed * len(run.model.name) / 10 - 100 * abs(run.budget.lr - 2e-3)
    )


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the bundled files, with a made-up study as the published one."""
    root = tmp_path_factory.mktemp("checkout")
    for name in ("benchmark", "models", "slurm", "results/paper"):
        shutil.copytree(ROOT / name, root / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", "results/costs.json", "results/probes.json"):
        shutil.copy(ROOT / name, root / name)
    (root / "dccbench").mkdir()
    shutil.copy(ROOT / "dccbench" / "__init__.py", root / "dccbench")
    (root / "my.toml").write_text('label = "My mixer"\narchitecture = "gfnet"')
    made_here = lambda run: {"launches": [launch()]}  # noqa: E731
    store_study(root / "results", "mixers-nano", top1, None, made_here, models=list(FIELD), **FLAGS)
    return root


@pytest.fixture
def train(checkout, tmp_path, monkeypatch, beside_the_published):
    monkeypatch.setattr("dccbench.spec.presets.PACKAGE_FOLDER", checkout / "dccbench")

    def train(*models, score=top1, result=None, **flags):
        models = [str(checkout / "my.toml"), *models]
        store_study(
            tmp_path, "mixers-nano", score, None, lambda run: result or {}, models=models, **FLAGS | flags
        )
        return succeed("tables", tmp_path).out

    return train


def test_it_is_ranked_among_published_models_that_are_not_counted_as_its_users(train, tmp_path):
    printed = train()

    results = dccbench.load_results(tmp_path)
    assert results.ranking[["rank", "model", "published", "hardware"]].values.tolist() == [
        [1, "attention_nano", True, "made up, 1 thread"],
        [2, "my", False, ""],
        [3, "dccnet_nano", True, "made up, 1 thread"],
        [4, "pooling_nano", True, "made up, 1 thread"],
    ]
    assert list(results.comparisons.comparison) == [
        f"My mixer against {name}-nano" for name in ("DCCNet", "Pooling", "Attention")
    ]
    assert {*results.summary.model, *results.runs.model, *results.search.model} == {"my"}
    assert "not run here: Attention-nano; DCCNet-nano; Pooling-nano. Hardware: made up, 1 thread." in printed


def test_a_model_that_the_user_ran_is_the_users(train, tmp_path):
    train("pooling_nano", score=lambda run: top1(run) + 40)

    ranking = dccbench.load_results(tmp_path).ranking

    assert ranking.model[~ranking.published].tolist() == ranking.model[:2].tolist() == ["my", "pooling_nano"]
    assert len(ranking) == 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"settings": ["flip=0"]}, "flip is 0 here and 0.5 there"),
        (
            {"search": ["lr=1e-3"]},
            "the search's learning rate is [0.001] here and [0.001, 0.002, 0.004] there",
        ),
        ({"result": {"precision": "fp16"}}, "it ran in fp16 here and in bf16 there"),
    ],
)
def test_another_rule_is_not_comparable_and_the_difference_is_named(train, tmp_path, change, cause):
    assert f"This mixers-nano is not comparable with the published one: {cause}." in train(**change)
    assert [row["model"] for row in read_csv(tmp_path / "tables" / "ranking.csv")] == ["my"]


@pytest.mark.parametrize("published_first", [False, True])
def test_the_published_folder_stands_in_for_no_failed_run_and_keeps_its_marks(
    train, checkout, tmp_path, published_first
):
    train("pooling_nano", score=lambda run: "failed" if run.seed == 2 else top1(run) + 1)
    folders = [tmp_path, checkout / "results"][:: -1 if published_first else 1]

    succeed("tables", *folders, "--out", tmp_path)

    results = dccbench.load_results(*folders)
    for frame in (results.ranking, results.summary):
        launched = frame[frame.seeds > 0]
        assert sorted(launched[["model", "seeds", "failed", "published"]].values.tolist()) == [
            ["attention_nano", 3, 0, True],
            ["dccnet_nano", 3, 0, True],
            ["my", 2, 1, False],
            ["pooling_nano", 2, 1, False],
        ]
    assert set(results.runs.model[results.runs.published]) == {"attention_nano", "dccnet_nano"}
    assert written(tmp_path, "summary.md").count("°") == 2 + 1
    assert not dccbench.load_results(checkout / "results").summary.published.any()


def test_only_published_arms_with_a_score_are_borrowed_from_an_incomplete_study(train, checkout, tmp_path):
    (record,) = checkout.glob("results/studies/*.json")
    before = record.read_bytes()
    store_study(checkout / "results", "mixers-nano", lambda run: None, models=["fnet_nano"], **FLAGS)
    try:
        train()
        results = dccbench.load_results(tmp_path)
    finally:
        record.write_bytes(before)

    assert set(results.ranking.model) == {"my", *FIELD}
    assert "incomplete" not in written(tmp_path, "ranking.md")


def test_its_label_and_its_caveats_are_in_every_table_and_plot(train, tmp_path):
    train(result={"own_regularisation": ["dropout 0.1"], "uncounted": ["aten.sort"]})

    for name in ("summary", "ranking", "comparisons"):
        text = (tmp_path / "tables" / f"{name}.md").read_text()
        assert (text.count("¶") > 1, text.count(r"\*") > 1) == (True, True)
        assert "is in My mixer: dropout 0.1." in text
        assert "The MACs of My mixer: incomplete, without aten.sort." in text
    assert "| My mixer |" in (tmp_path / "tables" / "search.md").read_text()
    for plot in plots(tmp_path).values():
        assert any(label.startswith("My mixer") and "¶" in label for label in labels(plot))


@pytest.mark.slow
def test_a_wheel_and_a_jobs_snapshot_hold_the_published_records_and_no_weights(train, checkout, tmp_path):
    needed = {f"dccbench/_presets/{path.relative_to(checkout)}" for path in published_files()}
    (next(checkout.glob("results/runs/*")) / "weights.safetensors").touch()

    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=checkout, check=True
    )
    snapshot_code(tmp_path / "code")

    in_wheel = zipfile.ZipFile(*tmp_path.glob("*.whl")).namelist()
    in_snapshot = [str(path.relative_to(tmp_path / "code")) for path in (tmp_path / "code").rglob("*.*")]
    assert len(needed) == 1 + 2 * len(FIELD) * (3 + 3)
    for names in (in_wheel, in_snapshot):
        assert {name for name in names if "results/runs/" in name or "results/studies/" in name} == needed
