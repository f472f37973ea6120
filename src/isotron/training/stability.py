"""Checks finished steps for spikes and divergence, and rolls a diverged run back to a good checkpoint."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from isotron import atomic
from isotron.checkpoint import Checkpoint
from isotron.checkpoint.manifest import DamagedError, count_rollbacks, folder_name
from isotron.checkpoint.sync import RemoteSync
from isotron.config import ResolvedConfig
from isotron.config.resume import allowing
from isotron.data import Cursor
from isotron.errors import DivergedError, IsotronError, UnavailableError, notice, some
from isotron.training.meter import StepStatus
from isotron.training.state import load_state

if TYPE_CHECKING:
    from isotron.training.trainer import Trainer


class Diverged(Exception):
    """The run has diverged. All ranks raise this together, and `cursor` lies after the data to blame."""

    def __init__(self, reason: str, cursor: Cursor, first_step: int | None = None) -> None:
        super().__init__(reason)
        self.cursor, self.first_step = cursor, first_step or cursor.step


def check_steps(
    statuses: list[StepStatus], config: ResolvedConfig, report: Callable[..., None], usual_loss: Tensor
) -> None:
    """Report skipped and diverged steps. Raise Diverged once too many in a row have been bad.

    `usual_loss` is the moving mean of the steps that did not diverge. It is read only if one did.
    """
    limit = config.guard.max_skipped_steps
    fatal = next((one for one in statuses if one.bad_in_a_row >= limit), None)
    if fatal:
        statuses = [one for one in statuses if one.cursor.step <= fatal.cursor.step]
    diverged = [one for one in statuses if one.bad_in_a_row and not one.skipped and one.loss]
    _report_diverged(diverged, config, report, usual_loss)
    _report_skipped([one for one in statuses if one.skipped], config, report)
    if fatal:
        fates = {"spike": "were spikes", None: "had a loss that diverged"}
        fate = fates.get(fatal.skipped, "had no finite gradient")
        step = fatal.cursor.step
        reason = f"The last {limit} steps, up to step {step:,}, {fate} (guard.max_skipped_steps)."
        reason += f" The last had a loss of {fatal.loss:.3g} and a gradient norm of {fatal.grad_norm:.3g}"
        reason += f", where the loss had been about {float(usual_loss):.3g}." if usual_loss else "."
        raise Diverged(reason, fatal.cursor, first_step=step - limit + 1)


def _report_diverged(
    diverged: list[StepStatus], config: ResolvedConfig, report: Callable[..., None], usual_loss: Tensor
) -> None:
    for one in diverged:
        report("diverged", {"loss": one.loss}, one.cursor.step)
    if jumps := [one for one in diverged if one.bad_in_a_row == 1]:
        steps = some(one.cursor.step for one in jumps)
        notice(
            f"The loss has jumped by more than guard.divergence_loss: step {steps}. "
            f"It was {jumps[0].loss:.3g}, its moving mean is {float(usual_loss):.3g}, "
            f"and the limit is {config.guard.divergence_loss:g} above that."
        )


def _report_skipped(skipped: list[StepStatus], config: ResolvedConfig, report: Callable[..., None]) -> None:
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


def roll_back(trainer: "Trainer", failure: Diverged) -> None:
    """Load the last good checkpoint, and skip the data up to the divergence.

    A kill at any point is safe: the resumed run at worst diverges and rolls back again.
    """
    state, config, checkpoint_manager = trainer.state, trainer.config, trainer.checkpoint_manager
    prepared, remote_sync = trainer.prepared, checkpoint_manager.remote_sync
    checkpoint_manager.wait()
    number = 1 + count_rollbacks(state.detours)
    most = config.guard.max_rollbacks
    if number > most:
        tried = f" The run has been rolled back {most} times (guard.max_rollbacks)." if most else ""
        rates = state.optimizer.learning_rates(config.schedule.lr_factor(failure.first_step))
        named = " and ".join(f"{key} {rate:.3g}" for key, rate in rates.items() if rate is not None)
        raise DivergedError(
            f"{failure}{tried}",
            f"The checkpoints from before are kept. Lower the learning rates, which were {named}: "
            f"resume with optimizer.lr_scale={config.written.optimizer.lr_scale / 4:g} "
            + allowing(config.written, ["optimizer.lr_scale"]),
        )
    with remote_sync.changing() if remote_sync else nullcontext():
        chosen = _last_good(remote_sync, failure.first_step) if remote_sync else None  # Rank 0 chooses.
        good = None
        if (step := state.groups.all_gather(chosen)[0]) is not None:
            good = Checkpoint.read(checkpoint_manager.store.folder / folder_name(step), verify=False)
        if not good and config.checkpoint.branch_from and not (prepared.parent or prepared.start):
            raise DivergedError(f"{failure} The branch has no good checkpoint to go back to.")
        load_state(state, prepared, config, good)
        state.groups.all(True)  # Every rank has read the checkpoint before the main rank changes it.
        state.cursor = replace(state.cursor, sources=failure.cursor.sources)
        state.detours = [*state.detours, {"number": number, "cursor": asdict(state.cursor)}]
        trainer.metrics_logger.rewind(state.step)
        span = {"first_step": failure.first_step, "last_step": failure.cursor.step}
        trainer.report("rollback", {"number": number, "reason": str(failure), **span})
        trainer.metrics_logger.sync()
        if remote_sync:
            for later in remote_sync.store.whole():
                if later.manifest.step > state.step:
                    atomic.remove_folder(later.folder)
        checkpoint_manager.step = state.step if good else -1
        checkpoint_manager.mark_good(state.step)
        if good:
            checkpoint_manager.amend(cursor=asdict(state.cursor), detours=state.detours)
    if not good:
        checkpoint_manager.save()
    notice(
        f"{failure} Rollback {number} of {most} goes back to step {state.step:,}, and skips the data since "
        f"then. `isotron peek --step {failure.first_step} --before-rollback {number}` shows where it began."
    )


def _last_good(remote_sync: RemoteSync, first_bad: int) -> int | None:
    """Return the step of the newest good checkpoint that can be read, or None.

    The state just before the first bad step may have caused it, so that one is the last choice.
    """
    here = [found.manifest for found in remote_sync.store.whole() if not found.manifest.transient]
    has_one_here = any(not one.doubtful and one.step < first_bad for one in here)
    try:
        remote_sync.refresh(can_do_without=has_one_here)
    except IsotronError as error:
        if not has_one_here:
            kind = UnavailableError if isinstance(error, UnavailableError) else IsotronError
            raise kind(f"The run has diverged, and its good checkpoints are out of reach: {error}") from None
    sound = [one for one in reversed(remote_sync.manifests()) if not one.doubtful and one.step < first_bad]
    sound = [one for one in sound if not one.transient]
    if sound and sound[0].step == first_bad - 1 > 0:
        sound = sound[1:] + sound[:1]
    for manifest in sound:
        folder = remote_sync.store.folder / folder_name(manifest.step)
        copies = [partial(Checkpoint.read, folder)] if folder.exists() else []
        if manifest.step in remote_sync.on_remote:
            copies.append(partial(remote_sync.fetch, manifest))
        for read in copies:
            try:
                return read().manifest.step
            except DamagedError as fault:
                notice(str(fault))
                remote_sync.store.set_aside(folder)
    return None
