"""A whole run: check everything, claim the folder, train, and say how it ended."""

import shlex
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from isotron import hardware
from isotron.checkpoint import Store
from isotron.config import Config, settled
from isotron.config.loading import RUN_CONFIG, with_run_dir
from isotron.errors import InputError, notice
from isotron.infer.text import prompt_ids
from isotron.interop.reading import check_weights
from isotron.optim import rate_factor
from isotron.report.console import say, say_table
from isotron.training.folder import check_folder, claimed, describe_run
from isotron.training.loop import run_steps
from isotron.training.plan import Plan, plan_run
from isotron.training.state import State, build_state
from isotron.training.step import with_transforms
from isotron.training.summary import data_rows, repeats, training_rows
from isotron.training.system import configured, explaining_memory, with_system


@dataclass(frozen=True)
class Result:
    run_dir: Path
    step: int
    finished: bool
    """False if a signal stopped the run, which the same config then resumes."""
    val_loss: float | None


def train(config: Config) -> Result:
    """Train, or resume what is in `run.dir`."""
    named_anew = "%date" in config.run.dir or "%jobid" in config.run.dir
    given = config = with_run_dir(config)
    folder, device = Path(config.run.dir), hardware.pick_device(config.system.device)
    check_folder(folder)
    with ExitStack() as stack:
        # A new folder is made only once the input has proved good.
        if existed := folder.exists():
            stack.enter_context(claimed(folder))
        plan = plan_run(config, hardware.describe(device), check_start=check_weights)
        steps: int = settled(plan.config.train.steps)
        if plan.checkpoint and (manifest := plan.checkpoint.manifest).step >= steps:
            say(
                f"{folder} is already finished, at step {manifest.step:,}. A larger train.steps "
                "trains it further."
            )
            return Result(folder, manifest.step, True, manifest.val_loss)
        config = with_system(plan.config, device)
        _check_sampling(plan)
        if not existed:
            stack.enter_context(claimed(folder))
            if Store(folder).folders():
                raise InputError(f"run.dir: another process has trained in {folder} meanwhile. Start again.")
        stack.enter_context(configured(config))
        stack.enter_context(explaining_memory(config))
        state = build_state(plan, config, device)
        config = with_transforms(state, config)
        describe_run(config, given, plan.corpus.tokenizer)
        say_table(
            [
                ("run", f"{folder}, seed {config.run.seed}"),
                *data_rows(plan),
                *training_rows(state.model, config),
            ]
        )
        for sentence in repeats(plan):
            notice(sentence)
        if named_anew:
            say(f"To resume this run: {resume_command(folder)}")
        if plan.checkpoint:
            _say_resumed(state, config, plan.checkpoint.config)
        val_loss = run_steps(state, plan, config)
    return Result(folder, state.step, state.step == steps, val_loss)


def resume_command(folder: Path) -> str:
    return f"isotron train {shlex.quote(str(folder / RUN_CONFIG))}"


def _check_sampling(plan: Plan) -> None:
    sample, tokenizer = plan.config.sample, plan.corpus.tokenizer
    if sample.every and not tokenizer:
        notice(
            "There is no tokenizer, so there are no samples and no bits per byte. tokenizer.name "
            "can name one."
        )
    for prompt in sample.prompts if sample.every and tokenizer else ():
        try:
            prompt_ids(settled(tokenizer), prompt)
        except InputError as error:
            raise InputError(f"sample.prompts: {error}") from None


def _say_resumed(state: State, config: Config, stored: Config) -> None:
    say(f"Resuming after step {state.step:,}.")
    if config.train.steps != stored.train.steps:
        factor, last = (
            rate_factor(config.schedule, step) for step in (state.step + 1, settled(config.train.steps))
        )
        notice(
            f"The run now ends at step {config.train.steps:,}, not {stored.train.steps:,}. The schedule "
            "keeps its bounds, so the "
            f"rate goes on at {state.optimizer.rates(factor)['lr']:.3g} and ends at "
            f"{state.optimizer.rates(last)['lr']:.3g}."
        )
