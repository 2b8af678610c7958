"""All that is said of a scaling sweep, from its record alone."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from dccbench.records.atomic import write_atomically
from dccbench.records.scaling import MODES, PAPER_MIXERS, RIVAL, SCOPES, Mixer, Mode, Scaling, Scope
from dccbench.report.files import may_replace, write_files
from dccbench.report.scaling.curves import curve, fit_curve, is_custom, race
from dccbench.report.scaling.growth import MIN_POINTS
from dccbench.report.scaling.tables import scaling_tables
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
from dccbench.report.tables.writers import TABLES, table_files, to_csv

CSV_NAME = "scaling.csv"
QUESTION = "Is the cost O(N log N)?"


def growth_answer(record: Scaling) -> str:
    """Return the answer for DCC by FFT, as the paper computes it. The audit judges the same fit."""
    own, rival = (fit_curve(record, mixer, "mixer", "forward", "time") for mixer in ("dcc_fft", RIVAL))
    if not own:
        return "Not measured: DCC was timed at too few sizes."
    verdict = {True: "Yes, as far as timings can tell.", False: "No.", None: "These timings cannot tell."}
    beside = f", and {rival.exponent:.2f} for attention" if rival else ""
    device = "CPU" if record.hardware.device == "cpu" else "GPU"
    return (
        f"{verdict[own.is_subquadratic]} On a {device}, time grows with the tokens to the power "
        f"{own.exponent:.2f} for DCCNet's mixer (by FFT){beside}."
    )


def speed_answers(record: Scaling) -> list[str]:
    """Return a sentence for each of the user's mixers, and for DCC. The others are left to the detail."""
    own = [mixer for mixer in record.mixers() if is_custom(record, mixer)]
    return [said for mixer in (*own, "dcc") for said in _race(record, mixer, "mixer", "forward")]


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
    from dccbench.report.figures.scaling import scaling_plots
    from dccbench.report.figures.style import house_style, plot_files

    tables = scaling_tables(record)
    write_files(out / TABLES, table_files(tables), after_work=True)
    if may_replace(out / CSV_NAME, "mixer,tokens,batch,latency_ms,", after_work=True):
        write_atomically(out / CSV_NAME, to_csv(tables[0]), durable=False)
    # A sweep that began again may have too few points for a plot, and must not keep the last one's.
    earlier = dict.fromkeys(path.name for path in out.glob("figures/scaling_*"))
    with house_style():
        write_files(out / "figures", earlier | plot_files(scaling_plots(record)), after_work=True)


def _growth(record: Scaling) -> Iterator[str]:
    for mixer in record.mixers():
        subject = f"{record.label(mixer)} alone"
        if not (fit := fit_curve(record, mixer, "mixer", "forward", "time")):
            yield f"{subject}: fewer than {MIN_POINTS} sizes were timed, so there is no fit."
            continue
        law = f", which fits {fit.best_law}" if fit.best_law else ""
        mixed = f" The fit spans the back ends {' and '.join(fit.backends)}." if len(fit.backends) > 1 else ""
        yield (
            f"{subject}: from {sizes_text(fit.tokens)} tokens, forward time grows with exponent "
            f"{fit.exponent:.2f} (95% interval {fit.low:.2f} to {fit.high:.2f}){law}.{mixed}"
        )


def _races(record: Scaling) -> Iterator[str]:
    others = [mixer for mixer in record.mixers() if mixer not in PAPER_MIXERS]
    # The crossovers' table has the rest.
    for mixer, scope, mode in [*product(others, SCOPES[:1], MODES[:1]), *product(["dcc"], SCOPES, MODES)]:
        yield from _race(record, mixer, scope, mode)


def _race(record: Scaling, mixer: Mixer, scope: Scope, mode: Mode) -> Iterator[str]:
    if result := race(record, mixer, scope, mode):
        yield (
            f"Against fused attention ({SCOPE_NAMES[scope]}, {MODE_NAMES[mode]}), {record.label(mixer)} is "
            f"{race_text(result)}. At {result.tokens[-1]:,} tokens, the largest size that both reached, "
            f"it runs at {figure_text(result.speedups[-1])} times the speed."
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
