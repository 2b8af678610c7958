"""A study's accuracy against its models' costs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from matplotlib.figure import Figure

from dccbench.records.formats import Hardware, Result
from dccbench.report.arms import split_point
from dccbench.report.figures.series import BLACK, entries_of, styles_of, with_legend
from dccbench.report.figures.style import LineStyle, Plot, start_plot
from dccbench.report.rows import Row, grouped
from dccbench.report.studies import Study
from dccbench.report.words import hardware_text

_SPREAD = "Bars are one standard deviation over seeds, and solid lines join one model's sizes."
_COSTS = {
    "macs": ("MACs", "Million MACs for one image", "gmacs", 1e3),
    "params": ("parameters", "Million parameters", "params", 1e-6),
}


def cost_plots(study: Study, arms: Sequence[Row]) -> Iterator[Plot]:
    """A cost that every model shares or was matched to gets no plot, since the ranking says it all."""
    matched = study.rule.match.quantity if study.rule.match and not study.rule.grid else None
    for name, (words, label, key, scale) in _COSTS.items():
        costs = {arm["arm"]: arm[key] * scale for arm in arms if arm["seeds"]}
        if name != matched and len(set(costs.values())) > 1:
            yield Plot(
                f"accuracy-{name}", f"Accuracy against {words}. {_SPREAD}", _against(arms, costs, label)
            )


def throughput_plots(arms: Sequence[Row]) -> Iterator[Plot]:
    """Speeds from different machines do not compare, so only the most used one is drawn."""
    results = [(arm, run.result) for arm in arms if not arm["published"] for run in arm["finished_runs"]]
    if not (uses := Counter(filter(None, (_only_hardware(result) for _, result in results)))):
        return
    ((hardware, _),) = uses.most_common(1)
    # Other work on the machine can only slow a run down, so an arm keeps its fastest.
    results.sort(key=lambda pair: pair[1].images_per_second)
    speeds = {
        arm["arm"]: result.images_per_second for arm, result in results if _only_hardware(result) == hardware
    }
    if len(set(speeds.values())) > 1:
        caption = (
            f"Accuracy against the training speed of each model's fastest seed, on {hardware_text(hardware)}."
        )
        if left_out := sorted(arm["full_title"] for arm in arms if arm["seeds"] and arm["arm"] not in speeds):
            caption += f" Left out, as run elsewhere or beside other runs on a GPU: {'; '.join(left_out)}."
        figure = _against(arms, speeds, "Training images a second", sign=-1)
        yield Plot("accuracy-throughput", f"{caption} {_SPREAD}", figure)


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the pairs of cost and score that no other beats at the same cost or less, cheapest first."""
    front: list[tuple[float, float]] = []
    for cost, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or score > front[-1][1]:
            front.append((cost, score))
    return front


def _against(arms: Sequence[Row], places: Mapping[int, float], label: str, sign: int = 1) -> Figure:
    """`sign` is -1 where more is better."""
    figure, axes = start_plot(label, "Top-1 accuracy (%)")
    styles = styles_of(arms)
    shown: list[Row] = [
        arm | split_point(arm) | {"x": places[arm["arm"]], "marks": (*arm["marks"], *arm["count_marks"])}
        for arm in arms
        if arm["arm"] in places
    ]
    for arm in shown:
        style, x, top1 = styles[arm["arm"]], arm["x"], arm["top1"]
        if spread := arm["top1_std"]:
            axes.plot([x, x], [top1 - spread, top1 + spread], color=style.colour, linewidth=0.7)
        axes.plot(x, top1, markersize=5, **style.keywords())
    for sizes in (own for own in grouped(shown, "family", "rest").values() if own[1:]):
        line = zip(*sorted((arm["x"], arm["top1"]) for arm in sizes), strict=True)
        axes.plot(*line, color=styles[sizes[0]["arm"]].colour, linewidth=0.7, label="sizes")
    lines: dict[str, LineStyle] = {}
    if len(front := pareto_front([(sign * arm["x"], arm["top1"]) for arm in shown])) > 1:
        costs, best = [sign * cost for cost, _ in front], [score for _, score in front]
        axes.step(costs, best, ":", where="post", color=BLACK, label="Pareto front")
        lines["Pareto front"] = ":"
    axes.margins(0.08)
    return with_legend(figure, entries_of(shown, styles), lines)


def _only_hardware(result: Result) -> Hardware | None:
    """None too for runs at once on GPUs, which take turns: the speed of each depends on its neighbours."""
    if any(launch.hardware.device == "cuda" and launch.runs_at_once > 1 for launch in result.launches):
        return None
    used = {launch.hardware for launch in result.launches}
    return used.pop() if len(used) == 1 else None
