"""Tokens to a loss: the defaults beside an AdamW run that is tuned for each corpus. See docs/defaults.md.

python -m benchmarks.learning [--corpus NAME=SOURCE ...] [--size 400k] [--tokens 500000] [--record FILE]
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import isotron
from isotron.process import tune_process

STORIES = Path(__file__).parents[2] / "shared/data/text/tinystories_2MiB.txt"
CORPORA = [f"TinyStories={STORIES}", "stdlib=python-stdlib"]
LENGTH = 128
QUIET = ["eval.every=0", "eval.sequences=all", "sample.every=0", "checkpoint.every=0", "log.level=error"]
# The share of the steps after the warm-up that stay at the peak, the decay, and its floor.
DECAYS = {
    "flat, then linear": (0.4, "linear", 0.0),
    "linear": (0.0, "linear", 0.0),
    "cosine": (0.0, "cosine", 0.1),
}
LEAST_GAIN = 0.005  # A smaller one does not move the search. It is well inside the seeds' spread.


class Peer(NamedTuple):
    """AdamW's settings, and where the search starts."""

    rate: float = 0.003
    batch: int = 4
    warmup: float = 0.2
    decay: str = "flat, then linear"
    beta2: float = 0.99
    beta1: float = 0.9

    def overrides(self, tokens: int) -> list[str]:
        steps = -(-tokens // (self.batch * LENGTH))
        warmup, (flat, decay, floor) = round(self.warmup * steps), DECAYS[self.decay]
        return [
            *(
                "optimizer.name=adamw",
                f"optimizer.lr={self.rate}",
                f"optimizer.betas=[{self.beta1}, {self.beta2}]",
            ),
            *(f"train.batch_size={self.batch}", f"train.steps={steps}", f"schedule.warmup_steps={warmup}"),
            f"schedule.plateau_steps={round(flat * (steps - warmup))}",
            *(f"schedule.decay={decay}", f"schedule.min_lr_ratio={floor}"),
        ]


LADDERS: dict[str, Sequence[Any]] = {
    "rate": [float(f"{0.003 * 1.6**power:.2g}") for power in range(-8, 9)],
    "batch": [2**power for power in range(9)],
    "warmup": [0.0, 0.02, 0.07, 0.2, 0.4, 0.6],
    "decay": ["cosine", "flat, then linear", "linear"],
    "beta2": [0.9, 0.95, 0.99, 0.999],
    "beta1": [0.5, 0.8, 0.9, 0.95, 0.98],
}


def neighbours(peer: Peer, key: str) -> Iterator[Peer]:
    ladder = LADDERS[key]
    at = ladder.index(getattr(peer, key))
    return (peer._replace(**{key: ladder[index]}) for index in (at + 1, at - 1) if 0 <= index < len(ladder))


def descend(peer: Peer, keys: Sequence[str], loss: Callable[[Peer], float]) -> Peer:
    """Along each key in turn, until a step either way gains nothing."""
    for key in keys:
        while better := next(
            (one for one in neighbours(peer, key) if loss(one) < loss(peer) - LEAST_GAIN), None
        ):
            peer = better
    return peer


def tuned(start: Peer, loss: Callable[[Peer], float]) -> Peer:
    """The rate and the batch are searched again until the best has a worse neighbour on each side."""
    peer = descend(start, list(LADDERS), loss)
    while (better := descend(peer, ["rate", "batch"], loss)) != peer:
        peer = better
    return peer


class Runs:
    """Trains each config once. The record lets a benchmark that was stopped go on."""

    def __init__(self, record: Path | None) -> None:
        self.record = record
        self.losses: dict[str, float] = json.loads(record.read_text()) if record and record.exists() else {}

    def loss(self, overrides: list[str]) -> float:
        if (key := " ".join(overrides)) not in self.losses:
            with tempfile.TemporaryDirectory() as folder:
                config = isotron.load_config(None, [*overrides, *QUIET, f"run.dir={folder}"])
                try:
                    self.losses[key] = isotron.train(config).val_loss
                except isotron.InputError:
                    raise
                except isotron.IsotronError:  # It has diverged.
                    self.losses[key] = float("inf")
            if self.record:
                self.record.write_text(json.dumps(self.losses, indent=1))
        return self.losses[key]


def compare(name: str, source: str, runs: Runs, arguments: argparse.Namespace, start: Peer) -> Peer:
    """Returns the best AdamW, from which the search on the next corpus starts."""
    common = [f"data.train={source}", f"model.size={arguments.size}", f"data.sequence_length={LENGTH}"]
    common += arguments.overrides
    tried: dict[Peer, float] = {}
    print(f"\n{name}\n\n| {' | '.join(Peer._fields)} | loss |\n{'|---' * (len(Peer._fields) + 1)}|")

    def first_seed(peer: Peer) -> float:
        if peer not in tried:
            tried[peer] = runs.loss([*common, *peer.overrides(arguments.tokens), "run.seed=1"])
            print(f"| {' | '.join(map(str, peer))} | {tried[peer]:.3f} |", flush=True)
        return tried[peer]

    def mean(label: str, overrides: list[str]) -> float:
        losses = [runs.loss([*common, *overrides, f"run.seed={seed + 1}"]) for seed in range(arguments.seeds)]
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(f"| {label} | {statistics.mean(losses):.3f} | {each} |", flush=True)
        return statistics.mean(losses)

    tuned(start, first_seed)
    best = min(tried, key=tried.__getitem__)
    print(f"\nThe best is {best}.\n\n| Run | Mean loss | By seed |\n|---|---|---|")
    target = mean(f"AdamW, {arguments.tokens:,} tokens", best.overrides(arguments.tokens))
    reached = [
        share
        for share in arguments.shares
        if mean(f"defaults, {share:.0%} of them", [f"train.tokens={round(share * arguments.tokens)}"])
        <= target
    ]
    verdict = f"with {min(reached):.0%} of its tokens" if reached else "with none of these shares"
    print(f"\nOn {name}, the defaults reach AdamW's loss {verdict}.", flush=True)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", action="append", metavar="NAME=SOURCE")
    parser.add_argument("--size", default="400k", help="model.size, for both sides")
    parser.add_argument("--tokens", type=int, default=500_000, help="AdamW's")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.65, 0.6], help="of those, for the defaults"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--record", type=Path, help="keeps each run's loss, and is read again")
    parser.add_argument("overrides", nargs="*", help="for both sides, such as system.threads=1")
    arguments = parser.parse_args()
    tune_process()
    runs, best = Runs(arguments.record), Peer()
    for corpus in arguments.corpus or CORPORA:
        best = compare(*corpus.split("=", 1), runs, arguments, best)


if __name__ == "__main__":
    main()
