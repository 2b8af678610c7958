"""A study's plots: its ranking, the differences with their intervals, and accuracy against cost."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dccbench.records.formats import Hardware, Result
from dccbench.report.figures.legend import add_legend, look_in, start_study_plot, title_of
from dccbench.report.figures.style import BLACK, GREY, SIZE_INCHES, LineStyle, Plot, shorten
from dccbench.report.stats.comparisons import Comparison, compare
from dccbench.report.stats.groups import Group, network_values
from dccbench.report.stats.marks import marked
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import hardware_text
from dccbench.report.stats.values import values_text
from dccbench.report.tables.ranking import score_interval
from dccbench.spec.axes import budget_part

MOST_ROWS = 60
# Models that differ in nothing else are sizes of one model.
_SIZE_KEYS = ("embed_dim", "depth", "num_heads", "mlp_ratio", "patch_size", "image_size")


def study_plots(study: Study) -> Iterator[Plot]:
    groups = [group for group in study.groups if group.finished]
    if not groups:
        return
    if study.has_ranking:
        yield _ranking(study, [group for group in study.ranked if group.finished])
    if measured := [each for each in compare(study) if each.difference.mean is not None]:
        yield _effects(study, measured)
    spread = "Bars are one standard deviation over seeds, and solid lines join one model's sizes."
    for name, label, of in (
        ("macs", "Million MACs for one image", lambda group: group.results[0].macs / 1e6),
        ("params", "Million parameters", lambda group: group.results[0].params / 1e6),
    ):
        caption = f"Accuracy against {'MACs' if name == 'macs' else 'parameters'}. {spread}"
        yield Plot(f"accuracy-{name}", caption, _against(study, groups, label, of))
    yield from _against_throughput(study, groups, spread)


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the pairs of cost and score that no other beats at the same cost or less, cheapest first."""
    front: list[tuple[float, float]] = []
    for cost, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or score > front[-1][1]:
            front.append((cost, score))
    return front


def _against(
    study: Study, groups: Sequence[Group], label: str, of: Callable[[Group], float], *, is_cost: bool = True
) -> Figure:
    figure, axes = start_study_plot(study, label, "Top-1 (%)")
    sizes = defaultdict(list)
    for group in groups:
        look = look_in(study, group)
        sizes[_apart_from_size(group)].append((of(group), group.top1 or 0, look.colour))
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
    for line in (sorted(line) for line in sizes.values() if len(line) > 1):
        places, scores, colours = zip(*line, strict=True)
        axes.plot(places, scores, color=colours[0], linewidth=0.9, label="sizes")
    sign, styles = 1 if is_cost else -1, dict[str, LineStyle]()
    if len(front := pareto_front([(sign * of(group), group.top1 or 0) for group in groups])) > 1:
        places, scores = [sign * cost for cost, _ in front], [score for _, score in front]
        axes.step(places, scores, ":", where="post", color=BLACK, linewidth=1.1, label="Pareto front")
        styles["Pareto front"] = ":"
    axes.margins(0.08)
    add_legend(figure, study, groups, styles, counts=True)
    return figure


def _apart_from_size(group: Group) -> tuple[object, ...]:
    model = group.spec.model
    values = network_values(group) | budget_part(group.values)
    rest = {key: values[key] for key in sorted(values) if key not in _SIZE_KEYS}
    return model.architecture, model.mixer and (model.mixer.name, model.mixer.sha256), values_text(rest)


def _only_hardware(result: Result) -> Hardware | None:
    used = {launch.hardware for launch in result.launches}
    return used.pop() if len(used) == 1 else None


def _against_throughput(study: Study, groups: Sequence[Group], spread: str) -> Iterator[Plot]:
    """Speeds from different machines do not compare, so only the most used one is drawn."""
    results = (result for group in groups if not group.is_published for result in group.results)
    if not (uses := Counter(filter(None, map(_only_hardware, results)))):
        return
    ((hardware, _),) = uses.most_common(1)

    def fastest(group: Group) -> float:
        # Other work on the machine can only slow a run down.
        return max((r.images_per_second for r in group.results if _only_hardware(r) == hardware), default=0)

    caption = (
        f"Accuracy against the training speed of each model's fastest seed, on {hardware_text(hardware)}."
    )
    if left_out := sorted(group.title for group in groups if not fastest(group)):
        caption += f" Left out, as run elsewhere: {'; '.join(left_out)}."
    figure = _against(
        study, list(filter(fastest, groups)), "Training images a second", fastest, is_cost=False
    )
    yield Plot("accuracy-throughput", f"{caption} {spread}", figure)


def _start_rows(study: Study, x_label: str, names: Sequence[str]) -> tuple[Figure, Axes]:
    names = [textwrap.fill(name, 30 if max(map(len, names)) <= 60 else 40) for name in names]
    lines = max(2, *(name.count("\n") + 1 for name in names))
    figure = Figure(figsize=(SIZE_INCHES[0], 1.1 + 0.18 * lines * len(names)))
    figure.suptitle(title_of(study), fontsize=10)
    axes = figure.add_subplot(xlabel=x_label)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    return figure, axes


def _cut_short(rows: Sequence[object]) -> str:
    return f" These are the first {MOST_ROWS} of {len(rows)}." if len(rows) > MOST_ROWS else ""


def _ranking(study: Study, groups: Sequence[Group]) -> Plot:
    shown = groups[:MOST_ROWS]
    figure, axes = _start_rows(study, "Top-1 (%)", [marked(shorten(g.title, 100), g.marks) for g in shown])
    for row, group in enumerate(shown):
        look, scores = look_in(study, group), [result.top1 for result in group.results]
        axes.plot(scores, [row + 0.25] * len(scores), "|", color=GREY, markersize=4)
        if interval := score_interval(study, group):
            axes.plot(interval, [row, row], color=look.colour, linewidth=1.2)
        axes.plot(group.top1 or 0, row, color=look.colour, marker=look.marker, markersize=6)
        axes.get_yticklabels()[row].set_fontweight("bold" if group.is_own else "normal")
    caption = "Mean accuracy, with 95% intervals over seeds. Grey ticks are single seeds."
    return Plot("ranking", caption + _cut_short(groups), figure)


def _effects(study: Study, comparisons: Sequence[Comparison]) -> Plot:
    shown = comparisons[:MOST_ROWS]
    names = [marked(shorten(each.question.name, 100), each.marks) for each in shown]
    figure, axes = _start_rows(study, "Difference in top-1 (points)", names)
    axes.axvline(0, color=BLACK, linewidth=0.8)
    for row, comparison in enumerate(shown):
        difference, margin = comparison.difference, comparison.question.margin
        if row and comparison.question.text != shown[row - 1].question.text:
            axes.axhline(row - 0.5, color="#BBBBBB", linewidth=0.6)
        axes.fill_betweenx([row - 0.5, row + 0.5], -margin, margin, color=GREY, alpha=0.12, linewidth=0)
        axes.plot(difference.by_seed, [row + 0.25] * len(difference.by_seed), "|", color=GREY, markersize=4)
        axes.errorbar(
            difference.mean or 0,
            row,
            xerr=difference.margin,
            color=BLACK,
            marker="o",
            markerfacecolor=BLACK if comparison.judgement.verdict in ("better", "worse") else "white",
            markersize=5,
            elinewidth=1.2,
        )
    caption = (
        "Differences paired by seed, with 95% intervals. Grey ticks are single seeds, and the band is the "
        "margin within which models count as equal. A filled point has the verdict better or worse."
    )
    return Plot("effects", caption + _cut_short(comparisons), figure)
