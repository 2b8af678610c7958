"""All that is said of a scaling sweep, from its record alone."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from dccbench.records.atomic import write_atomically
from dccbench.records.scaling import MODES, PAPER_MIXERS, SCOPES, Scaling
from dccbench.report.scaling.curves import curve, fit_curve, race
from dccbench.report.scaling.growth import MIN_POINTS
from dccbench.report.scaling.tables import crossovers_table, fits_table, points_table
from dccbench.report.scaling.words import (
    MODE_NAMES,
    SCOPE_NAMES,
    conditions_text,
    figure_text,
    later_text,
    overrun_text,
    race_text,
    reason_text,
    sizes_text,
)
from dccbench.report.tables.table import Table, to_csv

CSV_NAME = "scaling.csv"


def scaling_tables(record: Scaling) -> list[Table]:
    """The mixer alone, the whole model, the fits, and the crossovers."""
    return [*(points_table(record, scope) for scope in SCOPES), fits_table(record), crossovers_table(record)]


def scaling_findings(record: Scaling) -> list[str]:
    return [
        f"Measured on {conditions_text(record)}.",
        *later_text(record),
        *_growth(record),
        *_races(record),
        *_memory(record),
        *_first_overruns(record),
    ]


def write_scaling(record: Scaling, out: Path) -> None:
    """Write `out`/scaling.csv, the tables and the plots. The same record gives the same bytes."""
    # Importing matplotlib takes a second, which the tables alone should not pay.
    from dccbench.report.figures.scaling import write_scaling_plots

    for table in scaling_tables(record):
        table.write(out / "tables")
    write_atomically(out / CSV_NAME, to_csv(points_table(record, "mixer")), durable=False)
    write_scaling_plots(record, out / "figures")


def _growth(record: Scaling) -> Iterator[str]:
    for mixer in record.mixers():
        subject = f"{record.label(mixer)} alone"
        if not (fit := fit_curve(record, mixer, "mixer", "forward", "time")):
            yield f"{subject}: fewer than {MIN_POINTS} sizes were timed, so there is no fit."
            continue
        growth = fit.growth
        mixed = f" The fit spans the back ends {' and '.join(fit.backends)}." if len(fit.backends) > 1 else ""
        yield (
            f"{subject}: from {sizes_text(fit.tokens)} tokens, forward time grows with exponent "
            f"{growth.exponent:.2f} (95% interval {growth.low:.2f} to {growth.high:.2f}), "
            f"and {growth.best_law} is the nearest of the three laws.{mixed}"
        )


def _races(record: Scaling) -> Iterator[str]:
    others = [mixer for mixer in record.mixers() if mixer not in PAPER_MIXERS]
    # The crossovers' table has the rest.
    for mixer, scope, mode in [*product(others, SCOPES[:1], MODES[:1]), *product(["dcc"], SCOPES, MODES)]:
        if result := race(record, mixer, scope, mode):
            yield (
                f"Against fused attention ({SCOPE_NAMES[scope]}, {MODE_NAMES[mode]}), "
                f"{record.label(mixer)} is {race_text(result)}. "
                f"At {result.tokens[-1]:,} tokens, the largest size that both "
                f"reached, it runs at {figure_text(result.speedups[-1])} times the speed."
            )


def _memory(record: Scaling) -> Iterator[str]:
    peaks = {mixer: curve(record, mixer, "mixer", "forward", "memory") for mixer in record.mixers()}
    peaks = {mixer: values for mixer, values in peaks.items() if values}
    if peaks and (shared := set.intersection(*map(set, peaks.values()))):
        tokens = max(shared)
        each = ", ".join(f"{record.label(mixer)} {figure_text(peaks[mixer][tokens])} MiB" for mixer in peaks)
        yield f"Peak memory of a mixer's forward pass at {tokens:,} tokens: {each}."


def _first_overruns(record: Scaling) -> Iterator[str]:
    for mixer in record.mixers():
        said = set()
        for point in record.series(mixer, "mixer", "forward"):
            if (overrun := point.overrun) and overrun.limit not in said:
                said.add(overrun.limit)
                outcome = (
                    f"is {overrun_text(overrun)}" if overrun.limit.startswith("out_of") else overrun.limit
                )
                yield (
                    f"{record.label(mixer)} alone: the forward pass {outcome} "
                    f"at {point.tokens:,} tokens{reason_text(overrun)}."
                )
