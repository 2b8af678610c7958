"""No command loses a user's file, and none writes down where the user works."""

import getpass
import os
import shutil
import socket
import subprocess
import sys

import pytest
from matplotlib.figure import Figure

from dccbench.records.formats import Failure
from dccbench.records.scaling import Overrun
from dccbench.report.results import write_tables
from dccbench.report.scaling.findings import write_scaling
from tests.made_up_runs import launch, score, spec, store
from tests.made_up_sweeps import SIDES, empty_sweep, made_up_sweep
from tests.report_views import tables, written
from tests.support import FIXTURES, ROOT, refused, succeed


@pytest.fixture
def out(tmp_path):
    for model in ("deit_ti", "dccnet_ti"):
        store(tmp_path, spec("cifar100", model), 60)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["table1.tex", "summary.csv", "comparisons.md"])
@pytest.mark.parametrize("is_an_edit", [False, True])
def test_a_file_that_the_user_wrote_or_edited_stops_the_tables(out, name, is_an_edit):
    tables(out) if is_an_edit else (out / "tables").mkdir()
    with (out / "tables" / name).open("a") as file:
        file.write("mine")
    store(out, spec("cifar100", "deit_ti", 1), 70)
    before = contents(out)

    assert name in refused("tables", out)
    assert contents(out) == before


def test_the_end_of_a_launch_passes_over_such_a_file(out, caplog):
    (out / "tables").mkdir()
    (out / "tables" / "table1.tex").write_text("mine")
    (out / "scaling.csv").write_text("mine")

    write_tables([out], out)
    write_scaling(empty_sweep(), out)

    assert written(out, "table1.tex") == (out / "scaling.csv").read_text() == "mine"
    assert "60.00" in written(out, "summary.md")
    assert ("table1.tex" in caplog.text, "scaling.csv" in caplog.text) == (True, True)


def test_a_table_that_has_lost_its_rows_goes_unless_it_is_the_users(out):
    tables(out)
    (out / "tables" / "comparisons.md").write_text("mine")
    (out / "tables" / "search.tex").write_text("mine")

    assert "comparisons" not in tables(out, "--exclude", "deit_ti")
    assert written(out, "comparisons.md") == written(out, "search.tex") == "mine"


def test_the_tables_of_a_release_that_kept_no_list_are_refreshed(out):
    shutil.copytree(FIXTURES / "tables-unlisted", out / "tables")

    found = tables(out)

    assert len(found["summary"]) == 2
    assert "gates" not in found


def test_a_users_page_or_plot_stops_the_report(out):
    (page := out / "index.html").write_text("<title>Mine</title>")
    Figure().savefig(out / "blocks.png")
    before = contents(out)

    assert "index.html" in refused("report", out, "--out", page)
    assert "blocks.png" in refused("report", out, "--figures", out)
    assert contents(out) == before


def test_the_page_and_tables_name_no_folder_user_or_host(out):
    secret, user, host = "/scratch/Jo Secret/secret, secret project", getpass.getuser(), socket.gethostname()
    command = ("dccbench", "run", f"{secret}/mine.toml", f"--data={secret}", "--out", "~secret", "--models")
    command += (
        "deit_ti,/secret/m.py:Mixer",
        "--slurm",
        "account=secret",
        "--slurm=nodelist=secret",
        "--init=../secret",
    )
    error = f"OSError: cannot read '{secret}/a.png' as {user}@{host}"
    folder = store(
        out, spec("cifar100", "swin_t"), 60, launches=[launch().model_copy(update={"command": command})]
    )
    score(folder, 50, command=command)
    Failure(cause=error).write(store(out, spec("cifar100", "swin_t", 1), "failed"))
    sweep = made_up_sweep(sides=SIDES[:1])
    failed = {"measured": None, "overrun": Overrun(limit="failed", basis="observed", reason=error)}
    points = [point.model_copy(update=failed) for point in sweep.points]
    sweep.model_copy(update={"command": command, "points": tuple(points)}).write(out)

    tables(out)
    succeed("report", out)

    for path in (out / "report.html", *out.glob("tables/*")):
        text = path.read_text("utf-8")
        assert not any(word in text for word in ("ecret", "scratch/", f"{user}@", f"@{host}", str(out))), path
    page = (out / "report.html").read_text("utf-8")
    assert "dccbench run mine.toml --data=PATH --out PATH --models deit_ti,m.py:Mixer" in page
    assert "…/a.png" in page


@pytest.mark.slow
def test_an_ascii_locale_writes_the_same_files(out):
    run = spec("cifar100", "swin_t")
    store(out, run.model_copy(update={"model": run.model.model_copy(update={"label": "Café ≥"})}), 60)
    tables(out)
    before = contents(out / "tables")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    for command in ("tables", "report"):
        subprocess.run([sys.executable, "-m", "dccbench", command, out], cwd=ROOT, env=ascii_only, check=True)

    assert contents(out / "tables") == before
    assert "Café ≥" in (out / "report.html").read_text("utf-8")
