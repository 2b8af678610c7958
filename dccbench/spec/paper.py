"""The figures that the paper prints, from results/paper/."""

from dccbench.spec.files import Items, Spec, SpecFile, read_toml, validate
from dccbench.spec.presets import presets_root
from dccbench.spec.run import DataSpec


class StandardData(Spec):
    name: str
    classes: int
    train_images: int
    held_out_images: int
    fingerprint: str | None = None

    def matches(self, data: DataSpec) -> bool:
        counts = (len(data.classes), data.train_images, data.held_out_images)
        same_counts = counts == (self.classes, self.train_images, self.held_out_images)
        return same_counts and self.fingerprint in (None, data.fingerprint)


class Protocol(Spec):
    """A bundled suite on a standard data set, perhaps starting from another protocol's weights."""

    label: str
    data: StandardData
    pretraining: str | None = None


class Printed(Spec):
    top1: float | None = None
    top5: float | None = None
    params_m: float | None = None
    gflops: float | None = None


class PaperRow(Printed):
    method: str
    model: str
    suite: str
    # A row that the paper lacks. It is shown only once it has runs.
    added: bool = False


class PaperTable(Spec):
    number: int
    title: str
    note: str = ""
    rows: Items[PaperRow]


class Paper(SpecFile):
    protocols: dict[str, Protocol]
    tables: Items[PaperTable]
    abstract: Printed
    results_text: Printed

    def row(self, table: int, model: str) -> PaperRow:
        return next(row for row in self.tables[table - 1].rows if row.model == model)


def load_paper() -> Paper:
    path = presets_root() / "results" / "paper" / "printed.toml"
    return validate(Paper, read_toml(path), path)
