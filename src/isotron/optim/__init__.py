"""Muon, AdamW and SGD over groups chosen by role, with clipping, loss scaling and the schedule."""

from isotron.optim.optimizer import Optimizer
from isotron.optim.schedule import rate_factor

__all__ = ["Optimizer", "rate_factor"]
