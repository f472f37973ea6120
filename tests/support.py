"""Made-up text, small configs and ways to run the program, for all tests."""

import contextlib
import io
import json
import os
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open

import isotron
from isotron import plugins
from isotron.cli import main
from isotron.config import Architecture, load_config
from isotron.config.derive import without_data
from isotron.data import Cursor
from isotron.model import Decoder, initialise
from isotron.objectives import DeviceBatch, StepStats
from isotron.objectives.lm import NextToken
from isotron.training.prepare import prepare_run

SHARED = Path(__file__).parent.parent.parent / "shared" / "data"
SHAPE = ["model.hidden_size=32", "model.num_hidden_layers=2", "model.num_attention_heads=2"]
BATCH = ["tokenizer.name=bytes", "data.sequence_length=16", "train.batch_size=4", "train.steps=10"]
TINY = [*SHAPE, *BATCH, "run.dir=run", "system.device=cpu", "system.precision=fp32", "log.every=1"]
LOOPED = [
    *("model.family=recurrent", "model.num_hidden_layers=null", "model.prelude_layers=1"),
    *("model.coda_layers=1", "model.max_loop_iters=3", "model.num_experts=6"),
]
FAMILIES = dict.fromkeys(plugins.BUILT_IN["family"], "") | {
    "gemma2": "sliding_window=5 attn_logit_softcapping=1 final_logit_softcapping=2",
    "gemma3": "sliding_window=5",
    "gemma4": "sliding_window=5 num_hidden_layers=4 full_attention_layers=[1,3] num_kv_shared_layers=2",
    "gemma4 with experts": "sliding_window=5 hidden_size_per_layer_input=0 "
    "attention_k_eq_v=true num_experts=4",
    "qwen3_5": "linear_num_key_heads=4 linear_num_value_heads=8",
    "gpt_oss": "sliding_window=5 swiglu_limit=0.3",
    "phi3": "partial_rotary_factor=0.25 rope_scaling={rope_type:longrope,factor:8,"
    "original_max_position_embeddings:12,short_factor:[1,2],long_factor:[3,5]}",
    "lfm2": "conv_bias=true",
    "olmo3": "sliding_window=5",
    "olmoe": "clip_qkv=1.5",
    "ministral3": "rope_scaling={rope_type:yarn,factor:4,original_max_position_embeddings:6}",
    "deepseek_v3": "n_group=4 topk_group=2",
}
"""Every family, with the settings that make its own parts count in a model of `SHAPE` on a short text."""
_WORDS = "the a fox owl café naïve river stone sees finds likes keeps green quiet small old and near".split()  # noqa: SIM905


def unavailable(reason):
    """Skip a test for want of something from outside, except in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    if not (SHARED / name).exists():
        unavailable(f"needs {name} from the shared data")
    return SHARED / name


def hub_tokenizer(name):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, "tokenizer.json")
    except OSError:
        return unavailable(f"needs {name} from the hub")


def hub_model(name):
    try:
        return isotron.load_model(name, device="cpu")
    except isotron.IsotronError as error:
        if "the hub" not in str(error) and not isinstance(error, isotron.UnavailableError):
            raise
        return unavailable(f"needs {name} from the hub")


def documents(count=200, seed=0):
    """Each is unique, and some hold what trips a careless reader: quotes, commas and line ends."""
    draw = random.Random(seed)
    endings = [".", ', "said" the owl; twice.', ".\nThe end.", "\tand so on"]
    return [
        f"Story {seed}-{index}: {' '.join(draw.choices(_WORDS, k=draw.randint(3, 20)))}{draw.choice(endings)}"
        for index in range(count)
    ]


def write_stories(path, texts=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{text}\n<|endoftext|>\n" for text in texts or documents()).encode())
    return path


def write_jsonl(path, records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [record if isinstance(record, dict) else {"text": record} for record in records]
    path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return path


def write_parquet(path, texts):
    import pyarrow as pa
    from pyarrow import parquet

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({"text": texts}), path, row_group_size=20)


def instructions(count=40):
    """Dolly's shape, with texts short enough for a tiny model."""
    draw = random.Random(1)

    def words(most):
        return " ".join(draw.choices(_WORDS, k=draw.randint(1, most)))

    return [
        {
            "instruction": f"{index} {words(2)}?",
            "context": words(2) * (index % 3 == 0),
            "response": f"{words(4)}.",
            "category": "open_qa" if index % 2 else "other",
        }
        for index in range(count)
    ]


def pairs(count=40):
    """Prompts of several lengths, with answers that differ in length, and that sometimes start alike."""
    records = instructions(count)
    return [
        {
            "prompt": f"{record['instruction']} {record['context']}".strip(),
            "chosen": record["response"],
            "rejected": record["response"][:3] * (index % 2) + "no " + records[index - 1]["response"],
        }
        for index, record in enumerate(records)
    ]


def questions(count=12):
    draw = random.Random(2)
    return [
        {
            "query": " ".join(draw.choices(_WORDS, k=draw.randint(1, 6))),
            "choices": [
                " ".join([word, *draw.choices(_WORDS, k=index % 2)])
                for word in draw.sample(_WORDS, 2 + index % 3)
            ],
            "gold": index % 2,
        }
        for index in range(count)
    ]


def plan(source, *overrides):
    text = json.dumps(source, default=str, ensure_ascii=False)
    return prepare_run(load_config(None, [*BATCH, "run.dir=run", f"data.train={text}", *overrides]))


def all_ids(source, *overrides):
    """Every token of one source, in order."""
    (opened,) = plan(source, "data.val=false", "data.sequence_length=1", *overrides).corpus.train.values()
    return np.concatenate([shard.ids()[:] for shard in opened.content.shards])[: opened.count].tolist()


def byte_ids(texts):
    return [token for text in texts for token in [*text.encode(), 256]]


def batches(planned, steps, cursor=None):
    return [batch for batch, _ in planned.loader.batches(cursor or Cursor(), steps)]


def rows(planned, steps, cursor=None):
    return [row for batch in batches(planned, steps, cursor) for row in batch.ids.tolist()]


def architecture(*overrides):
    base = [*SHAPE, "model.vocab_size=97", "model.max_position_embeddings=512", "train.steps=10"]
    base += LOOPED if "model.family=recurrent" in overrides else []
    return Architecture.of(without_data(load_config(None, [*base, *overrides])).model)


def decoder(*overrides, precision="fp32", device="cpu"):
    model = Decoder(architecture("model.initializer_range=0.1", *overrides), precision).to_empty(
        device=device
    )
    initialise(model, seed=1)
    return model


def lively(model):
    """Gains and biases leave their initial values, at which a mistake in them would not show."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and not name.endswith(".load"):
            tensor += 0.2 * torch.randn(tensor.shape, generator=generator)
    return model


@torch.no_grad()
def logits(model, ids, **options):
    return model.logits(model(ids, **options).hidden)


def training_loss(model, ids, targets, positions=None, scale=0.01, loops=None, stats=None):
    objective, scale = NextToken(model.arch), torch.tensor(scale, device=ids.device)
    stats = stats or StepStats(model.arch, objective.metrics, ids.device)
    return objective.forward(model, DeviceBatch(ids, targets, positions), scale, loops, stats)


def validation_loss(model, ids, targets, positions=None):
    return NextToken(model.arch).validation_loss(model, DeviceBatch(ids, targets, positions))


def gradients(model, *arguments):
    model.zero_grad()
    torch.manual_seed(3)
    training_loss(model, *arguments).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).cpu()


def settings(text):
    """`a=1 b=2` as overrides of the model's keys."""
    return [f"model.{setting}" for setting in text.split()]


def family(case):
    """Return the overrides of one of `FAMILIES`."""
    keys = [key.replace(":", ": ") for key in settings(f"family={case.split()[0]} {FAMILIES[case]}")]
    return LOOPED if case == "recurrent" else keys


def train(*overrides):
    return isotron.train(load_config(None, overrides))


def cli(*arguments):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return SimpleNamespace(code=end.value.code, out=out.getvalue(), err=err.getvalue())


def metrics(run_dir, kind="train"):
    lines = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def history(run_dir):
    figures = [(line["step"], line["loss"], line["grad_norm"], line["lr"]) for line in metrics(run_dir)]
    return figures, *(metrics(run_dir, kind) for kind in ("eval", "sample", "skipped", "stage", "rollback"))


def events(run_dir):
    return list(map(json.loads, Path(run_dir, "events.jsonl").read_text().splitlines()))


def snapshot(folder):
    """Every name under a folder, with each file's content."""
    paths = Path(folder).rglob("*")
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in paths}


def steps_saved(run_dir):
    return sorted(int(path.name[5:]) for path in Path(run_dir, "checkpoints").glob("step_?????????"))


def weights(run_dir, part="model", step=None):
    step = steps_saved(run_dir)[-1] if step is None else step
    folder = Path(run_dir, "checkpoints", f"step_{step:09d}", part)
    pieces = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name, place in json.loads(file.metadata()["DCP_SHARDING_INFO"]).items():
                piece, starts = file.get_tensor(name), place["saved_offsets"]
                box = tuple(
                    slice(start, start + size) for start, size in zip(starts, piece.shape, strict=True)
                )
                pieces.setdefault(name, []).append((box, piece))
    wholes = {}
    for name, parts in pieces.items():
        shape = [max(side.stop for side in sides) for sides in zip(*(box for box, _ in parts), strict=True)]
        wholes[name] = torch.full(shape, torch.nan)
        for box, piece in parts:
            wholes[name][box] = piece
        assert sum(piece.numel() for _, piece in parts) == wholes[name].numel(), f"{name} is not stored once"
    return wholes


def assert_same_bits(first_run, second_run):
    for part in ("model", "optimizer"):
        torch.testing.assert_close(weights(first_run, part), weights(second_run, part), rtol=0, atol=0)


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def branches(length=400):
    """Return the earliest keys, gaps and dense mask of a row with two prompts and their answers."""
    parts = [(0, 0, 140), (0, 140, 200), (0, 200, 330), (0, 330, 335), (335, 335, 340), (335, 340, 370)]
    first, gaps = torch.zeros(1, length, dtype=torch.int64), torch.zeros(1, length, 2, dtype=torch.int64)
    mask = torch.zeros(1, 1, length, length, dtype=torch.bool)
    for document, start, end in [*parts, (335, 370, length)]:
        prompt_end = 340 if document else 140
        first[0, start:end], gaps[0, start:end] = document, torch.tensor([min(prompt_end, start), start])
        mask[..., start:end, document:prompt_end] = mask[..., start:end, start:end] = True
    return first, gaps, mask.tril()


def positions_of(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
