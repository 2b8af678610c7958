"""What the host does for a GPU, as the stand-in counts it. It can time nothing."""

from tests.null_gpu.conftest import python_on_gpu, stand_in  # noqa: F401


def test_launches_waits_and_memory(python_on_gpu):  # noqa: F811
    backends = ("matmul", "triton, plain gate", "triton")
    mixers = python_on_gpu("-m", "tests.null_gpu.steps", "mixer_launches", *backends).json
    print("\nDCC's two passes on 14×14×256 tokens in bf16")
    for name, (launches, waits) in mixers.items():
        print(f"  {name:<20}{launches:5} launches{waits:3} waits")
    steps = python_on_gpu("-m", "tests.null_gpu.steps", "step_costs").json
    print(
        "dccnet_ti's step of 256 images at 224 px with EMA, on Triton and uncompiled, by what a graph holds"
    )
    for name, (launches, waits, peak_mib) in steps.items():
        print(f"  {name:<20}{launches:5} launches{waits:3} waits{peak_mib:8,} MiB")
    assert all(launches for launches, *_ in (*mixers.values(), *steps.values()))
