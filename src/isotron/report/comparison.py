"""Formats the metrics of a tuned model beside those of its base, as a table."""

from typing import Any

_LOSSES = {
    "val_loss": "validation loss",
    "test_loss": "test loss",
    **{
        f"{prefix}_{key}": f"{split} {key.replace('_', ' ')}"
        for prefix, split in (("val", "validation"), ("test", "test"))
        for key in ("reward", "completion_length", "reward_accuracy", "reward_margin", "kl", "cross_entropy")
    },
    "train_loss": "training loss",
    "general_loss": "general text loss",
}


def beside_base(figures: dict[str, Any]) -> str:
    """Format the result of `evaluate`, which must have a `base`."""
    tuned, base = _rows(figures), _rows(figures["base"])
    width = max(map(len, tuned), default=0)
    lines = [
        f"Beside its base, {figures['base']['name']}:",
        f"{'':{width}}{'base':>10}{'tuned':>10}{'change':>10}",
    ]
    lines += [
        f"{name:{width}}{base[name]:10.4f}{value:10.4f}{value - base[name]:+10.4f}"
        for name, value in tuned.items()
        if name in base
    ]
    if "forgetting" in figures:
        lines.append(
            f"Forgetting: the loss on {figures['general_tokens']:,} tokens of general text "
            f"has changed by {figures['forgetting']:+.4f}."
        )
    if "answers" in figures:
        lines.append(f"The base's answers are saved in {figures['base']['answers']['file']}.")
    return "\n".join(lines)


def _rows(figures: dict[str, Any]) -> dict[str, float]:
    rows = {label: figures[key] for key, label in _LOSSES.items() if figures.get(key) is not None}
    for split in ("validation", "test"):
        if f"{split} reward" in rows:  # The loss is only its negative.
            del rows[f"{split} loss"]
    for name, scores in [("answers", figures.get("answers", {})), *figures.get("tasks", {}).items()]:
        rows |= {
            f"{name} {key}": value
            for key, value in scores.items()
            if isinstance(value, float) and "_stderr" not in key and key != "items"
        }
    return rows
