"""Takes a run that has diverged back to its last good checkpoint, and past the data since then."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial

from isotron import atomic
from isotron.checkpoint import Checkpoint
from isotron.checkpoint.manifest import DamagedError, folder_name
from isotron.checkpoint.mirror import Mirror
from isotron.errors import InputError, IsotronError, notice
from isotron.training.guard import Diverged
from isotron.training.state import load_state
from isotron.training.trainer import Trainer


def roll_back(trainer: Trainer, failure: Diverged) -> None:
    """A kill at any point of this only makes the run diverge, and come here, once more."""
    state, checkpoint_manager, mirror = (
        trainer.state,
        trainer.checkpoint_manager,
        trainer.checkpoint_manager.mirror,
    )
    checkpoint_manager.wait()
    number = 1 + sum("number" in detour for detour in state.detours)
    most = trainer.config.guard.max_rollbacks
    if number > most:
        tried = f" The run has been rolled back {most} times (guard.max_rollbacks)." if most else ""
        raise IsotronError(
            f"{failure}{tried} The checkpoints from before are kept. Lower the learning rates."
        )
    with mirror.changing() if mirror else nullcontext():
        step = state.groups.all_gather(_last_good(mirror, failure.first_step) if mirror else None)[0]
        good = (
            None
            if step is None
            else Checkpoint.read(checkpoint_manager.store.folder / folder_name(step), verify=False)
        )
        if (
            not good
            and trainer.config.checkpoint.branch_from
            and not (trainer.plan.parent or trainer.plan.start)
        ):
            raise IsotronError(f"{failure} The branch has no good checkpoint to go back to.")
        load_state(state, trainer.plan, trainer.config, good)
        state.groups.all(True)  # Every rank has read the checkpoint before the main rank changes it.
        state.cursor = replace(state.cursor, sources=failure.cursor.sources)
        state.detours = [*state.detours, {"number": number, "cursor": asdict(state.cursor)}]
        trainer.metrics_logger.rewind(state.step)
        span = {"first_step": failure.first_step, "last_step": failure.cursor.step}
        trainer.report("rollback", {"number": number, "reason": str(failure), **span})
        trainer.metrics_logger.sync()
        if mirror:
            for later in mirror.store.whole():
                if later.manifest.step > state.step:
                    atomic.remove_folder(later.folder)
        checkpoint_manager.step = state.step if good else -1
        checkpoint_manager.prove(state.step)
        if good:
            checkpoint_manager.amend(cursor=asdict(state.cursor), detours=state.detours)
    if not good:
        checkpoint_manager.save()
    notice(
        f"{failure} Rollback {number} of {most} goes back to step {state.step:,}, and skips the data since "
        f"then. `isotron peek --step {failure.first_step} --before-rollback {number}` shows where it began."
    )


def _last_good(mirror: Mirror, first_bad: int) -> int | None:
    """The state just before the first bad step may be its cause, so it is the last choice."""
    try:
        mirror.look()
    except InputError as error:
        here = [found.manifest for found in mirror.store.whole()]
        if not any(not one.doubtful and one.step < first_bad for one in here):
            raise IsotronError(
                f"The run has diverged, and its good checkpoints are out of reach: {error}"
            ) from None
    sound = [one for one in reversed(mirror.manifests()) if not one.doubtful and one.step < first_bad]
    if sound and sound[0].step == first_bad - 1 > 0:
        sound = sound[1:] + sound[:1]
    for manifest in sound:
        folder = mirror.store.folder / folder_name(manifest.step)
        copies = [partial(Checkpoint.read, folder)] if folder.exists() else []
        if manifest.step in mirror.there:
            copies.append(partial(mirror.fetch, manifest))
        for read in copies:
            try:
                return read().manifest.step
            except DamagedError as fault:
                notice(str(fault))
                mirror.store.set_aside(folder)
    return None
