"""`dccbench spectrum`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dccbench.cli import options as o
from dccbench.cli.console import command_line, print_table


def spectrum(
    folder: Annotated[Path, Argument(metavar="RUN_FOLDER", help="A finished run of DCCNet or GFNet.")],
    image: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the filters for this image, not a held-out one.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default, the run folder.")] = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="Images to measure the gate on. By default, the run's.")
    ] = None,
    images: Annotated[
        int, Option(min=2, max=100_000, metavar="N", help="The most held-out images to use.")
    ] = 2000,
    model: Annotated[
        str | None, Option(metavar="FILE", help="The model file of a run with its own mixer.")
    ] = None,
    device: o.Device = None,
) -> None:
    """Draw a run's filters as in the paper's Fig. 3, and measure how its gate varies between images."""
    import torch

    from dccbench.analysis.spectrum import keep, read_spectrum
    from dccbench.report.figures.spectrum import spectrum_plots
    from dccbench.report.figures.style import house_style, plot_files
    from dccbench.report.files import write_files
    from dccbench.report.tables.evaluations import gate_rows, gates_of
    from dccbench.runtime.hardware import choose_device

    record = read_spectrum(
        folder,
        image=image,
        data=data,
        most_images=images,
        model_file=model,
        device=torch.device(choose_device(o.device_type(device))),
        command=command_line(),
    )
    out = out or folder
    with house_style():
        plots = spectrum_plots(record)
        write_files(out, plot_files(plots))
    keep(record, out)
    if record.gates:
        print_table(gates_of(list(gate_rows(record))))
    print(f"Plots: {out} ({' and '.join(plot.name for plot in plots)}, as .png and .pdf)")
