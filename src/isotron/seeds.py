"""Independent random streams, each a pure function of the run's seed and a label."""

import hashlib
import json


def derive_seed(seed: int, *labels: str | int) -> int:
    """Return a 63-bit seed for these labels that is the same on every machine, process and Python version."""
    digest = hashlib.sha256(json.dumps([seed, *labels]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
