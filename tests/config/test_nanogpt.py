"""nanoGPT's config files, flags and checkpoints."""

import copy
import json
import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import isotron
from isotron.config import load_config
from isotron.config.derive import without_data
from isotron.config.resolved import schedule_of
from tests.interop.stock import stock_model
from tests.support import cli, documents, logits, metrics, relative_error, steps_saved, weights

CONFIG = """\
# a small run
import time
wandb_run_name = 'ft-' + str(time.time())
dataset = "chars"
width = 8
n_layer = n_head = 2
n_embd = width * 2 ** 2
"""
SMALL = [
    "--batch_size=2",
    "--gradient_accumulation_steps=3",
    "--block_size=16",
    "--eval_interval=4",
    "--eval_iters=3",
]
SMALL += [
    "--max_iters=1e1",
    "--warmup_iters=2",
    "--lr_decay_iters=8",
    "--device=cpu",
    "--dtype=float32",
    "--compile=False",
]


@pytest.fixture(autouse=True)
def alphabet():
    text, folder = "\n".join(documents()), Path("data/chars")
    folder.mkdir(parents=True)
    symbols = sorted(set(text))
    ids = np.array(list(map(symbols.index, text)), np.uint16)
    ids[:-2000].tofile(folder / "train.bin"), ids[-2000:].tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(
        pickle.dumps({"vocab_size": len(symbols), "itos": dict(enumerate(symbols))})
    )
    Path("small.py").write_text(CONFIG)
    return symbols


def test_the_defaults_are_gpt2_on_openwebtext():
    plan = json.loads(cli("plan", "--dropout=0", "--json").out)
    assert (plan["parameters"], plan["tokens_per_step"], plan["steps"]) == (124_373_760, 491_520, 600_000)


def test_files_and_flags_apply_from_left_to_right_and_our_overrides_last():
    Path("second.py").write_text("n_embd *= 2\nout_dir = f'out-{n_embd:03d}'")
    config = load_config(
        "small.py", ["--n_layer=5", "--n_embd=48", "second.py", "model.num_hidden_layers=7", "--bias=true"]
    )
    assert (config.model.hidden_size, config.model.num_hidden_layers, config.run.dir, config.model.bias) == (
        96,
        7,
        "out-096",
        True,
    )
    assert [load_config(None, [f"--out_dir={name}"]).run.dir for name in ("123", "a=b", "'q'")] == [
        "123",
        "a=b",
        "q",
    ]


@pytest.mark.parametrize("port", [False, True])
def test_the_rate_and_the_gelu_are_those_of_the_version(port):
    config = without_data(
        load_config(None, [*SMALL, "--learning_rate=1", "--min_lr=0.1", *["--use_bias=False"] * port])
    )
    rising = [0, 0.5] if port else [1 / 3, 2 / 3]
    falling = [0.1 + 0.45 * (1 + math.cos(math.pi * done / 6)) for done in range(7)]
    assert [schedule_of(config.schedule).lr_factor(step) for step in range(1, 11)] == pytest.approx(
        [*rising, *falling, 0.1]
    )
    assert (config.model.hidden_act, config.checkpoint.keep_best) == (
        ("gelu_new", 5) if port else ("gelu", 1)
    )
    assert schedule_of(without_data(load_config(None, ["--decay_lr=False"])).schedule).lr_factor(1) == 1


def test_a_run_scores_both_splits_resumes_with_new_settings_and_can_only_evaluate(alphabet):
    assert cli("train", "small.py", *SMALL).code == 0
    lines = metrics("out", "eval")
    assert [(line["step"], line["val_tokens"]) for line in lines] == [
        (step, 3 * 2 * 16) for step in (0, 4, 8, 10)
    ]
    assert lines[0]["train_loss"] == pytest.approx(math.log(len(alphabet)), abs=0.05)
    assert lines[0]["train_loss"] != lines[0]["val_loss"]
    assert metrics("out")[0]["tokens_seen"] == 6 * 16
    before = Path("out/metrics.jsonl").read_text()
    result = cli("train", "small.py", *SMALL, "--init_from=resume", "--eval_only=True")
    assert f"validation loss {lines[-1]['val_loss']:.4f}" in result.out
    assert (Path("out/metrics.jsonl").read_text(), steps_saved("out")[-1]) == (before, 10)
    assert (
        cli(
            "train",
            "small.py",
            *SMALL,
            "--init_from=resume",
            "--max_iters=12",
            "--dropout=0.1",
            "--block_size=8",
        ).code
        == 0
    )
    assert weights("out")["embed_positions.weight"].shape == (8, 32)


def test_without_always_save_only_a_better_step_and_the_last_are_saved():
    rising = [
        "--always_save_checkpoint=False",
        "--learning_rate=3",
        "--warmup_iters=30",
        "--lr_decay_iters=40",
        "--eval_interval=1",
    ]
    cli("train", "small.py", *SMALL, *rising, "checkpoint.keep_last=all")
    losses = [line["val_loss"] for line in metrics("out", "eval")[1:]]
    better = [step for step in range(1, 10) if losses[step - 1] == min(losses[:step])]
    assert len(better) < 9
    assert steps_saved("out") == [*better, 10]


def test_gpt2_is_taken_with_a_smaller_block():
    model = load_config(None, ["--init_from=gpt2", "--block_size=64", "--dropout=0.1"]).model
    assert (model.init_from, model.max_position_embeddings, model.dropout, model.bias) == (
        "gpt2",
        64,
        0.1,
        None,
    )
    assert (
        json.loads(cli("plan", "--init_from=gpt2", "--block_size=64", "--json").out)["parameters"]
        == 124_439_808 - 960 * 768
    )


def write_ckpt(size, **more):
    model = stock_model("gpt2", vocab_size=size, n_inner=None, activation_function="gelu")
    tensors = {
        f"_orig_mod.{name}": t.T.contiguous() if ".c_" in name and t.ndim == 2 else t
        for name, t in model.state_dict().items()
    }
    shape = {
        "n_layer": 3,
        "n_head": 4,
        "n_embd": 24,
        "block_size": 256,
        "bias": True,
        "vocab_size": size,
        "dropout": 0.0,
    }
    Path("out").mkdir()
    facts = {
        "iter_num": 8,
        "best_val_loss": torch.tensor(1.0),
        "config": {"dataset": "chars"},
        "optimizer": {},
    }
    torch.save({"model": tensors, "model_args": shape, **facts, **more}, "out/ckpt.pt")
    return model


def test_a_ckpt_gives_its_model_its_characters_and_its_step(alphabet):
    model, ids, loaded = write_ckpt(len(alphabet)), torch.arange(20)[None], isotron.load_model("out/ckpt.pt")
    torch.testing.assert_close(logits(loaded.decoder, ids), model(ids).logits, rtol=1e-4, atol=1e-4)
    assert loaded.tokenizer.encode("fox") == list(map(alphabet.index, "fox"))
    for steps in (10, 11):
        assert cli("train", "small.py", *SMALL, "--init_from=resume", f"--max_iters={steps}").code == 0
    assert [line["step"] for line in metrics("out")] == [9, 10, 11]
    assert Path("out/ckpt.pt").exists()


def test_a_ckpt_gives_adamws_state_so_the_next_step_is_torchs(alphabet):
    model = write_ckpt(len(alphabet)).train(False)
    named = dict(model.named_parameters())
    groups = [[one for one in named.values() if (one.ndim > 1) == is_matrix] for is_matrix in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "weight_decay": 0}],
        6e-5,
        (0.9, 0.95),
    )

    def step(ids, targets):
        torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def as_linear(name, tensor):
        return tensor.T.contiguous() if ".c_" in name and tensor.ndim == 2 else tensor

    for ids in torch.randint(len(alphabet), (8, 2, 17), generator=torch.Generator().manual_seed(0)):
        step(ids[:, :-1], ids[:, 1:])
    state, names = copy.deepcopy(optimizer.state_dict()), {id(one): name for name, one in named.items()}
    for number, parameter in enumerate(groups[0]):
        state["state"][number] = {
            key: as_linear(names[id(parameter)], x) for key, x in state["state"][number].items()
        }
    tensors = {name: as_linear(name, tensor) for name, tensor in model.state_dict().items()}
    torch.save(torch.load("out/ckpt.pt") | {"model": tensors, "optimizer": state}, "out/ckpt.pt")
    before = model.transformer.h[1].attn.c_attn.weight.detach().clone()
    ended = cli("train", "small.py", *SMALL, "--init_from=resume", "--max_iters=9")
    assert ended.code == 0 and "starts from zero" not in ended.err and "learning rate starts" not in ended.err
    rows = list(map(json.loads, cli("peek", "out/config.yaml", "--step", 9, "--json").out.splitlines()))
    step(*(torch.tensor([row[key] for row in rows]) for key in ("input_ids", "targets")))
    ours = torch.cat([weights("out")[f"layers.1.self_attn.{part}_proj.weight"] for part in "qkv"]).T
    assert relative_error(ours - before, model.transformer.h[1].attn.c_attn.weight.detach() - before) < 0.002


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("import os\nos.mkdir('sprung')", [], "bad.py, line 2: only plain assignments"),
        ("n_layer = __import__('os').mkdir('sprung')", [], "is not a plain value"),
        ("n_layer = 9 ** 9 ** 9", [], "bad.py, line 1"),
        ("n_layer = (", [], "not valid Python"),
        ("learning_rat = 1", [], "Did you mean learning_rate?"),
        ("n_layer = 2.5", [], "bad.py: n_layer: found 2.5"),
        ("", ["--n_layers=2"], "Did you mean n_layer?"),
        ("", ["--n_layer", "2"], "--n_layer needs a value"),
        ("", ["--init_from=resume", "--out_dir=absent"], "holds neither"),
        ("", ["--init_from=resume"], "is never run"),
    ],
)
def test_nothing_is_run_and_a_fault_is_named(text, flags, words):
    Path("bad.py").write_text(text)
    write_ckpt(30, trap=Trap())
    result = cli("train", "bad.py", *flags)
    assert (result.code, words in result.err, Path("sprung").exists()) == (2, True, False), result.err


def test_a_stray_flag_does_not_turn_an_isotron_command_into_nanogpts():
    assert "Write system.device=VALUE" in cli("config", "data.train=a.txt", "--device=cpu").err


def test_a_plan_for_a_resume_has_the_checkpoints_shape(alphabet):
    size = sum(weight.numel() for weight in write_ckpt(len(alphabet)).parameters())
    assert (
        json.loads(cli("plan", "small.py", "--init_from=resume", "--device=cpu", "--json").out)["parameters"]
        == size
    )
