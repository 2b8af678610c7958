"""A sweep's tables: its points, its fits, and each mixer against fused attention."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import get_args

from dccbench.records.scaling import MODES, PAPER_MIXERS, RIVAL, SCOPES, Mixer, Mode, Point, Scaling, Scope
from dccbench.report.scaling.curves import Quantity, fit_curve, is_undercounted, race
from dccbench.report.scaling.growth import LAWS
from dccbench.report.scaling.words import (
    MODE_NAMES,
    SCOPE_NAMES,
    conditions_text,
    exponent_text,
    figure_text,
    later_text,
    macs_notes,
    overrun_text,
    race_text,
    sizes_text,
)
from dccbench.report.tables.table import Column, Row, Table, decimals_for, number, printable, spare, text

_MODE_KEYS = ("latency_ms", "peak_mib", "latency_q1_ms", "latency_q3_ms", "samples", "status", "basis")
_PREFIXES: dict[Mode, str] = {"forward": "", "forward_backward": "train_"}
_POINT_KEYS = (
    *("mixer", "tokens", "batch", *_MODE_KEYS[:2], "macs", *_MODE_KEYS[2:], "backend"),
    *(f"train_{key}" for key in _MODE_KEYS),
    *("image_size", "precision", "device", "label", "macs_note", "reason", "train_reason"),
)
_MISFIT_KEYS = dict(zip(LAWS, ("misfit_n", "misfit_n_log_n", "misfit_n_squared"), strict=True))
_QUANTITY_NAMES: dict[Quantity, str] = {"time": "time", "memory": "peak memory", "macs": "MACs"}

_MIXER = text("Mixer", "label")
_SCOPE = Column("Scope", lambda row: SCOPE_NAMES[row["scope"]], numeric=False)
_PASS = Column("Pass", lambda row: MODE_NAMES[row["mode"]], numeric=False)


def points_table(record: Scaling, scope: Scope) -> Table:
    """One row for each mixer and size."""
    rows = [
        _points_row(record, mixer, scope, point)
        for mixer in record.mixers(scope)
        for point in record.series(mixer, scope, "forward")
    ]
    decimals = decimals_for((row["macs"] and row["macs"] / 1e9 for row in rows), 2)
    columns = [
        _MIXER,
        number("Tokens", "tokens", ","),
        text("Back end", "backend"),
        Column("GMACs", _gmacs_text, show_evenly=lambda row: _gmacs_text(row, f"{{:,.{decimals}f}}".format)),
        _time_column("Forward (ms)", rows, ""),
        _figure_column("Peak (MiB)", rows, "peak_mib", 1),
        _time_column("With backward (ms)", rows, "train_"),
        _figure_column("Its peak (MiB)", rows, "train_peak_mib", 1),
    ]
    settings = record.settings
    on_device = any(point.measured and point.measured.clock == "device" for point in record.points)
    limits = [
        f"{settings.time_limit_for(scope, mode):g} s for three {MODE_NAMES[mode]} passes" for mode in MODES
    ] + ([f"{settings.memory_limit_mib:,} MiB"] if settings.memory_limit_mib else [])
    notes = [
        f"{conditions_text(record)}.",
        *later_text(record),
        "Times are medians for the whole batch, ± half the interquartile range. "
        "Memory includes the weights and the input. MACs are for one image, FFTs included.",
        *(["A time is the sum of its GPU kernels' times, without Python's launches."] if on_device else []),
        f"Limits: {'; '.join(limits)}. A size was not run if it is marked predicted, from the smaller sizes, "
        "or skipped, because a smaller size was already over.",
        *macs_notes(record, scope),
    ]
    name = "scaling" if scope == "mixer" else "scaling_model"
    return Table(name, f"Scaling: the {SCOPE_NAMES[scope]}", _POINT_KEYS, rows, columns, notes)


def _gmacs_text(row: Row, show: Callable[[float], str] = figure_text) -> str:
    return "" if row["macs"] is None else show(row["macs"] / 1e9) + ("*" if row["macs_note"] else "")


def _figure_column(heading: str, rows: Sequence[Row], key: str, least_decimals: int) -> Column:
    even = number(heading, key, f",.{decimals_for((row[key] for row in rows), least_decimals)}f")
    return Column(
        heading, lambda row: "" if row[key] is None else figure_text(row[key]), show_evenly=even.show
    )


def _time_column(heading: str, rows: Sequence[Row], prefix: str) -> Column:
    decimals = decimals_for((row[f"{prefix}latency_ms"] for row in rows), 1)

    def show_evenly(row: Row) -> str:
        median, low, high = (row[f"{prefix}latency_{part}ms"] for part in ("", "q1_", "q3_"))
        if median is None:
            return str(row[f"{prefix}time_text"])
        return f"{median:,.{decimals}f} ± {(high - low) / 2:,.{decimals}f}"

    return Column(heading, lambda row: row[f"{prefix}time_text"], show_evenly=show_evenly)


def _points_row(record: Scaling, mixer: Mixer, scope: Scope, forward: Point) -> Row:
    settings = record.settings
    row: dict[str, object] = {
        "mixer": mixer,
        "label": record.label(mixer),
        "tokens": forward.tokens,
        "batch": settings.batch,
        "macs": forward.macs,
        "macs_note": forward.macs_note,
        "backend": forward.backend,
        "image_size": round(forward.tokens**0.5) * settings.network.patch_size,
        "precision": settings.precision,
        "device": record.hardware.name,
    }
    for mode, prefix in _PREFIXES.items():
        point = next((p for p in record.series(mixer, scope, mode) if p.tokens == forward.tokens), None)
        row |= {prefix + key: value for key, value in _mode_cells(point).items()}
    return row


def _mode_cells(point: Point | None) -> dict[str, object]:
    cells: dict[str, object] = dict.fromkeys(_MODE_KEYS) | {"reason": "", "time_text": ""}
    if point and point.overrun:
        overrun = point.overrun
        cells |= {
            "status": overrun.limit,
            "basis": overrun.basis,
            "reason": overrun.reason,
            "time_text": overrun_text(overrun),
        }
    elif point and point.measured:
        measured = point.measured
        median = figure_text(measured.median_ms)
        spread = f"{(measured.q3_ms - measured.q1_ms) / 2:,.{len(median.partition('.')[2])}f}"
        cells |= {
            "latency_ms": measured.median_ms,
            "peak_mib": measured.peak_mib,
            "latency_q1_ms": measured.q1_ms,
            "latency_q3_ms": measured.q3_ms,
            "samples": measured.samples,
            "status": "ok",
            "basis": "observed",
            "time_text": f"{median} ± {spread}",
        }
    return cells


def forward_times_tables(record: Scaling) -> list[Table]:
    """The headline, in parts that are narrow enough for a terminal. Each has fused attention."""
    others = [mixer for mixer in record.mixers() if mixer not in PAPER_MIXERS]
    step = len(PAPER_MIXERS) - 1
    groups = [list(PAPER_MIXERS), *([*others[at : at + step], RIVAL] for at in range(0, len(others), step))]
    cells = {(row["tokens"], row["mixer"]): row["time_text"] for row in points_table(record, "mixer").rows}
    rows = [{"tokens": side**2} for side in record.settings.sides]

    def column(mixer: Mixer) -> Column:
        return Column(
            printable(record.label(mixer)), lambda row: cells.get((row["tokens"], mixer), ""), numeric=False
        )

    title, tokens = "Forward time of the mixer alone (ms)", number("Tokens", "tokens", ",")
    return [Table("scaling_forward", title, (), rows, [tokens, *map(column, group)]) for group in groups]


def fits_table(record: Scaling) -> Table:
    rows = [
        {
            "mixer": mixer,
            "label": record.label(mixer),
            "scope": scope,
            "mode": mode,
            "quantity": quantity,
            "from_tokens": fit.tokens[0],
            "to_tokens": fit.tokens[-1],
            "sizes": len(fit.tokens),
            "backends": " and ".join(fit.backends),
            "exponent": fit.growth.exponent,
            "exponent_low": fit.growth.low,
            "exponent_high": fit.growth.high,
            **{key: fit.growth.misfits[law] for law, key in _MISFIT_KEYS.items()},
            "best_law": fit.growth.best_law,
            "fit": fit,
        }
        for scope, quantity, mode in product(SCOPES, get_args(Quantity), MODES)
        for mixer in record.mixers(scope)
        # A fit to part of a mixer's work would give the wrong law.
        if (quantity != "macs" or (mode == "forward" and not is_undercounted(record, mixer, scope)))
        and (fit := fit_curve(record, mixer, scope, mode, quantity))
    ]
    keys = [
        *("mixer", "scope", "mode", "quantity", "from_tokens", "to_tokens", "sizes", "backends"),
        *("exponent", "exponent_low", "exponent_high", *_MISFIT_KEYS.values(), "best_law"),
    ]
    columns = [
        _SCOPE,
        Column("Cost", lambda row: _QUANTITY_NAMES[row["quantity"]], numeric=False),
        _PASS,
        _MIXER,
        Column("Tokens", lambda row: sizes_text(row["fit"].tokens)),
        text("Back ends", "backends"),
        Column("Exponent (95%)", lambda row: exponent_text(row["fit"])),
        *(spare(number(f"Misfit, {law}", key, ".2f")) for law, key in _MISFIT_KEYS.items()),
        text("Best", "best_law"),
    ]
    notes = [
        f"{conditions_text(record)}.",
        *later_text(record),
        "Least squares on log-log axes over a curve's largest sizes. The interval reflects scatter about "
        "that line, not differences between launches. "
        "A law's misfit is the root mean square of ln(cost / fit).",
    ]
    return Table("scaling_fits", "Scaling: fitted growth", keys, rows, columns, notes)


def crossovers_table(record: Scaling) -> Table:
    rows = [
        {
            "mixer": mixer,
            "label": record.label(mixer),
            "scope": scope,
            "mode": mode,
            "from_tokens": result.tokens[0],
            "to_tokens": result.tokens[-1],
            "first_speedup": result.speedups[0],
            "last_speedup": result.speedups[-1],
            "crossover_tokens": round(result.crossover.tokens) if result.crossover else None,
            "race": result,
        }
        for scope, mode in product(SCOPES, MODES)
        for mixer in record.mixers(scope)
        if mixer != RIVAL and (result := race(record, mixer, scope, mode))
    ]
    keys = [
        "mixer",
        "scope",
        "mode",
        "from_tokens",
        "to_tokens",
        "first_speedup",
        "last_speedup",
        "crossover_tokens",
    ]
    columns = [
        _SCOPE,
        _PASS,
        _MIXER,
        Column("Tokens", lambda row: sizes_text(row["race"].tokens)),
        _figure_column("Speed-up, smallest", rows, "first_speedup", 2),
        _figure_column("Speed-up, largest", rows, "last_speedup", 2),
        Column("Outcome", lambda row: race_text(row["race"]), numeric=False),
    ]
    notes = [
        f"{conditions_text(record)}.",
        *later_text(record),
        "The speed-up is fused attention's median time over the mixer's, at the sizes where both were timed.",
    ]
    return Table("scaling_crossovers", "Scaling: against fused attention", keys, rows, columns, notes)
