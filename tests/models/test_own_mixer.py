import json
import re
import shutil

import pytest

from tests.support import ROOT, TINY, read_csv, refused, run_folders, succeed

EXAMPLE = ROOT / "docs" / "example"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "my work") / "pool_nano.toml"


def test_the_manual_shows_the_files_that_are_tested():
    page = (ROOT / "docs" / "own-mixer.md").read_text()
    for name in ("pool_mixer.py", "pool_nano.toml"):
        assert (EXAMPLE / name).read_text() in page


@pytest.mark.slow
def test_the_manuals_commands_lead_to_a_ranking_and_a_scaling_plot(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    shrunk = {
        "run": "--set steps=2 --set warmup_steps=1 --set image_size=8 --search lr=1e-3,2e-3 --seeds 0,1",
        "scaling": "--quick --max-tokens 400",
    }
    (block,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "own-mixer.md").read_text(), re.DOTALL)
    for line in block.replace("PATH", "digits").splitlines():
        _, command, *words = line.split()
        succeed(command, *words, *shrunk.get(command, "").split())

    out = model.parent / "outputs"
    assert [row["chosen"].lower() for row in read_csv(out / "tables" / "search.csv")].count("true") == 1
    (row,) = read_csv(out / "tables" / "summary.csv")
    assert (row["label"], row["seeds"]) == ("Pool-nano", "2")
    assert abs(float(row["match_gap"])) < 3
    assert {"pool_nano", "attention"} <= {row["mixer"] for row in read_csv(out / "scaling.csv")}
    assert "Pool-nano" in (out / "report.html").read_text()


@pytest.mark.slow
def test_the_example_is_trained_counted_scored_and_tabled_beside_timm_models(model, tmp_path):
    out = tmp_path / "out"
    succeed("run", TINY, "--models", f"{model},dccnet_nano,test_resnet", "--out", out)

    rows = {row["model"]: row for row in read_csv(out / "tables" / "summary.csv")}
    assert rows.keys() == {"pool_nano", "dccnet_nano", "test_resnet"}
    assert len({row["budget"] for row in rows.values()}) == 1
    (counted,) = json.loads(succeed("profile", model, "--size", 8, "--classes", 10, "--json").out)
    assert int(rows["pool_nano"]["params"]) == counted["params"]
    assert counted["parts"]["mixer"]["params"] == 4 * 2 * 64  # the norms alone

    (run,) = out.glob("runs/pool_nano-*")
    assert "class PoolMixer" not in (run / "result.json").read_text()
    assert "--model" in refused("eval", run, "--data", "digits")
    scored = json.loads(succeed("eval", run, "--model", model, "--data", "digits", "--json").out)
    assert scored["top1"] == pytest.approx(float(rows["pool_nano"]["top1"]))


def test_editing_the_mixer_makes_a_new_run_and_saving_it_on_windows_does_not(model, tmp_path):
    source, run = (
        model.with_name("pool_mixer.py"),
        ("run", TINY, "--models", model, "--set", "steps=1", "--out", tmp_path),
    )
    succeed(*run)
    source.write_text(source.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert "already finished" in succeed(*run).err

    source.write_text((EXAMPLE / source.name).read_text().replace(" - x", ""))
    weights = run_folders(tmp_path)[0] / "weights.safetensors"
    assert "what that model is now" in refused("eval", model, "--checkpoint", weights, "--data", "digits")
    succeed(*run)
    assert len(run_folders(tmp_path)) == len(read_csv(tmp_path / "tables" / "summary.csv")) == 2


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("pool_nano.toml", ":PoolMixer", ":PoolMixr", "Did you mean 'PoolMixer'"),
        ("pool_nano.toml", ":PoolMixer", "", "my_mixer.py:MyMixer"),
        ("pool_nano.toml", "pool_mixer.py", "gone.py", "gone.py: No such file"),
        ("pool_nano.toml", "window = 3", "windw = 3", "windw"),
        ("pool_nano.toml", "window = 3", "dropout = 0.1", "could favour"),
        ("pool_mixer.py", "from torch", "from torhc", "pool_mixer.py, line 1: ModuleNotFoundError"),
        (
            "pool_mixer.py",
            "self.pool =",
            "self.z = nn.Linear(1, 1, dtype=complex)\n        self.pool =",
            "real pairs",
        ),
        ("pool_mixer.py", "class PoolMixer(", "class PoolMixer((", "SyntaxError"),
        ("pool_mixer.py", ".permute(0, 2, 3, 1) - x", ".mean(dim=(2, 3))[:, None, None]", "input's shape"),
        ("pool_mixer.py", " - x", " - x.matrix_exp()", "pool_mixer.py, line 12"),
    ],
)
def test_mistakes_are_named_before_training(model, tmp_path, file, old, new, message):
    path = model.with_name(file)
    path.write_text(path.read_text().replace(old, new))

    assert message in refused("run", TINY, "--models", model, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
