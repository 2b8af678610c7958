"""Results go to standard output; progress and warnings, to standard error."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TextIO

import typer
from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable
from rich.text import Text

if TYPE_CHECKING:
    from dccbench.report.tables.table import Table

# A pipe has no width, and a wrapped row would defeat grep.
PIPE_WIDTH = 1000

_json_stream: ContextVar[TextIO] = ContextVar("json_stream")


def command_line() -> list[str]:
    from dccbench.records.privacy import storable

    return ["dccbench", *map(storable, sys.argv[1:])]


def reserve_stdout(context: typer.Context, as_json: bool) -> bool:
    """Keep standard output for `print_json`. Any other output, even C's, goes to standard error."""
    if as_json:
        reserved: TextIO = sys.stdout
        if reserved is sys.__stdout__:
            # Never undone: C's buffers are flushed, and exit handlers print, after the command has ended.
            reserved = context.with_resource(os.fdopen(os.dup(1), "w"))
            os.dup2(2, 1)
        context.with_resource(redirect_stdout(sys.stderr))
        context.call_on_close(partial(_json_stream.reset, _json_stream.set(reserved)))
    return as_json


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1), file=_json_stream.get(), flush=True)


def print_grid(headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        justify: JustifyMethod = "right" if heading in numeric else "left"
        grid.add_column(heading, justify=justify, overflow="fold", no_wrap=heading in numeric)
    for row in rows:
        grid.add_row(*map(Text, row))
    # A folder's name is no use in pieces, and leaves the other columns too little room to wrap in.
    Console(width=None if sys.stdout.isatty() and "Run" not in headings else PIPE_WIDTH).print(grid)


def print_table(table: "Table") -> None:
    headings = [column.heading for column in table.columns]
    print_grid(headings, table.cells(), [column.heading for column in table.columns if column.numeric])
    print("", *table.notes, sep="\n")
