"""Every process on the stand-in runs this first. It makes up the values that training reads back."""

import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

PUBLISHED = Path(__file__).resolve().parents[3] / "results"


def refuse_to_publish(event, arguments):
    """A made-up score must never be written among the real ones."""
    if event in ("os.mkdir", "os.rename"):
        path = arguments[event == "os.rename"]
        if isinstance(path, str | Path) and Path(path).resolve().is_relative_to(PUBLISHED):
            raise PermissionError(f"the stand-in GPU's values are made up, and may not go into {PUBLISHED}")


def without_cudnn_or_nccl(torch):
    torch.backends.cudnn.enabled = False
    join = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend, *rest, **named: join("gloo", *rest, **named)


def with_a_loss_of_one(history):
    def add_up(self):
        real(self)[:1].cpu()  # the wait that a reading costs
        return history.torch.tensor([self.step, 1, 1, 0, 1.0]).double()

    real, history.History._add_up = history.History._add_up, add_up


def with_twins_that_agree(twins):
    """Unless $NULL_GPU_WRONG names a field of the fast twin's configuration, such as cuda_graph."""

    def compare(self, fast, plain):
        real(self, fast, plain)
        if (field := os.environ.get("NULL_GPU_WRONG")) and getattr(fast, field) != getattr(plain, field):
            raise twins.DisagreementError("made-up disagreement")
        return twins.Compared("made-up agreement", speedup=2.0)

    real, twins.TwinBench.compare = twins.TwinBench.compare, compare
    twins._within = lambda what, gap, tolerance: f"{what} not compared"
    # The float64 twin runs on the host, where a GPU's sizes would take minutes.
    twins.TwinBench.width = 32


def with_every_image_right(evaluation):
    def mark(logits, labels):
        real(logits, labels)
        return evaluation.torch.tensor([1, 1, 1, 0, 1.0]).double().repeat(len(labels), 1)

    real, evaluation._mark = evaluation._mark, mark


def finding_nothing(*names):
    """These checks of a user's mixer judge its outputs. They still run, for any fault of their own."""

    def quietly(check):
        def call(*arguments):
            with suppress(sys.modules["dccbench.errors"].InputError):
                check(*arguments)

        return call

    return lambda module: vars(module).update({name: quietly(getattr(module, name)) for name in names})


def with_a_right_product(basics):
    basics._check_product = lambda device: None


PATCHES = {
    "dccbench.doctor.basics": with_a_right_product,
    "dccbench.study.checks.mixing": finding_nothing("check_mixing", "mixes_the_batch_in_training"),
    "dccbench.study.checks.state": finding_nothing("check_state"),
    "torch": without_cudnn_or_nccl,
    "dccbench.training.twins": with_twins_that_agree,
    "dccbench.training.history": with_a_loss_of_one,
    "dccbench.training.evaluation": with_every_image_right,
}


class PatchOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES or not (spec := PathFinder.find_spec(name, path)):
            return None

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        execute, spec.loader.exec_module = spec.loader.exec_module, execute_and_patch
        return spec


sys.addaudithook(refuse_to_publish)
sys.meta_path.insert(0, PatchOnImport)
