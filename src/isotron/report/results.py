"""Writes `results.json` in the format of NeuronX Distributed."""

import json
import math
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from isotron import atomic
from isotron.config import ResolvedConfig
from isotron.config.loading import user_path
from isotron.config.stages import at_step, shape_starts
from isotron.errors import notice, without_secrets
from isotron.report.metrics import METRICS, as_json, read_lines

_WINDOW_STEPS = 10


def write_results(config: ResolvedConfig, epochs: float = 0, only_if_missing: bool = False) -> None:
    """Merge the run's results into the file. They come from `metrics.jsonl`, so they span all restarts."""
    path = Path(config.run.dir) / user_path(config.log.results or "")
    lines = [line for line in read_lines(Path(config.run.dir, METRICS)) if line["kind"] == "train"]
    if not (config.log.results and lines) or (only_if_missing and path.exists()):
        return
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        document = (json.loads(text) if text.strip() else None) or {"results": {}}
        results = next(iter(document.values()))
        results["parameters"] = results.get("parameters", {}) | _parameters(config)
        results["metrics"] = [*results.get("metrics", []), *_metrics(lines, config, epochs)]
        atomic.write_text(path, json.dumps(json.loads(as_json(document)), indent=2) + "\n")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        notice(f"{path} is left as it is, since the results could not be added to it ({error}).")


def _parameters(config: ResolvedConfig) -> dict[str, Any]:
    config = at_step(config, 1)  # A run that was resumed in a later stage has that stage's batch.
    system, batch = config.system, config.train.batch_size
    sources = (without_secrets(source.path) for stage in config.data.timeline() for source in stage.train)
    return {
        "Model": config.model.family,
        "Model configuration": config.written.model.model_dump(mode="json", exclude_none=True),
        "World size": system.dp * system.cp * system.tp * system.pp,
        "Data parallel degree": system.dp,
        "Batch size": system.micro_batch_size,
        "Gradient accumulation microsteps": math.ceil(batch / system.dp / system.micro_batch_size),
        "Total steps": config.train.steps,
        "Seed": config.run.seed,
        "Warmup steps": config.schedule.warmup_steps,
        "Dataset": ", ".join(dict.fromkeys(sources)),
        "Optimizer": config.optimizer.name,
        "Data type": system.precision,
    }


def _sequences_until(config: ResolvedConfig, steps: list[int]) -> list[int]:
    """Return the number of sequences trained on by each of these steps. Stages may differ in batch size."""
    starts = shape_starts(config.written)
    sizes = [at_step(config, start).train.batch_size for start in starts]
    stages = list(zip(sizes, starts, [*starts[1:], steps[-1] + 1], strict=True))
    return [sum(size * max(0, min(step + 1, end) - start) for size, start, end in stages) for step in steps]


def _metrics(lines: list[dict[str, Any]], config: ResolvedConfig, epochs: float) -> list[dict[str, Any]]:
    """Return the final loss, the time and the throughput, which is a moving average over about ten steps."""
    window = math.ceil(_WINDOW_STEPS / config.log.every)
    ends = [max(0, lines[0]["step"] - config.log.every), *(line["step"] for line in lines)]
    steps = [end - start for start, end in pairwise(ends)]
    seconds = [count * line["step_seconds"] for count, line in zip(steps, lines, strict=True)]
    sequences = [end - start for start, end in pairwise(_sequences_until(config, ends))]
    spans = (slice(max(0, end - window), end) for end in range(1, len(lines) + 1))
    rates = [sum(sequences[span]) / sum(seconds[span]) for span in spans]
    values = {
        "Final loss": (lines[-1]["loss"], ""),
        "Time to train": (round(sum(seconds) / 60, 4), "minutes"),
        "Average throughput": (round(fmean(rates[window:] or rates), 4), "seq/s"),
        "Peak throughput": (max(rates), "seq/s"),
    }
    more = {"Epoch": max(0, math.ceil(epochs) - 1), "Global step": lines[-1]["step"]}
    now = datetime.now(UTC).isoformat()
    return [
        {"MetricName": name, "MeasuredValue": value, "Units": unit, "Timestamp": now, "AdditionalData": more}
        for name, (value, unit) in values.items()
    ]
