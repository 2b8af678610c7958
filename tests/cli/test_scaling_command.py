import shutil
import subprocess
import sys

import pytest
import torch

from dccbench.records.provenance import current_code
from dccbench.records.scaling import PAPER_MIXERS, Scaling
from dccbench.scaling import sweep
from dccbench.scaling.request import SweepRequest
from tests.made_up_sweeps import made_up_sweep, measurement
from tests.support import ROOT, cli, read_csv, refused, succeed

SMALLEST = ("--max-tokens", "196", "--device", "cpu")


@pytest.fixture
def measured(monkeypatch):
    """Leave out the building, timing and drawing. Return a list that gains each point's mixer."""
    calls = []

    def point(record, place, device):
        mixer, scope, mode, tokens = place
        calls.append(mixer)
        return sweep.SweepPoint(
            mixer=mixer, scope=scope, mode=mode, tokens=tokens, macs=1, measured=measurement(1)
        )

    monkeypatch.setattr(sweep, "_point", point)
    monkeypatch.setattr("dccbench.report.figures.scaling.scaling_plots", lambda record: [])
    return calls


@pytest.mark.slow
def test_a_real_sweep_writes_its_record_tables_and_plots(tmp_path):
    done = succeed("scaling", "--quick", *SMALLEST, "--time-limit", "600", "--out", tmp_path)

    record, rows = Scaling.read(tmp_path), read_csv(tmp_path / "scaling.csv")
    assert record.finished
    assert all(point.measured and point.measured.samples >= 3 for point in record.points)
    assert record.command[:3] == ("dccbench", "scaling", "--quick")
    assert record.libraries["torch"] in torch.__version__
    assert [row["mixer"] for row in rows] == list(PAPER_MIXERS)
    assert [bool(row["backend"]) for row in rows] == [True, True, True, False, False]
    assert all(0 < float(row["peak_mib"]) < float(row["train_peak_mib"]) for row in rows)
    assert {path.name for path in tmp_path.iterdir()} == {"scaling.json", "scaling.csv", "tables", "figures"}
    assert record.hardware.name in done.out
    assert "[18/18]" in done.err


@pytest.mark.parametrize(("quick", "largest"), [(True, 3136), (False, 50176)])
def test_the_sizes(tmp_path, quick, largest):
    sides = SweepRequest(tmp_path, (), current_code(), quick=quick).sides

    assert (sides[0] ** 2, sides[-1] ** 2) == (196, largest)


def test_an_interrupted_sweep_keeps_its_points_and_resumes(tmp_path, measured, monkeypatch):
    point = sweep._point

    def interrupted(*arguments):
        if len(measured) == 6:
            raise KeyboardInterrupt
        return point(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sweep, "_point", interrupted)
        assert cli("scaling", *SMALLEST, "--out", tmp_path).code == 130
    assert [row["train_status"] for row in read_csv(tmp_path / "scaling.csv")] == ["ok", "", "", "", ""]

    assert "Resuming after 6 of 18" in succeed("scaling", *SMALLEST, "--out", tmp_path).err
    assert len(measured) == len(Scaling.read(tmp_path).points) == 18


def test_only_the_named_models_are_timed_beside_fused_attention(tmp_path, measured):
    assert "Add --models" in refused("scaling", "--only", "--out", tmp_path)
    succeed("scaling", *SMALLEST, "--models", "pooling_nano", "--only", "--out", tmp_path)

    assert set(measured) == {"attention", "pooling_nano"}
    assert {row["mixer"] for row in read_csv(tmp_path / "scaling.csv")} == set(measured)


def test_a_full_sweep_is_never_lost(tmp_path, measured):
    made_up_sweep().write(tmp_path)
    full = (tmp_path / "scaling.json").read_bytes()

    assert "holds a full sweep" in refused("scaling", "--quick", "--out", tmp_path)
    assert (tmp_path / "scaling.json").read_bytes() == full

    done = succeed("scaling", *SMALLEST, "--out", tmp_path)
    (kept,) = tmp_path.glob("scaling-*.json")
    assert kept.read_bytes() == full
    assert kept.name in done.err


def test_a_quick_sweep_is_replaced(tmp_path, measured):
    for batch in (1, 3):
        succeed("scaling", "--quick", *SMALLEST, "--batch", batch, "--out", tmp_path)

    assert Scaling.read(tmp_path).settings.batch == 3
    assert not list(tmp_path.glob("scaling-*.json"))


@pytest.fixture
def own(tmp_path):
    return shutil.copytree(ROOT / "docs" / "example", tmp_path / "my work") / "pool_nano.toml"


def test_models_join_the_folders_sweep_and_only_they_are_timed(tmp_path, measured, own):
    def timed(*flags):
        measured.clear()
        succeed("scaling", *SMALLEST, "--out", tmp_path, *flags)
        assert Scaling.read(tmp_path).finished
        return set(measured)

    assert timed() == set(PAPER_MIXERS)
    assert timed("--models", "fnet_nano") == {"fnet_nano"}
    assert timed("--models", f"{own}, fnet_nano,") == {"pool_nano"}
    assert timed("--models", own) == set()
    assert not list(tmp_path.glob("scaling-*.json"))
    rows = read_csv(tmp_path / "scaling.csv")
    assert [(row["mixer"], row["label"]) for row in rows[5:]] == [
        ("fnet_nano", "FNet-nano"),
        ("pool_nano", "Pool-nano"),
    ]
    assert "class PoolMixer" not in (tmp_path / "scaling.json").read_text()

    own.write_text(own.read_text().replace("window = 3", "window = 5"))
    assert timed("--models", own) == {"pool_nano"}
    assert len(Scaling.read(tmp_path).points) == 18 + 2 * 4
    assert len(list(tmp_path.glob("scaling-*.json"))) == 1


@pytest.mark.parametrize(
    ("field", "change", "named"),
    [
        ("hardware", {"name": "Another CPU"}, "hardware"),
        ("settings", {"batch": 3}, "settings"),
        ("code", {"source_sha256": "0"}, "version of dccbench"),
    ],
)
def test_timings_under_other_conditions_are_not_joined(tmp_path, measured, field, change, named):
    succeed("scaling", *SMALLEST, "--out", tmp_path)
    record = Scaling.read(tmp_path)
    record.model_copy(update={field: getattr(record, field).model_copy(update=change)}).write(tmp_path)

    done = succeed("scaling", *SMALLEST, "--models", "fnet_nano", "--out", tmp_path)

    assert f"differs in its {named}, so every mixer is timed again" in done.err
    assert len(measured) == 18 + 22
    assert len(list(tmp_path.glob("scaling-*.json"))) == 1


def test_an_unfinished_mixer_that_is_not_asked_for_again_leaves_the_sweep(tmp_path, measured, own):
    succeed("scaling", *SMALLEST, "--models", own, "--out", tmp_path)
    record = Scaling.read(tmp_path)
    record.model_copy(update={"points": record.points[:-2]}).write(tmp_path)

    assert "pool_nano is unfinished" in succeed("scaling", *SMALLEST, "--out", tmp_path).err

    record, (kept,) = Scaling.read(tmp_path), tmp_path.glob("scaling-*.json")
    assert (record.finished, len(record.points), len(measured)) == (True, 18, 23)
    assert "pool_nano" in kept.read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (" - x", " @ x", "fails on 14×14 tokens at the sweep's width, 256: pool_mixer.py, line 12"),
        (" - x", "[:, :1]", "input's shape"),
        ("from torch", "from torhc", "ModuleNotFoundError"),
    ],
)
def test_a_mixer_that_runs_at_no_size_is_refused_before_any_timing(tmp_path, own, old, new, cause):
    source = own.with_name("pool_mixer.py")
    source.write_text(source.read_text().replace(old, new))

    assert cause in refused("scaling", *SMALLEST, "--models", own, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_cannot_take_another_mixers_name(tmp_path, own):
    namesake = shutil.copy(own, own.with_name("attention.toml"))
    assert "Rename the file" in refused("scaling", "--models", namesake, "--out", tmp_path / "out")


def test_two_sweeps_do_not_share_a_folder(tmp_path):
    program = (
        "import sys; from pathlib import Path; from dccbench.scaling.store import sole_sweep\n"
        "with sole_sweep(Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=ROOT, **pipes) as other:
        other.stdout.readline()
        assert "another sweep" in refused("scaling", *SMALLEST, "--out", tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--time-limit", "0"), "above 0"),
        (("--time-limit", "nan"), "above 0"),
        (("--max-tokens", "100"), "smallest size is 196"),
        (("--device", "cpu", "--memory-limit", 10**9), "is free"),
        (("--models", "poolng_nano"), "Did you mean 'pooling_nano'"),
        (("--models", "deit_nano"), "no mixer that stands alone"),
        (("--models", "nomixer_nano"), "no mixer that stands alone"),
        (("--models", ","), "names no model"),
        (("--wait",), "--cluster"),
        (("--cluster", "nowhere"), "unknown profile"),
        (("--cluster", "cpu", "--device", "cuda"), "gpus_per_node is 0"),
        (("--cluster", "one-gpu", "--memory-limit", "100"), "is for a CPU"),
    ],
)
def test_bad_flags_are_refused_with_nothing_written(tmp_path, flags, cause):
    assert cause in refused("scaling", "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_a_damaged_record_or_a_file_for_a_folder_is_refused(tmp_path):
    path = tmp_path / "scaling.json"
    path.write_text("{")

    assert "not a whole dccbench record" in refused("scaling", "--out", tmp_path)
    assert "not a folder" in refused("scaling", "--out", path)
    assert path.read_text() == "{"


def test_a_cpu_with_bf16_units_times_attention_in_fp32_unless_told_otherwise(tmp_path, measured, monkeypatch):
    monkeypatch.setattr("dccbench.runtime.hardware._cpu_fact", lambda key: "amx_bf16")
    assert "slow backward" not in " ".join(succeed("scaling", *SMALLEST, "--out", tmp_path).out.split())
    assert Scaling.read(tmp_path).settings.precision == "fp32"
    succeed("scaling", *SMALLEST, "--out", tmp_path / "own", "--precision", "bf16")
    succeed("tables", tmp_path / "own")
    assert "slow backward pass" in (tmp_path / "own" / "tables" / "scaling.md").read_text()
