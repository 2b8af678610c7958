"""`dccbench list` and `dccbench profile`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dccbench
from dccbench.cli import options as o
from dccbench.cli.console import print_grid, print_json

Size = Annotated[int, Option(min=1, max=4096, metavar="PX", help="The input's height and width.")]


def list_presets() -> None:
    """Show the bundled suites, models and cluster profiles."""
    from dccbench.spec.cluster import load_profile
    from dccbench.spec.model import read_model_file
    from dccbench.spec.presets import FOLDERS, bundled, presets_root
    from dccbench.spec.suite import load_suite

    print_grid(["Suite", ""], [[name, load_suite(name).description] for name in bundled("suite")])
    print()
    print_grid(
        ["Model", ""], [[name, read_model_file(path).label or ""] for name, path in bundled("model").items()]
    )
    print()
    print_grid(["Profile", ""], [[name, load_profile(name).description] for name in bundled("profile")])
    print(f"\nTo write your own, copy a file from {presets_root()}/{{{','.join(FOLDERS.values())}}}/.")


def profile(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Bundled names, timm names or model files.")
    ],
    size: Size = 224,
    classes: Annotated[int, Option(min=1, max=100_000, metavar="N", help="The head's outputs.")] = 1000,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also store the counts in DIR/costs.json.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Count parameters and multiply-accumulates for one image, part by part."""
    from dccbench.records.formats import Cost

    frame = dccbench.profile(models, size=size, classes=classes, out=out)
    # In a frame, a missing count is NaN, and makes floats of the others.
    costs = frame.astype({"fvcore_macs": "Int64"}).to_dict("records")
    if as_json:
        print_json(costs)
        return
    numeric = ["Parameters", "MACs", "MACs without FFTs", "fvcore"]
    rows = []
    for cost in costs:
        parts = {f"  {name}": part for name, part in cost["parts"].items() if any(part.values())}
        for name, counts in ({cost["model"]: cost} | parts).items():
            mark = (
                "*"
                if (cost["macs_note"] if counts is cost else Cost.model_validate(counts).macs_note)
                else ""
            )
            macs = (f"{mark}{counts[key]:,}" for key in ("macs", "macs_without_fft"))
            of_fvcore = counts.get("fvcore_macs")
            rows.append([name, f"{counts['params']:,}", *macs, f"{of_fvcore:,}" if of_fvcore else ""])
    print_grid(["Model", *numeric], rows, numeric)
    print(f"\nFor one {size} px image and {classes:,} classes. The papers' GFLOPs are fvcore's MACs.")
    for cost in costs:
        if cost["macs_note"]:
            print(f"* {cost['model']}: {cost['macs_note']}.")
