"""A study's plots: accuracy against cost, and the differences with their intervals."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator

from matplotlib.figure import Figure

from dccbench.records.formats import Hardware, Result
from dccbench.report.figures.style import (
    BLACK,
    GREY,
    SIZE_INCHES,
    Plot,
    add_legend,
    look_of,
    shorten,
    start_plot,
)
from dccbench.report.stats.comparisons import Comparison, compare
from dccbench.report.stats.groups import Group
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import marked


def study_plots(study: Study) -> Iterator[Plot]:
    groups = {name: group for name, group in study.groups.items() if group.finished}
    if not groups:
        return
    if measured := [each for each in compare(study) if each.difference.mean is not None]:
        yield _effects(study, measured)
    spread = "Bars are one standard deviation over seeds."
    for name, label, of in (
        ("macs", "Million MACs for one image", lambda group: group.results[0].macs / 1e6),
        ("params", "Million parameters", lambda group: group.results[0].params / 1e6),
    ):
        caption = f"Accuracy against {'MACs' if name == 'macs' else 'parameters'}. {spread}"
        yield Plot(f"accuracy-{name}", caption, _against(study, groups, label, of))
    yield from _against_throughput(study, groups, spread)


def _against(study: Study, groups: dict[str, Group], label: str, of: Callable[[Group], float]) -> Figure:
    figure, axes = start_plot(study.scale, label, "Top-1 (%)")
    for name, group in groups.items():
        look = look_of(name)
        axes.errorbar(
            of(group),
            group.top1 or 0,
            yerr=group.top1_std,
            color=look.colour,
            marker=look.marker,
            markerfacecolor="none",  # the arms of an ablation lie on top of each other
            markersize=7,
            linestyle="none",
            elinewidth=0.8,
            capsize=2,
        )
    axes.margins(0.08)
    add_legend(figure, {name: group.unlike for name, group in groups.items()}, {})
    return figure


def _only_hardware(result: Result) -> Hardware | None:
    used = {launch.hardware for launch in result.launches}
    return used.pop() if len(used) == 1 else None


def _against_throughput(study: Study, groups: dict[str, Group], spread: str) -> Iterator[Plot]:
    """Speeds from different machines do not compare, so only the most used one is drawn."""
    uses = Counter(filter(None, (_only_hardware(result) for g in groups.values() for result in g.results)))
    if not uses:
        return
    ((hardware, _),) = uses.most_common(1)

    def fastest(group: Group) -> float:
        # Other work on the machine can only slow a run down.
        return max((r.images_per_second for r in group.results if _only_hardware(r) == hardware), default=0)

    timed = {name: group for name, group in groups.items() if fastest(group)}
    caption = (
        f"Accuracy against the training speed of each model's fastest seed, on {hardware_text(hardware)}."
    )
    if left_out := sorted(groups.keys() - timed.keys()):
        caption += f" Left out, as run elsewhere: {', '.join(left_out)}."
    figure = _against(study, timed, "Training images a second", fastest)
    yield Plot("accuracy-throughput", f"{caption} {spread}", figure)


def hardware_text(hardware: Hardware) -> str:
    threads = f", {hardware.threads} thread{'s' * (hardware.threads > 1)}" if hardware.device == "cpu" else ""
    return hardware.name + threads + (f", {hardware.ranks} ranks" if hardware.ranks > 1 else "")


def _effects(study: Study, comparisons: list[Comparison]) -> Plot:
    figure = Figure(figsize=(SIZE_INCHES[0], 1.1 + 0.36 * len(comparisons)))
    figure.suptitle(shorten(study.scale, 60), fontsize=10)
    axes = figure.add_subplot(xlabel="Difference in top-1 (points)")
    axes.axvline(0, color=BLACK, linewidth=0.8)
    for row, comparison in enumerate(comparisons):
        difference = comparison.difference
        if row and comparison.contrast.question != comparisons[row - 1].contrast.question:
            axes.axhline(row - 0.5, color="#BBBBBB", linewidth=0.6)
        axes.plot(difference.by_seed, [row + 0.25] * len(difference.by_seed), "|", color=GREY, markersize=4)
        axes.errorbar(
            difference.mean or 0,
            row,
            xerr=difference.margin,
            color=BLACK,
            marker="o",
            markerfacecolor="white" if difference.verdict == "not separable" else BLACK,
            markersize=5,
            elinewidth=1.2,
        )
    names = [textwrap.fill(marked(shorten(each.contrast.name, 60), each.unlike), 30) for each in comparisons]
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    caption = (
        "Differences paired by seed, with 95% intervals. Grey ticks are single seeds. "
        "A hollow point is not separable from zero."
    )
    return Plot("effects", caption, figure)
