"""A training run's start-up, state and loop, which join the data, the model and the optimizer."""
