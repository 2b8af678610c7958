import subprocess
import sys

import pandas as pd
import pytest

from dccbench import load_results
from dccbench.records.curve import CurvePoint, write_curve
from dccbench.records.folder import LOCK, write_metrics
from dccbench.records.formats import Epoch, Progress
from dccbench.report.results import Results, write_tables
from tests.made_up_runs import launch, spec, store, store_study

HOLD = (
    "import sys, pathlib; from dccbench.records.lock import hold\n"
    "with hold(pathlib.Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    for model, scores in {"dccnet_ti": (61, 63, "failed"), "gfnet_ti": (60, 61, "unfinished")}.items():
        for seed, top1 in enumerate(scores):
            store(out, spec("cifar100", model, seed), top1)
    write_tables([out], out)
    return out


def test_every_run_has_a_row(out):
    runs = load_results(out).runs

    assert list(runs.state) == ["finished", "finished", "failed", "finished", "finished", "pending"]
    assert runs.groupby("model").top1.mean().to_dict() == {"dccnet_ti": 62, "gfnet_ti": 60.5}
    assert list(runs.folder) == [str(out / "runs" / name) for name in runs.run]
    assert list(runs.cause.dropna()) == ["made up"]


def test_runs_say_which_is_which(tmp_path):
    launched = launch()
    flags = {"models": ["dccnet_nano"], "seeds": "0", "grid": ["depth=1,2"], "search": ["lr=1e-3,2e-3"]}
    record = store_study(
        tmp_path, "ablation-nano", lambda run: 50, None, lambda run: {"launches": [launched]}, **flags
    )

    runs = load_results(tmp_path).runs

    assert {*runs.study, *runs.data, *runs.date} == {record.name, "data", launched.started}
    assert sorted(runs["values"][~runs.trial]) == ["lr = 0.001, depth = 1", "lr = 0.001, depth = 2"]
    assert runs["values"][runs.trial].nunique() == 4


def test_every_table_is_a_frame(out):
    results = load_results(out)

    assert results.table2.set_index("method").top1["DCCNet (not in the paper)"] == 62
    with pytest.raises(AttributeError, match="summary"):
        results.sumary  # noqa: B018


@pytest.mark.parametrize("name", ["summary", "comparisons"])
def test_a_frame_is_its_csv_and_keeps_its_types_when_empty(out, tmp_path, name):
    frame, empty = getattr(load_results(out), name), getattr(load_results(tmp_path), name)

    written = pd.read_csv(out / "tables" / f"{name}.csv", dtype=frame.dtypes.to_dict())
    pd.testing.assert_frame_equal(frame[written.columns].replace("", None), written, atol=1e-6)
    assert empty.empty
    assert empty.dtypes.to_dict() == frame.dtypes.to_dict()


def test_a_comparison_of_two_models_names_them(out):
    (row,) = load_results(out).comparisons.itertuples()
    assert (row.model, row.against, row.difference) == ("dccnet_ti", "gfnet_ti", 1.5)


def test_runs_can_be_picked_by_name(out):
    results = Results([out], only=[spec("cifar100", "gfnet_ti", 1).name])

    assert results.summary[["model", "top1", "missing"]].values.tolist() == [["gfnet_ti", 61, 0]]
    assert len(results.runs) == 1
    assert Results([out], only=[]).runs.empty


def test_picked_runs_stay_as_they_were_read(tmp_path):
    picked = spec("cifar100", "deit_ti")
    store(tmp_path, picked, "unfinished")
    store(tmp_path, spec("cifar100", "gfnet_ti"), 50)
    results = Results([tmp_path], only=[picked.name])

    store(tmp_path, picked, 60)

    assert (list(results.summary.seeds), list(results.runs.state)) == ([0], ["pending"])


def test_the_repr_shows_the_states_and_the_means(out, tmp_path):
    shown = repr(load_results(out))
    assert "1 failed, 4 finished, 1 pending" in shown
    assert "62.00 ± 1.41" in shown
    assert "no runs" in repr(load_results(tmp_path))


def test_a_run_is_running_while_a_process_holds_it(tmp_path):
    folder = store(tmp_path, spec("cifar100", "deit_ti"), "unfinished")
    Progress(step=1, steps=2).write(folder)
    command = [sys.executable, "-c", HOLD, folder / LOCK]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        during = load_results(tmp_path)

    assert (during.runs.state[0], load_results(tmp_path).runs.state[0]) == ("running", "stopped")


def test_epochs_stand_in_for_the_part_of_a_run_that_has_no_curve(tmp_path):
    run = spec("cifar100", "deit_ti")
    folder, steps = store(tmp_path, run, "unfinished"), run.steps_per_epoch
    assert load_results(tmp_path).curves().empty
    write_metrics(
        folder,
        [Epoch(epoch=n, step=n * steps, lr=1, train_loss=9, top1=n, top5=9, evaluated=1) for n in (1, 2)],
    )
    assert load_results(tmp_path).curves()[["epoch", "top1"]].values.tolist() == [[1, 1], [2, 2]]

    halfway = CurvePoint(step=steps * 3 // 2, epoch=1.5, loss=4, lr=1, grad_norm=7)
    write_curve(folder, [halfway, CurvePoint(step=2 * steps, epoch=2, loss=3, lr=1, top1=2)])

    curves = load_results(tmp_path).curves()
    assert curves[["epoch", "loss"]].values.tolist() == [[1, 9], [1.5, 4], [2, 3]]
    assert (list(curves.grad_norm.dropna()), set(curves.model)) == ([7], {"deit_ti"})
