"""The training loop: take a step, then log, evaluate and save whatever is due after it."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain

from isotron.config import settled
from isotron.errors import IsotronError, notice
from isotron.process import collecting_in_step
from isotron.training.guard import Diverged, check_steps
from isotron.training.meter import Meter
from isotron.training.profiling import Profiler
from isotron.training.rollback import roll_back
from isotron.training.session import Session
from isotron.training.step import Feed, feeds, train_step
from isotron.training.stopping import Interrupted


def run_steps(run: Session) -> bool:
    """Train to the last step, or until asked to stop. Returns whether the run is finished."""
    first_step = run.state.step
    data_faults: list[Exception] = []
    owed = run.owed()
    finished = False
    with suppress(Interrupted):
        while True:
            try:
                if owed:
                    run.follow_up(owed)
                _train(run, data_faults)
                finished = run.state.step == run.config.train.steps
                break
            except Diverged as failure:
                owed = None
                roll_back(run, failure)
    run.saver.wait()
    if fault := next(chain(*run.state.team.gather(data_faults)), None):
        if run.state.step == first_step:
            raise fault
        raise IsotronError(f"{fault} The run is saved at step {run.state.step:,}.") from fault
    if finished and (bad := int(run.state.optimizer.state["skipped_in_a_row"])):
        notice(
            f"The run ends after {bad:,} steps in a row that were skipped or had diverged. "
            "An earlier checkpoint may be better."
        )
    return finished


def _train(run: Session, data_faults: list[Exception]) -> None:
    state, config = run.state, run.config
    meter = Meter(state, config)
    told: dict[str, str] = {}
    with (
        closing(feeds(run.plan.loader, state, settled(config.train.steps), run.stop.requested)) as coming,
        Profiler(config, state) as profiler,
        collecting_in_step() as collect_garbage,
    ):
        for feed, save_is_overdue in _while_all_go_on(run, meter.waiting_for(coming), data_faults):
            if save_is_overdue and run.is_unsaved:
                _settle(run, meter)
                run.save()
                meter.resume()
            with profiler.around(feed.cursor.step):
                meter.add(train_step(state, feed, config))
            collect_garbage(state.step)
            run.stepped(meter.step_seconds)
            due = run.due()
            if any(due):  # Until then, the host runs ahead of the device.
                _settle(run, meter, due.log)
                _tell_stream_news(run, told)
                run.follow_up(due)
                meter.resume()
    if run.is_unsaved:  # A stop or a fault in the data ended the feeds early.
        _settle(run, meter)
        run.save()


def _settle(run: Session, meter: Meter, logs: bool = False) -> None:
    """Wait for the steps so far, and judge them. Raises Diverged if too many were bad."""
    verdicts = meter.pause()
    if logs:
        run.report("train", meter.figures())
    if good := [verdict.cursor.step for verdict in verdicts if not verdict.bad_in_a_row]:
        # A good step vouches for the weights before it. The run's last has no later one to wait for.
        run.saver.prove(good[-1] - 1 if good[-1] < settled(run.config.train.steps) else good[-1])
    check_steps(verdicts, run.config, run.report)


def _tell_stream_news(run: Session, told: dict[str, str]) -> None:
    """Each thing once, and at the last step again if its count has risen."""
    is_last = run.state.step == run.config.train.steps
    for label, sentence in run.plan.loader.news(run.state.cursor).items():
        if label not in told or (is_last and told[label] != sentence):
            notice(sentence)
            told[label] = sentence


def _while_all_go_on(
    run: Session, coming: Iterator[Feed], data_faults: list[Exception]
) -> Iterator[tuple[Feed, bool]]:
    """Each feed, and whether the clock calls for a save first. What ends one rank's feeds ends all."""
    minutes = run.config.checkpoint.every_minutes
    while True:
        try:
            feed = next(coming, None)
        except (IsotronError, OSError) as fault:
            feed = None
            data_faults.append(fault)
        run.beat()
        overdue = bool(minutes) and time.monotonic() - run.saver.saved_at > 60 * minutes
        must_end = feed is None or run.stop() or bool(run.saver.fault)
        ends, saves = run.state.team.any(must_end, overdue)
        if ends or feed is None:
            return
        yield feed, saves
