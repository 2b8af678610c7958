"""The commands as a user first meets them."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

from dccbench.spec.presets import bundled
from tests.support import ROOT, SHARED, needs_shared, read_csv, results, start, succeed


@pytest.mark.slow
def test_the_demo_reaches_90_percent_and_fills_no_paper_accuracy(tmp_path):
    done = succeed("run", "demo", "--out", tmp_path, "--device", "cpu")

    summary = read_csv(tmp_path / "tables" / "summary.csv")
    assert {row["model"] for row in summary} == {"dccnet_nano", "gfnet_nano", "deit_nano"}
    assert min(float(row["top1"]) for row in summary) >= 90
    assert {row["evaluated"] for row in summary} == {"360"}
    for number in (1, 2, 3):
        assert {row["top1"] for row in read_csv(tmp_path / "tables" / f"table{number}.csv")} == {""}
    assert re.search(r"loss [\d.]+ .* img/s +[\d:]+ left", done.err)
    assert "gfnet_nano" in done.out
    assert str(tmp_path / "tables") in done.out


@pytest.mark.slow
@needs_shared
def test_the_demo_learns_cifar100_and_scores_all_of_it(tmp_path):
    flags = ("--models", "dccnet_nano", "--set", "steps=250")
    succeed("run", "demo", "--data", SHARED / "data" / "cifar100", "--out", tmp_path, *flags)

    (result,) = results(tmp_path)
    assert result["evaluated"] == 10_000
    assert result["top1"] > 4  # chance is 1, with a standard error of 0.1


def test_list_shows_every_bundled_name():
    shown = succeed("list").out.split()
    assert [
        name for kind in ("suite", "model", "profile") for name in bundled(kind) if name not in shown
    ] == []


@pytest.mark.parametrize("arguments", ["--help", "run --help", "list", "tables .", "status ."])
def test_quick_commands_do_not_import_torch(tmp_path, arguments):
    process = start(*arguments.split(), launcher=("-X", "importtime"), cwd=tmp_path)
    imported = set(re.findall(r"\| +([\w.]+)$", process.communicate()[0], re.MULTILINE))

    assert process.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "timm", "matplotlib", "sklearn"}


@pytest.mark.parametrize("module", ["typer", "pydantic_core", "torch"])
def test_ctrl_c_while_a_library_loads_gives_no_traceback(tmp_path, module):
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def interrupt(event, arguments):\n"
        f"    if event == 'import' and arguments[0] == {module!r}:\n"
        "        try:\n"
        "            signal.raise_signal(signal.SIGINT)\n"
        "        except KeyboardInterrupt:\n"
        "            raise ImportError('as a compiled module would put it')\n"
        "sys.addaudithook(interrupt)\n"
    )
    process = start("run", "demo", cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    assert (process.communicate()[0], process.returncode) == ("", 130)


def test_a_dry_run_needs_no_slurm_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = [
        "account=lab 7",
        "qos=long",
        "constraint=a100|h100",
        "gpu_type=a100",
        'setup=["module load cuda"]',
        'sbatch={mail_type="END",exclusive=true}',
    ]
    flags = [part for setting in settings for part in ("--slurm", setting)]

    shown = succeed(
        "submit",
        "demo",
        "--cluster",
        "two-nodes",
        "--seeds",
        "0,1",
        "--out",
        tmp_path / "out",
        "--dry-run",
        *flags,
    ).out

    assert shown.count("to queue") == 6
    assert "8 rank(s)" in shown
    expected = [
        *(
            "--account='lab 7'",
            "--qos=long",
            "--constraint='a100|h100'",
            "--gpus-per-node=a100:4",
            "--nodes=2",
        ),
        *("--ntasks-per-node=4", "--cpus-per-task=8", "--mem=131072M", "--time=1440", "--array=0-5%4"),
        *("--mail-type=END", "--exclusive", "--signal=USR2@180"),
    ]
    assert {f"#SBATCH {option}" for option in expected} | {"module load cuda"} <= set(shown.splitlines())
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(tmp_path):
    """It is built through the source archive, as pip would build it."""
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"dccbench"}
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", site, wheel],
        check=True,
    )

    def installed(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [site / "bin" / "dccbench", *arguments], cwd=tmp_path, env=environment, text=True
        )

    assert str(site / "dccbench" / "_presets") in installed("list")
    installed("run", "demo", "--set", "steps=2")
    assert [result["launches"][0]["code"]["commit"] for result in results(tmp_path / "outputs")] == [None] * 3
    assert all(row["params"] for row in read_csv(tmp_path / "outputs" / "tables" / "table1.csv"))
