"""An objective owns the training loss: its normaliser, its terms and its metrics."""

from isotron import plugins
from isotron.config import SizedConfig
from isotron.objectives.base import DeviceBatch, Objective, StepStats
from isotron.objectives.distill import Distillation
from isotron.objectives.dpo import DPO
from isotron.objectives.grpo import GRPO
from isotron.objectives.lm import TokenLoss

__all__ = ["DeviceBatch", "Objective", "StepStats", "objective_of"]


def objective_of(config: SizedConfig) -> Objective:
    """Build the registered objective. A plain loss function is wrapped in `TokenLoss`."""
    part = plugins.get("objective", name := config.objective.name)
    if part in (DPO, Distillation, GRPO):
        return part(config)
    is_class = isinstance(part, type) and issubclass(part, Objective)
    return part(config.model) if is_class else TokenLoss(config.model, name, part)
