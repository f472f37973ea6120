"""Reads what the device has decided about each step, once the loop waits for it anyway."""

from collections.abc import Callable

from isotron.config import Config
from isotron.data import Cursor
from isotron.errors import notice, some
from isotron.training.step import StepStatus


class Diverged(Exception):
    """All ranks raise it together. `cursor` lies after the data that is to blame."""

    def __init__(self, reason: str, cursor: Cursor, first_step: int | None = None) -> None:
        super().__init__(reason)
        self.cursor, self.first_step = cursor, first_step or cursor.step


def check_steps(statuses: list[StepStatus], config: Config, report: Callable[..., None]) -> None:
    """Report the bad steps. Raises Diverged at the one at which too many in a row have been bad."""
    limit = config.guard.max_skipped_steps
    fatal = next((one for one in statuses if one.bad_in_a_row >= limit), None)
    if fatal:
        statuses = [one for one in statuses if one.cursor.step <= fatal.cursor.step]
    _report_diverged([one for one in statuses if one.bad_in_a_row and not one.skipped and one.loss], report)
    _report_skipped([one for one in statuses if one.skipped], config, report)
    if fatal:
        fates = {"spike": "were spikes", None: f"had a loss that diverged, to {fatal.loss:.3g}"}
        fate = fates.get(fatal.skipped, "had no finite gradient")
        step = fatal.cursor.step
        reason = f"The last {limit} steps, up to step {step:,}, {fate} (guard.max_skipped_steps)."
        raise Diverged(reason, fatal.cursor, first_step=step - limit + 1)


def _report_diverged(diverged: list[StepStatus], report: Callable[..., None]) -> None:
    for one in diverged:
        report("diverged", {"loss": one.loss}, one.cursor.step)
    if steps := [one.cursor.step for one in diverged if one.bad_in_a_row == 1]:
        notice(f"The loss has jumped by more than guard.divergence_loss: step {some(steps)}.")


def _report_skipped(skipped: list[StepStatus], config: Config, report: Callable[..., None]) -> None:
    for one in skipped:
        details = {"loss": one.loss, "grad_norm": one.grad_norm} if one.skipped == "spike" else {}
        report("skipped", {"reason": one.skipped, **details}, one.cursor.step)
    if steps := [one.cursor.step for one in skipped if one.skipped != "spike"]:
        message = f"Skipped for a gradient that is not finite: step {some(steps)}."
        if config.system.precision == "fp16":
            message += " In fp16 a few such steps are how the loss scale is found."
        notice(message)
    if steps := [one.cursor.step for one in skipped if one.skipped == "spike"]:
        notice(f"Skipped as a spike: step {some(steps)}. `isotron peek --step N` shows a step's text.")
