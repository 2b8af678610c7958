"""Write a run's curve as TensorBoard events, where that optional package is installed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from dccbench.errors import one_line
from dccbench.records.curve import CurvePoint

FOLDER = "tensorboard"
FLUSH_EVERY_S = 10


log = logging.getLogger(__name__)


def preload() -> None:
    """Import it once, for the process of every run to inherit. Each run reports an error for itself."""
    if _is_installed():
        with suppress(Exception):
            import torch.utils.tensorboard  # noqa: F401


def _is_installed() -> bool:
    return bool(getattr(find_spec("tensorboard"), "origin", None))  # a folder of logs by that name has none


class Events:
    """The curve's own file is the record, so no fault of TensorBoard's may cost a run."""

    def __init__(self, run_folder: Path, first_step: int) -> None:
        self._writer = None
        if _is_installed():
            with self._given_up_on_error():
                from torch.utils.tensorboard import SummaryWriter

                # The purge hides what a killed launch wrote after its last checkpoint.
                # TensorBoard has no other way to leave the host's name out of the file's.
                with mock.patch("socket.gethostname", return_value="dccbench"):
                    self._writer = SummaryWriter(
                        run_folder / FOLDER, purge_step=first_step + 1, flush_secs=FLUSH_EVERY_S
                    )

    def add(self, point: CurvePoint) -> None:
        if self._writer:
            with self._given_up_on_error():
                for name, value in point.model_dump(
                    exclude={"format_version", "step"}, exclude_none=True
                ).items():
                    self._writer.add_scalar(name, value, point.step)

    def close(self) -> None:
        if self._writer:
            with self._given_up_on_error():
                self._writer.close()

    @contextmanager
    def _given_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writer = None
            log.warning("Going on without TensorBoard events (%s).", one_line(error))
