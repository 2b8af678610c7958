"""A search on this machine, from its trials to its final runs."""

import signal

import pytest

import dccbench
from dccbench.training.step import Stepper
from tests.support import FAULTY, TINY, cli, outcome, results, statuses, succeed

SHORT = ("run", TINY, "--set", "steps=3", "--set", "batch_size=16", "--models", FAULTY)
SEARCH = (*SHORT, "--search", "lr=1e-3,1e-2,1e30")


def states(out):
    return sorted((status["is_trial"], status["state"]) for status in statuses(out))


def test_a_trial_that_diverges_has_lost_and_is_not_tried_again(tmp_path):
    first, again = (succeed(*SEARCH, "--out", tmp_path).err for _ in range(2))

    assert states(tmp_path) == [(False, "finished"), *[(True, "finished")] * 3]
    assert (
        first.index("diverged, so this trial lost") < first.index("faulty: chose lr=") < first.index("[1/1]")
    )
    assert again.count("already finished") == 4
    assert "3 of 3 trials have ended" in succeed("status", tmp_path).out


def test_a_choice_at_the_edge_is_a_warning(tmp_path):
    done = succeed(*SHORT, "--search", "lr=1e-3,1e30", "--out", tmp_path)
    assert "Warning: faulty: chose lr=0.001. That is at the edge" in done.err


def test_an_arm_whose_trials_all_diverged_fails_the_command(tmp_path):
    done = cli(*SHORT, "--search", "lr=1e29,1e30", "--out", tmp_path)

    assert (done.code, done.err.splitlines()[-1].startswith("faulty: every trial diverged")) == (1, True)
    assert states(tmp_path) == [(False, "failed"), (True, "finished"), (True, "finished")]


def test_a_failed_trial_holds_up_its_own_arm_alone_until_the_next_launch(tmp_path):
    real, failures = Stepper.__call__, [ZeroDivisionError("the first trial")]

    def fail_once(*step):
        if failures:
            raise failures.pop()
        return real(*step)

    asked = {
        "models": FAULTY,
        "budget": {"steps": 3, "batch_size": 16},
        "grid": {"mixup": [0, 0.8]},
        "search": {"lr": [1e-3, 1e-2]},
        "out": tmp_path,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "__call__", fail_once)
        with pytest.raises(dccbench.RunsFailedError, match="the first trial") as raised:
            dccbench.run(TINY, **asked)

    assert len(raised.value.causes) == 1
    assert states(tmp_path) == [(False, "finished"), (True, "failed"), *[(True, "finished")] * 3]
    assert "faulty at mixup=0.0: no choice" in succeed("status", tmp_path).out
    dccbench.run(TINY, **asked)
    assert len(results(tmp_path)) == 6


def test_a_signal_in_the_last_trials_last_step_stops_before_the_final_runs(tmp_path):
    flags = (*SHORT, "--set", "label_smoothing=0", "--search", "lr=1e-3,1e-2", "--out")
    real, steps = Stepper.__call__, iter(range(1, 99))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Stepper,
            "__call__",
            lambda *step: (next(steps) == 6 and signal.raise_signal(signal.SIGTERM)) or real(*step),
        )
        assert cli(*flags, tmp_path / "broken").code == 143

    assert states(tmp_path / "broken") == [(False, "pending"), (True, "finished"), (True, "finished")]
    for name in ("broken", "whole"):
        succeed(*flags, tmp_path / name)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
