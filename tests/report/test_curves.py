import pytest

from dccbench.records.curve import CurvePoint, write_curve
from tests.made_up_runs import spec, store
from tests.report_views import labels, plots


def log(out, seed, top1, losses, every=1):
    """One point each half epoch, with an evaluation at the last."""
    run = spec("cifar100", "deit_ti", seed)
    half = every * run.steps_per_epoch // 2
    points = [
        CurvePoint(step=n * half, epoch=n / 2, loss=loss, lr=0.1, grad_norm=3, images_per_second=500)
        for n, loss in enumerate(losses, start=1)
    ]
    points[-1] = points[-1].model_copy(update={"held_out_loss": 2.5, "top1": 40.0})
    write_curve(store(out, run, top1), points)


def lines(plot):
    return [(line.get_linestyle(), list(line.get_ydata())) for line in plot.figure.axes[0].lines]


def test_finished_seeds_share_a_line_and_an_unfinished_run_has_its_own(tmp_path):
    log(tmp_path, 0, 60, [4, 2])
    log(tmp_path, 1, 60, [6, 3])
    log(tmp_path, 2, "failed", [7, 900])
    log(tmp_path, 3, "unfinished", [8, 7])
    log(tmp_path, 4, "unfinished", [9, 8])
    log(tmp_path, 5, 60, [1], every=2)

    loss = plots(tmp_path)["curves-loss"]

    assert lines(loss) == [("-", [5, 2.5]), ("-", [1]), ("-.", [7, 900]), (":", [8, 7]), (":", [9, 8])]
    assert "seed 2 (failed), DeiT-Ti seed 3 (stopped)" in loss.caption
    assert labels(loss) == ["DeiT-Ti §", "finished", "stopped", "failed"]
    assert loss.figure.axes[0].get_yscale() == "log"


def test_every_logged_line_is_drawn_before_any_run_has_finished(tmp_path):
    log(tmp_path, 0, "unfinished", [4, 2])

    found = plots(tmp_path)

    assert {name: lines(plot) for name, plot in found.items()} == {
        "curves-loss": [(":", [4, 2])],
        "curves-lr": [(":", [0.1, 0.1])],
        "curves-grad-norm": [(":", [3, 3])],
        "curves-speed": [(":", [500, 500])],
    }
    assert found["curves-loss"].figure.axes[0].lines[0].get_xdata() == pytest.approx([0.5, 1], abs=0.02)


def test_one_finished_model_gets_no_plot_of_a_single_point(tmp_path):
    for seed in range(3):
        log(tmp_path, seed, 60, [4, 2])

    assert list(plots(tmp_path)) == ["curves-loss", "curves-grad-norm", "curves-lr", "curves-speed"]
