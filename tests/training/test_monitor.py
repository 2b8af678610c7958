"""The clocks, driven by a made-up time so that nothing here is timed."""

from types import SimpleNamespace

import pytest

from dccbench.training import monitor


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def watch(folder, heard):
    task = SimpleNamespace(
        folder=folder, job_id=None, spec=SimpleNamespace(steps=100, budget=SimpleNamespace(batch_size=50))
    )
    return monitor.Monitor(task, lambda task, progress: heard.append(progress))


def test_throughput_leaves_out_compiling_and_evaluation_but_time_left_counts_evaluation(tmp_path, clock):
    heard = []
    watching = watch(tmp_path, heard)
    for clock.now, step in ((60, 1), (70, 11)):
        watching.trained(step, loss=1.0)
    clock.now = 90
    watching.publish(top1=50.0)
    clock.now = 100
    watching.trained(21, loss=1.0)

    assert (heard[-1].images_per_second, heard[-1].seconds_left, watching.wall_time_s) == (50, 2 * 79, 100)


def test_the_curves_speed_is_that_since_its_last_point_and_the_clocks_resume(tmp_path, clock):
    watching, speeds = watch(tmp_path, []), []
    for clock.now, step in ((60, 1), (70, 11), (75, 21)):
        watching.trained(step, loss=1.0)
        speeds.append(watching.recent_speed())
    resumed = watch(tmp_path, [])
    resumed.load_state_dict(watching.state_dict())
    clock.now = 80

    assert speeds == [None, 50, 100]
    assert (resumed.images_per_second, resumed.wall_time_s, resumed.recent_speed()) == (1000 / 15, 80, None)


@pytest.mark.parametrize(("fetch_s", "warnings"), [(0.1, 0), (1.0, 1)])
def test_a_run_says_once_when_it_waits_on_data(tmp_path, clock, caplog, fetch_s, warnings):
    watching, starting_workers_s = watch(tmp_path, []), 30
    for number in range(100):
        clock.now += 1 + fetch_s
        watching.got_batch(starting_workers_s + number * fetch_s)

    assert caplog.text.count("waiting on data") == warnings
