"""The one loop that trains every model."""

import logging
import math
import random
import signal
import time
from contextlib import closing, suppress

import numpy as np
import torch
from torch import nn

from dccbench.data.batches import HeldOutBatches, Preprocessing, TrainingBatches
from dccbench.data.dataset import Dataset
from dccbench.data.draws import rank_positions
from dccbench.data.fingerprint import BatchFingerprint
from dccbench.models.registry import build_model
from dccbench.models.weights import load_checkpoint
from dccbench.records.correct import Correct
from dccbench.records.folder import write_metrics
from dccbench.records.formats import Epoch, Launch, Result, now, storable
from dccbench.records.provenance import library_versions
from dccbench.runtime import hardware
from dccbench.runtime.memory import keep_freed_memory
from dccbench.runtime.ranks import Ranks
from dccbench.runtime.signals import StopSignals
from dccbench.spec.run import RunSpec
from dccbench.training import checkpoints
from dccbench.training.checkpoints import LoopState
from dccbench.training.evaluation import evaluate
from dccbench.training.init import check_unchanged
from dccbench.training.monitor import Listener, Monitor
from dccbench.training.optimiser import learning_rate
from dccbench.training.step import Stepper, cpu_micro_batch
from dccbench.training.task import Outcome, RunFailedError, Task

# Reading the loss makes the host wait for a GPU, so there it is read only this often.
GPU_STEPS_PER_READING = 25

log = logging.getLogger(__name__)


class Training:
    """One launch of one run, from its newest checkpoint if it has one."""

    def __init__(self, task: Task, dataset: Dataset, ranks: Ranks, listener: Listener) -> None:
        started = time.monotonic()
        spec, options, device = task.spec, task.options, ranks.device
        self._task, self._ranks = task, ranks
        on_gpu = device.type == "cuda"
        # The thread count changes the order of sums, so it is set here and recorded.
        torch.set_num_threads(options.threads or (1 if on_gpu else hardware.own_cores()))
        torch.backends.cudnn.benchmark = on_gpu
        if not on_gpu:
            keep_freed_memory()

        checkpoint = ranks.from_first(
            checkpoints.newest_whole_checkpoint(task.folder) if ranks.is_first else None
        )
        # A resumed run keeps its precision, whatever the new machine would have chosen.
        wanted = checkpoint.state.precision if checkpoint else spec.budget.precision
        precision = hardware.choose_precision(
            ranks.from_first(hardware.choose_precision(wanted, device)), device
        )
        state = (
            checkpoint.state
            if checkpoint
            else LoopState(precision=precision, batch_fingerprint=spec.data.fingerprint)
        )

        model = starting_model(spec)
        if task.init_weights and not checkpoint:
            check_unchanged(spec, task.init_weights)
            load_checkpoint(model, spec.model, task.init_weights)
        self._positions = rank_positions(spec.budget.batch_size, ranks.rank, ranks.count)
        fitting = options.micro_batch or (
            math.inf if on_gpu else cpu_micro_batch(model, spec.budget.image_size)
        )
        compiled = on_gpu if options.compile is None else options.compile
        cuda_graph = options.cuda_graph
        if cuda_graph is None:
            cuda_graph = hardware.default_cuda_graph(device, spec.budget.image_size)
        micro_batch = int(min(fitting, len(self._positions)))
        self._stepper = Stepper(
            model.to(device).train(),
            spec.budget,
            precision,
            ranks,
            micro_batch=micro_batch,
            compiled=compiled,
            cuda_graph=cuda_graph,
        )
        if checkpoint:
            checkpoint.restore(self._stepper)
            log.info("  resuming from step %d", state.step)

        workers = hardware.default_workers(device) if options.workers is None else options.workers
        self._batches = TrainingBatches(
            dataset.train, len(spec.data.classes), spec.budget, spec.seed, device, workers
        )
        self._held_out = HeldOutBatches(dataset.held_out, Preprocessing.of(spec.budget), device, workers)

        self._step = self._saved_step = state.step
        self._epochs = list(state.epochs)
        self._epoch_loss_sum = torch.tensor(state.epoch_loss_sum, dtype=torch.float64, device=device)
        self._last_reading = (state.step, state.epoch_loss_sum)
        pixels = state.pixel_checksum if ranks.is_first else 0
        self._fingerprint = BatchFingerprint(
            state.batch_fingerprint, pixels, self._positions, spec.budget.image_size, device
        )
        self._earlier_launches = state.launches
        self._launch = Launch(
            started=now(),
            first_step=state.step,
            command=task.command,
            code=task.code,
            libraries=library_versions(),
            hardware=hardware.describe_hardware(ranks),
            workers=workers,
            micro_batch=micro_batch,
            compiled=compiled,
            data=storable(task.data),
        )
        self._monitor = Monitor(task, state, listener if ranks.is_first else None, started)

    def run(self, stop: StopSignals) -> Outcome:
        spec, ranks = self._task.spec, self._ranks
        steps_per_reading = GPU_STEPS_PER_READING if ranks.device.type == "cuda" else 1
        save_every_s = 60 * self._task.options.checkpoint_minutes
        first_step, saved_at = self._step, time.monotonic()
        with closing(self._batches.at_steps(range(first_step, spec.steps), self._positions)) as batches:
            for batch in batches:
                self._monitor.got_batch(self._batches.waited_s)
                seed_everything(spec.seed, 1 + self._step, ranks.rank)
                lr = learning_rate(spec.budget, self._step, spec.warmup_steps, spec.steps)
                self._fingerprint.add(batch)
                self._epoch_loss_sum += self._stepper(batch.inputs, batch.targets, lr)
                self._step += 1

                stopped_by, save_due = ranks.largest(
                    [stop.received, time.monotonic() - saved_at >= save_every_s]
                )
                is_last = self._step == spec.steps
                ends_epoch = is_last or self._step % spec.steps_per_epoch == 0
                saves = (stopped_by or save_due) and not is_last
                if ends_epoch or saves or (self._step - first_step - 1) % steps_per_reading == 0:
                    self._read_loss()
                if ends_epoch:
                    self._end_epoch(lr)
                if saves:
                    saved = self._save()
                    saved_at = time.monotonic()
                    if stopped_by:
                        return self._stop(stopped_by, saved)
        return self._finish()

    def _read_loss(self) -> None:
        loss_sum = self._epoch_loss_sum.item()
        if not math.isfinite(loss_sum):
            raise RunFailedError(f"the loss is NaN or infinite by step {self._step}. Try a lower lr")
        last_step, last_sum = self._last_reading
        self._last_reading = (self._step, loss_sum)
        self._monitor.trained(self._step, (loss_sum - last_sum) / (self._step - last_step))

    def _end_epoch(self, lr: float) -> None:
        stepper = self._stepper
        micro_batch = -self._ranks.largest([-stepper.micro_batch])[0]  # the smallest: ranks must cut alike
        score = evaluate(stepper.model, self._held_out, stepper.precision, self._ranks, micro_batch)
        self._correct = score.correct
        steps = self._step - (self._epochs[-1].step if self._epochs else 0)
        train_loss = self._epoch_loss_sum.item() / steps
        self._epochs.append(
            Epoch(epoch=len(self._epochs) + 1, step=self._step, lr=lr, train_loss=train_loss, **vars(score))
        )
        self._epoch_loss_sum.zero_()
        self._last_reading = (self._step, 0.0)
        if self._ranks.is_first:
            with suppress(OSError):  # written again in full at the end
                write_metrics(self._task.folder, self._epochs)
        self._monitor.publish(top1=score.top1)

    def _state(self) -> LoopState:
        """Every rank must call this, since it adds up their checksums."""
        launch = self._launch.model_copy(
            update={"micro_batch": self._stepper.micro_batch, "cuda_graph": self._stepper.replays_graph}
        )
        return LoopState(
            precision=self._stepper.precision,
            step=self._step,
            batch_fingerprint=self._fingerprint.draws,
            pixel_checksum=int(self._ranks.add_up(self._fingerprint.pixels.clone())),
            epoch_loss_sum=self._epoch_loss_sum.item(),
            epochs=tuple(self._epochs),
            scaler=self._stepper.scaler.state_dict() or None,
            launches=(*self._earlier_launches, launch),
            timed_steps=self._monitor.timed_steps,
            timed_seconds=self._monitor.timed_seconds,
            wall_time_s=self._monitor.wall_time_s,
        )

    def _save(self) -> bool:
        state = self._state()
        saved = self._ranks.is_first and checkpoints.save_checkpoint(self._task.folder, self._stepper, state)
        self._monitor.publish()
        if saved := self._ranks.from_first(saved):
            self._saved_step = self._step
        return saved

    def _stop(self, number: int, saved: bool) -> Outcome:
        name = signal.Signals(number).name
        if number == signal.SIGUSR2 and self._saved_step == self._launch.first_step:
            # Requeued, it would train and lose the same steps for ever.
            raise RunFailedError("reached the time limit without saving a checkpoint. Free some disk space")
        self._monitor.publish(now_too=True, stopped_by=name if saved else None)
        kept = f"and saved at step {self._step}" if saved else "without saving. Free some disk space"
        return Outcome("stopped", f"stopped by {name} {kept}", number)

    def _finish(self) -> Outcome:
        task, state, last = self._task, self._state(), self._epochs[-1]
        if self._ranks.is_first:
            checkpoints.save_weights(task.folder, self._stepper.model)
            write_metrics(task.folder, self._epochs)
            Correct.of(self._correct).write(task.folder)
            self._monitor.publish(now_too=True)
            Result(
                suite=task.spec.suite,
                model=task.spec.model.name,
                seed=task.spec.seed,
                steps=state.step,
                **last.model_dump(include={"top1", "top5", "evaluated", "train_loss"}),
                **task.cost.model_dump(),
                precision=state.precision,
                batch_fingerprint=state.batch_fingerprint,
                pixel_checksum=f"{state.pixel_checksum % 2**64:016x}",
                images_per_second=self._monitor.images_per_second,
                wall_time_s=state.wall_time_s,
                launches=state.launches,
                spec=task.spec,
            ).write(task.folder)
            checkpoints.remove_checkpoints(task.folder)
        return Outcome(
            "finished", f"top-1 {last.top1:.2f}, top-5 {last.top5:.2f} on {last.evaluated:,} images"
        )


def starting_model(spec: RunSpec) -> nn.Module:
    """Build the run's model on the CPU, so that its first weights are the same on every device and rank."""
    seed_everything(spec.seed, 0, 0)
    return build_model(
        spec.model,
        num_classes=len(spec.data.classes),
        img_size=spec.budget.image_size,
        drop_path_rate=spec.budget.drop_path,
    )


def seed_everything(seed: int, moment: int, rank: int) -> None:
    """Seed the global generators that a model may draw from, so that resuming needs no saved state."""
    value = int(np.random.SeedSequence([seed, moment, rank]).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)
