import os
import pickle
import struct
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer
from pyarrow import parquet

from isotron import InputError
from isotron.data import tokens
from tests.support import all_ids, batches, byte_ids, documents, plan, rows, write_jsonl, write_stories

TEXTS = documents(100)
IDS = np.array(byte_ids(TEXTS))
LENGTHS = np.array([len(text.encode()) + 1 for text in TEXTS])
NO_TOKENIZER = ("tokenizer.name=bpe", "model.vocab_size=257")


def bare(path="gpt/train.bin", ids=IDS, dtype="<u2"):
    Path(path).parent.mkdir(exist_ok=True)
    ids.astype(dtype).tofile(path)
    return path


def llmc(magic=20240520, version=1, dtype="<u2"):
    Path("llmc").mkdir()
    for index, part in enumerate(np.array_split(IDS, 3)):
        header = struct.pack("<3i", magic, version, len(part)).ljust(1024, b"\0")
        Path(f"llmc/web_train_{index + 1:06}.bin").write_bytes(header + part.astype(dtype).tobytes())
    return "llmc"


def megatron(code=8, dtype="<u2"):
    bare("mega/web_text_document.bin", dtype=dtype)
    offsets = (np.cumsum(LENGTHS) - LENGTHS) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(LENGTHS), len(LENGTHS) + 1)
    arrays = LENGTHS.astype("<i4"), offsets.astype("<i8"), np.arange(len(LENGTHS) + 1, dtype="<i8")
    Path("mega/web_text_document.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    return "mega/web_text_document"


def datatrove(**options):
    """Written by datatrove itself."""
    plan(write_stories("stories.txt")).corpus.tokenizer.save(Path("bytes"))
    step = DocumentTokenizer(
        str(Path("trove").absolute()),
        "bytes/tokenizer.json",
        eos_token="<|endoftext|>",
        shuffle_documents=False,
        **options,
    )
    for rank, texts in enumerate([TEXTS[:40], TEXTS[40:]]):
        step.run(
            [Document(text, str(i), metadata={"no_loss_ranges": [(0, 5)]}) for i, text in enumerate(texts)],
            rank,
            2,
        )
    return "trove"


def packed(kind):
    pieces = [piece.tolist() for piece in np.array_split(IDS, 50)]
    columns = {
        "input_ids": pieces,
        "attention_mask": [[1] * len(piece) for piece in pieces],
        "labels": pieces,
    }
    if kind == "saved":
        datasets.Dataset.from_dict(columns).save_to_disk(kind, num_shards=2)
    elif kind == "rows.parquet":
        parquet.write_table(pa.table(columns), kind)
    else:
        write_jsonl(
            kind, [{"input_ids": [*p, 0, 0], "attention_mask": [1] * len(p) + [0, 0]} for p in pieces]
        )
    return kind


WRITERS = {
    "nanoGPT": lambda: str(Path(bare()).parent),
    "4 bytes": lambda: {"path": bare(dtype="<u4"), "token_bytes": 4},
    "llm.c": llmc,
    "llm.c for Llama 3": lambda: llmc(20240801, 7, "<u4"),
    "Megatron": megatron,
    "Megatron int32": lambda: str(Path(megatron(4, "<i4")).parent),
    "datatrove": datatrove,
    "save_to_disk": lambda: packed("saved"),
    "Parquet rows": lambda: packed("rows.parquet"),
    "padded JSON rows": lambda: packed("rows.jsonl"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_token_format_gives_the_batches_of_the_text(name):
    source, masked = WRITERS[name](), ("data.mask_documents=true", "tokenizer.separator=256")
    found = plan(source, *NO_TOKENIZER, *masked)
    assert found.corpus.tokenizer is None
    expected = plan(write_stories("same.txt", TEXTS), *masked)
    for ours, theirs in zip(batches(found, 120), batches(expected, 120), strict=True):
        for field in ("ids", "targets", "positions"):
            np.testing.assert_array_equal(getattr(ours, field), getattr(theirs, field))


@pytest.mark.parametrize("name", ["nanoGPT", "llm.c", "Megatron", "save_to_disk"])
def test_token_files_are_read_in_place(name):
    assert all_ids(WRITERS[name](), *NO_TOKENIZER) == IDS.tolist()
    assert not [path for path in Path(os.environ["ISOTRON_CACHE"]).rglob("*") if path.is_file()]


def test_an_index_gives_the_documents_and_without_one_the_separator_is_needed():
    masked = [*NO_TOKENIZER, "data.mask_documents=true"]
    batch = batches(plan(megatron(), *masked, "train.batch_size=64"), 1)[0]
    np.testing.assert_array_equal(batch.positions[:, 1:] == 0, batch.ids[:, :-1] == 256)
    with pytest.raises(InputError, match="does not record where its documents end"):
        plan(bare(), *masked)


def test_recorded_loss_masks_are_honoured():
    write_jsonl("rows.jsonl", [{"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]}] * 50)
    assert set(batches(plan("rows.jsonl", *NO_TOKENIZER), 1)[0].targets.flatten()) == {-100, 3, 4}
    batch = batches(plan(datatrove(save_loss_metadata=True), "train.batch_size=64"), 1)[0]
    assert (batch.targets[batch.ids == 256] == -100).all()
    assert 0 < (batch.targets == -100).mean() < 0.2


def test_a_nanogpt_folder_brings_its_validation_part_and_its_characters():
    bare(ids=np.arange(400) % 3)
    bare("gpt/val.bin", np.full(50, 2))
    Path("gpt/input.txt").write_text("not read")
    Path("gpt/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("\nab"))}))
    planned = plan("gpt", "tokenizer.name=bpe")
    assert (planned.config.model.vocab_size, planned.corpus.tokenizer.decode([1, 2, 0])) == (3, "ab\n")
    assert planned.loader.datasets[0].size == 399 // 16
    (held,) = planned.loader.held_out_batches(planned.loader.validation[0], 100)
    assert held.targets.flatten().tolist() == [2] * 49 + [-100] * 15


def test_a_pickle_that_would_run_code_is_refused():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    bare()
    Path("gpt/meta.pkl").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match=r"meta\.pkl .* would run"):
        plan("gpt", *NO_TOKENIZER)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "victim", "lost"),
    [
        ("nanoGPT", "gpt/train.bin", 1),
        ("llm.c", "llmc/web_train_000002.bin", 2),
        ("Megatron", "mega/web_text_document.bin", 2),
        ("Megatron", "mega/web_text_document.idx", 8),
        ("datatrove", "trove/00001_unshuffled.ds", 2),
        ("save_to_disk", "saved/data-00001-of-00002.arrow", 100),
    ],
)
def test_a_cut_file_is_named(name, victim, lost):
    source = WRITERS[name]()
    os.truncate(victim, Path(victim).stat().st_size - lost)
    with pytest.raises(InputError, match=f"{victim} is cut short"):
        plan(source, *NO_TOKENIZER)


def test_a_wrong_width_is_named():
    with pytest.raises(InputError, match=r"train\.bin seems to hold ids of 4 bytes"):
        plan(bare(dtype="<u4"), *NO_TOKENIZER)
    with pytest.raises(InputError, match=r"train\.bin: token 0 .* outside the vocabulary"):
        plan({"path": bare(ids=IDS[:1000]), "token_bytes": 4}, *NO_TOKENIZER)
    with pytest.raises(InputError, match=r"unshuffled\.ds has ids of 2 bytes"):
        plan({"path": datatrove(), "token_bytes": 4}, *NO_TOKENIZER)


def test_an_id_past_the_vocabulary_is_named_also_where_the_survey_did_not_look(monkeypatch):
    ids = IDS.copy()
    ids[3000] = 257
    message = r"train\.bin: token 3,000 has the id 257"
    with pytest.raises(InputError, match=message):
        plan(bare(ids=ids), *NO_TOKENIZER)
    monkeypatch.setattr(tokens, "_SCAN_CHUNK", 100)
    monkeypatch.setattr(tokens, "_SCANNED_CHUNKS", 1)
    planned = plan("gpt", *NO_TOKENIZER, "data.val=false")
    with pytest.raises(InputError, match=message):
        rows(planned, 200)
    with pytest.raises(InputError, match=r"model\.vocab_size is needed"):
        plan("gpt", "tokenizer.name=bpe")


def test_the_vocabulary_comes_from_the_files_and_text_cannot_join_them_under_a_new_tokenizer():
    assert plan(llmc(), "tokenizer.name=bpe").config.model.vocab_size == 50_257
    assert plan(bare(), "tokenizer.name=bpe").config.model.vocab_size == 257
    with pytest.raises(InputError, match="two meanings"):
        plan(["gpt", write_stories("a.txt")], "tokenizer.name=bpe")


def test_ids_of_8_bytes_shifted_labels_and_an_absent_separator_are_noticed():
    with pytest.raises(InputError, match="token_bytes: 8"):
        plan(bare(dtype="<i8"), *NO_TOKENIZER)
    assert all_ids({"path": "gpt", "token_bytes": 8}, *NO_TOKENIZER) == IDS.tolist()
    datasets.Dataset.from_dict({"input_ids": [[1, 2, 3]], "labels": [[2, 3, 4]]}).save_to_disk("shifted")
    with pytest.raises(InputError, match="row 1: labels differ"):
        plan("shifted", *NO_TOKENIZER)
    with pytest.raises(InputError, match="no separator occurs"):
        plan(bare(), *NO_TOKENIZER, "data.mask_documents=true", "tokenizer.separator=255")
