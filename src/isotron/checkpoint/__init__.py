"""Checkpoints: the manifest, the tensors, the local store and the remote copy. Only `tensors` needs torch."""

from isotron.checkpoint.manifest import Checkpoint, Manifest
from isotron.checkpoint.store import Store, find_checkpoint

__all__ = ["Checkpoint", "Manifest", "Store", "find_checkpoint"]
