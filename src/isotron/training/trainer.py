"""The trainer holds a run's state, and logs, evaluates and saves whatever is due after a step."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from isotron.checkpoint.manifest import best_first, folder_name
from isotron.config import ResolvedConfig
from isotron.config.stages import shape_starts
from isotron.data.arrays import DamagedCacheError
from isotron.errors import InputError
from isotron.eval.evaluator import Evaluator
from isotron.objectives.rewards import RewardError
from isotron.report.logger import MetricsLogger
from isotron.training.checkpointing import CheckpointManager
from isotron.training.compiling import ready_for
from isotron.training.prepare import PreparedRun
from isotron.training.stability import Diverged
from isotron.training.state import TrainState
from isotron.training.stopping import Interrupted, Stop


class Due(NamedTuple):
    """The actions that are due after a step."""

    log: bool = False
    validation: bool = False
    test: bool = False
    tasks: bool = False
    samples: bool = False
    save: bool = False


@dataclass
class Trainer:
    """The parts of a running job, and the logging, evaluation and saving that happen between its steps."""

    state: TrainState
    prepared: PreparedRun
    config: ResolvedConfig
    evaluator: Evaluator
    metrics_logger: MetricsLogger
    checkpoint_manager: CheckpointManager
    stop: Stop
    beat: Callable[[], None]
    """Calling this tells the watchdog that the run is making progress."""
    shaped_for: int
    """The model, `config` and `evaluator` have the length, batch and RoPE of this step."""
    val_loss: float | None = None
    """This is the latest validation loss."""

    @property
    def is_unsaved(self) -> bool:
        """Return whether a step has been taken since the last checkpoint, or else since the start."""
        saved = self.checkpoint_manager.step
        return self.state.step > (self.prepared.cursor.step if saved < 0 else saved)

    def enter_stage(self) -> int:
        """Take on the length, batch and RoPE of the next step, and return the last step that has them."""
        starts, step = shape_starts(self.config.written), self.state.step + 1
        is_other_stage = bisect(starts, step) != bisect(starts, max(1, self.shaped_for))
        if is_other_stage and step <= self.config.train.steps:
            self.config, self.evaluator = ready_for(step, self.state, self.config), self.evaluator.at(step)
            self.shaped_for = step
            self.beat()
        ends = (self.stop.pause_after or 0, *(start - 1 for start in starts))
        return min([self.config.train.steps, *(end for end in ends if end >= step)])

    def report(self, kind: str, figures: dict[str, Any], step: int | None = None) -> None:
        self.metrics_logger.write({"kind": kind, "step": step or self.state.step, **figures})

    def after_step(self, seconds: float) -> None:
        """Update the progress line and the time limit after a step, and log a data stage that it began."""
        step = self.state.step
        self.metrics_logger.reached(step)
        self.stop.has_progressed = True
        self.stop.seconds_to_leave = seconds + 2 * self.checkpoint_manager.seconds
        blend = self.prepared.loader.blend_at(step)
        if step > 1 and blend.start_step == step:
            figures: dict[str, Any] = {"name": blend.name, "sources": [one.name for one in blend.datasets]}
            if step in shape_starts(self.config.written):
                figures |= {"sequence_length": blend.length, "batch_size": blend.batch_size}
            self.report("stage", figures)

    def due_before_training(self) -> Due | None:
        """Return a new run's initial actions, or the evaluation that a stop has interrupted, if any."""
        if not self.prepared.checkpoint:
            return self.due(at_start=True)
        return None if self.prepared.checkpoint.manifest.assessed else self.due()

    def due(self, at_start: bool = False) -> Due:
        """Return what is due after the current step, or with `at_start` before a new run's first step."""
        config, loader, step = self.config, self.evaluator.loader, self.state.step
        at_start = at_start or step == 0
        last = step == config.train.steps

        def after(every: int) -> bool:
            return not at_start and every > 0 and step % every == 0

        if at_start:
            everything = config.eval.at_start or config.eval.only
            # A branch saves at once, since the checkpoint that it came from may not last.
            save = config.checkpoint.initial or bool(self.prepared.parent)
        else:
            everything = last
            save = after(config.checkpoint.every) or after(config.checkpoint.permanent_every) or last
        # A tuning run's first validation shows what it has gained.
        is_tuning = bool(config.init_from) and not self.prepared.parent
        baseline = at_start and is_tuning and config.written.eval.at_start == "auto"
        tasks_every = config.eval.tasks_every
        return Due(
            log=after(config.log.every) or last,
            validation=bool(loader.validation) and (after(config.eval.every) or everything or baseline),
            test=bool(loader.test) and everything,
            tasks=self.evaluator.has_tasks and (after(tasks_every) or everything),
            samples=bool(self.evaluator.samples) and after(config.sample.every),
            save=save,
        )

    def evaluate_and_save(self, due: Due) -> None:
        """Evaluate, and then save if that is due or the step is one of the best."""
        try:
            loss = self._evaluate(due)
        except (Interrupted, InputError, DamagedCacheError, RewardError):
            # All ranks get these at the same point, so they can still save together.
            if self.is_unsaved or due.save:
                self.save(assessed=False)
            raise
        if due.save or self.checkpoint_manager.step == self.state.step:
            self.save(loss)
        elif self.is_unsaved and self._is_among_best(loss):
            self.save(loss, only_as_best=True)

    def save(self, val_loss: float | None = None, only_as_best: bool = False, assessed: bool = True) -> None:
        self.metrics_logger.sync()
        self.checkpoint_manager.save(val_loss, only_as_best, assessed)
        self.beat()

    def save_the_end(self) -> None:
        """Save the step at which the loop has ended. The checkpoint of a sweep's pause is `transient`."""
        step = self.state.step
        self.metrics_logger.sync()
        is_pause = step == self.stop.pause_after and step + 1 not in shape_starts(self.config.written)
        self.checkpoint_manager.save(transient=is_pause)
        self.beat()

    def pulse(self) -> None:
        """Feed the watchdog and raise Interrupted on a stop. All ranks call it between evaluation batches."""
        self.beat()
        if self.state.groups.any(self.stop())[0]:
            raise Interrupted

    def _evaluate(self, due: Due) -> float | None:
        """Run the evaluations that are due, and return the validation loss if it was measured."""
        model, groups, step = self.state.model, self.state.groups, self.state.step
        loss = None
        if due.validation:
            self.report("eval", scores := self._held_out(test=False))
            self.val_loss = loss = scores["val_loss"]
            if loss is not None and not math.isfinite(loss):
                reason = (
                    f"The validation loss is not finite at step {step:,}, which is not saved: it is {loss}."
                )
                raise Diverged(reason, self.state.cursor)
        if due.test:
            self.report("test", self._held_out(test=True))
        if due.tasks:
            answers = Path(self.config.run.dir, "answers", f"{folder_name(step)}.jsonl")
            for kind, figures in self.evaluator.tasks(model, groups, answers):
                self.report(kind, figures)
        if due.samples and self.evaluator.samples:
            for kind, figures in self.evaluator.samples(model, step, groups.alone):
                self.report(kind, figures)
        return loss

    def _held_out(self, test: bool) -> dict[str, Any]:
        state, size = self.state, self.config.system.micro_batch_size
        return self.evaluator.held_out(state.model, state.objective, state.groups, size, test)

    def _is_among_best(self, val_loss: float | None) -> bool:
        if val_loss is None or not (most := self.config.checkpoint.keep_best):
            return False
        self.checkpoint_manager.wait()
        remote_sync = self.checkpoint_manager.remote_sync
        stored = best_first(remote_sync.manifests()) if remote_sync else []
        since = max(start for start in shape_starts(self.config.written) if start <= self.state.step)
        stored = [one for one in stored if one.step >= since or since == 1]
        return self.state.groups.all(sum((one.val_loss or 0) <= val_loss for one in stored) < most)
