"""`dccbench data check`, `pack` and `download`."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.progress import Progress
from typer import Argument, Option, Typer

from dccbench.cli import options as o
from dccbench.cli.console import print_json
from dccbench.errors import InputError
from dccbench.runtime.terminal import errors

if TYPE_CHECKING:
    from dccbench.spec.run import DataSpec

log = logging.getLogger(__name__)

LINE_EVERY_S = 10
CLASSES_SHOWN = 3
MAX_DEFAULT_THREADS = 16

commands = Typer(no_args_is_help=True, rich_markup_mode=None, help="Check, pack or download a data set.")

Location = Annotated[str, Argument(metavar="PATH", help="Anything that --data takes.")]
Threads = Annotated[
    int | None,
    Option("--workers", min=1, max=256, metavar="N", help="Threads. By default, one for each core."),
]


@commands.command()
def check(path: Location, workers: Threads = None, as_json: o.Json = False) -> None:
    """Say what a data set is, decode every image, and list the bad ones."""
    from dccbench.data.check import check as check_data

    with counting("images checked") as on_progress:
        found = check_data(path, workers or _default_threads(), on_progress)
    spec = found.spec
    standard, verdict = _compare_with_standards(spec, whole=not found.bad_files)
    if as_json:
        extras = {
            "standard": standard,
            "obstacle": found.obstacle,
            "bad_files": found.bad_files,
            "warnings": found.warnings,
        }
        print_json(spec.model_dump(mode="json", exclude={"validation", "scored_on_test"}) | extras)
    else:
        more = ", …" if len(spec.classes) > CLASSES_SHOWN else ""
        share = f", {spec.held_out_share:.0%} of each class" if spec.held_out_share else ""
        facts = {
            "layout": spec.layout
            + (f", resized to {spec.resized_to} px" if spec.resized_to else "")
            + (f", {spec.bits} bits a sample" if spec.bits else ""),
            "classes": f"{len(spec.classes):,} ({', '.join(spec.classes[:CLASSES_SHOWN])}{more})",
            "train": f"{spec.train_images:,} images",
            "held out": f"{spec.held_out_images:,} images{share}",
            "fingerprint": spec.fingerprint or f"none: {found.obstacle}",
            "standard": verdict,
            "bad files": f"{len(found.bad_files):,}",
        }
        print(*(f"{name:<13}{fact}" for name, fact in facts.items()), *found.bad_files, sep="\n")
    for warning in found.warnings:
        log.warning("%s", warning)
    if found.bad_files:
        raise InputError(f"{path}: has bad files. Replace or remove the {len(found.bad_files):,} listed.")
    if found.leak:
        raise InputError(f"{path}: {found.leak}")


@commands.command()
def pack(
    path: Location,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, or an unfinished pack.")],
    resize: Annotated[
        int | None,
        Option(
            min=1,
            max=4096,
            metavar="PX",
            help="Shrink larger images to this short side. The pack then never fills the paper's tables.",
        ),
    ] = None,
    workers: Threads = None,
) -> None:
    """Write a data set as a few large files. If it is interrupted, run it again to go on."""
    from dccbench.data.pack import pack as pack_data
    from dccbench.records.privacy import storable

    with counting("images packed") as on_progress:
        manifest = pack_data(path, out.expanduser(), resize, workers or _default_threads(), on_progress)
    shards = (*manifest.train, *manifest.held_out, *manifest.test)
    images, size = sum(shard.images for shard in shards), sum(shard.bytes for shard in shards)
    name = storable(str(out))
    print(f"{name}: {images:,} images in {len(shards)} files, {size / 1e6:,.1f} MB. Use it as --data {name}")


@commands.command()
def download(
    name: Annotated[str, Argument(metavar="NAME", help="cifar100")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the archive goes.")] = Path("data"),
    url: Annotated[str | None, Option("--url", metavar="URL", help="A mirror of the same file.")] = None,
) -> None:
    """Fetch a data set's own archive, check its SHA-256, and print its path."""
    from dccbench.data.download import download as download_data
    from dccbench.records.privacy import storable

    with counting("bytes fetched") as on_progress:
        archive = download_data(name, out.expanduser(), url, on_progress)
    print(storable(str(archive)))


@contextmanager
def counting(what: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of the count so far and the total: a bar on a terminal, and lines elsewhere."""
    last_line = time.monotonic()

    def show_line(done: int, total: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= LINE_EVERY_S:
            last_line = time.monotonic()
            log.info("%s of %s %s", f"{done:,}", f"{total:,}", what)

    if not errors.is_terminal:
        yield show_line
        return
    with Progress(console=errors, transient=True, refresh_per_second=4) as bars:
        bar = bars.add_task(what, total=None)
        yield lambda done, total: bars.update(bar, completed=done, total=total)


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_DEFAULT_THREADS)


def _compare_with_standards(spec: "DataSpec", whole: bool) -> tuple[str | None, str]:
    """Return the standard set that this is, if any, and a sentence about it."""
    from dccbench.data.classes import WORDNET_ID
    from dccbench.spec.paper import load_paper

    standards = [protocol.data for protocol in load_paper().protocols.values()]
    has_wordnet_ids = all(map(WORDNET_ID.fullmatch, spec.classes))
    for standard in standards:
        if standard.class_names_digest if has_wordnet_ids else standard.classes == len(spec.classes):
            if differences := standard.differences(spec) if whole else ["it has bad files"]:
                return None, f"not the complete {standard.name}: {'; '.join(differences)}"
            return standard.name, f"the complete {standard.name}"
    return None, f"not {' or '.join(dict.fromkeys(standard.name for standard in standards))}"
