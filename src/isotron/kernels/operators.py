"""Custom operators. The compiler takes one as a single call, so its work may depend on the data."""

from typing import Any

import torch


def register(name: str, function: Any, shapes: Any) -> None:
    """`shapes` takes the same arguments, and returns empty results."""
    # torch.library.custom_op would import the compiler, a second's work, also in runs that never compile.
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, shapes)
