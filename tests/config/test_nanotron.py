"""nanotron's configs and checkpoints."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import save_file

import isotron
from isotron.config import load_config
from isotron.config.derive import without_data
from isotron.config.resolved import schedule_of
from isotron.training.prepare import prepare_run
from tests.interop.stock import stock_model
from tests.support import (
    SHARED,
    batches,
    cli,
    documents,
    logits,
    metrics,
    shared,
    steps_saved,
    weights,
    write_jsonl,
    write_stories,
)

SHAPE = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SHAPE |= {"vocab_size": 263, "max_position_embeddings": 256}
RATES, MODEL, DATASET = (
    "optimizer.learning_rate_scheduler",
    "model.model_config",
    "data_stages.0.data.dataset",
)
FILES = sorted(path.name for path in SHARED.glob("nanotron/*.yaml")) or ["tiny_llama.yaml"]


def written(**changes):
    """A small config, with values at dotted keys. `...` removes one."""
    values = {
        "general": {"project": "tests"},
        "parallelism": {"dp": 1, "pp": 1, "tp": 1},
        "model": {"model_config": dict(SHAPE), "init_method": {"std": 0.025}, "dtype": "float32"},
        "tokenizer": {"tokenizer_name_or_path": "bytes"},
        "tokens": {
            "sequence_length": 16,
            "train_steps": 10,
            "micro_batch_size": 2,
            "batch_accumulation_per_replica": 2,
        },
        "optimizer": {
            "optimizer_factory": {"name": "adamW"},
            "zero_stage": 0,
            "weight_decay": 0.1,
            "accumulate_grad_in_fp32": True,
        },
        "checkpoints": {"checkpoints_path": "run", "checkpoint_interval": 4},
        "data_stages": [{"name": "a", "start_training_step": 1, "data": {"dataset": None}}],
    }
    for dotted, value in ({RATES: {"learning_rate": "1e-3"}} | changes).items():
        *parents, last = (int(part) if part.isdecimal() else part for part in dotted.split("."))
        place = values
        for parent in parents:
            place = place[parent] if isinstance(parent, int) else place.setdefault(parent, {})
        place.pop(last) if value is ... else place.__setitem__(last, value)
    Path("config.yaml").write_text(yaml.dump(values))
    return "config.yaml"


def translated(**changes):
    return without_data(load_config(written(**changes)))


@pytest.mark.parametrize("name", FILES)
def test_every_published_file_translates_and_plans_with_no_network(name, monkeypatch):
    path = shared(f"nanotron/{name}")
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("it used the network"))
    result = cli("plan", "--config-file", path, "--json")
    if name.startswith("unsupported_"):
        assert (result.code, name[12:-5] in result.err.lower()) == (2, True)
        return
    theirs, plan = yaml.safe_load(path.read_text()), json.loads(result.out)
    tokens = theirs["tokens"]
    batch = (
        tokens["micro_batch_size"] * tokens["batch_accumulation_per_replica"] * theirs["parallelism"]["dp"]
    )
    assert (plan["steps"], plan["tokens_per_step"]) == (
        tokens["train_steps"],
        batch * tokens["sequence_length"],
    )
    assert sum("no effect here" in note for note in plan["notes"]) == 1
    alone = json.loads(
        cli("plan", path, "system.dp=1", "system.cp=1", "system.tp=1", "system.pp=1", "--json").out
    )
    assert (alone["devices"], alone["tokens_per_step"], alone["parameters"]) == (
        1,
        plan["tokens_per_step"],
        plan["parameters"],
    )
    Path("ours.yaml").write_text(shown := cli("config", path).out)
    assert cli("config", "ours.yaml").out == shown


def test_published_models_have_their_published_sizes_and_notes():
    for name, size in (
        ("smollm2_135M", 134_515_008),
        ("smollm3_stage1", 3_075_098_624),
        ("finemath_160B", 3_212_749_824),
    ):
        assert json.loads(cli("plan", shared(f"nanotron/{name}.yaml"), "--json").out)["parameters"] == size
    assert (
        "moe_config is repeated. The last value counts" in cli("config", shared("nanotron/qwen_moe.yaml")).err
    )
    assert load_config(shared("nanotron/smollm3_long_context.yaml")).system.cp == 4


@pytest.mark.slow
def test_the_published_3d_config_trains_on_its_8_processes_switches_stage_and_resumes():
    write_stories("a.txt"), write_stories("b.txt", documents(seed=1))
    given = [
        "train",
        "--config-file",
        shared("nanotron/tiny_llama_2024_3d.yaml"),
        "tokenizer.name=bytes",
        "run.dir=run",
    ]
    given += ["data.train=a.txt", "data.stages=[{name: later, start_step: 10, train: b.txt}]"]
    assert cli(*given).code == 0
    assert [(line["step"], line["sources"]) for line in metrics("run", "stage")] == [(10, ["b.txt"])]
    assert (steps_saved("run"), len(list(Path("run/checkpoints/step_000000015/model").iterdir()))) == (
        [10, 15],
        8,
    )
    first = weights("run")
    shutil.rmtree("run/checkpoints/step_000000015")
    assert cli(*given).code == 0
    torch.testing.assert_close(weights("run"), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "0 .5 1 .8875 .775 .6625 .55 .4375 .325 .2125 .1"),
        ({"lr_decay_style": "cosine"}, "0 .5 1 .9657 .8682 .7222 .55 .3778 .2318 .1343 .1"),
        ({"lr_decay_style": "1-sqrt"}, "0 .5 1 .6818 .55 .4489 .3636 .2885 .2206 .1581 .1"),
        (
            {"lr_decay_style": "1-sqrt", "lr_decay_starting_step": 5, "lr_decay_steps": 4},
            "0 .5 1 1 1 1 .55 .3636 .2206 .1 .1",
        ),
        ({"lr_warmup_style": "constant"}, "1 1 1 .8875 .775 .6625 .55 .4375 .325 .2125 .1"),
        ({"lr_decay_starting_step": 6}, "0 .5 1 1 1 1 1 .775 .55 .325 .1"),
        ({"lr_warmup_steps": 0}, "1 .91 .82 .73 .64 .55 .46 .37 .28 .19 .1"),
        ({"lr_warmup_steps": 0, "lr_decay_steps": 0}, "1 " * 11),
        ({"lr_decay_steps": 0}, "0 .5 1" + " .1" * 8),
        ({"min_decay_lr": None}, "0 .5" + " 1" * 9),
    ],
)
def test_the_schedule_is_nanotrons(keys, expected):
    schedule = translated(
        **{RATES: {"learning_rate": 1, "min_decay_lr": 0.1, "lr_warmup_steps": 2} | keys}
    ).schedule
    assert [schedule_of(schedule).lr_factor(step) for step in range(1, 12)] == pytest.approx(
        list(map(float, expected.split())), abs=1e-4
    )


def test_weights_decay_unless_nanotrons_name_for_them_is_excluded():
    patterns = [".*token_embedding.*", r"model\.decoder\.1\..*qkv", ".*layernorm"]
    changes = {
        "optimizer.weight_decay_exclude_named_params": patterns,
        "tokens.train_steps": 1,
        "checkpoints.save_initial_state": True,
    }
    changes |= {
        "optimizer.optimizer_factory": {"name": "sgd"},
        "optimizer.clip_grad": 1e-30,
        f"{RATES}.learning_rate": 1,
    }
    isotron.train(load_config(written(**changes)))
    before, after = weights("run", step=0), weights("run")
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert kept == {name for name in before if re.search(r"embed|layernorm|1.self_attn.[qkv]", name)}
    assert translated().optimizer.no_decay == ()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"model.make_vocab_size_divisible_by": 64, "parallelism.tp": 2},
            {"model.vocab_size": 384, "system.sequence_parallel": False},
        ),
        (
            {"parallelism.tp": 2, "parallelism.tp_mode": "reduce_scatter", "parallelism.pp": 2},
            {"system.sequence_parallel": True, "system.pipeline_schedule": "afab"},
        ),
        (
            {"model.init_method": {"use_mup": True}, "model.dtype": ...},
            {"model.mup": True, "system.precision": "bf16"},
        ),
        (
            {"model.init_method.scaling_method": "none"},
            {"model.init_output": "plain", "model.initializer_range": 0.025},
        ),
        (
            {"optimizer.optimizer_factory": ..., "optimizer.adam_beta2": 0.99, "optimizer.zero_stage": 2},
            {"optimizer.betas": (0.9, 0.99), "system.zero": 1, "optimizer.clip": None},
        ),
        (
            {
                f"{MODEL}.interleaved_rotary": True,
                f"{MODEL}.z_loss_enabled": True,
                f"{MODEL}.attention_bias": True,
            },
            {"model.rope_interleaved": True, "model.z_loss": 1e-4, "model.attention_bias": False},
        ),
        (
            {
                f"{MODEL}.is_qwen2_config": True,
                f"{MODEL}.no_rope_layer": 3,
                f"{MODEL}.sliding_window_size": 8,
                f"{MODEL}.moe_config": {"layers": [1], "enable_shared_expert": True},
            },
            {
                "model.full_attention_layers": (2,),
                "model.mlp_only_layers": (0, 2),
                "model.norm_topk_prob": False,
                "model.shared_expert_gate": True,
            },
        ),
        (
            {MODEL: {"is_starcoder2_config": True, "hidden_size": 32, "attn_pdrop": 0}},
            {
                "model.family": "starcoder2",
                "model.num_key_value_heads": 1,
                "model.attention_dropout": 0,
                "model.embedding_dropout": 0.1,
                "model.hidden_act": "gelu_new",
            },
        ),
        (
            {"profiler": {"profiler_export_path": "/traces", "repeat": 2, "active": 2}},
            {"profile.start": (6, 10), "profile.steps": 2, "profile.dir": "/traces"},
        ),
        (
            {
                "s3_upload": {"upload_s3_path": "s3://b/a", "remove_after_upload": True},
                "checkpoints.resume_checkpoint_path": "s3://b/a/",
            },
            {
                "checkpoint.remote": "s3://b/a",
                "checkpoint.remove_after_upload": True,
                "checkpoint.branch_from": None,
            },
        ),
        (
            {
                "lighteval": {
                    "tasks": {
                        "tasks": "custom|arc:easy|5|1,leaderboard|mmlu:anatomy|0|0,custom|odd|0|0,arc:easy|0",
                        "max_samples": 9,
                    },
                    "generation": {"sampler": "TOP_P", "n_samples": 2},
                }
            },
            {
                "eval.tasks": ("arc_easy@5", "mmlu_anatomy@0", "arc_easy@0"),
                "eval.tasks_every": 4,
                "eval.task_items": 9,
                "sample.top_p": 0.9,
                "sample.top_k": 0,
                "sample.count": 2,
            },
        ),
        (
            {
                "logging": {"log_level": "passive", "log_level_replica": "warning"},
                "general.benchmark_csv_path": "b.csv",
            },
            {"log.level": "auto", "log.other_ranks": "warning", "log.benchmark_csv": "b.csv"},
        ),
    ],
)
def test_a_key_gets_its_meaning(changes, expected):
    found = translated(**changes).flat()
    assert {key: found[key] for key in expected} == expected


def test_validation_and_test_limits_really_run():
    write_jsonl("a.jsonl", [{"body": text} for text in documents()])
    limits = {"tokens.val_check_interval": 5, "tokens.limit_val_batches": 2, "tokens.limit_test_batches": 3}
    isotron.train(
        load_config(
            written(**limits, **{DATASET: {"hf_dataset_or_datasets": "a.jsonl", "text_column_name": "body"}})
        )
    )
    assert [(line["step"], line["val_tokens"]) for line in metrics("run", "eval")] == [
        (5, 2 * 64),
        (10, 2 * 64),
    ]
    assert [(line["step"], line["test_tokens"]) for line in metrics("run", "test")] == [(10, 3 * 64)]


def test_a_fraction_is_the_first_rows():
    write_jsonl("a.jsonl", texts := documents(10))
    (opened,) = prepare_run(
        load_config(written(**{DATASET: {"hf_dataset_or_datasets": {"a.jsonl": 0.39}}}))
    ).corpus.train.values()
    assert opened.count == sum(len(text.encode()) + 1 for text in texts[:3])


def test_sft_rows_are_the_prompt_the_completion_and_an_end_and_are_not_packed():
    write_jsonl(
        "a.jsonl", [{"prompt": "ab", "completion": "c"}] * 4 + [{"prompt": "x", "completion": "y"}] * 9
    )
    (batch,) = batches(
        prepare_run(
            load_config(written(**{DATASET: {"hf_dataset_or_datasets": "a.jsonl", "debug_max_samples": 4}}))
        ),
        1,
    )
    assert batch.ids[:, :4].tolist() == [[*b"abc", 256]] * 4
    assert batch.targets.tolist() == [[-100, ord("c"), 256] + [-100] * 13] * 4


@pytest.mark.parametrize(
    ("newer", "shares"), [({}, [10, 30]), ({"parallelism.context_parallel_size": 1}, [20, 20])]
)
def test_token_folders_without_weights_follow_the_year_of_the_schema(newer, shares):
    for name, count in (("a", 161), ("b", 481)):
        Path(name).mkdir()
        np.full(count, ord(name), "<u2").tofile(f"{name}/0.ds")
    planned = prepare_run(
        load_config(written(**newer, **{DATASET: {"dataset_folder": ["a", "b"]}, "tokenizer": ...}))
    )
    sources = [source for batch in batches(planned, 10) for source in batch.sources]
    assert [sources.count(name) for name in "ab"] == shares


def test_document_masking_leaves_a_documents_first_token_out_of_the_loss():
    write_jsonl("a.jsonl", ["abc"] * 100)
    masked = {
        f"{MODEL}.is_qwen2_config": True,
        f"{MODEL}._use_doc_masking": True,
        DATASET: {"hf_dataset_or_datasets": "a.jsonl"},
    }
    (batch,) = batches(prepare_run(load_config(written(**masked))), 1)
    assert batch.targets[0, :4].tolist() == [ord("b"), ord("c"), 256, -100]
    assert batch.positions[0, :5].tolist() == [0, 1, 2, 3, 0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"tokens.micro_batch": 1},
            "tokens.micro_batch is not a key of nanotron's. Did you mean micro_batch_size?",
        ),
        ({"parallelism.dp": ...}, "parallelism.dp is missing"),
        ({"parallelism.dp": 0}, "parallelism.dp: found 0"),
        ({"model.dtype": "int8"}, "model.dtype: found 'int8'"),
        ({"model.init_method.scaling_method": "LAYER_INDEX"}, "model.init_method.scaling_method"),
        ({"model.init_method": {"use_mup": False}}, "use_mup: it must be true"),
        ({"optimizer.optimizer_factory.name": "lion"}, "optimizer.optimizer_factory.name"),
        ({"optimizer.weight_decay_exclude_named_params": ["("]}, "not a regular expression"),
        ({f"{RATES}.min_decay_lr": 1}, "min_decay_lr: 1 is above learning_rate"),
        (
            {MODEL: {"is_starcoder2_config": True, "scale_attn_weights": False}},
            "model.model_config.scale_attn_weights",
        ),
        ({f"{MODEL}.is_llamoe_config": True}, "isotron has no LlaMoE"),
        ({"data_stages.0.start_training_step": 2}, "one stage must have start_training_step 1"),
        (
            {DATASET: {"dataset_folder": ["a", "b"], "dataset_weights": [1]}},
            "dataset_weights: it has 1 items",
        ),
        ({DATASET: {"dataset_folder": ["a"], "dataset_weights": [-1]}}, "dataset_weights"),
        ({"mine": {"a": 1}}, "mine is not a key"),
    ],
)
def test_what_cannot_be_honoured_is_an_error_that_names_its_key(changes, words):
    result = cli("config", written(**changes))
    assert (result.code, words in result.err) == (2, True), result.err


def test_unknown_sections_and_nulls_are_skipped_on_request():
    path = written(mine={"a": 1}, **{"tokens.odd": None})
    assert [
        cli("config", path, *flags).code for flags in (["--skip-null-keys"], ["--skip-unused-config-keys"])
    ] == [2, 2]
    assert cli("config", "--skip-null-keys", f"--config-file={path}", "--skip-unused-config-keys").code == 0


def write_checkpoint(tp, interleaved, tied, number="{}"):
    """Of a random Llama, in nanotron's layout. Returns the model."""
    shape = SHAPE | {"intermediate_size": 38}
    model = stock_model("mistral", tied, **shape, head_dim=6, sliding_window=None)
    theirs, folder = (
        {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()},
        Path("theirs/7"),
    )

    def write(name, parts, cut):
        (place := folder.joinpath("model", "model", *name.split("."))).mkdir(parents=True)
        if interleaved and "qkv" in name:
            parts[:2] = (part.unflatten(0, (-1, 2, 3)).transpose(1, 2).flatten(0, 2) for part in parts[:2])
        if cut is None:
            return save_file({"data": parts[0].clone()}, place / "model_weight.safetensors")
        for rank in range(tp):
            pieces, pairs, local, offset = [part.tensor_split(tp, cut)[rank] for part in parts], [], 0, 0
            for part, piece in zip(parts, pieces, strict=True):
                size, start = (
                    piece.shape[cut],
                    offset + sum(p.shape[cut] for p in part.tensor_split(tp, cut)[:rank]),
                )
                sides = (
                    [f"{at},{at + size},None", "None,None,None"][:: 1 - 2 * cut] for at in (local, start)
                )
                pairs.append("#".join(map("|".join, sides)))
                local, offset = local + size, offset + part.shape[cut]
            facts = {
                "version": "1.4",
                "unsharded_shape": f"({', '.join(map(number.format, torch.cat(parts).shape))})",
                "local_global_slices_pairs": ";".join(pairs),
            }
            save_file(
                {"data": torch.cat(pieces, cut)},
                place / f"model_weight_pp-rank-0-of-1_tp-rank-{rank}-of-{tp}.safetensors",
                facts,
            )
        return None

    write("token_position_embeddings.pp_block.token_embedding", [theirs["embed_tokens.weight"]], 0)
    write("final_layer_norm.pp_block", [theirs["norm.weight"]], None)
    if not tied:
        write("lm_head.pp_block", [theirs["lm_head.weight"]], 0)
    for layer in range(3):
        for name, parts, cut in (
            ("input_layernorm", ["input_layernorm"], None),
            ("post_attention_layernorm", ["post_attention_layernorm"], None),
            ("attn.qkv_proj", [f"self_attn.{side}_proj" for side in "qkv"], 0),
            ("attn.o_proj", ["self_attn.o_proj"], 1),
            ("mlp.gate_up_proj", ["mlp.gate_proj", "mlp.up_proj"], 0),
            ("mlp.down_proj", ["mlp.down_proj"], 1),
        ):
            write(
                f"decoder.{layer}.pp_block.{name}",
                [theirs[f"layers.{layer}.{part}.weight"] for part in parts],
                cut,
            )
    shape |= {"is_llama_config": True, "rope_interleaved": interleaved, "tie_word_embeddings": tied}
    (folder / "model_config.json").write_text(json.dumps(shape))
    (folder / "checkpoint_metadata.json").write_text(
        json.dumps({"version": "1.4", "metas": {"last_train_step": 7}})
    )
    Path("theirs/latest.txt").write_text("7")
    return model, shape


@pytest.mark.parametrize(("tp", "interleaved", "tied"), [(1, False, True), (2, True, False)])
def test_a_checkpoint_gives_its_model_from_any_layout(tp, interleaved, tied):
    (model, _), ids = write_checkpoint(tp, interleaved, tied), torch.arange(20)[None]
    torch.testing.assert_close(
        logits(isotron.load_model("theirs").decoder, ids), model(ids).logits, rtol=1e-4, atol=1e-4
    )
    assert isotron.export("theirs/7", "out", tokenizer="bytes").architecture == "llama"
    next(Path("theirs").rglob("*o_proj/*")).unlink()
    assert "lacks" in cli("export", "theirs", "other").err


def test_a_checkpoint_without_rope_interleaved_is_interleaved_also_under_its_own_config():
    (model, shape), ids = write_checkpoint(1, True, True), torch.arange(20)[None]
    del shape["rope_interleaved"]
    Path("theirs/7/model_config.json").write_text(json.dumps(shape))
    changes = {MODEL: shape, f"{RATES}.learning_rate": 0, "model.init_method": {"path": "theirs"}}
    isotron.train(load_config(written(**changes), ["train.steps=1"]))
    for name in ("theirs", "run"):
        found = logits(isotron.load_model(name).decoder, ids)
        torch.testing.assert_close(found, model(ids).logits, rtol=1e-4, atol=1e-4)


def test_a_checkpoint_of_the_converter_from_hugging_face_under_numpy_2_gives_its_model():
    (model, _), ids = write_checkpoint(1, False, False, "np.int64({})"), torch.arange(20)[None]
    (Path("theirs/7").rename("converted") / "checkpoint_metadata.json").unlink()
    found = logits(isotron.load_model("converted").decoder, ids)
    torch.testing.assert_close(found, model(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("schedule", "first"), [(True, 8), (False, 1)])
def test_a_run_goes_on_from_a_checkpoints_weights_but_never_from_its_optimizer(schedule, first):
    model, shape = write_checkpoint(2, False, True)
    changes = {
        MODEL: shape,
        f"{RATES}.learning_rate": 0,
        "checkpoints.resume_checkpoint_path": "theirs",
        "checkpoints.load_lr_scheduler": schedule,
    }
    result = cli("train", written(**changes))
    assert (result.code, "checkpoint.load_optimizer: nanotron's optimizer state" in result.err) == (2, True)
    assert cli("train", path := written(**changes, **{"checkpoints.load_optimizer": False})).code == 0
    assert cli("train", path, "train.steps=11").code == 0
    assert [line["step"] for line in metrics("run")] == list(range(first, 12))
    assert torch.equal(weights("run")["embed_tokens.weight"], model.lm_head.weight)


def test_a_resume_path_may_name_a_step_of_an_isotron_run_as_nanotron_spells_it(caplog):
    isotron.train(load_config(written()))
    for path, parent in (("run/4", "run/checkpoints/step_000000004"), ("run", "run"), ("absent", None)):
        changes = {"checkpoints.checkpoints_path": "anneal", "checkpoints.resume_checkpoint_path": path}
        assert translated(**changes).checkpoint.branch_from == parent
    assert caplog.text.count("starts from scratch") == 1
    assert translated(**{"checkpoints.resume_checkpoint_path": "./run/"}).checkpoint.branch_from is None
