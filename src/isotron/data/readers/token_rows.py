"""Reads rows of `input_ids` as one array: in place from Arrow files, and otherwise through the cache."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from isotron.config.sources import Source
from isotron.data import cache
from isotron.data.arrays import watching
from isotron.data.encoding import TokenBlock
from isotron.data.readers.arrow_records import arrow_batches, arrow_errors
from isotron.data.readers.columns import LOSS_MASKS, Selection, plain_name
from isotron.data.readers.decoding import detect_format, is_compressed
from isotron.data.readers.documents import first_selection, records
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.file import File
from isotron.data.store import stored
from isotron.data.tokens import IGNORED, TokenArray
from isotron.errors import InputError
from isotron.progress import progress

_ROWS_PER_BLOCK = 256


def open_rows(file: File, source: Source) -> tuple[list[TokenArray], dict[str, int]]:
    """Return a file's shards and tally. A row is packed text, not a document, so no ends are recorded."""
    selection = first_selection(Part(file), Reading(source))
    names = selection.names
    mappable = detect_format(file, source) == "arrow" and not is_compressed(file.read(0, 8))
    if names and mappable and not source.where:
        path = file.on_disk()
        with arrow_errors(file):
            if cache.remembered(path, f"plain {names}", partial(_are_plain, file, path, names)):
                batches = list(arrow_batches(file, pa.memory_map(str(path)))[1])
                arrays = [batch[names[0]].flatten().to_numpy() for batch in batches]
                checked, unused = watching(path), dict.fromkeys(selection.unused, sum(map(len, batches)))
                return [TokenArray(str(file), len(ids), partial(checked, ids)) for ids in arrays], unused
    reading = Reading(source)
    key = (
        "rows",
        file.identity(),
        source.model_copy(update={"fraction": 1.0}).reading(),
        *source.code_hash(),
    )
    has_mask = any(plain_name(name) in ("labels", *LOSS_MASKS) for name in names)
    shard, tally = stored(key, str(file), partial(_blocks, file, reading), reading.tally, 4, has_mask)
    return [TokenArray(shard.name, shard.count, shard.ids, None, shard.loss_mask)], tally


def _are_plain(file: File, path: Path, names: list[str]) -> bool:
    """Return whether the rows hold only integers, with no padding, null or masked label."""
    for batch in arrow_batches(file, pa.memory_map(str(path)))[1]:
        for name in names:
            if not hasattr(batch[name].type, "value_type") or batch[name].null_count:
                return False
            values = batch[name].flatten()
            if values.null_count or not pa.types.is_integer(values.type):
                return False
            expected = batch[names[0]].flatten().to_numpy() if name == "labels" else 1
            if name != names[0] and not _all_equal(values.to_numpy(), expected):
                return False
    return True


def _all_equal(values: np.ndarray, expected: Any) -> bool:
    return np.shape(expected) in ((), values.shape) and bool((values == expected).all())


def _blocks(file: File, reading: Reading, done: int) -> Iterator[TokenBlock]:
    rows = _rows(Part(file), reading)
    with progress(f"Copying the tokens of {file}"):
        for batch in islice(iter(lambda: list(islice(rows, _ROWS_PER_BLOCK)), []), done, None):
            ids, loss_mask = (np.concatenate(arrays) for arrays in zip(*batch, strict=True))
            yield TokenBlock(ids, np.empty(0, np.int64), loss_mask)


def _rows(part: Part, reading: Reading) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    selection = Selection(reading.source, part.file)
    for unit, number, values in records(part, reading, selection):
        if not values[0]:
            reading.tally["empty"] += 1
            continue
        row = dict(zip(selection.names, values, strict=True))
        try:
            ids = np.array(values[0])
            kept = np.array(row.get("attention_mask") or np.ones(len(ids))) != 0
            labels = np.array(row.get("labels") or ids)
            given = [
                mask for name, mask in row.items() if plain_name(name) in LOSS_MASKS and mask is not None
            ]
            masks = [labels != IGNORED, *(np.array(mask, float) != 0 for mask in given)]
            valid = ids.dtype.kind == "i" and all(one.shape == (len(ids),) for one in (ids, kept, *masks))
        except (ValueError, TypeError):
            valid = False
        if not valid or not 0 <= ids[kept].min(initial=0) <= ids[kept].max(initial=0) < 2**31:
            reading.broken(
                part.place(unit, number), "it is not one list of token ids, with masks of the same length"
            )
            continue
        loss_mask = np.logical_and.reduce(masks)
        if (labels != ids)[loss_mask & kept].any():
            raise InputError(
                f"{part.place(unit, number)}: labels differ from {selection.names[0]}. "
                "They must be unshifted, or left out."
            )
        reading.tally["padding"] += int((~kept).sum())
        yield ids[kept], loss_mask[kept]
