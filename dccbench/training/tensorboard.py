"""Write a run's curve as TensorBoard events, where that optional package is installed."""

from importlib.util import find_spec
from pathlib import Path

from dccbench.records.curve import CurvePoint

FOLDER = "tensorboard"
FLUSH_EVERY_S = 10


class Events:
    def __init__(self, run_folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a killed launch wrote after its last checkpoint.
        self._writer = SummaryWriter(run_folder / FOLDER, purge_step=first_step + 1, flush_secs=FLUSH_EVERY_S)

    @staticmethod
    def are_possible() -> bool:
        return find_spec("tensorboard") is not None

    def add(self, point: CurvePoint) -> None:
        for name, value in point.model_dump(exclude={"format_version", "step"}, exclude_none=True).items():
            self._writer.add_scalar(name, value, point.step)

    def close(self) -> None:
        self._writer.close()
