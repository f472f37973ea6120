"""Trains many configs on one set of real processes, since starting them is what takes the time."""

import os
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from unittest import mock

from isotron.process import tune_process

tune_process()

import torch  # noqa: E402

import isotron  # noqa: E402
from isotron.optim.optimizer import local  # noqa: E402
from isotron.parallel.launch import launch, serve  # noqa: E402
from isotron.training import step  # noqa: E402
from tests.plugins import parts  # noqa: E402, F401  It registers them.


def train_all(processes, runs):
    """runs: (overrides, the name of a fault or None) by name. Returns each run's error, or None."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        return launch([sys.executable, "-m", "tests.parallel.ranks"], processes, runs)


def with_fault(fault):
    backward, calls, patches = step.forward_backward, count(1), ExitStack()

    def faulty(state, *arguments):
        stats, model = backward(state, *arguments), state.parallel_model
        if fault == "averaged gradient":
            model.parameters["layers.1.self_attn.v_proj.weight"].grad /= 2
        elif fault == "drifting copy" and model.groups.rank == 1:
            model.shards["norm.weight"].tensor[0] += 1e-6
        elif fault == "bad steps" and next(calls) in (5, 6) and model.groups.rank == 1:
            # No other rank holds this shard, or this stage.
            local(model.parameters["layers.2.mlp.down_proj.weight"].grad).fill_(torch.nan)
        elif fault == "full disk" and next(calls) == 3 and model.groups.rank == 1:
            patches.enter_context(
                mock.patch(
                    "isotron.training.checkpointing.write_tensors", side_effect=OSError(28, "No space left")
                )
            )
        return stats

    patches.enter_context(mock.patch.object(step, "forward_backward", faulty))
    return patches


def work(runs):
    errors = dict.fromkeys(runs)
    for name, (overrides, fault) in runs.items():
        print(name)
        with with_fault(fault):
            try:
                isotron.train(isotron.load_config(None, overrides))
            except isotron.IsotronError as error:
                errors[name] = str(error)
    return errors


if __name__ == "__main__":
    serve(work)
