"""Whatever a mixer does at some size, the sweep ends with a point for it."""

import sys

import pytest
import torch

from dccbench.kernels.linear import OneDnnLinear
from dccbench.records.scaling import PAPER_MIXERS, Network, Scaling
from dccbench.scaling import sweep
from dccbench.scaling.workload import Workload, count_unrun
from dccbench.spec.model import BUNDLED_MIXERS, load_model
from tests.made_up_sweeps import empty_sweep, measurement, settings

CPU = torch.device("cpu")
TINY = Network(width=8, depth=2, patch_size=1, classes=2, reduction=2, heads=2)
MIXER = """
import functools
import torch
from torch import nn

table = functools.cache(lambda side: torch.eye(side))

class Own(nn.Module):
    def __init__(self, dim, grid):
        super().__init__()
        {}
    def forward(self, x):
        return {}
"""


@pytest.fixture(autouse=True)
def _one_pass(monkeypatch):
    def measure(workload, **_):
        workload.run()
        return measurement(1)

    monkeypatch.setattr(sweep, "measure", measure)


@pytest.fixture
def own(tmp_path):
    def write(setup, result):
        (tmp_path / "own.py").write_text(MIXER.format(setup, result))
        return load_model(f"{tmp_path / 'own.py'}:Own", 224)

    return write


def alone(model, **changes):
    record = empty_sweep(model, network=TINY, batch=1, **changes)
    return record.model_copy(update={"subjects": record.subjects[len(PAPER_MIXERS) :]})


def swept(record, save=lambda record: None):
    *_, record = sweep.sweep(record, CPU, save)
    assert record.finished
    return record


def outcomes(record, scope="mixer", mode="forward"):
    return [point.overrun.limit if point.overrun else "ok" for point in record.series("Own", scope, mode)]


@pytest.mark.parametrize("mixer", sorted(BUNDLED_MIXERS.keys() - {"dcc", "global_filter", "no_mixer"}))
def test_each_bundled_mixer_is_timed_and_its_count_needs_no_memory(mixer):
    model = load_model(f"{mixer}_nano", 224)
    real = Workload.build(model, "mixer", "forward", 4, settings(network=TINY), CPU).count()

    record = swept(alone(model, sides=(4,)))

    assert [bool(point.measured) for point in record.points] == [True] * 4
    assert record.points[0].macs == real.macs
    assert not count_unrun(model, "mixer", 224, Network()).uncounted


def test_a_users_mixer_is_counted_on_real_tensors_and_may_leave_a_weight_unused(own):
    model = own("self.idle = nn.Linear(1, 1)", "(x.movedim(1, 3) @ table(x.shape[1])).movedim(3, 1)")

    record = swept(alone(model, sides=(2, 3)))

    assert all(point.measured for point in record.points)
    assert [point.macs for point in record.series("Own", "mixer", "forward_backward")] == [8 * 2**3, 8 * 3**3]


def test_tables_and_buffers_count_as_memory(own):
    model = own("self.mask = torch.ones(100); self.register_buffer('bias', torch.ones(50))", "x")
    workload = Workload.build(model, "mixer", "forward", 2, settings(network=TINY), CPU)
    assert workload.resident_bytes == workload.batch.nbytes + 4 * 150


@pytest.mark.parametrize("chosen", [False, True])
def test_linear_layers_take_the_path_that_the_record_names(own, monkeypatch, chosen):
    monkeypatch.setattr("dccbench.scaling.workload.uses_onednn_linear", lambda *_: chosen)
    model = own("self.mix = nn.Linear(dim, dim)", "self.mix(x)")
    workload = Workload.build(model, "mixer", "forward", 2, settings(network=TINY), CPU)
    assert any(isinstance(each, OneDnnLinear) for each in workload.module.modules()) is chosen


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_weights_that_outgrow_the_memory_are_a_point_like_any_other(own):
    model = own(
        "self.mix = nn.Linear(grid[0] ** 2, grid[0] ** 2)", "self.mix(x.flatten(1, 2).mT).mT.reshape(x.shape)"
    )

    record = swept(
        alone(
            model, sides=(4, 224, 230), memory_limit_mib=100, time_limit_s=1e9, mixer_forward_time_limit_s=1e9
        )
    )

    for scope in ("mixer", "model"):
        assert outcomes(record, scope, "forward_backward") == ["ok", "out_of_memory", "out_of_memory"]
    assert [point.macs for point in record.series("Own", "mixer", "forward")] == [8 * 16**2, None, None]


def test_an_error_at_one_size_is_recorded_and_larger_sizes_are_still_timed(own):
    model = own("pass", "x.unflatten(1, (-1, 2)).flip(2).flatten(1, 2)")

    sweep.try_mixer(model, settings(sides=(3, 4), network=TINY), CPU)
    record = swept(alone(model, sides=(3, 4, 5, 6)))

    assert outcomes(record) == outcomes(record, "model") == ["failed", "ok", "failed", "ok"]
    assert record.points[0].overrun.reason.startswith("own.py, line 13: RuntimeError")


def test_a_point_that_twice_ends_the_process_is_passed_over(own, tmp_path):
    def left_by_a_death_at_the_second_point(record):
        """What was saved before a point began is all that a killed process leaves."""
        saved = []
        swept(record, saved.append)
        left = next(each for each in saved if each.underway and len(each.points) == 1)
        empty_sweep().model_copy(update={"underway": left.underway}).write(tmp_path)
        return left.model_copy(update={"underway": Scaling.read(tmp_path).underway})

    once = left_by_a_death_at_the_second_point(alone(own("pass", "2 * x"), sides=(2, 3, 4)))
    twice = left_by_a_death_at_the_second_point(once)

    assert all(point.measured for point in swept(once).points)
    overruns = [point.overrun for point in swept(twice).series("Own", "mixer", "forward")[1:]]
    assert [(each.limit, each.basis) for each in overruns] == [
        ("crashed", "observed"),
        ("crashed", "smaller_size_failed"),
    ]


def test_stopping_a_sweep_is_no_death(own):
    saved = []
    with pytest.raises(KeyboardInterrupt):
        swept(alone(own("raise KeyboardInterrupt", "x"), sides=(2,)), saved.append)
    assert [len(record.underway) for record in saved] == [1, 0]
