"""The words for a sweep's parts, shared by its log, tables, plots and audit."""

from dccbench.records.scaling import Mode, Overrun, Scaling, Scope
from dccbench.report.scaling.curves import Quantity, Race
from dccbench.report.scaling.growth import Growth
from dccbench.report.words import anonymous, counted, listed

SCOPE_NAMES: dict[Scope, str] = {"mixer": "mixer alone", "model": "whole model"}
MODE_NAMES: dict[Mode, str] = {"forward": "forward", "forward_backward": "forward and backward"}
QUANTITY_NAMES: dict[Quantity, str] = {"time": "time", "memory": "peak memory", "macs": "MACs"}


def figure_text(value: float) -> str:
    """Three significant digits, or the whole number if it has more."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def overrun_text(overrun: Overrun) -> str:
    basis = "skipped" if overrun.basis == "smaller_size_failed" else overrun.basis
    return f"{overrun.limit.replace('_', ' ')} ({basis})"


def reason_text(overrun: Overrun) -> str:
    return f": {anonymous(overrun.reason).removesuffix('.')}" if overrun.reason else ""


def point_text(record: Scaling) -> str:
    """Return the log's line for its newest point."""
    point = record.points[-1]
    where = f"{record.label(point.mixer)}, {SCOPE_NAMES[point.scope]}, {MODE_NAMES[point.mode]}"
    if point.overrun:
        return f"{where}, {point.tokens:,} tokens: {overrun_text(point.overrun)}{reason_text(point.overrun)}"
    assert point.measured
    time, memory = figure_text(point.measured.median_ms), figure_text(point.measured.peak_mib)
    return f"{where}, {point.tokens:,} tokens: {time} ms, {memory} MiB"


def exponent_text(fit: Growth) -> str:
    return f"{fit.exponent:.2f} ({fit.low:.2f} to {fit.high:.2f})"


def sizes_text(tokens: tuple[int, ...]) -> str:
    return f"{tokens[0]:,} to {tokens[-1]:,}" if len(tokens) > 1 else f"{tokens[0]:,}"


def race_text(race: Race) -> str:
    clear = [speedup for speedup, is_level in zip(race.speedups, race.level, strict=True) if not is_level]
    if not clear:
        return "level at every size timed, within the spread"
    side = "faster" if clear[-1] > 1 else "slower"
    if race.crossover:
        between = f"{race.crossover.below:,} and {race.crossover.above:,}"
        return f"{side} from about {float(f'{race.crossover.tokens:.2g}'):,.0f} tokens (between {between})"
    return f"{side}{' or level' if any(race.level) else ''} at every size timed, with no crossover"


def conditions_text(record: Scaling) -> str:
    hardware, settings = record.hardware, record.settings
    threads = counted(hardware.threads, "thread")
    in_cpu_bf16 = (hardware.device, settings.precision) == ("cpu", "bf16")
    on_slow_mkl = hardware.onednn_linear and settings.precision == "fp32"
    parts = [
        f"{hardware.name} (CPU, {listed([hardware.instructions, threads])})"
        if hardware.device == "cpu"
        else hardware.name,
        *(f"torch {version}" for name, version in record.libraries.items() if name == "torch"),
        settings.precision,
        "in which a CPU's fused attention has a slow backward pass" * in_cpu_bf16,
        "in which attention's products leave this CPU's AVX-512 unused" * on_slow_mkl,
        f"batch {settings.batch}, width {settings.network.width}",
        "quick sweep" * settings.quick,
        f"unfinished: {len(record.points)} of {record.planned} points" * (not record.finished),
    ]
    return listed(parts)


def later_text(record: Scaling) -> list[str]:
    later = listed(record.label(subject.name) for subject in record.subjects if subject.added)
    return [f"Timed in a later launch than the others, so perhaps under another load: {later}."] * bool(later)
