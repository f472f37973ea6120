"""Text in any encoding is read rightly or refused, and a run keeps the rules that it was started with."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from isotron import InputError
from isotron.cache_folder import cache_root
from isotron.charsets import decode
from isotron.checkpoint.manifest import Manifest
from isotron.config import load_config
from isotron.config.sources import Source
from isotron.data.readers import decoding, parts
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.file import File
from isotron.training.summary import data_rows
from tests.support import all_ids, cli, plan

POLISH = "Jaki kolor ma łąka? Łąka jest zielona, a słońce żółte."
CZECH = "Příliš žluťoučký kůň úpěl ďábelské ódy, a pak šel domů."
SAMPLES = [
    ("cp1250", POLISH),
    ("cp1250", CZECH),
    ("cp1252", "Où est le café? Il est fermé à Noël, dit-elle à son frère aîné."),
    ("cp1252", "“It’s £5,” said the miller — and sold the rope."),
    ("cp1254", "Çocuklar ağacın altında güneşli bir gün geçirdi ve şarkı söyledi."),
    ("cp1251", "Привет, мир. Сегодня хорошая погода, и мы идём гулять."),
    ("cp932", "今日は天気がいいので、みんなで公園へ散歩に行きましょう。"),
    ("gb18030", "今天天气很好，我们一起去公园散步，然后回家吃饭。"),
    ("cp949", "오늘은 날씨가 좋아서 우리는 함께 공원에 산책을 갑니다."),
]
FILLER = "The miller sold some rope.\n" * 200


def read(data, name="a.txt"):
    Path(name).write_bytes(data)
    return "".join(decoding.text_blocks(Part(File.local(Path(name))), Reading(Source(path=name))))


@pytest.mark.parametrize(("encoding", "text"), SAMPLES, ids=[encoding for encoding, _ in SAMPLES])
def test_an_encoding_is_guessed_wherever_its_first_accent_lies(encoding, text, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(decoding, "_GUESS_BYTES", 1000)
    assert read(text.encode(encoding)) == decode(text.encode(encoding), "a") == text
    assert read(gzip.compress((FILLER + text).encode(encoding)), "a.gz") == FILLER + text


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), st.integers(4, 40))
@example("~{<:Ky2;S{#,NpJ)l6HK!#~} is not HZ, nor is +AGEAYgBj- UTF-7.", 1000)
@example("\x1b$B is not ISO-2022-JP \x1b(B", 1000)
@example('<meta charset="windows-1251"> é', 1000)
@example("# coding: latin-1\né", 1000)
@example("abcé", 4)
def test_valid_utf8_is_never_misread(tmp_path_factory, text, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_BLOCK_BYTES", block)
        assert read(text.encode(), str(tmp_path_factory.getbasetemp() / "a.txt")) == text
    assert decode(text.encode(), "a") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (POLISH.encode() + b"\n\xff\n", "line 2: it is not UTF-8"),
        (POLISH.encode() + b"\nfixed width\0\n", "line 2: it holds a NUL byte"),
        ((POLISH + "\n").encode("cp1250") * 3 + POLISH.encode(), "line 1: it is not UTF-8"),
        ((POLISH + FILLER).encode("cp1250") + POLISH.encode(), "UTF-8 in parts"),
        ((POLISH + FILLER).encode() + POLISH.encode("cp1250"), "line 201: it is not UTF-8"),
    ],
    ids=["damaged", "NUL", "mostly other", "UTF-8 later", "other later"],
)
def test_utf8_among_other_bytes_is_refused_and_not_guessed_at(data, message, monkeypatch):
    for name in ("_BLOCK_BYTES", "_GUESS_BYTES"):
        monkeypatch.setattr(decoding, name, 1000)
    Path("a.txt").write_bytes(data)
    with pytest.raises(InputError, match=message):
        plan("a.txt")


@pytest.mark.parametrize("stream", [False, True])
def test_a_guess_is_named_in_the_summary_and_the_key_settles_it(stream):
    Path("a.txt").write_bytes(f"{POLISH}\n".encode("cp1250") * 9)
    source = {"path": "a.txt", "stream": stream}
    for _ in ("tokenized", "from the cache"):
        assert "a.txt: guessed to be cp1250" in dict(data_rows(plan(source)))["encoding"]
    assert "encoding" not in dict(data_rows(plan(source | {"encoding": "cp1252"})))
    assert all_ids({"path": "a.txt", "encoding": "cp1252"})[:18] == list("Jaki kolor ma ³¹".encode())


def test_the_parts_of_a_stream_agree_and_read_only_the_start_of_the_file_to_guess(monkeypatch):
    monkeypatch.setattr(decoding, "_GUESS_BYTES", 1000)
    monkeypatch.setattr(parts, "PART_BYTES", 4000)
    # By itself, the last part would pass for English with a pound sign.
    text = f"{POLISH}\n" * 9 + FILLER * 9 + "It is Ł5.\n"
    data, ranges = text.encode("cp1250"), []
    file = File("a.txt", len(data), fetch=lambda start, end: ranges.append((start, end)) or data[start:end])
    source = Source(path="a.txt")
    divided = parts.FileParts(file, source)
    every = [divided[index] for index in range(divided.count)]
    assert "".join(block for part in every for block in decoding.text_blocks(part, Reading(source))) == text
    ranges.clear()
    assert "Ł5" in "".join(decoding.text_blocks(every[-1], Reading(source)))
    assert sum(end - start for start, end in ranges) < len(data) / 5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1250"])
def test_a_config_and_a_template_are_decoded_as_data_is(encoding, caplog):
    Path("t.jinja").write_bytes(f"{CZECH}\r\n{{{{ messages }}}}".encode(encoding))
    text = f"sample:\r\n  prompts: ['{CZECH}']\r\ntokenizer: {{chat_template: t.jinja}}\r\n"
    Path("a.yaml").write_bytes(text.encode(encoding))
    config = load_config("a.yaml")
    assert config.sample.prompts == (CZECH,)
    assert config.tokenizer.chat_template == f"{CZECH}\n{{{{ messages }}}}"
    assert caplog.text.count("is read as cp1250") == 2 * (encoding == "cp1250")


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_of_the_first_rules_resumes_on_its_own_text_and_a_new_run_does_not_get_its_cache(stream):
    data = "n,text\n" + "".join(f"{number}, {POLISH.replace(',', '')} {number}\n" for number in range(40))
    Path("a.csv").write_bytes(data.encode("cp1250"))
    command = [f"data.train={{path: a.csv, stream: {stream}}}", "tokenizer.name=bytes", "data.val=false"]
    command += ["model.hidden_size=32", "model.num_hidden_layers=1", "data.sequence_length=128"]
    command += ["train.batch_size=2", "sample.every=0"]
    assert cli("train", *command, "run.dir=old", "train.steps=1", "data.read_version=1").code == 0
    # The release of those rules stored no such key.
    for path in Path("old").rglob("manifest.json"):
        manifest = Manifest.parse(path.read_bytes(), path)
        del manifest.config["data"]["read_version"]
        path.write_text(manifest.sealed())
    resumed = cli("train", *command, "run.dir=old", "train.steps=2")
    assert "Resuming after step 1." in resumed.out
    assert "reads as Windows-1252, rightly or not" in resumed.out + resumed.err

    def text_of(folder):
        lines = cli("peek", *command, f"run.dir={folder}", "train.steps=2", "--json").out.splitlines()
        ids = [token for line in lines for token in json.loads(line)["input_ids"]]
        return bytes(token % 256 for token in ids).decode(errors="ignore")

    assert "\0 Jaki kolor ma ³¹ka?" in text_of("old")
    assert "\0Jaki kolor ma łąka?" in text_of("new")


@pytest.mark.parametrize(
    ("name", "encoding", "entries"), [("a.txt", "utf-8", 1), ("a.txt", "cp1250", 2), ("a.jsonl", "utf-8", 2)]
)
def test_tokens_of_the_first_rules_serve_a_new_run_only_for_plain_unicode_text(name, encoding, entries):
    Path(name).write_bytes((json.dumps({"text": POLISH}, ensure_ascii=False) + "\n").encode(encoding) * 3)
    old, new = all_ids(name, "data.read_version=1"), all_ids(name)
    assert POLISH.encode() in bytes(token % 256 for token in new)
    assert (old == new) == (encoding == "utf-8")
    assert len(list(cache_root().rglob("state.json"))) == entries


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 48211093\n"


@pytest.mark.parametrize(
    "name", ["a.txt", "a", "a.jsonl.gz", "a.json", "a.csv", "a.parquet", "a.arrow", "train.bin", "a.ds"]
)
def test_a_git_lfs_pointer_is_not_data(name):
    Path("books").mkdir()
    Path("books/0.txt").write_text(f"A pointer looks like this:\n{POINTER}")
    assert plan("books")
    Path("books", name).write_text(POINTER)
    for path in ("books", f"books/{name}"):
        with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
            plan(path)


@pytest.mark.parametrize(
    "pattern",
    [
        "muon-export/model.safetensors",
        "muon-export/config.json",
        "muon-export/tokenizer.json",
        "muon-export/tokenizer_config.json",
        "muon/checkpoints/*/model/*.safetensors",
    ],
)
def test_a_git_lfs_pointer_is_not_a_model_or_a_tokenizer(pattern):
    model = pattern.partition("/")[0]
    shutil.copytree(Path(__file__).parents[1] / "fixtures/checkpoint-2" / model, model)
    next(Path().glob(pattern)).write_text(POINTER)
    ended = cli("generate", model, "--prompt", "a")
    assert (ended.code, "git lfs pull" in ended.err) == (2, True), ended.err
