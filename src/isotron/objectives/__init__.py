"""An objective owns the training loss: its normaliser, its terms and its metrics."""

from isotron.objectives.base import DeviceBatch, Objective, StepStats
from isotron.objectives.lm import objective_of

__all__ = ["DeviceBatch", "Objective", "StepStats", "objective_of"]
