"""What can be shown of the Triton kernels with no GPU: that their values are right, and that they fit."""

import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from dccbench.kernels import fused, fused_gate, tiles
from tests.support import ROOT

triton = pytest.importorskip("triton", reason="Triton is not installed")

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs Triton's compiler")

# A block may have 163 KiB on sm_80 and 227 KiB on sm_90, but only this on sm_86, sm_89 and sm_120.
SHARED_BYTES = 99 * 1024
POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float64: "*fp64"}


@pytest.mark.slow
def test_the_kernels_pass_under_the_interpreter():
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_triton.py")],
        env={
            **os.environ,
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        },
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout.splitlines()[-1]


class Compiler:
    """Stands where a kernel does, and compiles each launch for a GPU that need not be there."""

    def __init__(self, kernel, capability, compiled):
        self.kernel, self.capability, self.compiled = kernel, capability, compiled

    def __getitem__(self, programs):
        return self.compile

    def compile(self, *positional, num_warps, num_stages, **named):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        given = dict(zip(self.kernel.arg_names, positional, strict=False)) | named
        signature, constants, alignments = {}, {}, {}
        for index, parameter in enumerate(self.kernel.params):
            value = given[parameter.name]
            if torch.is_tensor(value):
                signature[parameter.name] = POINTERS[value.dtype]
                alignments[index,] = [["tt.divisibility", 16]]
            # A launch turns None and 1 into constants.
            elif parameter.is_constexpr or value in (None, 1):
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = "i32"
        source = ASTSource(self.kernel, signature, constants, alignments)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        self.compiled.append(triton.compile(source, GPUTarget("cuda", self.capability, 32), options))


def read_before_set(listing):
    """Return the uniform registers that machine code adds to, with no earlier instruction to set them."""
    seen, unset = set(), []
    for instruction in re.findall(r"\*/\s+([^;/]+);", listing):
        registers = [int(number) for number in re.findall(r"\bUR(\d+)", instruction)]
        if "UIADD3" in instruction:
            unset += [number for number in registers[1:] if number not in seen]
        seen.update(registers)
        if registers and re.search(r"\.64|WIDE", instruction):
            seen.add(registers[0] + 1)
    assert seen
    return unset


def test_a_register_that_was_never_set_is_found():
    """The last line is what CUDA 12.8 made of an operand's address, on a tile that was wrong on an H100."""
    listing = "/*00*/ ULDC.64 UR4, c[0x0][0x8] ; /*10*/ UIADD3 UR6, UR5, 0x2, URZ ;"
    assert read_before_set(listing) == []
    assert read_before_set(listing + "/*20*/ UIADD3 UR26, UP0, UR26, 0x40, URZ ;") == [26]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("batch", "grid", "channels", "dtype", "gated"),
    [
        (2, (14, 14), 256, torch.bfloat16, True),
        (2, (14, 14), 256, torch.float32, True),
        (2, (8, 8), 64, torch.bfloat16, False),
        (2, (21, 21), 256, torch.bfloat16, True),
        (1, (3, 5), 7, torch.float32, True),
    ],
    ids=str,
)
def test_the_kernels_compile_to_tensor_cores_and_fit(
    monkeypatch, tmp_path, capability, batch, grid, channels, dtype, gated
):
    from dccbench.kernels import triton_kernels

    compiled = []
    for name in ("filter_kernel", "parameter_gradient_kernel"):
        monkeypatch.setattr(
            triton_kernels, name, Compiler(getattr(triton_kernels, name), capability, compiled)
        )
    monkeypatch.setattr(fused, "_gpu_major", lambda x: capability // 10)
    x, weight = torch.zeros(batch, *grid, channels), torch.zeros(grid[0], grid[1] // 2 + 1, channels, 2)
    gain = torch.zeros(batch, channels, 2) if gated else None

    fused._gradients(x, x, weight, gain, fused.FusedFilter(grid).waves.values.to(dtype))

    assert len(compiled) == 2
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_BYTES
        assert "mma.sync" in kernel.asm["ptx"] or "wgmma.mma_async" in kernel.asm["ptx"]
        assert "tt.atomic" not in kernel.asm["ttir"]
        if capability == 90:
            assert read_before_set(machine_code(kernel, tmp_path)) == []


def machine_code(kernel, folder):
    (binary := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", binary], text=True)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "hidden"), [(80, 32), (90, 16)])
def test_the_gates_kernels_compile_and_spill_nothing(monkeypatch, tmp_path, capability, hidden):
    from dccbench.kernels import triton_kernels

    compiled = []
    for name in ("gate_kernel", "gate_gradient_kernel"):
        monkeypatch.setattr(
            triton_kernels, name, Compiler(getattr(triton_kernels, name), capability, compiled)
        )
    weights = torch.zeros(2, 14).double(), torch.zeros(256, hidden, 2), torch.zeros(hidden, 256, 2)
    gain, *kept = fused_gate._gate(torch.zeros(2, 14, 256), *weights)
    fused_gate._gradients(gain, *weights, *kept)

    assert len(compiled) == 2
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_BYTES
        assert " STL" not in (listing := machine_code(kernel, tmp_path))
        assert read_before_set(listing) == []


def test_hopper_takes_more_than_32_tokens_at_once_only_on_the_tile_that_has_passed_there():
    grids = [grid for grid in product(range(1, 65), repeat=2) if fused.takes_grid(grid)]
    chosen = {
        choose(grid, torch.bfloat16, 9)
        for grid in grids
        for choose in (tiles.filter_tile, tiles.gradient_tile)
    }
    assert {tile for tile in chosen if tile.tokens > 32} == {tiles.Tile(128, 128, 8)}


def test_every_tile_stays_within_the_padded_table():
    """The kernels load the table with no mask."""
    for grid in [(1, 1), (1, 256), (510, 1), (254, 2), (14, 14), (15, 16), (16, 16), (21, 21)]:
        assert fused.takes_grid(grid)
        padded_bins, _, padded_tokens = fused.FusedFilter(grid).waves.values.shape
        for choose in (tiles.filter_tile, tiles.gradient_tile):
            for tile in (
                choose(grid, dtype, major) for dtype in (torch.float32, torch.bfloat16) for major in (8, 9)
            ):
                assert padded_bins % tile.bins == padded_tokens % tile.tokens == 0
