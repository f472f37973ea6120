"""What a checkpoint records about a run's data, and the comparison that tells whether it has changed."""

from typing import Any

from pydantic_core import to_jsonable_python

from isotron.config.sources import Source
from isotron.data.corpus import Corpus
from isotron.data.sources.listed import source_id
from isotron.data.sources.versions import has_changed, stream_version
from isotron.errors import notice

_SOURCES = "sources"
"""Unlike the other entries, this one is not a config key, and may differ while the data is the same."""


def data_fingerprints(corpus: Corpus) -> dict[str, Any]:
    """Return the fingerprints of the tokenizer and the datasets as JSON, by config key."""
    data = corpus.config.data

    def blend(sources: tuple[Source, ...] | None) -> list[Any]:
        return [
            [corpus.train[source_id(source)].summary.fingerprint, source.weight] for source in sources or ()
        ]

    validation = corpus.val or [opened.validation for opened in corpus.train.values() if opened.validation]
    listed = [opened.listed for opened in (*corpus.train.values(), *corpus.val)]
    streams = [
        {"key": one.key, "name": one.name, **stream_version(one.name, one.files)}
        for one in listed
        if one.kind == "stream"
    ]
    commits = {one.source.path: one.listing.commit for one in listed if one.listing.commit}
    return {
        "tokenizer.name": corpus.tokenizer and corpus.tokenizer.fingerprint,
        "data.train": blend(data.train),
        "data.stages": [
            [stage.start_step, blend(stage.train), *[to_jsonable_python(stage.shape)] * bool(stage.shape)]
            for stage in data.stages
        ],
        "data.val": False if data.val == () else [opened.summary.fingerprint for opened in validation],
        _SOURCES: {"streams": streams, "commits": commits},
    }


def changed_fingerprints(now: dict[str, Any], before: dict[str, Any]) -> dict[str, str]:
    """Describe what differs, by config key."""
    differing = (key for key in now if key != _SOURCES and now[key] != before.get(key))
    changes = dict.fromkeys(differing, "its tokens or weights differ")
    ours, theirs = now[_SOURCES], before.get(_SOURCES, {})
    # Unless a key has changed already, its streams are in the same order as before.
    for key in sorted({stream["key"] for stream in ours["streams"]} - changes.keys()):
        versions = ([one for one in side.get("streams", []) if one["key"] == key] for side in (ours, theirs))
        for stream, earlier in zip(*versions, strict=False):
            if changed := has_changed(stream, earlier):
                changes[key] = f"the files of the stream {stream['name']} have changed"
            elif changed is None:
                notice(
                    f"The stream {stream['name']} has been moved or rewritten. Its files have the same sizes "
                    "and start, and are taken to be the same, since a full check would read them all."
                )
    for path, commit in theirs.get("commits", {}).items():
        if ours["commits"].get(path, commit) != commit:
            for key in filter(lambda key: key.startswith("data."), changes):
                changes[key] += f"; to read {path} as it was, give that source revision: {commit}"
    return changes
