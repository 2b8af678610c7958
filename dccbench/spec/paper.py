"""The figures that the paper prints, from results/paper/."""

from collections.abc import Iterator

from dccbench.spec.files import Items, Spec, SpecFile, digest, read_toml, validate
from dccbench.spec.presets import presets_root
from dccbench.spec.run import DataSpec
from dccbench.spec.suite import load_suite

PRINTED = "paper/printed.toml"
# Mirrors differ in a few files. Resizing or re-encoding a whole split moves its size by much more.
BYTES_TOLERANCE = 0.01
# The paper does not say which rows of its Table 2 had which.
TABLE_2_SIZES = (32, 224)


class StandardData(Spec):
    """What a complete, unaltered copy looks like. A field that is None is not checked."""

    name: str
    classes: int
    train_images: int
    held_out_images: int
    fingerprint: str | None = None
    class_names_digest: str | None = None
    train_bytes: int | None = None
    held_out_bytes: int | None = None
    held_out_balanced: bool | None = None

    def matches(self, data: DataSpec) -> bool:
        return not self.differences(data)

    def differences(self, data: DataSpec) -> list[str]:
        counts = {
            "classes": (len(data.classes), self.classes),
            "training images": (data.train_images, self.train_images),
            "held-out images": (data.held_out_images, self.held_out_images),
        }
        found = [f"{own:,} {name}, not {full:,}" for name, (own, full) in counts.items() if own != full]
        if data.resized_to:
            found.append(f"resized to {data.resized_to} px")
        if found:
            return found  # the finer differences would follow from these
        if self.class_names_digest not in (None, digest(data.classes)):
            found.append("the classes do not have the standard WordNet ids")
        if self.held_out_balanced not in (None, data.held_out_balanced):
            found.append("the classes differ in their numbers of held-out images")
        sizes = {
            "training": (data.train_bytes or 0, self.train_bytes),
            "held-out": (data.held_out_bytes or 0, self.held_out_bytes),
        }
        for name, (own, full) in sizes.items():
            if full and abs(own - full) > BYTES_TOLERANCE * full:
                found.append(f"the {name} files take {own / 1e9:.2f} GB, not {full / 1e9:.2f} GB")
        if self.fingerprint not in (None, data.fingerprint):
            found.append("another fingerprint")
        return found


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

    @property
    def image_size(self) -> int:
        return load_suite(self.suite).budget.image_size


class PaperTable(Spec):
    number: int
    title: str
    note: str = ""
    # A pattern for the suites whose studies add rows under a budget of their own, which each row names.
    other_budgets: str = ""
    rows: Items[PaperRow]


class Paper(SpecFile):
    protocols: dict[str, Protocol]
    tables: Items[PaperTable]
    abstract: Printed
    results_text: Printed

    def row(self, table: int, model: str) -> PaperRow:
        return next(row for row in self.tables[table - 1].rows if row.model == model)

    def printed_rows(self) -> Iterator[tuple[str, PaperRow]]:
        """Each with its place in the paper."""
        for table in self.tables:
            yield from ((f"Table {table.number}, {row.method}", row) for row in table.rows if not row.added)


def load_paper() -> Paper:
    path = presets_root() / "results" / PRINTED
    values = read_toml(path)
    data = values.pop("data")
    for protocol in values["protocols"].values():
        protocol["data"] = data[protocol["data"]]
    return validate(Paper, values, path)
