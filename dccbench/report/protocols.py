"""Which arms, and which scores of outside weights, may fill the paper's tables."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import chain

from dccbench.records.scores import Scores
from dccbench.report.rows import Row, grouped
from dccbench.report.words import counted
from dccbench.spec.budget import Budget
from dccbench.spec.model import load_model
from dccbench.spec.paper import Paper, PaperTable
from dccbench.spec.run import PretrainedSpec, RunSpec
from dccbench.spec.suite import PRETRAINED, load_suite

NANO_SUITE, TRANSFER_SUITE = "ablation-nano", "cifar100-transfer"
# Suites whose runs follow another's protocol.
SHARED_BUDGETS = {"ablation": "cifar100"}


class Protocols:
    """The means of the untuned arms that had a bundled suite's standard data and full budget."""

    def __init__(self, paper: Paper, means: Sequence[Row], outside_scores: Sequence[Scores]) -> None:
        self.paper = paper
        self.weights_scores = _of_table_1(paper, outside_scores, means)
        self._protocols = paper.protocols | {NANO_SUITE: paper.protocols["cifar100"]}
        self._suites = {name: load_suite(name) for name in self._protocols}
        self._means = [row for row in means if row["budget"] and not row["is_borrowed"]]
        untuned = [
            row
            for row in self._means
            if not row["listing"].record.rule.search
            and (row["is_bundled"] or row["was_bundled"] or row["is_custom"])
        ]
        # A record says which runs had a bundled suite's budget when they were planned.
        recorded = {
            (SHARED_BUDGETS.get(each.record.suite, each.record.suite), row["budget"])
            for row in untuned
            for each in row["listings"]
            if each.record.as_bundled and each.is_joined
        }
        # Several studies may list one network's runs.
        alike = grouped(untuned, "budget", "network", "precision").values()
        fullest = [max(own, key=lambda row: (row["seeds"], row["listing"].is_joined)) for own in alike]
        self._arms: dict[str, list[Row]] = {}
        self._left_out: dict[str, int] = {}
        self._following: set[str] = set()
        for suite in self._protocols:
            today = [row for row in fullest if self._follows(row["spec"], suite, ())]
            own = today or [row for row in fullest if self._follows(row["spec"], suite, recorded)]
            self._arms[suite] = _under_one_budget(own)
            self._left_out[suite] = sum(r["seeds"] for r in own) - sum(r["seeds"] for r in self._arms[suite])
            self._following |= {row["budget"] for row in own}

    def budget(self, suite: str) -> Budget:
        return next((row["spec"].budget for row in self._arms[suite]), self._suites[suite].budget)

    def arm(self, suite: str, model: str) -> Row | None:
        """Return a bundled model's, as its file is now or else as it was when the suite ran."""
        namesakes = [row for row in self._arms[suite] if row["name"] == model]
        earlier = (row for row in namesakes if row["was_bundled"])
        return next(chain((row for row in namesakes if row["is_bundled"]), earlier), None)

    def custom_arms(self, suite: str) -> list[Row]:
        return [row for row in self._arms[suite] if row["is_custom"] and not row["is_bundled"]]

    def under_other_budgets(self, table: PaperTable) -> list[Row]:
        """Return the arms that trained from scratch on the table's data, for another length or tuned."""
        data = self._protocols[table.rows[0].suite].data
        return [
            row
            for row in self._means
            if (row["seeds"] or row["failed"])
            and (row["budget"] not in self._following or row["listing"].record.rule.search)
            and any(fnmatchcase(suite, table.other_budgets) for suite in row["suites"])
            and row["spec"].init is None
            and data.matches(row["spec"].data)
        ]

    def notes(self, rows: Iterable[tuple[str, str]]) -> list[str]:
        """Return what must be said of a table, given each row's suite and model."""
        rows = list(dict.fromkeys(rows))
        outdated = [
            arm["label"]
            for suite, model in rows
            if (arm := self.arm(suite, model))
            and not (arm["is_bundled"] and self._follows(arm["spec"], suite, ()))
        ]
        notes = (
            [f"The bundled files have changed since these ran: {'; '.join(outdated)}."] if outdated else []
        )
        return notes + [
            f"Left out for another precision or copy of the data: {counted(count, 'run')} of {suite}."
            for suite in dict.fromkeys(suite for suite, _ in rows)
            if (count := self._left_out[suite])
        ]

    def label(self, suite: str) -> str:
        """The transfer suite's budget is this project's own and is short, so it is spelled out."""
        label, budget = self._protocols[suite].label, self.budget(suite)
        if suite != TRANSFER_SUITE:
            return label
        epochs = counted(f"{budget.epochs:g}", "epoch")
        return f"{label} for {epochs}, batch {budget.batch_size}, lr {budget.lr:g}"

    def _follows(self, spec: RunSpec, suite: str, recorded: Collection[tuple[str, str]]) -> bool:
        protocol = self._protocols[suite]
        if protocol.pretraining:
            # A checkpoint file does not say how it was trained, so it cannot qualify.
            right_start = isinstance(spec.init, RunSpec) and self._follows(
                spec.init, protocol.pretraining, recorded
            )
        elif self._suites[suite].init == PRETRAINED:
            right_start = isinstance(spec.init, PretrainedSpec)
        else:
            right_start = spec.init is None
        return (
            right_start
            and protocol.data.matches(spec.data)
            and (
                _apart_from_precision(spec.budget) == _apart_from_precision(self._suites[suite].budget)
                or (bool(recorded) and (suite, spec.budget_id) in recorded)
            )
        )


def _of_table_1(paper: Paper, outside_scores: Sequence[Scores], means: Sequence[Row]) -> dict[str, Scores]:
    """Return one for each model: timm's before a file's, and then the newest, never the best."""
    rows = {row.model: row for row in paper.tables[0].rows if not row.added}
    trained_here = {run.result.weights_sha256 for arm in means for run in arm["finished_runs"]}

    def place(scores: Scores) -> tuple[bool, datetime]:
        return bool(scores.weights and scores.weights.origin == "timm"), scores.time

    return {
        row.model: scores
        for scores in sorted(outside_scores, key=place)
        if scores.is_imagenet_validation
        and scores.weights
        and scores.weights.origin != "run"
        and scores.weights_sha256 not in trained_here
        and (row := rows.get(scores.weights.model.name))
        if scores.image_size == row.image_size
        and scores.weights.model.identity() == load_model(row.model, row.image_size).identity()
    }


def _apart_from_precision(budget: Budget) -> Budget:
    return budget.model_copy(update={"precision": "auto"})


def _under_one_budget(arms: list[Row]) -> list[Row]:
    """Full runs can still differ in precision or in their copy of the data. Keep the kind with most runs."""
    finished = Counter[tuple[str, str | None]]()
    for arm in arms:
        finished[arm["budget"], arm["precision"]] += arm["seeds"]
    if not finished:
        return []
    (budget, precision), _ = finished.most_common(1)[0]
    return [arm for arm in arms if arm["budget"] == budget and arm["precision"] in (precision, None)]
