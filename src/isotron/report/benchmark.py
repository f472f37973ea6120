"""Writes nanotron's benchmark CSV, which has a row for each measurement of training or generation."""

import csv
import os
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock

from isotron import atomic
from isotron.config import Architecture
from isotron.errors import InputError, notice, some
from isotron.report.console import say, say_table
from isotron.report.sweep_folder import as_cell


def forward_flops(arch: Architecture, length: int) -> int:
    """Return one token's forward FLOPs by nanotron's formula, which counts causal attention twice."""
    width, heads, size = arch.hidden_size, arch.num_attention_heads, arch.query_size
    inner = arch.num_experts_per_tok * arch.moe_intermediate_size or arch.intermediate_size
    kv_heads = arch.num_key_value_heads or heads
    attention = 2 * width * (heads + 2 * kv_heads) * size + 4 * heads * size * length
    layer = attention + 2 * heads * size * width + (6 if arch.gated_mlp else 4) * width * inner
    return arch.num_hidden_layers * layer + 2 * width * arch.vocab_size


def check_csv(path: Path) -> list[str] | None:
    """Return the CSV file's header, or None if it has none yet. A file of another kind is refused."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header = next(csv.reader(file), None)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{path} cannot take a benchmark's row: {error}.") from None
    if header and "tok/s/gpu" not in header:
        raise InputError(f"{path} is not a benchmark's CSV file, since it has no column tok/s/gpu.")
    return header


def append_row(path: Path, row: dict[str, Any]) -> None:
    """Append a row and print it. An existing file keeps its columns, so both of nanotron's layouts work."""
    row = {"job_id": os.environ.get("SLURM_JOB_ID", "N/A")} | row
    cells = {name: _cell(value) for name, value in row.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"), atomic.naming(path):
        header = check_csv(path)
        ended = not path.exists() or path.read_bytes()[-1:] in b"\n"
        with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write("" if ended else "\r\n")
            writer = csv.DictWriter(file, header or list(cells), restval="0", extrasaction="ignore")
            if not header:
                writer.writeheader()
            writer.writerow(cells)
    if lost := [name for name in cells if header and name not in header]:
        notice(f"{path} has no column for {some(lost)}.")
    say_table(list(cells.items()), stream=sys.stderr)
    say(f"The row is added to {path}", stream=sys.stderr)


def _cell(value: Any) -> str:
    return (
        f"{value:.2f}"
        if isinstance(value, float)
        else str(as_cell(value) if isinstance(value, str) else value)
    )
