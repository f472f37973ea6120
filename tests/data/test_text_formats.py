"""The same documents, however they were saved, and clear errors for what cannot be read."""

import csv
import gzip
import io
import json
import os
import re
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from isotron import InputError
from isotron.config.sources import Source
from isotron.data.readers import decoding, documents, json_records
from isotron.data.readers.questions import read_questions
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.file import File
from tests import support
from tests.support import all_ids, byte_ids, plan, rows, write_jsonl, write_stories

TEXTS = support.documents(120)
RECORDS = [{"id": index, "text": text, "url": f"page {index}"} for index, text in enumerate(TEXTS)]
TABLE = pa.Table.from_pylist(RECORDS)
PLAIN = "".join(f"{text}\n<|endoftext|>\n" for text in TEXTS)
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def as_csv(header=("id", "text", "url"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(
        [header, *(list(record.values())[: len(header)] for record in RECORDS)]
    )
    return out.getvalue()


def as_arrow(writer, table=TABLE):
    sink = pa.BufferOutputStream()
    with writer(sink, table.schema) as stream:
        stream.write_table(table, 50)
    return sink.getvalue().to_pybytes()


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


FILES = {
    "a.txt": PLAIN,
    "a.md": PLAIN.removesuffix("\n<|endoftext|>\n"),
    "no suffix": PLAIN,
    "blank lines.txt": "\n" + PLAIN.replace("<|endoftext|>\n", " \n\n<|endoftext|> \n\n"),
    "crlf.txt": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.txt": PLAIN.encode("utf-16"),
    "unmarked utf16.txt": PLAIN.encode("utf-16-be"),
    "windows é.txt": PLAIN.encode("cp1252"),
    "a.txt.gz": gzip.compress(PLAIN[:999].encode()) + gzip.compress(PLAIN[999:].encode()),
    "a.jsonl": LINES,
    "A.JSONL": LINES.replace('"text"', '"Text"'),
    "content.jsonl": LINES.replace('"text"', '"content"'),
    "gaps.jsonl": '{"text": null}\r\n\r\n' + LINES.replace("\n", '\r\n\r\n{"text": " "}\r\n'),
    "utf16.jsonl": LINES.encode("utf-16"),
    "windows.jsonl": LINES.encode("cp1252"),
    "lines.json": LINES,
    "lines.data": LINES,
    "a.json.gz": gzip.compress(LINES.encode()),
    "a.jsonl.zst": zstd(LINES[:999]) + zstd(LINES[999:]),
    "a.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "array.jsonl": json.dumps(RECORDS),
    "strings.json": json.dumps(TEXTS),
    "indented.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a.csv": as_csv(),
    "a.csv.zst": zstd(as_csv()),
    "only text column.csv": as_csv(("", "story")),
    "excel.csv": ("Stories, 2024;;\r\n;;\r\n" + as_csv(("ID", " TEXT", "Url"), delimiter=";")).encode(
        "cp1252"
    ),
    "title.csv": "My stories\n\n" + as_csv(("n", "story")),
    "sep.csv": "sep=;\n" + as_csv(delimiter=";", quoting=csv.QUOTE_ALL),
    "blanks.csv": "id, text, url\n"
    + "".join(f'{n},  "{t.replace(chr(34), 2 * chr(34))}", page\n' for n, t in enumerate(TEXTS)),
    "a.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "stream.arrow": as_arrow(pa.ipc.new_stream),
    "file.arrow": as_arrow(pa.ipc.new_file),
    "a.arrow.gz": gzip.compress(as_arrow(pa.ipc.new_stream)),
    "a.parquet": as_arrow(parquet.ParquetWriter),
    "part-0": as_arrow(
        parquet.ParquetWriter, pa.table({"n": range(120), "body": pa.array(TEXTS, pa.large_string())})
    ),
}


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_tokens(name):
    assert all_ids(write(name, FILES[name])) == byte_ids(TEXTS)


def test_every_layout_gives_the_same_batches_with_a_trained_tokenizer():
    for index, text in enumerate(TEXTS):
        write(f"many [1]/{index // 50}/{index:03}.txt", text)
    for stray in (".DS_Store", "._000.txt", "photo.png", "paper.pdf", ".git/config", "Thumbs.db"):
        write(f"many [1]/{stray}", b"%PDF-1" if "pdf" in stray else b"\x89PNG\0\0\x01")
    write_jsonl("shards/0.jsonl", TEXTS[:70])
    parquet.write_table(TABLE[70:], "shards/1.parquet")
    write("shards/README.md", "About these shards")
    saved = datasets.Dataset.from_list(RECORDS)
    saved.save_to_disk("saved", num_shards=3)
    datasets.load_from_disk("saved").map(lambda row: {"text": "cached"})
    datasets.DatasetDict(train=saved, test=saved.select([0])).save_to_disk("splits")
    write("custom.txt", "\n---\n".join(TEXTS) + "\n")
    sources = [
        "many [1]",
        "many [1]/**/*.txt",
        "shards",
        "shards/*",
        "saved",
        "splits",
        f"file://{Path.cwd()}/saved",
    ]
    sources += [{"path": "custom.txt", "delimiter": "\n---\n"}, write("a.csv", FILES["a.csv"])]
    expected = rows(plan(write("a.txt", PLAIN), "tokenizer.name=bpe"), 10)
    for source in sources:
        assert rows(plan(source, "tokenizer.name=bpe"), 10) == expected, source


def test_a_plain_file_is_one_document_and_a_marker_counts_only_alone_on_its_line():
    text = "one\n\ntwo <|endoftext|>\n<|endoftext|> three\n"
    assert all_ids(write("a.txt", text)) == byte_ids([text])


@given(
    st.lists(
        st.sampled_from(["a", "é", "\n", "\r\n", "<|endoftext|>", "\n<|endoftext|>\n", "x" * 90]), max_size=40
    ),
    st.integers(2, 200),
)
def test_where_blocks_and_pieces_end_changes_no_document(tmp_path_factory, words, block):
    text, path = "a" + "".join(words), tmp_path_factory.getbasetemp() / "blocks.txt"
    path.write_bytes(text.encode())
    expected, lines = [[]], text.replace("\r\n", "\n").split("\n")
    for line in lines:
        expected.append([]) if line == "<|endoftext|>" else expected[-1].append(line)
    expected = ["\n".join(document) for document in expected]
    expected = [document.strip("\n") for document in expected] if len(expected) > 1 else expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_BLOCK_BYTES", block)
        patch.setattr(documents, "PIECE_CHARACTERS", 40)
        found = list(documents.pieces([Part(File.local(path))], Reading(Source(path="x")), None))
    assert "".join(piece.text + "|" * piece.last for piece in found) == "".join(
        f"{d}|" for d in expected if d.strip()
    )


@pytest.mark.parametrize(
    "name", ["a.json", "indented.json", "a.csv", "utf16.jsonl", "windows.jsonl", "crlf.txt"]
)
def test_records_may_span_blocks(name, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 37)
    assert all_ids(write(name, FILES[name])) == byte_ids(TEXTS)


def test_tables_with_one_column_or_no_quoting_are_read_as_they_are():
    texts = ['"Hello," she said.', "One, two; three", "Plain"]
    assert all_ids(write("a.tsv", "n\ttext\n" + "".join(f"1\t{text}\n" for text in texts))) == byte_ids(texts)
    texts = ['"Open', 'closed"']
    assert all_ids(write("b.tsv", 'n\ttext\n1\t"Open\n2\tclosed"\n')) == byte_ids(texts)
    assert all_ids(write("a.csv", "text\nOne, two\nThree\n")) == byte_ids(["One, two", "Three"])


def test_only_the_unquoted_blanks_after_a_delimiter_are_dropped(caplog):
    write("a.csv", 'first,text\n  one, two\nthree," four"\n')
    assert all_ids("a.csv") == byte_ids(["two", " four"])
    assert "blanks after their delimiters" in caplog.text
    assert all_ids({"path": "a.csv", "text_key": "first"}) == byte_ids(["  one", "three"])
    assert all_ids(write("a.tsv", "n\ttext\n1\t one\n")) == byte_ids([" one"])


CODE = {"README.md": "# Adder\n", "src/sum.js": "export const add = (a, b) => a + b;\n"}


@pytest.mark.parametrize(
    "files",
    [
        CODE | {"package.json": '{\n "name": "adder",\n "main": "src/sum.js"\n}'},
        CODE | {"src/settings.json": '{\n // A comment\n "strict": true' + " " * 99 + "}"},
        CODE | {"go.mod": "module adder", "test/cases.csv": "a,b\n1,2\n"},
        CODE | {"package.json": "{}", "package-lock.json": json.dumps({"packages": {"a": "b" * 2**16}})},
        CODE | {"src/x.jsonl": '{"prompt":"a","completion":"b"}'},
    ],
)
def test_a_folder_of_code_is_read_as_plain_text(files, caplog):
    for name, text in (files | {"logo.png": b"\x89PNG\0\0\x01"}).items():
        write(f"repo/{name}", text)
    assert all_ids("repo") == byte_ids([files[name] for name in sorted(files)])
    assert "is a folder of code" in caplog.text


PAIRS = [{"instruction": f"Say {number}.", "output": str(number)} for number in range(20)]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("data.jsonl", "\n".join(map(json.dumps, PAIRS)), "setup.py has no records"),
        ("data.json", "\n".join(map(json.dumps, PAIRS)), "setup.py has no records"),
        ("data.json", json.dumps(PAIRS), "setup.py has no records"),
        ("data.json", json.dumps({"version": 1, "data": PAIRS}), "data.json has no text column"),
        ("data.csv", "a,b\n" + "1,2\n" * 20, "data.csv has no text column"),
    ],
    ids=["lines", "lines in .json", "array", "wrapped", "csv"],
)
def test_records_that_outweigh_the_code_are_never_plain_text(name, text, words):
    write("repo/setup.py", "print(1)")
    write(f"repo/{name}", text)
    with pytest.raises(InputError, match=words):
        plan("repo")


def test_a_script_beside_records_does_not_make_them_plain_text():
    write("data/make.py", "print(1)")
    write("data/a.jsonl", LINES)
    assert all_ids("data") == byte_ids([*TEXTS, "print(1)"])
    write("data/a.jsonl", LINES.replace('"text"', '"story"'))
    with pytest.raises(InputError, match="several text columns"):
        plan("data")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "file.arrow"])
def test_filters_fractions_and_a_named_column_choose_the_text(name, caplog):
    write(name, FILES[name])
    assert all_ids({"path": name, "where": {"ID": [3, 5]}}) == byte_ids([TEXTS[3], TEXTS[5]])
    assert "left out by `where`: 118" in caplog.text
    assert all_ids({"path": name, "fraction": 0.25}) == byte_ids(TEXTS[1::4])
    assert all_ids({"path": name, "text_key": "url", "where": {"url": "page 7"}}) == byte_ids(["page 7"])


def test_only_the_text_column_of_a_parquet_file_is_read():
    parquet.write_table(TABLE.append_column("blob", [[os.urandom(100) for _ in TEXTS]]), "a.parquet")
    column = parquet.read_metadata("a.parquet").row_group(0).column(3)
    with Path("a.parquet").open("r+b") as file:
        file.seek(column.dictionary_page_offset)
        file.write(b"\xff" * column.total_compressed_size)
    assert all_ids("a.parquet") == byte_ids(TEXTS)


BROKEN = {
    "a.jsonl": ('{"text": "one"}\n\n{"text": "tw\n{"text": "two"}\n', "a.jsonl, line 3: not valid JSON"),
    "b.jsonl": ('{"text": "one"}\n{"text": 5}\n{"text": "two"}', "b.jsonl, line 2: text holds 5, not text"),
    "c.jsonl": (
        '{"text": "one"}\n{"text": "\\ud800"}\n{"text": "two"}',
        "c.jsonl, line 2: its text is not valid UTF-8",
    ),
    "d.jsonl": ('{"text": "one"}\n[1]\n{"text": "two"}', "d.jsonl, line 2: the record is neither"),
    "a.csv": ("n,text\n1,one\n2,x,y\n3,two\n", "a.csv, line 3: it has 3 cells, and the header 2"),
    "b.csv": ('n,text\n1,one\n2,two\n3,"open\n', "b.csv, line 4: the quotation marks"),
    "a.txt": (b"one\n<|endoftext|>\n\xc3\xa9\xff\ntwo", "a.txt, line 3: it is not UTF-8"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_record_names_its_line_or_is_skipped_and_counted(name, caplog):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=re.escape(message)):
        all_ids(write(name, content))
    for _ in ("tokenized", "from the cache"):
        caplog.clear()
        assert all_ids({"path": name, "skip_broken": True}) == byte_ids(["one", "two"])
        assert "broken records, skipped: 1" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"title": "a", "body": "b"}', "several text columns: title, body"),
        ("a.jsonl", '{"n": 1}', "has no text column. Its columns are: n"),
        ("a.json", '[{"text": "a"},\n{"text": }]', "a.json, line 2: not valid JSON"),
        ("a.json", '[{"text": "a"},', "ends before its array does"),
        ("a.csv", "1,This is the first story.\n2,And this is the second.\n", "seems to have no header"),
        ("a.txt.gz", FILES["a.txt.gz"][:-30], "a.txt.gz is cut short"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-30], "a.jsonl.zst is cut short"),
        ("a.parquet", FILES["a.parquet"][:-30], "a.parquet is cut short"),
        ("a.arrow", FILES["stream.arrow"][:-300], "a.arrow is cut short"),
        ("a.jsonl", '{"id": "doc-1", "turns": ["Hello"]}', "holds labels such as 'doc-1'"),
        ("a.json", '{"version": "1.0", "data": [{"text": "a b"}]}', "Its columns are: version, data"),
        ("a.csv", "n,type,message\n0,text,Hello there\n1,text,Bye\n", "several text columns: type, message"),
        ("a.docx", b"PK\x03\x04\0\0", "neither text nor a format"),
        ("a.txt", "", "holds 0 tokens, but one sequence for training and one for validation need 33"),
        ("a.jsonl", '{"text": "short"}', "holds 6 tokens"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_cannot_be_used_says_why(name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(write(name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_record_past_the_limit_is_refused_but_plain_text_has_none(name, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 500)
    for module in (decoding, documents, json_records):
        monkeypatch.setattr(module, "RECORD_LIMIT", 2000)
    long = "word " * 1000
    write(name, {"a.jsonl": f'"a"\n"{long}"', "a.json": f'["a",\n"{long}"]', "a.csv": f"text\n{long}"}[name])
    with pytest.raises(InputError, match="line 2: the record is longer than the limit"):
        plan(name)
    assert all_ids(write("a.txt", long)) == byte_ids([long])


def test_validation_files_and_run_folders_in_a_training_folder_are_not_trained_on(caplog):
    write_stories("notes/story.txt", TEXTS)
    write_stories("notes/val.txt", support.documents(seed=1))
    write("notes/runs/old/config.yaml", "# isotron run config, format 1.\n")
    assert plan("notes", "data.val=notes/val.txt").corpus.count == len(byte_ids(TEXTS))
    assert "not trained on: val.txt" in caplog.text
    with pytest.raises(InputError, match=r"Did you mean .*notes/story.txt"):
        plan("notes/stroy.txt")
    assert plan("**/story.txt").corpus.count == len(byte_ids(TEXTS))


def test_a_glob_passes_over_what_a_run_wrote():
    write_jsonl("a.jsonl", TEXTS)
    write("runs/old/config.yaml", "# isotron run config, format 1.\n")
    write_jsonl("runs/old/metrics.jsonl", [{"kind": "train"}])
    assert all_ids("**/*.jsonl") == byte_ids(TEXTS)


def test_a_folder_with_splits_trains_on_one_and_validates_on_another():
    for seed, split in enumerate(["train", "valid", "test"]):
        write_stories(f"files/wiki.{split}.txt", support.documents(seed=seed))
        datasets.Dataset.from_dict({"text": support.documents(seed=seed)}).save_to_disk(f"saved/{split}")
    for folder in ("files", "saved"):
        (opened,) = plan(folder).corpus.train.values()
        assert [opened.count, opened.validation.count] == [
            len(byte_ids(support.documents(seed=s))) for s in (0, 1)
        ]
        assert all_ids({"path": folder, "split": "test"}) == byte_ids(support.documents(seed=2))


def test_a_saved_data_set_hides_no_other_file_and_a_stray_bin_file_none():
    datasets.Dataset.from_dict({"text": TEXTS[60:]}).save_to_disk("mixed/b")
    write_stories("mixed/a.txt", TEXTS[:60])
    write("mixed/training_args.bin", b"PK\x03\x04")
    assert all_ids("mixed") == byte_ids(TEXTS)


def test_guesses_leaks_and_idle_options_are_reported(caplog):
    plan(write("a.csv", FILES["only text column.csv"]))
    assert "their only text column, story" in caplog.text
    plan({"path": write("a.txt", "one two " * 20), "delimiter": r"\n\n"})
    assert "the delimiter never occurs: 1" in caplog.text
    plan(write("a.jsonl", LINES), "data.val={path: a.jsonl, where: {id: [1, 2]}}")
    assert "a.jsonl is trained on too" in caplog.text
    plan(["a.jsonl", {"path": "a.jsonl", "fraction": 0.5}])
    assert "may train on what the other holds out" in caplog.text


def test_a_table_may_spell_a_question_s_answer_as_a_float():
    write("a.csv", 'question,choices,answer\nQ,"[""a"", ""b""]",1.0\nQ,"[""1.0"", ""b""]",0E+00\n')
    assert [question.gold for question in read_questions("a.csv")] == [1, 0]
