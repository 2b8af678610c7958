import subprocess
import sys

import pytest
import torch

from dccbench.records.provenance import current_code
from dccbench.records.scaling import MIXERS, Scaling
from dccbench.scaling import sweep
from dccbench.scaling.request import Request
from tests.made_up_sweeps import made_up_sweep, measurement
from tests.support import ROOT, cli, read_csv, refused, succeed

SMALLEST = ("--max-tokens", "196", "--device", "cpu")


@pytest.fixture
def measured(monkeypatch):
    """Leave out the building, timing and drawing. Return a list that grows by one for each point."""
    calls = []

    def point(mixer, scope, mode, side, *rest):
        calls.append(side)
        return sweep.Point(
            mixer=mixer, scope=scope, mode=mode, tokens=side**2, macs=1, measured=measurement(1)
        )

    monkeypatch.setattr(sweep, "_point", point)
    monkeypatch.setattr("dccbench.report.figures.scaling.scaling_figures", lambda record: {})
    return calls


@pytest.mark.slow
def test_a_real_sweep_writes_its_record_tables_and_plots(tmp_path):
    done = succeed("scaling", "--quick", *SMALLEST, "--time-limit", "600", "--out", tmp_path)

    record, rows = Scaling.read(tmp_path), read_csv(tmp_path / "scaling.csv")
    assert record.finished
    assert all(point.measured and point.measured.samples >= 3 for point in record.points)
    assert record.command[:3] == ("dccbench", "scaling", "--quick")
    assert record.libraries["torch"] in torch.__version__
    assert [row["mixer"] for row in rows] == list(MIXERS["mixer"])
    assert [bool(row["backend"]) for row in rows] == [True, True, True, False, False]
    assert all(0 < float(row["peak_mib"]) < float(row["train_peak_mib"]) for row in rows)
    assert {path.name for path in tmp_path.iterdir()} == {"scaling.json", "scaling.csv", "tables", "figures"}
    assert record.hardware.name in done.out
    assert "[18/18]" in done.err


@pytest.mark.parametrize(("quick", "largest"), [(True, 3136), (False, 50176)])
def test_the_sizes(tmp_path, quick, largest):
    sides = Request(tmp_path, (), current_code(), quick=quick).sides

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
