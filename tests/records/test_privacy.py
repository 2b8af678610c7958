"""Records name no user, machine or home folder."""

import pytest

from dccbench.records.privacy import local, portable


@pytest.fixture(autouse=True)
def _as_alice(monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    monkeypatch.setenv("LOGNAME", "alice")
    monkeypatch.setattr("socket.gethostname", lambda: "node17.lab.example")


@pytest.mark.parametrize(
    ("path", "stored"),
    [
        ("/home/alice/my data", "~/my data"),
        ("/scratch/alice/alice_runs", "/scratch/${USER}/${USER}_runs"),
        ("/net/node17/home/alice", "/net/${HOSTNAME}/home/${USER}"),
        ("/home/datasets/malice", "/home/datasets/malice"),
        ("digits", "digits"),
    ],
)
def test_a_path_is_found_again_by_its_owner(path, stored):
    assert portable(path) == portable(stored) == stored
    assert local(stored) == path


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ('File "/home/alice/m.py", line 3', 'File "~/m.py", line 3'),
        ("--out=/home/alice", "--out=~"),
        ("no route to node17.lab.example", "no route to ${HOSTNAME}.${DOMAIN}"),
        ("--slurm=account=alice", "--slurm=account=${USER}"),
        ('sbatch={mail-user="a.smith@uni.example"}', 'sbatch={mail-user="ADDRESS"}'),
        ("/home/root/data", "/home/SOMEONE/data"),
    ],
)
def test_commands_and_errors_name_nobody(text, stored):
    assert portable(text) == stored


def test_a_name_that_is_a_plain_word_is_left_in_a_sentence(monkeypatch):
    monkeypatch.setenv("LOGNAME", "test")
    assert portable("/mnt/test/x has no test split") == "/mnt/${USER}/x has no test split"
    assert portable("--test test=1 --out test_runs") == "--test test=1 --out ${USER}_runs"
