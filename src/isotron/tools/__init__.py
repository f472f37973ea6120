"""The commands that build on the trainer and are not a training run: plan, verify, eval and sweep."""
