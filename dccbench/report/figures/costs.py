"""A study's accuracy against its models' costs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from matplotlib.figure import Figure

from dccbench.records.formats import Hardware, Result
from dccbench.report.figures.layout import lay_out, start_plot
from dccbench.report.figures.legend import draw_legend, entries_of, looks_in
from dccbench.report.figures.looks import BLACK
from dccbench.report.figures.style import LineStyle, Plot
from dccbench.report.stats.groups import Group, network_values
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import hardware_text
from dccbench.report.stats.values import values_text
from dccbench.spec.axes import budget_part

# Models that differ in nothing else are sizes of one model.
_SIZE_KEYS = ("embed_dim", "depth", "num_heads", "mlp_ratio", "patch_size", "image_size")


def cost_plots(study: Study) -> Iterator[Plot]:
    """A cost that every model shares gets no plot, since the ranking says it all."""
    groups = [group for group in study.groups if group.finished]
    spread = "Bars are one standard deviation over seeds, and solid lines join one model's sizes."
    for name, label, of in (
        ("macs", "Million MACs for one image", lambda group: group.results[0].macs / 1e6),
        ("params", "Million parameters", lambda group: group.results[0].params / 1e6),
    ):
        if len(set(map(of, groups))) > 1:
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
    figure, axes = start_plot(label, "Top-1 accuracy (%)")
    sizes, looks = defaultdict(list), looks_in(study)
    for group in groups:
        look, cost, top1 = looks[group], of(group), group.top1 or 0
        sizes[_apart_from_size(group)].append((cost, top1, look.colour))
        if spread := group.top1_std:
            axes.plot([cost, cost], [top1 - spread, top1 + spread], color=look.colour, linewidth=0.7)
        # Hollow, because the arms of an ablation lie on top of each other.
        axes.plot(cost, top1, color=look.colour, marker=look.marker, markerfacecolor="none", markersize=5)
    for line in (sorted(line) for line in sizes.values() if len(line) > 1):
        places, scores, colours = zip(*line, strict=True)
        axes.plot(places, scores, color=colours[0], linewidth=0.7, label="sizes")
    sign, styles = 1 if is_cost else -1, dict[str, LineStyle]()
    if len(front := pareto_front([(sign * of(group), group.top1 or 0) for group in groups])) > 1:
        costs, best = [sign * cost for cost, _ in front], [score for _, score in front]
        axes.step(costs, best, ":", where="post", color=BLACK, label="Pareto front")
        styles["Pareto front"] = ":"
    axes.margins(0.08)
    draw_legend(figure, entries_of(groups, looks, counts=True), styles)
    return lay_out(figure)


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

    timed = list(filter(fastest, groups))
    if len(set(map(fastest, timed))) < 2:
        return
    caption = (
        f"Accuracy against the training speed of each model's fastest seed, on {hardware_text(hardware)}."
    )
    if left_out := sorted(group.title for group in groups if not fastest(group)):
        caption += f" Left out, as run elsewhere: {'; '.join(left_out)}."
    figure = _against(study, timed, "Training images a second", fastest, is_cost=False)
    yield Plot("accuracy-throughput", f"{caption} {spread}", figure)
