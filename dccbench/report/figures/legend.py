"""How a study's plots tell its models apart."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dccbench.report.figures.layout import add_legend
from dccbench.report.figures.looks import BLACK, MARKERS, OWN_LOOK, USUAL_LOOKS, Look, distinct_looks
from dccbench.report.figures.style import LineStyle
from dccbench.report.stats.groups import Group
from dccbench.report.stats.marks import marked
from dccbench.report.stats.studies import Study
from dccbench.spec.study import points


def looks_in(study: Study) -> dict[Group, Look]:
    """The same in all its plots. Where it can, a grid shows the model by colour and the point by marker."""
    wishes = {group.name: OWN_LOOK if group.is_own else USUAL_LOOKS.get(group.name) for group in study.groups}
    if study.rule.grid and len(wishes) > 1:
        of_model = dict(zip(wishes, distinct_looks(list(wishes.values())), strict=True))
        grid = points(study.rule.grid)
        looks = {
            group: Look(of_model[group.name].colour, MARKERS[grid.index(group.values) % len(MARKERS)])
            for group in study.groups
        }
        if len(set(looks.values())) == len(looks):
            return looks
    return dict(zip(study.groups, distinct_looks([wishes[g.name] for g in study.groups]), strict=True))


def entries_of(
    groups: Sequence[Group], looks: Mapping[Group, Look], *, counts: bool = False
) -> list[tuple[str, Look]]:
    """`counts` also marks the models whose MACs need a note."""
    return [(marked(g.title, g.marks + (g.count_marks if counts else ())), looks[g]) for g in groups]


def draw_legend(
    figure: Figure, entries: Sequence[tuple[str, Look]], line_styles: Mapping[str, LineStyle]
) -> None:
    models = [
        (label, Line2D([], [], color=look.colour, marker=look.marker, markerfacecolor="none"))
        for label, look in entries
    ]
    styles = [(label, Line2D([], [], color=BLACK, linestyle=style)) for label, style in line_styles.items()]
    add_legend(figure, [*models, *styles])
