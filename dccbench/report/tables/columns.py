"""Every column that the tables of runs have, declared once. docs/tables.md says what they mean."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dccbench.report.frames import METRICS
from dccbench.report.marks import Symbol, mark_notes, marked
from dccbench.report.rows import Row
from dccbench.report.tables.table import COUNT, COUNT_OR_NONE, FLAG, NUMBER, TEXT, Column, Format
from dccbench.report.words import listed, value_text
from dccbench.spec.budget import Budget
from dccbench.spec.study import Point

OTHER_METRICS = " ".join(list(METRICS)[1:])
GAP_NOTE = "Gap is how far a model's count lies from the one that it was matched to."


def _top1(row: Row, number: Format) -> str:
    spread = "" if row["top1_std"] is None else f" ± {number(row['top1_std'])}"
    return marked(number(row["top1"]) + spread, row["marks"])


def _marked(key: str, heading: str, form: str = ".2f") -> Column:
    return Column(key, NUMBER, heading, form, show=lambda row, number: marked(number(row[key]), row["marks"]))


def _further_mean(key: str, heading: str) -> Column:
    """A row's top-1 has every mark, but no other mean may hide that seeds failed."""

    def show(row: Row, number: Format) -> str:
        return marked(number(row[key]), (mark for mark in row["marks"] if mark.symbol == Symbol.FAILED))

    return Column(key, NUMBER, heading, show=show, is_spare=True)


def _seeds(row: Row, _: Format) -> str:
    kinds = {"failed": "failed", "unfinished": "unfinished", "missing": "missing", "unscored": "not scored"}
    absent = listed(f"{row[key]} {word}" for key, word in kinds.items() if row.get(key))
    return f"{row['seeds']} ({absent})" if absent else str(row["seeds"])


def _count(key: str, dtype: str, heading: str, scale: float, decimals: int) -> Column:
    """A comparison's row has the other side's count too."""

    def show(row: Row, number: Format) -> str:
        both = " / ".join(number(side) for side in (row[key], row.get(f"against_{key}")) if side is not None)
        return marked(both, row.get("count_marks", ()) if key == "gmacs" else ())

    return Column(key, dtype, heading, scale=scale, least_decimals=decimals, show=show)


def _interval(key: str, form: str) -> Column:
    def show(row: Row, number: Format) -> str:
        return f"{number(row['low'])} to {number(row['high'])}"

    return Column(key, NUMBER, "95% interval", form, show=show)


def verdict_text(row: Row) -> str:
    verdict: str = row["adjusted_verdict"]
    return f"equal within ± {row['margin']:g}" if verdict == "equal" else verdict


def _plain(dtype: str, keys: str) -> list[Column]:
    return [Column(key, dtype) for key in keys.split()]


_DECLARED = [
    # What a row is.
    *_plain(TEXT, "suite study model label model_id budget precision data fingerprint hardware state"),
    *_plain(TEXT, "run cause weights question models against against_values"),
    *_plain(COUNT, "image_size steps batch_size seed step"),
    *_plain(FLAG, "published chosen trial"),
    Column("folder", "object"),  # a path need not be UTF-8, which pandas' text must be
    Column("date", "datetime64[us, UTC]"),
    Column("lr", NUMBER, is_exact=True),
    Column("tag", TEXT, "Study"),
    Column("title", TEXT, "Model"),
    Column("method", TEXT, "Method"),
    Column("protocol", TEXT, "Protocol", is_section=True),
    Column("values", TEXT, "Values"),
    Column("comparison", TEXT, "Comparison"),
    Column("eval_size", COUNT_OR_NONE, "Size (px)", "d"),
    Column("test_set", TEXT, "Scored on"),
    # Scores.
    Column("top1", NUMBER, METRICS["top1"], show=_top1, is_score=True),
    *(_further_mean(metric, METRICS[metric]) for metric in OTHER_METRICS.split()),
    _further_mean("held_out_top1", "Held-out"),
    _marked("validation_top1", "Validation top-1"),
    Column("weights_top1", NUMBER, "Outside weights, top-1"),
    Column("weights_top5", NUMBER, "Outside weights, top-5", is_spare=True),
    Column("rank", COUNT_OR_NONE, "Rank", "d"),
    Column("seeds", COUNT, "Seeds", show=_seeds),
    Column("evaluated", COUNT_OR_NONE, "Images", ",", is_spare=True),
    Column(
        "test_set_margin", NUMBER, "Test set", show=lambda row, number: f"± {number(row['test_set_margin'])}"
    ),
    _interval("low", ".2f"),
    *_plain(
        NUMBER, "top1_std high train_loss images_per_second wall_time_s epoch loss grad_norm held_out_loss"
    ),
    *_plain(COUNT, "failed unfinished missing unscored"),
    # Differences.
    _marked("difference", "Difference", "+z.2f"),
    Column("adjusted_verdict", TEXT, "Verdict", show=lambda row, _: verdict_text(row)),
    Column("seeds_needed", COUNT_OR_NONE, "Seeds needed", ","),
    Column("absent", TEXT, "Left out", is_spare=True),
    *_plain(NUMBER, "p adjusted_p margin"),
    # Costs.
    _count("params", COUNT_OR_NONE, "Params (M)", 1e-6, 2),
    _count("gmacs", NUMBER, "GMACs", 1, 3),
    Column("fvcore_gmacs", NUMBER, "fvcore GMACs", least_decimals=3),
    Column("match_gap", NUMBER, "Gap", "+z.1f", show=lambda row, number: f"{number(row['match_gap'])}%"),
    Column("against_params", COUNT_OR_NONE),
    *_plain(NUMBER, "gmacs_without_fft against_gmacs"),
    # The reasons for marks.
    *_plain(TEXT, "unlike at_edge regularisation macs_note caveats"),
    # What the paper prints.
    Column("paper_top1", NUMBER, "Paper top-1", ".1f", is_quoted=True),
    Column("paper_top5", NUMBER, "Paper top-5", ".1f", is_quoted=True, is_spare=True),
    Column("paper_params_m", NUMBER, "Paper params (M)", ".1f", is_quoted=True),
    Column("paper_gflops", NUMBER, "Paper GFLOPs", "g", is_quoted=True),
]
COLUMNS = {column.key: column for column in _DECLARED}
DIFFERENCE_INTERVAL = _interval("low", "+z.2f")


def columns(*parts: str | Column) -> list[Column]:
    """Return the columns that these texts name. One that ends in ? is left out where it would be empty."""
    return [
        replace(COLUMNS[each.rstrip("?")], is_optional=each.endswith("?")) if isinstance(each, str) else each
        for part in parts
        for each in (part.split() if isinstance(part, str) else [part])
    ]


def row_notes(rows: Sequence[Row]) -> list[str]:
    """Return what explains the rows' gaps and marks."""
    gap = [GAP_NOTE] * any(row.get("match_gap") is not None for row in rows)
    return gap + mark_notes(
        mark for row in rows for key in ("marks", "count_marks") for mark in row.get(key, ())
    )


def with_settings(
    stored: Sequence[Column], rows: Sequence[Row], varied: Iterable[str], values: Sequence[Point]
) -> list[Column]:
    """Put each row's `values` into it, and return the columns with one more for each varied key."""
    keys, added = {column.key for column in stored}, []
    for key in sorted(set(varied) - (keys & {"precision"})):
        # A model's argument could be named like one of the rows' own keys.
        is_taken = key not in Budget.model_fields and any(key in row for row in rows)
        name = f"grid_{key}" if is_taken else key
        own = [each.get(key) for each in values]
        kinds = {type(value) for value in own if value is not None}
        dtype = COUNT_OR_NONE if kinds == {int} else NUMBER if kinds <= {int, float} else TEXT
        for row, value in zip(rows, own, strict=True):
            row[name] = value_text(value) if value is not None and dtype == TEXT else value
        added += [Column(name, dtype, is_exact=True)] * (name not in keys)
    return [*stored, *added]
