"""What the tests of the report look at: written tables, and plots before they are rendered."""

from dccbench.report.data import ReportData
from dccbench.report.figures.effects import effects_plot
from dccbench.report.figures.gallery import study_plots
from tests.support import read_csv, succeed


def tables(out, *more):
    """Run `tables`, and return each CSV's rows by its name."""
    succeed("tables", out, *more)
    return {path.stem: read_csv(path) for path in (out / "tables").glob("*.csv")}


def cells(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


def written(out, name):
    return (out / "tables" / name).read_text("utf-8")


def plots(out, *, with_a_rule=False):
    """Return the first study's by name, or the first's that has a grid, a search or a match."""
    data = ReportData([out])
    study = next(each for each in data.studies.values() if not (with_a_rule and each.is_joined))
    every = [*study_plots(data, study), effects_plot(data.comparisons_of(study))]
    return {plot.name: plot for plot in every if plot}


def labels(plot):
    """Return its legend's, or else its rows'."""
    figure = plot.figure
    texts = figure.legends[0].get_texts() if figure.legends else figure.axes[0].get_yticklabels()
    return [" ".join(text.get_text().split()) for text in texts]
