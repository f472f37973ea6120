"""The training loop: take a step, then log, evaluate and save whatever is due after it."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain

from isotron.errors import IsotronError, UnavailableError, notice
from isotron.objectives.rewards import RewardError
from isotron.process import scheduled_gc
from isotron.training.meter import Meter, Profiler
from isotron.training.reference import prepare_reference
from isotron.training.stability import Diverged, check_steps, roll_back
from isotron.training.step import StepInput, step_inputs, train_step
from isotron.training.stopping import Interrupted
from isotron.training.trainer import Trainer


def run_steps(trainer: Trainer) -> bool:
    """Train to the last step, or until asked to stop. Returns whether the run is finished."""
    first_step = trainer.state.step
    data_faults: list[Exception] = []
    pending = trainer.due_before_training()
    finished = False
    with suppress(Interrupted):
        while True:
            try:
                prepare_reference(trainer.state, trainer.prepared, trainer.config, trainer.config.train.steps)
                if pending:
                    trainer.evaluate_and_save(pending)
                _train_each_stage(trainer, data_faults)
                finished = trainer.state.step == trainer.config.train.steps
                break
            except Diverged as failure:
                pending = None
                roll_back(trainer, failure)
            except RewardError as failure:
                if trainer.is_unsaved:
                    trainer.save()
                data_faults.append(failure)
                break
    trainer.checkpoint_manager.wait()
    if fault := next(chain(*trainer.state.groups.all_gather(data_faults)), None):
        if trainer.state.step == first_step:
            raise fault
        kind = UnavailableError if isinstance(fault, UnavailableError) else IsotronError
        raise kind(
            f"{fault} The run is saved at step {trainer.state.step:,}.".replace("\n The run", "\nThe run")
        ) from fault
    if finished and (bad := int(trainer.state.optimizer.state["skipped_in_a_row"])):
        notice(
            f"The run ends after {bad:,} steps in a row that were skipped or had diverged. "
            "An earlier checkpoint may be better."
        )
    return finished


def _train_each_stage(trainer: Trainer, data_faults: list[Exception]) -> None:
    while True:
        _train(trainer, last := trainer.enter_stage(), data_faults)
        if trainer.state.step == trainer.stop.pause_after:
            trainer.stop.request("its sweep, which copies it for a shorter run")
            return
        if trainer.state.step < last or last == trainer.config.train.steps:
            return


def _train(trainer: Trainer, last_step: int, data_faults: list[Exception]) -> None:
    """Run steps until `last_step`, a stop request or a data error, and save the step that is reached."""
    state, config = trainer.state, trainer.config
    meter = Meter(state, config)
    told: dict[str, str] = {}
    with (
        closing(step_inputs(trainer.prepared.loader, state, last_step, trainer.stop.requested)) as coming,
        Profiler(config, state) as profiler,
        scheduled_gc() as collect_garbage,
    ):
        for step_input, save_is_overdue in _while_all_continue(
            trainer, meter.waiting_for(coming), data_faults
        ):
            if save_is_overdue and trainer.is_unsaved:
                _wait_and_check(trainer, meter)
                trainer.save()
                meter.resume()
            with profiler.around(step_input.cursor.step):
                meter.add(train_step(state, step_input, config))
            collect_garbage(state.step)
            trainer.after_step(meter.step_seconds)
            due = trainer.due()
            if any(due):  # Until then, the host runs ahead of the device.
                _wait_and_check(trainer, meter, due.log)
                _tell_stream_news(trainer, told)
                trainer.evaluate_and_save(due)
                meter.resume()
    if trainer.is_unsaved:  # A stop, a fault in the data, a pause or a stage's end has ended the batches.
        _wait_and_check(trainer, meter)
        trainer.save_the_end()


def _wait_and_check(trainer: Trainer, meter: Meter, logs: bool = False) -> None:
    """Wait for the queued steps and check them. Raise Diverged if too many in a row were bad."""
    statuses = meter.pause()
    if logs:
        figures = meter.figures()
        completions = figures.pop("completions", ())
        trainer.report("train", figures)
        for completion in completions:
            trainer.report("completion", completion)
    if good := [status.cursor.step for status in statuses if not status.bad_in_a_row]:
        # A good step shows that the weights before it were sound. The final step has no later one.
        trainer.checkpoint_manager.mark_good(
            good[-1] - 1 if good[-1] < trainer.config.train.steps else good[-1]
        )
    usual_loss = trainer.state.spike_detector.state["guard_calm_loss"]
    check_steps(statuses, trainer.config, trainer.report, usual_loss)


def _tell_stream_news(trainer: Trainer, told: dict[str, str]) -> None:
    """Report each notice from the data streams once, and again at the last step if its count has risen."""
    is_last = trainer.state.step == trainer.config.train.steps
    for label, sentence in trainer.prepared.loader.stream_notices(trainer.state.cursor).items():
        if label not in told or (is_last and told[label] != sentence):
            notice(sentence)
            told[label] = sentence


def _while_all_continue(
    trainer: Trainer, coming: Iterator[StepInput], data_faults: list[Exception]
) -> Iterator[tuple[StepInput, bool]]:
    """Yield each step's input, and whether a save is overdue. When one rank must end, all do."""
    minutes = trainer.config.checkpoint.every_minutes
    while True:
        try:
            step_input = next(coming, None)
        except (IsotronError, OSError) as fault:
            step_input = None
            data_faults.append(fault)
        trainer.beat()
        overdue = bool(minutes) and time.monotonic() - trainer.checkpoint_manager.saved_at > 60 * minutes
        must_end = step_input is None or trainer.stop() or bool(trainer.checkpoint_manager.fault)
        ends, saves = trainer.state.groups.any(must_end, overdue)
        if ends or step_input is None:
            return
        yield step_input, saves
