"""Load a finished run, with an image and its held-out data where they can be had, and read its spectrum."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dccbench.analysis.class_order import choose_order
from dccbench.analysis.filters import filters, fourier_mixers, gated_mixers, measure_gates
from dccbench.analysis.load import TrainedModel, from_run
from dccbench.data.augment import Normaliser
from dccbench.data.batches import HeldOutBatches
from dccbench.data.dataset import open_held_out
from dccbench.data.decode import MAX_FILE_BYTES, BadImageError, decode
from dccbench.data.framing import evaluation_crop
from dccbench.data.splits import Split
from dccbench.errors import InputError
from dccbench.records.formats import Result
from dccbench.records.privacy import storable
from dccbench.records.provenance import current_code
from dccbench.records.spectrum import Spectrum
from dccbench.spec.suite import DIGITS

BATCH_IMAGES = 50

log = logging.getLogger(__name__)


def _sample(split: Split, most: int) -> Split:
    """Evenly spaced, since a split may be stored class by class."""
    count = min(most, len(split))
    return split.subset(np.arange(count) * len(split) // count)


def read_spectrum(
    folder: Path,
    *,
    image: Path | None,
    data: str | None,
    most_images: int,
    model_file: str | None,
    device: torch.device,
    command: Sequence[str],
) -> Spectrum:
    trained, result = from_run(folder, model_file), Result.read(folder)
    assert result
    model = trained.model.to(device).eval()
    if not fourier_mixers(model):
        raise InputError(f"{folder}: {result.model} has no Fourier filter. Give a run of DCCNet or GFNet.")
    shown = (storable(image.name), _read_image(image, trained, device)) if image else None
    gates = None
    if not gated_mixers(model):
        log.info("%s has no gate, so its filters are the same for every image.", result.model)
        shown = None
    elif data := data or _recorded_data(result):
        source = open_held_out(data, [result.spec.data])
        split = source.held_out.relabelled(choose_order(source, trained.head, data).outputs)
        held_out = HeldOutBatches(_sample(split, most_images), trained.preprocessing, device, workers=0)
        batches = functools.partial(held_out.share, BATCH_IMAGES, 0, 1)
        shown = shown or ("the first held-out image", next(batches())[0][:1])
        gates = measure_gates(model, batches)
    else:
        log.warning("The run's data is not where it was. Give --data PATH to measure how the gate varies.")
    return Spectrum(
        run=result.spec.name,
        model=result.model,
        image=shown[0] if shown else None,
        layers=tuple(filters(model, shown[1] if shown else None)),
        gates=gates,
        command=tuple(command),
        code=current_code(),
    )


def keep(record: Spectrum, out: Path) -> None:
    """Write the record, unless that would lose an earlier measurement of the same run's gate."""
    out.mkdir(parents=True, exist_ok=True)
    earlier = Spectrum.read(out)  # which refuses another program's file
    if earlier and earlier.gates and not record.gates and earlier.run == record.run:
        log.warning("%s holds a measurement of the gate, so it is kept as it is.", out / Spectrum.FILE_NAME)
    else:
        record.write(out)


def _read_image(path: Path, trained: TrainedModel, device: torch.device) -> Tensor:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_FILE_BYTES >> 20} MiB. Give a smaller image.")
    try:
        image = decode(path.read_bytes())
    except BadImageError as cause:
        raise InputError(f"{path}: cannot be read ({cause}). Give another image.") from None
    wanted = trained.preprocessing
    pixels = evaluation_crop(image, wanted.framing).permute(2, 0, 1)[None]
    return Normaliser(wanted.mean, wanted.std, device)(pixels.to(device))


def _recorded_data(result: Result) -> str | None:
    if result.spec.data.layout == DIGITS:
        return DIGITS
    recorded = (launch.data for launch in reversed(result.launches))
    return next((data for data in recorded if data and Path(data).exists()), None)
