"""Muon, AdamW, SGD and plugins' optimizers, over groups that are chosen by role."""

from isotron import plugins
from isotron.config.resolved import OptimizerSettings
from isotron.optim.muon import Muon
from isotron.optim.optimizer import Optimizer, OptimizerParams
from isotron.optim.stock import StockOptimizer

__all__ = ["Muon", "Optimizer", "OptimizerParams", "StockOptimizer", "build_optimizer"]


def build_optimizer(params: OptimizerParams, settings: OptimizerSettings) -> Optimizer:
    is_stock = plugins.is_plugin("optimizer", settings.name)
    return (StockOptimizer if is_stock else plugins.get("optimizer", settings.name))(params, settings)
