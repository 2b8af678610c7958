"""Each command's main path, on runs that were trained as users' are: each in a process of its own."""

import json
import os
import shutil
import socket

import pytest

from dccbench.spec import options
from tests.conftest import USERS_JOBS
from tests.support import FAULTY, TINY, cli, read_csv, refused, results, start, statuses, succeed

SHORT = ("--set", "steps=2", "--set", "batch_size=8")
TALKATIVE = """
import atexit, ctypes, os
from torch import nn

print("from Python")
os.write(1, b"from a descriptor")
ctypes.CDLL(None).printf(b"from C")
atexit.register(print, "at the exit")

class Mixer(nn.Conv2d):
    def __init__(self, dim, grid):
        super().__init__(dim, dim, 3, padding=1)

    def forward(self, x):
        return super().forward(x.movedim(-1, 1)).movedim(1, -1)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder := tmp_path_factory.mktemp("home") / "alice"))
        patch.setenv("LOGNAME", "alice")
        patch.setattr(socket, "gethostname", lambda: "node17")
        patch.setattr(options, "DEFAULT_JOBS", USERS_JOBS)
        yield folder


@pytest.fixture(scope="module")
def out(home, digit_folders):
    """Two budgets of one suite, and a user's mixer whose second seed fails."""
    data, mine = shutil.copytree(digit_folders, home / "scans"), shutil.copytree(FAULTY.parent, home / "mine")
    launch = ("run", TINY, *SHORT, "--data", data, "--out", home / "out")
    succeed(*launch, "--set", "lr=1e-3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAULT_1", "error")
        assert cli(*launch, "--models", mine / "faulty.toml", "--seeds", "0,1").code == 1
    succeed(*launch)
    return home / "out"


def test_status_says_which_run_is_which(out):
    rows = statuses(out)
    assert sorted((each["model"], each["values"]["lr"], each["state"], each["cause"]) for each in rows) == [
        ("dccnet_nano", 1e-3, "finished", None),
        ("dccnet_nano", 2e-3, "finished", None),
        ("faulty", 2e-3, "failed", "error"),
        ("faulty", 2e-3, "finished", None),
    ]
    assert {(each["data"], *each["values"], bool(each["date"])) for each in rows} == {("scans", "lr", True)}
    shown = succeed("status", out).out
    for (study,) in (each["studies"] for each in rows):
        assert f"tiny on scans ({out}/studies/{study}.json)" in shown
    assert "lr=0.001" in shown


def test_no_record_names_the_user_or_the_host_and_the_data_is_still_found(out):
    stored = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert any(b"ZeroDivisionError" in content for content in stored.values())
    for path, content in stored.items():
        for name in (b"alice", b"node17"):
            assert name not in content + os.fsencode(path.relative_to(out)), path
    assert {each["launches"][0]["data"] for each in results(out)} == {"~/scans"}

    finished = next(each for each in statuses(out) if each["model"] == "dccnet_nano")
    assert (
        "already finished"
        in succeed(
            "run", out / "studies" / f"{finished['studies'][0]}.json", "--models", "dccnet_nano", "--seeds", 0
        ).err
    )
    succeed("spectrum", out / "runs" / finished["run"])


def test_run_prints_only_its_own_study(out, home):
    shown = succeed("run", TINY, *SHORT, "--data", home / "scans", "--out", out, "--set", "lr=1e-3").out
    assert "faulty" not in shown.lower()
    assert shown.count("dccnet_nano") == 1


def test_eval_tables_and_report_read_these_runs(out, home, tmp_path):
    result = results(out)[0]
    folder = min(out.glob("runs/dccnet_nano-*"))
    scored = json.loads(succeed("eval", folder, "--data", home / "scans", "--json").out)
    assert scored["top1"] == result["top1"]

    succeed("tables", out, "--out", tmp_path)
    assert len(read_csv(tmp_path / "tables" / "summary.csv")) == 3
    succeed("report", out, "--out", tmp_path / "page.html")
    assert "alice" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("scaling.json", ("scaling", "--quick")),
        ("costs.json", ("profile", "gfnet_nano", "--size", 8)),
    ],
)
def test_a_users_file_with_a_records_name_is_left_alone(tmp_path, name, command):
    (tmp_path / name).write_text('{"mine": 1}')
    assert name in refused(*command, "--out", tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


@pytest.mark.slow
def test_whatever_a_mixer_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "talkative.py").write_text(TALKATIVE)
    with (tmp_path / "errors").open("w") as errors:
        process = start("profile", "talkative.py:Mixer", "--size", 16, "--json", cwd=tmp_path, stderr=errors)
        (row,) = json.loads(process.communicate()[0])

    assert row["model"] == "Mixer"
    for words in ("from Python", "from a descriptor", "from C", "at the exit"):
        assert words in (tmp_path / "errors").read_text()
