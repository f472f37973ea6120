"""Everything that a step changes, and its way into and out of a checkpoint."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from isotron import hardware
from isotron.checkpoint import Manifest, Store
from isotron.checkpoint.tensors import read_tensors, write_tensors
from isotron.config import Architecture, Config, settled
from isotron.data import Cursor
from isotron.errors import IsotronError, notice, some
from isotron.interop.reading import load_checkpoint, load_weights
from isotron.model import Decoder, initialise, parameter_roles
from isotron.model.initialise import rate_multipliers
from isotron.optim import Optimizer
from isotron.roles import Role
from isotron.training.plan import Plan


@dataclass
class State:
    model: Decoder
    optimizer: Optimizer
    cursor: Cursor
    tokens_seen: int

    @property
    def step(self) -> int:
        return self.cursor.step

    @property
    def device(self) -> torch.device:
        return self.model.head.device


def build_state(plan: Plan, config: Config, device: torch.device) -> State:
    checkpoint, precision = plan.checkpoint, settled(config.system.precision)
    model = Decoder(Architecture.of(config.model), precision).to_empty(device=device)
    if checkpoint:
        load_checkpoint(model, checkpoint)
    elif plan.start:
        load_weights(model, plan.start)
    else:
        initialise(model, config.run.seed)
    roles = parameter_roles(model)
    optimizer = Optimizer(
        dict(model.named_parameters()), roles, config.optimizer, precision, rate_multipliers(model)
    )
    if checkpoint:
        tables = [
            key
            for key, slot in optimizer.state.items()
            if slot.ndim and roles[key.rpartition(".")[0]] == Role.POSITION
        ]
        unmatched = read_tensors(checkpoint.folder / "optimizer", optimizer.state, tables)
        if fresh := sorted(unmatched & optimizer.state.keys()):
            notice(f"The checkpoint has no optimizer state for {some(fresh)}, which start from zero.")
        optimizer.state["skipped_in_a_row"].clamp_(max=config.guard.max_skipped_steps - 1)
    return State(model, optimizer, plan.cursor, checkpoint.manifest.tokens_seen if checkpoint else 0)


def save_state(state: State, plan: Plan, config: Config, val_loss: float | None, only_as_best: bool) -> None:
    weights = state.model.state_dict()
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise IsotronError(
            f"The weights are not finite at step {state.step:,}, and are not saved. Lower the learning rates."
        )

    def write(folder: Path) -> None:
        write_tensors(folder / "model", weights)
        write_tensors(folder / "optimizer", state.optimizer.state)
        if plan.corpus.tokenizer:
            plan.corpus.tokenizer.save(folder / "tokenizer")

    manifest = Manifest(
        step=state.step,
        tokens_seen=state.tokens_seen,
        config=config.model_dump(mode="json"),
        hardware=hardware.describe(state.device),
        cursor=asdict(state.cursor),
        fingerprints=plan.fingerprints,
        val_loss=val_loss,
        only_as_best=only_as_best,
    )
    store = Store(Path(config.run.dir))
    store.save(manifest, write)
    if not state.optimizer.state["skipped_in_a_row"]:  # A state in doubt never replaces a good one.
        store.prune(config.checkpoint.keep_last, config.checkpoint.keep_best)
