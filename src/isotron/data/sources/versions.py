"""Tells whether a stream's files are those that a run has been reading.

A cached source is known by its tokens. A stream's are not known in advance, so its files stand for them.
"""

import hashlib
from contextlib import nullcontext
from typing import Any

from isotron.data import cache
from isotron.data.sources.file import File
from isotron.progress import progress

HASHED_WHOLE_BYTES = 2**34
"""Local files up to this total are hashed whole, once. Larger ones are sampled."""
_QUIET_BYTES = 2**28
_SAMPLES, _SAMPLE_BYTES = 4096, 2**16


def stream_version(name: str, files: list[File]) -> dict[str, Any]:
    """Return what is known of the files' content, as JSON for the checkpoint."""
    version = {
        "place": cache.digest([file.location for file in files]),
        "tags": cache.digest([file.tag or file.identity() for file in files]),
    }
    if files[0].fetch:
        return version
    size = sum(file.size for file in files)
    whole = size <= HASHED_WHOLE_BYTES

    def content() -> str:
        with progress(f"Taking the fingerprint of {name}") if size > _QUIET_BYTES else nullcontext():
            return cache.digest([file.identity() for file in files]) if whole else _sampled(files, size)

    key = [(file.location, file.size, file.version) for file in files]
    return version | {"content": cache.remembered_by(size, ("stream", whole, key), content), "whole": whole}


def _sampled(files: list[File], size: int) -> str:
    hashed, stride, offset = hashlib.sha256(), max(1, size // _SAMPLES), 0
    for file in files:
        for start in range(-offset % stride, file.size, stride):
            hashed.update(file.read(start, start + _SAMPLE_BYTES))
        offset += file.size
    return hashed.hexdigest()[:32]


def has_changed(now: dict[str, Any], before: dict[str, Any]) -> bool | None:
    """Compare two versions of a stream. Return None if it has moved in a way that leaves that unknown."""
    if "content" in now and "content" in before:
        if now["content"] != before["content"]:
            return True
        return False if now["whole"] or now["tags"] == before["tags"] else None
    if now["tags"] == before["tags"]:
        return False
    return True if now["place"] == before["place"] else None
