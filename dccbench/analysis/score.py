"""Score a trained model on a test set: a data set's held-out split, or a folder of corruptions."""

import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dccbench.analysis.class_order import ClassOrder, Head, better_order, choose_order
from dccbench.analysis.load import TrainedModel
from dccbench.data.batches import HeldOutBatches
from dccbench.data.dataset import data_name, differences_from_imagenet_validation, naming_files, open_held_out
from dccbench.data.sources.recognise import find_parts
from dccbench.data.splits import DecodedSplit, EncodedSplit, Source
from dccbench.errors import InputError
from dccbench.records.correct import Correct
from dccbench.records.folder import file_sha256
from dccbench.records.privacy import storable
from dccbench.records.provenance import current_code, library_versions
from dccbench.records.scores import PartScore, Scores
from dccbench.runtime.ranks import Ranks
from dccbench.spec.files import digest
from dccbench.spec.run import DataSpec
from dccbench.training.evaluation import Score, evaluate
from dccbench.training.task import RunFailedError

log = logging.getLogger(__name__)

# This decides a test set's fingerprint, so changing it would have every run scored again.
HASHED_FILES = 200


@dataclass(frozen=True)
class ScoringRequest:
    """What the user asked of `eval`, beside the weights."""

    data: str
    class_order: str | None
    device: torch.device
    workers: int
    command: Sequence[str]
    # Gives a function of the images that a model has been scored on so far, and the total.
    progress: Callable[[], AbstractContextManager[Callable[[int, int], None]]]


@dataclass(frozen=True)
class ScoredModel:
    """`classes` is how many outputs competed, and `unmasked_top1` the score had they all."""

    scores: Scores
    order: ClassOrder
    classes: int
    unmasked_top1: float


class Scorer:
    """One test set, opened once for any number of models. `trained_on` has the data of their runs."""

    def __init__(self, request: ScoringRequest, trained_on: Sequence[DataSpec] = ()) -> None:
        self.request = request
        root = Path(request.data).expanduser()
        with naming_files(request.data):
            paths = find_parts(root)
        # An ordinary test set is one part, with no name.
        self.parts = {
            storable(path.relative_to(root).as_posix().removesuffix(".npy")): open_held_out(
                str(path), trained_on, ordered=False
            )
            for path in paths
        } or {"": open_held_out(request.data, trained_on)}
        self.source = next(iter(self.parts.values()))
        if size := self.source.resized_to:
            log.warning(
                "%s was resized to %d px, so the originals may score differently.", request.data, size
            )

    @functools.cached_property
    def fingerprint(self) -> str:
        each = {name: _fingerprint(source) for name, source in self.parts.items()}
        return each.get("") or digest(each)

    @functools.cached_property
    def unlike_imagenet(self) -> list[str]:
        """Why this is not ImageNet's standard validation set. Empty if it is."""
        if "" not in self.parts:
            return ["it is a folder of corruptions"]
        return differences_from_imagenet_validation(self.source)

    def order(self, head: Head) -> ClassOrder:
        return choose_order(self.source, head, self.request.data, self.request.class_order)

    def competing(self, head: Head, trained_on: DataSpec | None) -> NDArray[np.int64]:
        """Return the outputs of the data's classes, sorted. As in the papers, the rest are masked."""
        source, outputs = self.source, self.order(head).outputs
        is_own = trained_on and (trained_on.classes, trained_on.held_out_images) == (
            source.classes,
            len(source.held_out),
        )
        # A list that numbers the classes may cover more than the data is about. Folders and texts do not.
        if source.stored_order and not is_own:
            outputs = outputs[source.held_out.labels]
        kept = np.unique(outputs[outputs >= 0])
        return kept if len(kept) > 1 else np.arange(head.outputs)  # a lone class would always win

    def score(self, trained: TrainedModel) -> ScoredModel:
        order, competing = self.order(trained.head), self.competing(trained.head, trained.data)
        self._check_scale(trained.data)
        found, unmasked, done = {}, [], 0
        for name, source in self.parts.items():
            if source.classes != self.source.classes:
                raise InputError(f"{self.request.data}: {name} has other classes than the sets beside it.")
            found[name], predicted, of_all = self._score_part(trained, source, order, competing, done)
            unmasked.append(100 * np.mean(of_all == order.outputs[source.held_out.labels]))
            if not done and order.name != "names":
                self._check_order(trained.head, order, predicted)
            done += len(predicted)
        whole, size = found.get(""), trained.preprocessing.framing.size
        per_class = np.unique(self.source.held_out.labels, return_counts=True)[1]
        scores = Scores(
            data=data_name(self.request.data),
            fingerprint=self.fingerprint,
            is_imagenet_validation=not self.unlike_imagenet,
            image_size=size,
            evaluated=done,
            balanced=bool(per_class.min() == per_class.max()),
            top1=fmean(score.top1 for score in found.values()),
            top5=fmean(score.top5 for score in found.values()),
            parts=tuple(
                PartScore(name=name, top1=score.top1, top5=score.top5, evaluated=score.evaluated)
                for name, score in found.items()
                if name
            ),
            correct=Correct.of(whole.correct) if whole else None,
            class_order=order.name,
            masked=len(competing) < trained.head.outputs,
            precision=trained.precision,
            weights=trained.outside,
            weights_sha256=file_sha256(trained.file),
            device=self.request.device.type,
            command=tuple(self.request.command),
            code=current_code(),
            libraries=library_versions(),
        )
        return ScoredModel(scores, order, len(competing), fmean(unmasked))

    def _check_scale(self, trained_on: DataSpec | None) -> None:
        """Other bits may mean another camera, or only a dimmer scene or one hot pixel."""
        found = {part.held_out.decoding.bits for part in self.parts.values()}
        # Earlier releases, whose runs have no `train_fingerprint`, took the top 8 of all 16 bits.
        name = data_name(self.request.data)
        if trained_on and not trained_on.train_fingerprint and trained_on.name == name and found - {None, 16}:
            raise InputError(f"{name}: an older release read it too dark for this run. Train the run again.")
        if len(bits := sorted(filter(None, found | {trained_on.bits if trained_on else None}))) > 1:
            raise InputError(
                f"{self.request.data}: these images and the training images use {bits[0]} to {bits[-1]} bits "
                "a sample, so their scale is unknown. Give the folder that holds the training split too, or "
                "save them with 8 bits."
            )

    def _check_order(self, head: Head, order: ClassOrder, predicted: NDArray[np.int64]) -> None:
        if better := better_order(self.source, head, order, predicted):
            if not self.request.class_order:
                raise InputError(f"{better}. Say with --class-order which order the weights were trained in.")
            log.warning("%s. The weights were probably trained in that order.", better)

    def _score_part(
        self,
        trained: TrainedModel,
        source: Source,
        order: ClassOrder,
        competing: NDArray[np.int64],
        done: int,
    ) -> tuple[Score, NDArray[np.int64], NDArray[np.int64]]:
        """Return the score, and each image's highest output: among those that compete, and among all."""
        device, total = self.request.device, sum(len(part.held_out) for part in self.parts.values())
        split = source.held_out.relabelled(np.searchsorted(competing, order.outputs))
        batches = HeldOutBatches(split, trained.preprocessing, device, self.request.workers)
        columns, highest = torch.from_numpy(competing).to(device), list[Tensor]()

        def mask(model: object, inputs: object, logits: Tensor) -> Tensor:
            highest.append(
                torch.stack([columns[logits[:, columns].argmax(dim=1)], logits.argmax(dim=1)], dim=1)
            )
            on_progress(done + sum(map(len, highest)), total)
            return logits[:, columns]

        try:
            with self.request.progress() as on_progress, trained.model.register_forward_hook(mask):
                score = evaluate(trained.model.to(device), batches, trained.precision, Ranks(device))
        except RunFailedError as error:
            raise InputError(f"these weights cannot be scored: {error}. Give other weights.") from None
        among_competing, among_all = torch.cat(highest).cpu().numpy().T
        return score, among_competing, among_all


def _fingerprint(source: Source) -> str:
    """Hash the classes, the labels and the pixels; or, of files, every size and some of their bytes."""
    split = source.held_out
    content = hashlib.sha256(split.labels.astype("<i8").tobytes())
    if isinstance(split, DecodedSplit):
        content.update(split.pixels.tobytes())
    elif isinstance(split, EncodedSplit):
        content.update(split.encoded_sizes().astype("<i8").tobytes())
        for index in range(0, len(split), -(-len(split) // HASHED_FILES)):
            content.update(split.encoded(index))
    return digest([source.classes, content.hexdigest()])
