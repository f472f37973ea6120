"""Tokens to a loss: the defaults beside a tuned AdamW, and int16 beside fp32. See docs/defaults.md.

python -m benchmarks.learning [--out DIR] [--size 5M] [--tokens 300000] [--shares 0.45] [overrides]

Every round of the search is a sweep into one folder, so a run is never repeated and a kill loses little.
"""

import argparse
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import isotron

TEXT = Path(__file__).parents[2] / "shared/data/text"
LENGTH, SEEDS = 128, [1, 2, 3]
COMMON = [
    f"data.train=[{TEXT}/wikitext2_valid.txt, {TEXT}/c4_sample.jsonl]",
    f"data.sequence_length={LENGTH}",
]
COMMON += ["eval.every=0", "sample.every=0", "checkpoint.every=0"]
# The share of the steps after the warm-up that stay at the peak, the decay, and its floor.
DECAYS = {
    "cosine": (0.0, "cosine", 0.1),
    "flat, then linear": (0.4, "linear", 0.0),
    "linear": (0.0, "linear", 0.0),
}
# Each of these takes one default back to the value that other trainers use.
ABLATIONS = {
    "optimizer.muon_lr": 0.02,
    "optimizer.betas": [0.9, 0.95],
    "optimizer.muon_momentum": 0.95,
    "optimizer.muon_iterations": 5,
    "schedule.decay": "cosine",
}
LEAST_STEP = 0.005  # A smaller improvement is well inside the seeds' spread, and does not move the search.


class Peer(NamedTuple):
    """AdamW's settings, and where the search starts."""

    lr: float = 0.001
    batch: int = 4
    warmup: float = 0.4
    weight_decay: float = 0.1
    decay: str = "flat, then linear"
    beta2: float = 0.99
    beta1: float = 0.9

    def settings(self, tokens: int) -> dict[str, Any]:
        steps = -(-tokens // (self.batch * LENGTH))
        warmup, (flat, decay, floor) = round(self.warmup * steps), DECAYS[self.decay]
        return {
            "optimizer.lr": self.lr,
            "train.batch_size": self.batch,
            "schedule.warmup_steps": warmup,
            "optimizer.weight_decay": self.weight_decay,
            "schedule.plateau_steps": round(flat * (steps - warmup)),
            "schedule.decay": decay,
            "schedule.min_lr_ratio": floor,
            "optimizer.betas": [self.beta1, self.beta2],
        }


LADDERS: dict[str, Sequence[Any]] = {
    "lr": [float(f"{0.001 * 1.6**power:.2g}") for power in range(-8, 9)],
    "batch": [2**power for power in range(9)],
    "warmup": [0.0, 0.02, 0.07, 0.2, 0.4, 0.6],
    "weight_decay": [0.0, 0.1, 0.5, 2.0],
    "decay": list(DECAYS),
    "beta2": [0.9, 0.95, 0.99, 0.999, 0.9999],
    "beta1": [0.3, 0.5, 0.65, 0.75, 0.9, 0.95],
}


def swept(given: list[str], grid: dict[str, Any], out: Path):
    """A run that was stopped has no loss, and the search must not take it for one that diverged."""
    result = isotron.sweep(None, given, grid=grid, out=out)
    if not result.finished:
        raise SystemExit(f"The sweep in {out} did not finish. With --out, the same command continues it.")
    return result


def losses(
    peers: list[Peer], seeds: list[int], given: list[str], tokens: int, out: Path
) -> dict[Peer, float]:
    """Return each peer's loss with the first seed, after training those that the folder lacks."""
    rows = [peer.settings(tokens) for peer in peers]
    grid = {",".join(rows[0]): [list(row.values()) for row in rows], "run.seed": seeds}
    fixed = [*given, "optimizer.name=adamw", f"train.tokens={tokens}"]
    results = swept(fixed, grid, out).rows

    def loss(row: dict[str, Any]) -> float:
        wanted = row | {"optimizer.betas": str(row["optimizer.betas"]), "run.seed": seeds[0]}
        return next(one["val_loss"] for one in results if wanted.items() <= one.items()) or math.inf

    return dict(zip(peers, map(loss, rows), strict=True))


def tuned(given: list[str], tokens: int, out: Path) -> Peer:
    """Go along each setting until a step either way gains nothing, and then along the learning rate again."""
    peer = Peer()
    for key in (*LADDERS, "lr"):
        while True:
            at = LADDERS[key].index(getattr(peer, key))
            near = [peer._replace(**{key: value}) for value in LADDERS[key][max(0, at - 1) : at + 2]]
            found = losses(near, SEEDS[:1], given, tokens, out)
            if found[best := min(found, key=found.__getitem__)] > found[peer] - LEAST_STEP:
                break
            peer = best
    return peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="5M", help="model.size, for both sides")
    parser.add_argument("--tokens", type=int, default=300_000, help="AdamW's")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.45, 0.5], help="of those, for the defaults"
    )
    parser.add_argument("--out", type=Path, help="keeps the sweeps, which the same command continues")
    parser.add_argument("overrides", nargs="*", help="for both sides")
    arguments = parser.parse_args()
    given, tokens = [*COMMON, f"model.size={arguments.size}", *arguments.overrides], arguments.tokens
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        lengths = [round(share * tokens) for share in arguments.shares]
        swept(given, {"train.tokens": lengths, "run.seed": SEEDS}, out / "defaults")
        grid = {"train.tokens": lengths[:1], "system.precision": ["fp32"], "run.seed": SEEDS}
        swept(given, grid, out / "defaults")
        for key, value in ABLATIONS.items():
            swept(given, {"train.tokens": lengths[:1], key: [value], "run.seed": SEEDS[:2]}, out / "defaults")
        best = tuned(given, tokens, out / "adamw")
        losses([best], SEEDS, given, tokens, out / "adamw")
        print(f"\nThe best AdamW is {best}.")


if __name__ == "__main__":
    main()
