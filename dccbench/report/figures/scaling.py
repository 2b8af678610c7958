"""Which figures a sweep gets, and what their captions must say."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product

from dccbench.records.scaling import MODES, RIVAL, SCOPES, Mixer, Mode, Scaling, Scope
from dccbench.report.figures.scaling_panels import cost_figure, speedup_figure
from dccbench.report.figures.style import Plot
from dccbench.report.scaling.curves import Quantity, curve, is_custom, mixer_groups
from dccbench.report.scaling.words import MODE_NAMES, QUANTITY_NAMES, SCOPE_NAMES, conditions_text, sizes_text

# Beside fused attention. More lines cannot be told apart.
MOST_OTHERS = 6


def scaling_plots(record: Scaling) -> Iterator[Plot]:
    """Return those with more than one point. Use this inside `house_style`."""
    main = [mixer for mixer in record.mixers() if mixer in ("dcc", RIVAL) or is_custom(record, mixer)]
    main = main if main[1:] else record.mixers()
    if _has_points(record, main, ["mixer"], ["forward"]):
        yield _cost_plot(record, "scaling_time", main, "time", ["mixer"], ["forward"])
    for number, mixers in enumerate(mixer_groups(record, MOST_OTHERS), start=1):
        if not _has_points(record, mixers, SCOPES, MODES):
            continue
        part = f"-{number}" * (number > 1)
        yield _cost_plot(record, f"scaling_time_all{part}", mixers, "time", SCOPES, MODES)
        yield _cost_plot(record, f"scaling_memory{part}", mixers, "memory", SCOPES, MODES)
        yield _cost_plot(record, f"scaling_macs{part}", mixers, "macs", SCOPES, ["forward"])
        said = f"Speed relative to fused attention, on {conditions_text(record)}."
        caption = " ".join(
            [said, "Above 1, a mixer is the faster.", *_missing(record, mixers, SCOPES, MODES)]
        )
        yield Plot(f"scaling_speedup{part}", caption, speedup_figure(record, mixers))


def _cost_plot(
    record: Scaling,
    name: str,
    mixers: Sequence[Mixer],
    quantity: Quantity,
    scopes: Sequence[Scope],
    modes: Sequence[Mode],
) -> Plot:
    points = [point for each in product(mixers, scopes, modes) for point in record.series(*each)]
    if quantity == "macs":
        said = [f"MACs against the number of tokens, at width {record.settings.network.width}."]
        said += ["* The count is incomplete or declared: see the table."] * any(p.macs_note for p in points)
    else:
        what = QUANTITY_NAMES[quantity].capitalize() + " of one mixer's forward pass" * (len(scopes) == 1)
        said = [f"{what} against the number of tokens, on {conditions_text(record)}."]
        said += ["Points are medians, with a bar where the quartiles reach past the marker."] * (
            quantity == "time"
        )
        said += ["The grey strip marks the first size that a mixer could not run."] * any(
            p.overrun for p in points
        )
    said += ["Dotted lines are reference slopes.", *_missing(record, mixers, scopes, modes)]
    return Plot(name, " ".join(said), cost_figure(record, mixers, quantity, scopes, modes))


def _has_points(
    record: Scaling, mixers: Sequence[Mixer], scopes: Sequence[Scope], modes: Sequence[Mode]
) -> bool:
    return sum(len(curve(record, *each, "time")) for each in product(mixers, scopes, modes)) > 1


def _missing(
    record: Scaling, mixers: Sequence[Mixer], scopes: Sequence[Scope], modes: Sequence[Mode]
) -> Iterator[str]:
    """What a sweep that was stopped lacks in these panels."""
    places = [p for p in record.missing() if p[0] in mixers and p[1] in scopes and p[2] in modes]
    gaps = []
    for (scope, mode), own in groupby(places, key=lambda place: place[1:3]):
        names, _, _, tokens = zip(*own, strict=True)
        who = ", ".join(map(record.label, dict.fromkeys(names)))
        sizes = sizes_text(tuple(sorted(set(tokens))))
        gaps.append(f"{who} at {sizes} tokens ({SCOPE_NAMES[scope]}, {MODE_NAMES[mode]})")
    if gaps:
        yield f"Not measured: {'; '.join(gaps)}."
