"""isotron trains language models. Its public API is what this module exports; docs/api.md describes it.

Importing it loads nothing heavy and changes no global setting.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isotron.errors import InputError, IsotronError, UnavailableError

if TYPE_CHECKING:
    from isotron.config import Config, load_config
    from isotron.config.families import Family, HuggingFace
    from isotron.eval.tasks import load_for_harness
    from isotron.infer.dialogue import Dialogue
    from isotron.infer.generation import Sampling
    from isotron.infer.loading import TrainedModel, generate, load_model
    from isotron.infer.text import Completion
    from isotron.interop.export import Exported, export
    from isotron.model.attention import Attention
    from isotron.plugins import load_plugin, register
    from isotron.tools.evaluate import evaluate
    from isotron.tools.sweep.run import Sweep, sweep
    from isotron.training.run import Result, train

__version__ = "0.1.0"
__all__ = [
    "Attention",
    "Completion",
    "Config",
    "Dialogue",
    "Exported",
    "Family",
    "HuggingFace",
    "InputError",
    "IsotronError",
    "Result",
    "Sampling",
    "Sweep",
    "TrainedModel",
    "UnavailableError",
    "evaluate",
    "export",
    "generate",
    "load_config",
    "load_for_harness",
    "load_model",
    "load_plugin",
    "register",
    "sweep",
    "train",
]

_HOMES = {
    "Attention": "model.attention",
    "Completion": "infer.text",
    "Config": "config",
    "Dialogue": "infer.dialogue",
    "Exported": "interop.export",
    "Family": "config.families",
    "HuggingFace": "config.families",
    "Result": "training.run",
    "Sampling": "infer.generation",
    "Sweep": "tools.sweep.run",
    "TrainedModel": "infer.loading",
    "evaluate": "tools.evaluate",
    "export": "interop.export",
    "generate": "infer.loading",
    "load_config": "config",
    "load_for_harness": "eval.tasks",
    "load_model": "infer.loading",
    "load_plugin": "plugins",
    "register": "plugins",
    "sweep": "tools.sweep.run",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'isotron' has no attribute {name!r}")
    return getattr(import_module(f"isotron.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
