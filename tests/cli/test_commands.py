import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from isotron.config import Config
from tests.support import TINY, all_ids, batches, cli, metrics, plan, write_stories

PROGRAM = [sys.executable, "-m", "isotron"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--help", 0),
        ("train --help", 0),
        ("train demo train.step=1", 2),
        ("config demo", 0),
        ("train", 2),
        ("prepare TINY", 0),
    ],
)
def test_help_config_errors_and_preparation_need_no_torch(arguments, code, tiny):
    words = [word for part in arguments.split() for word in (tiny if part == "TINY" else [part])]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *PROGRAM[1:], *words], capture_output=True, text=True
    )
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert done.returncode == code
    assert "typer" in imported
    assert "torch" not in imported


def test_config_prints_a_config_and_a_schema_with_every_key():
    Path("printed.yaml").write_text(cli("config", "demo", "optimizer.lr=3e-4").out)
    assert cli("config", "printed.yaml").out == Path("printed.yaml").read_text()
    schema = json.loads(cli("config", "--schema").out)
    assert list(schema["properties"]) == list(Config.model_fields)
    failed = cli("config", "dmeo")
    assert (failed.code, failed.out) == (2, "")
    assert "Did you mean demo?" in failed.err


def test_the_demo_recipe_trains_and_the_commands_that_it_suggests_work():
    done = cli(
        "train", "demo", "train.steps=4", "tokenizer.name=bytes", "eval.sequences=4", "run.dir=my runs/%date"
    )
    assert done.code == 0
    assert "To resume this run: isotron train 'my runs/20" in done.out
    suggested = [
        shlex.split(line.partition("isotron ")[2])
        for line in done.out.partition("Try next:\n")[2].splitlines()
    ]
    assert [command[0] for command in suggested] == ["generate", "eval", "export", "peek"]
    assert [cli(*command).code for command in suggested] == [0, 0, 0, 0]


def test_a_chat_is_suggested_only_for_a_model_that_may_have_seen_the_template(tiny):
    assert cli("train", *tiny, "run.dir=first").code == 0
    assert cli("export", "first", "base").code == 0
    path = Path("base/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": "{{ messages }}"}))
    fresh = cli("train", *tiny, "tokenizer.name=base").out
    tuned = cli("train", *tiny, "tokenizer.name=base", "model.init_from=base", "run.dir=tuned").out
    assert " generate run " in fresh and " chat run" not in fresh
    assert " generate tuned " in tuned and " chat tuned" in tuned


def test_a_folder_of_notes_is_a_whole_run():
    write_stories("notes/one.txt")
    done = cli("train", "data.train=notes/")
    assert done.code == 0
    assert "notes is repeated" in done.err
    odds = np.unique(all_ids("notes", "tokenizer.name=bpe"), return_counts=True)[1]
    odds = odds / odds.sum()
    assert (
        metrics("runs/notes", "eval")[-1]["val_loss"] < -(odds * np.log(odds)).sum()
    )  # Knowing only frequencies.


def test_eval_and_generate_use_the_run_folder(tiny, stories):
    cli("train", *tiny)
    figures = json.loads(cli("eval", "run", "--json").out)
    assert figures["val_loss"] == metrics("run", "eval")[-1]["val_loss"]
    other = json.loads(cli("eval", "run/checkpoints/step_000000010", f"data.val={stories}", "--json").out)
    assert other["val_tokens"] == plan(stories).corpus.count - 1
    assert "optimizer.lr has no effect" in cli("eval", "run", "optimizer.lr=1").err
    texts = [
        cli("generate", "run", "--prompt", "Story", "--tokens", 20, "--seed", seed).out for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].startswith("Story")
    assert cli("generate", "nowhere").code == 2


def test_token_files_train_without_a_tokenizer_and_can_be_given_one_later():
    np.random.default_rng(0).integers(257, size=3000, dtype="<u2").tofile("train.bin")
    done = cli("train", *TINY, "tokenizer.name=bpe", "data.train=train.bin", "model.vocab_size=300")
    assert "There is no tokenizer" in done.err
    assert json.loads(cli("eval", "run", "--json").out)["val_bits_per_byte"] is None
    assert "--tokenizer" in cli("generate", "run").err
    assert cli("generate", "run", "--tokenizer", "bytes").code == 0


def test_peek_shows_the_batch_of_any_step(tiny, stories):
    lines = [
        json.loads(line)
        for line in cli("peek", *tiny, "data.mask_documents=true", "--step", 7, "--json").out.splitlines()
    ]
    batch = batches(plan(stories, "data.mask_documents=true"), 7)[-1]
    for key, expected in {
        "input_ids": batch.ids,
        "targets": batch.targets,
        "positions": batch.positions,
    }.items():
        assert [line[key] for line in lines] == expected.tolist()
    shown = cli("peek", *tiny, "data.mask_documents=true", "data.sequence_length=200").out
    assert "<|endoftext|>‖Story" in shown
    assert not Path("run").exists()


def test_a_users_text_stays_text_in_the_terminal(tiny):
    write_stories("[red]\x1b]0;x.txt", ["\x1b[2J[/bold] é" * 50])
    odd = [*tiny, "data.train=./[red]\x1b]0;x.txt", "sample.every=5", 'sample.prompts="\\e[2J[/bold]"']
    for command in ("train", "peek"):
        done = cli(command, *odd)
        assert "\x1b" not in done.out + done.err
        assert r"\x1b[2J[/bold]" in done.out


def test_a_terminal_gets_a_live_line_and_a_pipe_plain_ones_in_any_locale(tiny):
    settings = ["train", *tiny, "sample.every=5", "sample.prompts=é[/b]"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    piped = subprocess.run([*PROGRAM, *settings], capture_output=True, env=ascii_only, check=True).stdout
    assert len(re.findall(rb"step +\d+/10  loss [\d.]+  lr \S+  [\d,]+ tokens/s  [\d:]+ left\n", piped)) == 10
    assert b"\x1b" not in piped

    ours, theirs = pty.openpty()
    shown, terminal = b"", os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*PROGRAM, *settings, "run.dir=live"], stdout=theirs, stderr=theirs, env=terminal
    ) as process:
        os.close(theirs)
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert process.returncode == 0
    assert b"\x1b[2K" in shown
    assert b"tokens/s" in shown
    assert "é[/b]".encode() in shown
