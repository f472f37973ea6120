"""The typed config, how it is read, and what is derived from it. Nothing here imports torch."""

from isotron.config.architecture import Architecture
from isotron.config.fields import either
from isotron.config.loading import load_config, to_yaml
from isotron.config.resolved import PortableConfig, ResolvedConfig, SizedConfig
from isotron.config.schema import Config

__all__ = [
    "Architecture",
    "Config",
    "PortableConfig",
    "ResolvedConfig",
    "SizedConfig",
    "either",
    "load_config",
    "to_yaml",
]
