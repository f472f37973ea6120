"""Checkpoints: their manifest, their tensors, and the folder that holds them. Only `tensors` needs torch."""

from isotron.checkpoint.manifest import Checkpoint, Manifest
from isotron.checkpoint.store import Store, find_checkpoint

__all__ = ["Checkpoint", "Manifest", "Store", "find_checkpoint"]
