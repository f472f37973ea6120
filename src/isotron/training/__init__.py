"""A training run's start-up, state and loop, which join the data, the model and the optimizer.

Start at `run`, which calls the others in this order:

1. `startup` locks the run folder, and has all ranks agree on the config and the data.
2. `prepare`, which `startup` calls, opens the data and resolves the config. It needs no torch.
3. `system` resolves the settings that depend on the hardware.
4. `state` builds the model and the optimizer, and loads their tensors.
5. `loop` takes each `step`, and has the `trainer` log, evaluate and save between them.
"""
