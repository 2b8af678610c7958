"""How a study's plots name it and its models."""

import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dccbench.report.figures.style import BLACK, SIZE_INCHES, LineStyle, Look, look_of, shorten
from dccbench.report.stats.groups import Group
from dccbench.report.stats.marks import marked
from dccbench.report.stats.studies import Study
from dccbench.report.stats.values import values_text
from dccbench.spec.study import points

OWN_LOOK = Look(BLACK, "*")
_POINT_MARKERS = "os^Dv<>PXph"


def title_of(study: Study) -> str:
    return "\n".join([shorten(study.scale, 60), *textwrap.wrap(shorten(study.terms, 115), 60)])


def start_study_plot(study: Study, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=SIZE_INCHES)
    return figure, figure.add_subplot(title=title_of(study), xlabel=x_label, ylabel=y_label)


def look_in(study: Study, group: Group) -> Look:
    """The colour is the model's. So is the marker, unless it has to show the point of a grid."""
    look = OWN_LOOK if group.is_own and group.name == study.groups[0].name else look_of(group.name)
    if not study.rule.grid:
        return look
    return Look(
        look.colour, _POINT_MARKERS[points(study.rule.grid).index(group.values) % len(_POINT_MARKERS)]
    )


def legend_label(model: str, values: str) -> str:
    return ", ".join(filter(None, [shorten(model, 40), shorten(values, 40)]))


def add_legend(
    figure: Figure,
    study: Study,
    groups: Sequence[Group],
    line_styles: Mapping[str, LineStyle],
    *,
    counts: bool = False,
) -> None:
    """`counts` also marks the models whose MACs need a note."""
    entries = []
    for group in groups:
        label = legend_label(group.model_title, values_text(group.values))
        entries.append(
            (marked(label, group.marks + (group.count_marks if counts else ())), look_in(study, group))
        )
    draw_legend(figure, entries, line_styles)


def draw_legend(
    figure: Figure, entries: Sequence[tuple[str, Look]], line_styles: Mapping[str, LineStyle]
) -> None:
    handles = [Line2D([], [], color=k.colour, marker=k.marker, markerfacecolor="none") for _, k in entries]
    handles += [Line2D([], [], color=BLACK, linewidth=1.1, linestyle=style) for style in line_styles.values()]
    labels = [*(label for label, _ in entries), *line_styles]
    longest = max(map(len, labels))
    columns = 3 if longest <= 20 else 2 if longest <= 34 else 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, fontsize=8)
    figure.set_figheight(SIZE_INCHES[1] + 0.18 * (len(labels) // columns - 3))
