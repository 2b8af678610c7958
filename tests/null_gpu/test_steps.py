"""What a step costs the host, and how it keeps within a GPU's memory."""

import pytest

pytestmark = pytest.mark.slow


def test_every_bundled_architecture_is_one_graph_with_few_launches_around_it(python_on_gpu):
    counted = python_on_gpu("-m", "tests.null_gpu.steps", "every_architecture").json

    assert len(counted) > 19
    assert {name: found for name, found in counted.items() if found[0] > 10 or found[1]} == {}


def test_the_triton_mixers_two_passes_take_at_most_12_launches(python_on_gpu):
    launches, waits = python_on_gpu("-m", "tests.null_gpu.steps", "mixer_launches", "triton").json["triton"]

    assert 0 < launches <= 12
    assert waits == 0


def test_a_run_ends_under_every_memory_cap(python_on_gpu):
    """A graph that only just fits would leave evaluation no memory."""
    caps = (400, *range(700, 1401, 100))
    found = python_on_gpu("-m", "tests.null_gpu.steps", "under_memory_caps", *caps).json

    assert found[str(caps[0])][0] < 360
    assert [360, False] in found.values()
    assert found[str(caps[-1])] == [360, True]
