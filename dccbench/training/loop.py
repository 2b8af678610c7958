"""The one loop that trains every model."""

import signal
import time
from contextlib import closing
from dataclasses import dataclass

from dccbench.data.batches import HeldOutBatches, TrainingBatches
from dccbench.data.fingerprint import BatchFingerprint
from dccbench.records.correct import Correct
from dccbench.records.formats import Result
from dccbench.runtime.ranks import Ranks
from dccbench.runtime.signals import StopSignals
from dccbench.runtime.state import seed_everything
from dccbench.training import checkpoints
from dccbench.training.behaviour import keep_outputs
from dccbench.training.evaluation import Score, evaluate
from dccbench.training.history import GPU_STEPS_PER_READING, History
from dccbench.training.launches import Launches
from dccbench.training.monitor import Monitor
from dccbench.training.optimiser import learning_rate
from dccbench.training.step import Stepper
from dccbench.training.task import Outcome, RunFailedError, Task


@dataclass
class Training:
    """One launch of one run. setup.py builds it."""

    task: Task
    ranks: Ranks
    batches: TrainingBatches
    held_out: HeldOutBatches
    stepper: Stepper
    fingerprint: BatchFingerprint
    history: History
    monitor: Monitor
    launches: Launches

    @property
    def parts(self) -> dict[str, checkpoints.Part]:
        """Whatever a checkpoint holds. Each part saves and restores itself."""
        return {
            "model": self.stepper.model,
            "optimiser": self.stepper.optimiser,
            "average": self.stepper.average,
            "scaler": self.stepper.scaler,
            "stepper": self.stepper,
            "fingerprint": self.fingerprint,
            "history": self.history,
            "monitor": self.monitor,
            "launches": self.launches,
        }

    def run(self, stop: StopSignals) -> Outcome:
        spec, ranks, history = self.task.spec, self.ranks, self.history
        steps_per_reading = GPU_STEPS_PER_READING if ranks.device.type == "cuda" else 1
        save_every_s = 60 * self.task.options.checkpoint_minutes
        first_step = saved_step = history.step
        saved_at = time.monotonic()
        with closing(
            self.batches.at_steps(range(first_step, spec.steps), self.fingerprint.positions)
        ) as batches:
            for batch in batches:
                self.monitor.got_batch(self.batches.waited_s)
                seed_everything(spec.seed, 1 + history.step, ranks.rank)
                lr = learning_rate(spec.budget, history.step, spec.warmup_steps, spec.steps)
                self.fingerprint.add_draws(batch.draws)
                history.add(self.stepper(batch.inputs, batch.targets, lr))

                stopped_by, save_due = ranks.largest(
                    [stop.received, time.monotonic() - saved_at >= save_every_s]
                )
                saves = (stopped_by or save_due) and not history.is_last
                is_routine = history.step == first_step + 1 or history.step % steps_per_reading == 0
                if is_routine or saves or history.point_is_due or history.ends_epoch:
                    self.monitor.trained(history.step, history.read_loss())
                if history.point_is_due:
                    score = self._evaluate() if history.evaluation_is_due else None
                    history.add_point(lr, self.monitor.recent_speed(), score)
                    self.monitor.log_point(history)
                if saves:
                    saved_step = history.step if self._save() else saved_step
                    saved_at = time.monotonic()
                    if stopped_by:
                        return self._stop(stopped_by, saved_step, first_step)
        assert score, "the last step is always evaluated"
        return self._finish(score)

    def _evaluate(self) -> Score:
        stepper = self.stepper
        micro_batch = -self.ranks.largest([-stepper.micro_batch])[0]  # the smallest: ranks must cut alike
        with stepper.average.in_the_model():
            return evaluate(
                stepper.model,
                self.held_out,
                stepper.precision,
                self.ranks,
                micro_batch,
                make_room=stepper.release_graph,
            )

    def _save(self) -> bool:
        # On every rank, since the fingerprint adds up their checksums.
        states = {name: part.state_dict() for name, part in self.parts.items()}
        saved = self.ranks.is_first and checkpoints.save_checkpoint(
            self.task.folder, self.history.step, self.stepper.precision, states
        )
        self.monitor.publish()
        return self.ranks.from_first(saved)

    def _stop(self, number: int, saved_step: int, first_step: int) -> Outcome:
        if number == signal.SIGUSR2 and saved_step == first_step:
            # Requeued, it would train and lose the same steps for ever.
            raise RunFailedError("reached the time limit without saving a checkpoint. Free some disk space")
        name, saved = signal.Signals(number).name, saved_step == self.history.step
        self.monitor.publish(now_too=True, stopped_by=name if saved else None)
        kept = f"and saved at step {saved_step}" if saved else "without saving. Free some disk space"
        return Outcome("stopped", f"stopped by {name} {kept}", number)

    def _finish(self, score: Score) -> Outcome:
        spec, folder, model = self.task.spec, self.task.folder, self.stepper.model
        pixel_checksum = self.fingerprint.pixel_checksum()
        if self.ranks.is_first:
            with self.stepper.average.in_the_model():
                weights_sha256 = checkpoints.save_weights(folder, model)
            keep_outputs(folder, spec)
            Correct.of(score.correct).write(folder)
            self.monitor.finish(self.history)
            Result(
                suite=spec.suite,
                model=spec.model.name,
                seed=spec.seed,
                steps=spec.steps,
                **self.history.epochs[-1].model_dump(include={"top1", "top5", "evaluated", "train_loss"}),
                **self.task.cost.model_dump(),
                own_regularisation=self.task.own_regularisation,
                precision=self.stepper.precision,
                skipped_steps=self.history.skipped_steps,
                batch_norm=any(name.endswith("running_mean") for name, _ in model.named_buffers()),
                batch_fingerprint=self.fingerprint.draws,
                pixel_checksum=f"{pixel_checksum % 2**64:016x}",
                weights_sha256=weights_sha256,
                images_per_second=self.monitor.images_per_second,
                wall_time_s=self.monitor.wall_time_s,
                launches=self.launches.all,
                spec=spec,
            ).write(folder)
            checkpoints.remove_checkpoints(folder)
        return Outcome(
            "finished", f"top-1 {score.top1:.2f}, top-5 {score.top5:.2f} on {score.evaluated:,} images"
        )
