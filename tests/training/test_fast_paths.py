"""What a first launch's check leaves in the verdict, however it ends."""

from unittest.mock import Mock

import pytest
import torch

from dccbench.errors import DisagreementError
from dccbench.records.doctor import GpuVerdict, PathTrial
from dccbench.training.fast_paths import MOST_DEATHS, _with_trial, this_machine
from dccbench.training.twins import Compared

GRAPH = PathTrial(path="CUDA graph", precision="bf16", right=False)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Returns whether each stored trial is right, after a check."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    machine = this_machine(torch.device("cpu"))
    machine.verdict_folder.mkdir(parents=True)

    def stored_after(compare=None):
        if compare:
            _with_trial(GpuVerdict.of(machine), GRAPH, compare)
        return [trial.right for trial in GpuVerdict.of(machine).trials]

    return stored_after


def test_other_runs_see_no_verdict_until_the_check_has_ended(check):
    assert check(lambda: Compared("") if check() == [] else 1 / 0) == [True]


def test_a_disagreement_is_kept_and_any_other_failure_is_not(check):
    assert check(Mock(side_effect=MemoryError)) == []
    assert check(Mock(side_effect=DisagreementError("off"))) == [False]
    assert check(lambda: Compared("")) == [False]


@pytest.mark.parametrize(("deaths", "is_right"), [(1, True), (MOST_DEATHS, False)])
def test_only_a_check_that_keeps_ending_its_process_condemns_the_path(check, deaths, is_right):
    for _ in range(deaths):
        with pytest.raises(SystemExit):
            check(Mock(side_effect=SystemExit))

    assert check(lambda: Compared("")) == [is_right]
