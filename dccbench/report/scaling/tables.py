"""A sweep's tables: its points, its fits, and each mixer against fused attention."""

from itertools import product
from typing import get_args

from dccbench.records.scaling import (
    MODES,
    PAPER_MIXERS,
    RIVAL,
    SCOPES,
    Mixer,
    Mode,
    Scaling,
    Scope,
    SweepPoint,
)
from dccbench.report.rows import Row
from dccbench.report.scaling.curves import Quantity, fit_curve, is_undercounted, mixer_groups, race
from dccbench.report.scaling.growth import LAWS
from dccbench.report.scaling.words import (
    MODE_NAMES,
    QUANTITY_NAMES,
    SCOPE_NAMES,
    conditions_text,
    exponent_text,
    figure_text,
    later_text,
    overrun_text,
    race_text,
    sizes_text,
)
from dccbench.report.tables.table import COUNT_OR_NONE, NUMBER, TEXT, Column, Format, Table
from dccbench.report.words import anonymous, listed, printable

_MODE_KEYS = ("latency_ms", "peak_mib", "latency_q1_ms", "latency_q3_ms", "samples", "status", "basis")
_PREFIXES: dict[Mode, str] = {"forward": "", "forward_backward": "train_"}
_POINT_KEYS = (
    *("mixer", "tokens", "batch", *_MODE_KEYS[:2], "macs", *_MODE_KEYS[2:], "backend"),
    *(f"train_{key}" for key in _MODE_KEYS),
    *("image_size", "precision", "device", "label", "macs_note", "reason", "train_reason"),
)
_MISFIT_KEYS = dict(zip(LAWS, ("misfit_n", "misfit_n_log_n", "misfit_n_squared"), strict=True))

_MIXER, _TOKENS = Column("label", TEXT, "Mixer"), Column("tokens", COUNT_OR_NONE, "Tokens", ",")
_SCOPE = Column("scope", TEXT, "Scope", show=lambda row, _: SCOPE_NAMES[row["scope"]])
_PASS = Column("mode", TEXT, "Pass", show=lambda row, _: MODE_NAMES[row["mode"]])
_SIZES = Column("to_tokens", NUMBER, "Tokens", show=lambda row, _: sizes_text(row["every_size"]))


def scaling_tables(record: Scaling) -> list[Table]:
    """Return the mixer alone, the whole model, the fits, and the crossovers."""
    points = [_points_table(record, scope) for scope in SCOPES]
    return [*points, _fits_table(record), _crossovers_table(record)]


def forward_times_tables(record: Scaling) -> list[Table]:
    """Return the headline, in parts that are narrow enough for a terminal."""
    rows: dict[int, Row] = {side**2: {"tokens": side**2} for side in record.settings.sides}
    for mixer in record.mixers():
        for point in record.series(mixer, "mixer", "forward"):
            rows[point.tokens][f"{mixer} time"] = _time_text(point)
    return [
        Table(
            "scaling_forward",
            "Forward time of the mixer alone (ms)",
            list(rows.values()),
            (),
            [_TOKENS, *(Column(f"{mixer} time", TEXT, printable(record.label(mixer))) for mixer in mixers)],
        )
        for mixers in mixer_groups(record, len(PAPER_MIXERS) - 1)
    ]


def _time_text(point: SweepPoint) -> str:
    if not (measured := point.measured):
        return overrun_text(point.overrun) if point.overrun else ""
    median = figure_text(measured.median_ms)
    return f"{median} ± {(measured.q3_ms - measured.q1_ms) / 2:,.{len(median.partition('.')[2])}f}"


def _table(
    record: Scaling, name: str, title: str, rows: list[Row], keys: str, shown: list[Column], *notes: str
) -> Table:
    """A sweep's table is no frame, so its CSV's columns need no types."""
    said = [f"{conditions_text(record)}.", *later_text(record), *filter(None, notes)]
    return Table(name, f"Scaling: {title}", rows, list(map(Column, keys.split())), shown, said)


def _points_table(record: Scaling, scope: Scope) -> Table:
    rows = [
        _points_row(record, mixer, scope, point)
        for mixer in record.mixers(scope)
        for point in record.series(mixer, scope, "forward")
    ]
    shown = [
        *(_MIXER, _TOKENS, Column("backend", TEXT, "Back end")),
        Column("macs", NUMBER, "GMACs", scale=1e-9, least_decimals=2, show=_gmacs),
        _time_column("Forward (ms)", ""),
        Column("peak_mib", NUMBER, "Peak (MiB)", least_decimals=1),
        _time_column("With backward (ms)", "train_"),
        Column("train_peak_mib", NUMBER, "Its peak (MiB)", least_decimals=1),
    ]
    settings = record.settings
    clocks = {(p.measured.clock, p.mixer) for p in record.points if p.measured and p.scope == scope}
    by_wall = listed(record.label(mixer) for mixer in record.mixers() if ("wall", mixer) in clocks)
    but = f", but for some of {by_wall}, which no CUDA graph could capture" * bool(by_wall)
    limits = [
        f"{settings.time_limit_for(scope, mode):g} s for three {MODE_NAMES[mode]} passes" for mode in MODES
    ]
    limits += [f"{settings.memory_limit_mib:,} MiB"] if settings.memory_limit_mib else []
    # Each mixer's largest size whose count is not plain.
    noted = {row["mixer"]: row for row in rows if row["macs_note"]}.values()
    notes = [
        "Times are medians for the whole batch, ± half the interquartile range. "
        "Memory includes the weights and the input. MACs are for one image, FFTs included.",
        f"A time is the GPU's own, without Python's launches{but}." * ("device" in dict(clocks)),
        f"Limits: {'; '.join(limits)}. A size was not run if it is marked predicted, from the smaller sizes, "
        "or skipped, because a smaller size was already over.",
        *(f"* {row['label']}'s MACs at {row['tokens']:,} tokens: {row['macs_note']}." for row in noted),
    ]
    name = "scaling" if scope == "mixer" else "scaling_model"
    return _table(record, name, f"the {SCOPE_NAMES[scope]}", rows, " ".join(_POINT_KEYS), shown, *notes)


def _gmacs(row: Row, number: Format) -> str:
    return number(row["macs"]) + "*" * bool(row["macs_note"])


def _time_column(heading: str, prefix: str) -> Column:
    def show(row: Row, number: Format) -> str:
        if overrun := row.get(f"{prefix}overrun"):
            return overrun_text(overrun)
        median, low, high = (row[f"{prefix}latency_{part}ms"] for part in ("", "q1_", "q3_"))
        return f"{number(median)} ± {number((high - low) / 2)}"

    return Column(f"{prefix}shown_ms", NUMBER, heading, least_decimals=1, show=show)


def _points_row(record: Scaling, mixer: Mixer, scope: Scope, forward: SweepPoint) -> Row:
    settings = record.settings
    row: Row = {
        **{"mixer": mixer, "label": record.label(mixer), "device": record.hardware.name},
        **{"batch": settings.batch, "precision": settings.precision, "macs_note": forward.macs_note},
        **forward.model_dump(include={"tokens", "macs", "backend"}),
        "image_size": round(forward.tokens**0.5) * settings.network.patch_size,
    }
    for mode, prefix in _PREFIXES.items():
        for point in (p for p in record.series(mixer, scope, mode) if p.tokens == forward.tokens):
            row |= {prefix + key: value for key, value in _mode_cells(point).items()}
    return row


def _mode_cells(point: SweepPoint) -> Row:
    """`shown_ms` is 0 for a point that has words in place of a time."""
    if overrun := point.overrun:
        cells = {"status": overrun.limit, "basis": overrun.basis, "reason": anonymous(overrun.reason)}
        return {**cells, "overrun": overrun, "shown_ms": 0}
    assert point.measured, "a point has a measurement or an overrun"
    median, low, high = point.measured.median_ms, point.measured.q1_ms, point.measured.q3_ms
    return {
        **{"latency_ms": median, "shown_ms": median, "latency_q1_ms": low, "latency_q3_ms": high},
        **{"status": "ok", "basis": "observed", **point.measured.model_dump(include={"peak_mib", "samples"})},
    }


def _curve_cells(record: Scaling, mixer: Mixer, scope: Scope, mode: Mode, tokens: tuple[int, ...]) -> Row:
    return {
        **{"mixer": mixer, "label": record.label(mixer), "scope": scope, "mode": mode},
        **{"from_tokens": tokens[0], "to_tokens": tokens[-1], "sizes": len(tokens), "every_size": tokens},
    }


def _fits_table(record: Scaling) -> Table:
    rows = [
        {
            **_curve_cells(record, mixer, scope, mode, fit.tokens),
            **{"quantity": quantity, "backends": " and ".join(fit.backends), "fit": fit},
            **{"exponent": fit.exponent, "exponent_low": fit.low, "exponent_high": fit.high},
            **{key: fit.misfits[law] for law, key in _MISFIT_KEYS.items()},
            "best_law": fit.best_law,
        }
        for scope, quantity, mode in product(SCOPES, get_args(Quantity), MODES)
        for mixer in record.mixers(scope)
        # A fit to part of a mixer's work would give the wrong law.
        if (quantity != "macs" or (mode == "forward" and not is_undercounted(record, mixer, scope)))
        and (fit := fit_curve(record, mixer, scope, mode, quantity))
    ]
    keys = (
        "mixer scope mode quantity from_tokens to_tokens sizes backends exponent exponent_low exponent_high "
        f"{' '.join(_MISFIT_KEYS.values())} best_law"
    )
    shown = [
        _SCOPE,
        Column("quantity", TEXT, "Cost", show=lambda row, _: QUANTITY_NAMES[row["quantity"]]),
        *(_PASS, _MIXER, _SIZES, Column("backends", TEXT, "Back ends")),
        Column("exponent", NUMBER, "Exponent (95%)", show=lambda row, _: exponent_text(row["fit"])),
        *(Column(key, NUMBER, f"Misfit, {law}", is_spare=True) for law, key in _MISFIT_KEYS.items()),
        Column("best_law", TEXT, "Law"),
    ]
    note = (
        "Least squares on log-log axes over a curve's largest sizes. The interval reflects scatter about "
        "that line, not differences between launches. A law's misfit is the root mean square of "
        "ln(cost / fit). A law is named only where its own exponent lies in the interval."
    )
    return _table(record, "scaling_fits", "fitted growth", rows, keys, shown, note)


def _crossovers_table(record: Scaling) -> Table:
    rows = [
        {
            **_curve_cells(record, mixer, scope, mode, result.tokens),
            **{"first_speedup": result.speedups[0], "last_speedup": result.speedups[-1]},
            "crossover_tokens": round(result.crossover.tokens) if result.crossover else None,
            "outcome": race_text(result),
        }
        for scope, mode in product(SCOPES, MODES)
        for mixer in record.mixers(scope)
        if mixer != RIVAL and (result := race(record, mixer, scope, mode))
    ]
    keys = "mixer scope mode from_tokens to_tokens first_speedup last_speedup crossover_tokens"
    shown = [
        *(_SCOPE, _PASS, _MIXER, _SIZES),
        Column("first_speedup", NUMBER, "Speed-up, smallest", least_decimals=2),
        Column("last_speedup", NUMBER, "Speed-up, largest", least_decimals=2),
        Column("outcome", TEXT, "Outcome"),
    ]
    note = (
        "The speed-up is fused attention's median time over the mixer's, at the sizes where both were timed."
    )
    return _table(record, "scaling_crossovers", "against fused attention", rows, keys, shown, note)
