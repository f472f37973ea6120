"""The same run on any layout, on real gloo processes."""

import os
import random
from pathlib import Path

import pytest
import torch

import isotron
from isotron.kernels import build
from isotron.tools.verify import INT16_LIMITS, compare_runs
from tests.interop.stock import stock_model, write_base
from tests.parallel.ranks import train_all
from tests.support import (
    FAMILIES,
    LOOPED,
    architecture,
    assert_same_bits,
    cli,
    family,
    instructions,
    metrics,
    pairs,
    questions,
    relative_error,
    settings,
    train,
    weights,
    write_jsonl,
)

# Nothing divides evenly: the batch, the vocabulary, the MLPs' widths, or the layers over the stages.
COMMON = [
    *settings("hidden_size=32 num_attention_heads=4 intermediate_size=37"),
    *(
        "tokenizer.name=bytes",
        "data.sequence_length=16",
        "train.batch_size=7",
        "train.steps=10",
        "log.every=1",
    ),
    *(
        "optimizer.clip=0.1",
        "schedule.warmup_steps=0",
        "schedule.decay=constant",
        "eval.every=0",
        "eval.sequences=5",
    ),
    *(
        "sample.every=10",
        "sample.tokens=4",
        "sample.prompts=[a,bcd]",
        "system.device=cpu",
        "system.precision=fp32",
    ),
]
MODELS = {
    "qwen3": [*settings("num_hidden_layers=3 num_key_value_heads=2 z_loss=0.01"), "data.mask_documents=true"],
    "gpt2": [*settings("family=gpt2 num_hidden_layers=2"), "optimizer.name=adamw"],
    "experts": settings(
        "family=qwen3_moe num_hidden_layers=2 num_experts=32 moe_intermediate_size=9 num_shared_experts=1 "
        "shared_expert_gate=true tie_word_embeddings=false sliding_window=8"
    ),
    "recurrent": [
        *LOOPED,
        *settings("num_experts=8 loop_counts=[1,3] ponder_cost=0.01 router_aux_loss_coef=0.1"),
    ],
}
SEQUENCE, INTERLEAVED = "sequence_parallel=true", "pipeline_schedule=interleaved"
LAYOUTS = {
    2: [
        "dp=2",
        "dp=2 zero=2 micro_batch_size=3",
        "dp=2 zero=3 micro_batch_size=2 recompute=block",
        "tp=2",
        f"tp=2 {SEQUENCE} micro_batch_size=4 recompute=selective",
        "pp=2 micro_batch_size=2",
        "pp=2 micro_batch_size=4 pipeline_schedule=afab pipeline_cuts=[2] recompute=block",
        "dp=2 ep=2 zero=1 micro_batch_size=2",
        "cp=2 zero=3 micro_batch_size=4 recompute=selective",
        f"pp=2 {INTERLEAVED} micro_batch_size=2",
    ],
    4: [
        "dp=4 zero=3 shard_size=2",
        f"dp=2 tp=2 zero=3 {SEQUENCE}",
        "dp=2 pp=2 zero=1 micro_batch_size=2",
        f"tp=2 pp=2 {SEQUENCE} micro_batch_size=4",
        "dp=4 ep=2 zero=3 recompute=selective",
        "dp=2 ep=2 tp=2",
        "dp=2 ep=2 pp=2 micro_batch_size=2",
        "cp=4",
        "dp=2 cp=2 ep=4 zero=1",
        f"cp=2 tp=2 {SEQUENCE} recompute=block",
        f"cp=2 pp=2 zero=1 {INTERLEAVED} micro_batch_size=1 pipeline_cuts=[0,1,3]",
    ],
    8: ["dp=2 tp=2 pp=2 zero=1 micro_batch_size=2"],
}
# Variants of an axis that every model has been through.
ONLY = {
    LAYOUTS[2][1]: ["experts"],
    LAYOUTS[2][4]: ["gpt2"],
    LAYOUTS[2][6]: ["qwen3"],
    LAYOUTS[2][8]: ["experts", "recurrent"],
    LAYOUTS[2][9]: ["gpt2", "experts"],
    LAYOUTS[4][0]: ["qwen3"],
    LAYOUTS[4][7]: ["qwen3"],  # It has two KV heads, and some slices have no target.
    LAYOUTS[4][8]: ["experts"],
    LAYOUTS[4][9]: ["gpt2"],
    LAYOUTS[4][10]: ["qwen3"],
}
CASES = [
    (count, layout, model)
    for count, layouts in LAYOUTS.items()
    for layout in layouts
    for model in MODELS
    if model in ONLY.get(layout, ("experts", "recurrent") if "ep=" in layout else MODELS)
]
# Between them, these layouts of 4 processes have every axis. A family takes the first of a pair that it fits.
EVERY_AXIS = (
    (f"dp=2 ep=2 tp=2 zero=1 {SEQUENCE}", f"dp=2 tp=2 zero=3 {SEQUENCE}"),
    ("dp=2 pp=2 zero=1 micro_batch_size=2 recompute=block", "dp=4 zero=3 recompute=block"),
)
OLDER = ("qwen3", "qwen3_moe", "qwen2", "llama", "smollm3", "starcoder2", "gpt2", "recurrent")
BY_FAMILY = {
    case: [
        *(
            "model.num_hidden_layers=2",
            *family(case),
            "data.mask_documents=true",
            "train.steps=4",
            "sample.every=4",
        ),
        *["model.num_attention_heads=2"] * (case == "phi3"),
    ]
    for case in FAMILIES
    if case not in OLDER
}
FAMILY_CASES = [
    (case, layout)
    for case in BY_FAMILY
    for layout in (
        EVERY_AXIS[0][not architecture(*family(case)).num_experts],
        EVERY_AXIS[1][case == "gemma4"],
    )
]
FAMILY_CASES += [(case, "dp=2 cp=2") for case in ("gemma4", "gpt_oss", "phi3", "ministral3", "deepseek_v3")]
QWEN, WRONG = MODELS["qwen3"], "dp=2 zero=1 sanity_checks=false"
TUNED = [
    *(
        "model.hidden_size=null",
        "model.intermediate_size=null",
        "model.init_from=base",
        "data.train=dolly.jsonl",
    ),
    *("data.sequence_length=96", "data.test_size=2", "optimizer.lr=0.003", "optimizer.name=adamw"),
    *("eval.answers=2", "eval.answer_tokens=4", "eval.tasks=quiz.jsonl"),
]
ADAPTED = [*TUNED, "lora.rank=3"]
TUNINGS = {
    "tuned dp x pp": (4, TUNED, "dp=2 pp=2 zero=1 micro_batch_size=1"),
    "tuned tp": (2, TUNED, f"tp=2 {SEQUENCE}"),
    "adapted dp": (2, ADAPTED, "dp=2 zero=3 micro_batch_size=2 recompute=block"),
    "adapted frozen stage": (2, [*ADAPTED, "lora.tokens=[]"], "pp=2 pipeline_cuts=[0] micro_batch_size=2"),
    "adapted experts": (2, [*ADAPTED, "model.init_from=mixture"], "dp=2 ep=2"),
    "quantised experts": (2, [*ADAPTED, "model.init_from=mixture", "lora.quantize=int8"], "dp=2 ep=2 zero=3"),
    "quantised dp x tp": (4, [*ADAPTED, "lora.quantize=nf4", "lora.targets=[q_proj,output]"], "dp=2 tp=2"),
    "quantised pp": (2, [*ADAPTED, "lora.quantize=nf4"], "pp=2 micro_batch_size=2"),
    "adapted dp x tp": (4, ADAPTED, f"dp=2 tp=2 zero=2 {SEQUENCE}"),
    "adapted cp, interleaved": (4, ADAPTED, f"cp=2 pp=2 {INTERLEAVED} micro_batch_size=2"),
    "adapted tp x pp": (4, ADAPTED, "tp=2 pp=2 micro_batch_size=2"),
}
POST_TRAINED = [
    *TUNED[:3],
    "data.sequence_length=72",
    "optimizer.lr=0.001",
    "train.steps=4",
    "sample.every=4",
]
DPO = [*POST_TRAINED, "data.train=pairs.jsonl", "objective.name=dpo", "objective.cross_entropy=0.1"]
DISTILLED = [*POST_TRAINED, "objective.teacher=mixture", "objective.cross_entropy=0.2", "objective.beta=0.3"]
SAMPLED = ["data.train=answered.jsonl", "objective.max_new_tokens=6"]
GRPO = [
    *POST_TRAINED,
    *SAMPLED,
    "objective.rewards={name: regex, pattern: '[a-z]'}",
    "objective.group_size=3",
]
EXTENDED = [*QWEN, "data.stages=[{start_step: 5, sequence_length: 32, rope_theta: 50000}]"]
POST_TRAININGS = {
    "dpo dp": (2, DPO, "dp=2 zero=3"),
    "dpo tp x pp": (4, DPO, f"tp=2 pp=2 {SEQUENCE} micro_batch_size=2"),
    "dpo experts": (4, [*DPO, "model.init_from=mixture", "lora.rank=2"], "dp=2 ep=2 pp=2"),
    "distill tp x pp": (4, DISTILLED, f"tp=2 pp=2 {SEQUENCE} micro_batch_size=2"),
    "on-policy dp x tp": (4, [*DISTILLED, *SAMPLED, "objective.on_policy=0.5"], "dp=2 tp=2 zero=2"),
    "grpo dp": (2, [*GRPO, "objective.beta=0.1"], "dp=2 zero=3"),
    "grpo tp x pp": (4, [*GRPO, "objective.beta=0.1"], f"tp=2 pp=2 {SEQUENCE} micro_batch_size=2"),
    "grpo experts": (2, [*GRPO, "model.init_from=mixture"], "dp=2 ep=2"),
    "dpo cp": (2, DPO, "cp=2"),
    "distill cp": (2, [*DISTILLED, "eval.by_position=true"], "cp=2 zero=1"),
    "grpo cp, interleaved": (4, [*GRPO, "objective.beta=0.1"], f"cp=2 pp=2 {INTERLEAVED} micro_batch_size=2"),
    "extended": (4, EXTENDED, f"cp=2 pp=2 {INTERLEAVED} micro_batch_size=2"),
    "grpo quantised": (4, [*GRPO, "lora.rank=2", "lora.quantize=nf4", "train.batch_size=3"], "dp=4"),
}
GUARDED = [
    *QWEN,
    "guard.max_skipped_steps=2",
    "checkpoint.every=3",
    "eval.every=1",
    "checkpoint.keep_best=0",
    "log.grad_norms=true",
]
BF16 = "system.precision=bf16", "system.micro_batch_size=1", "train.steps=1"
IN_16_BITS = {
    "bf16 tied": ([*MODELS["gpt2"], *BF16], "dp=2"),
    "bf16 looped": ([*MODELS["recurrent"], *BF16, "model.loop_counts=[3]"], "dp=2 zero=3"),
    "bf16 experts": ([*MODELS["experts"], *BF16], "dp=2 zero=2"),
    "bf16 stages": ([*QWEN, *BF16], "pp=2"),
}
# int16 is for matmuls whose sides are all 48 or more, also in a shard and in a micro-batch.
INT16 = [
    *settings("num_hidden_layers=2 hidden_size=64 head_dim=24 intermediate_size=101"),
    *("train.batch_size=12", "system.precision=int16"),
]
IN_INT16 = ["dp=2 zero=3", f"tp=2 {SEQUENCE}", "pp=2 micro_batch_size=3"]
OTHERS = {
    2: {
        "rolled back": (GUARDED, "dp=2 zero=3", "bad steps"),
        "rolled back in stages": (GUARDED, "pp=2", "bad steps"),
        "full disk": (
            [*QWEN, "checkpoint.every=2", "checkpoint.background=false"],
            "dp=2 zero=1",
            "full disk",
        ),
        "adapted in bf16": ([*ADAPTED, "system.precision=bf16", "train.steps=2"], "dp=2 zero=3", None),
        **{name: (model, layout, None) for name, (model, layout) in IN_16_BITS.items()},
        **{f"int16 {layout}": (INT16, layout, None) for layout in IN_INT16},
        "compiled experts": (MODELS["experts"], "dp=2 ep=2 compile=true kernels=false", None),
        "wrong": (QWEN, WRONG, "averaged gradient"),
        "drifting": (QWEN, "tp=2 sanity_checks=true", "drifting copy"),
        "moving to ZeRO-3": ([*MODELS["experts"], "run.dir=moving", "train.steps=4"], "dp=2 zero=3", None),
        "dropout": ([*QWEN, "model.dropout=0.2"], "tp=2 sanity_checks=true", None),
        "dropout, first half": (
            [*QWEN, "model.dropout=0.2", "run.dir=resumed", "train.steps=5"],
            "tp=2",
            None,
        ),
        "dropout, second half": ([*QWEN, "model.dropout=0.2", "run.dir=resumed"], "tp=2", None),
        "compiled": (QWEN, f"tp=2 {SEQUENCE} compile=true", None),
        "overflow": ([*QWEN, "system.precision=fp16", "model.initializer_range=0.5"], "pp=2", None),
    },
    4: {
        "moving to cp x pp": ([*MODELS["experts"], "run.dir=moving", "train.steps=7"], "cp=2 pp=2", None),
        "imported": (
            ["model.init_from=stock", "model.hidden_size=null", "model.intermediate_size=null"],
            "dp=2 tp=2 zero=3",
            None,
        ),
    },
}


def overrides(name, model, layout=""):
    system = [f"system.{setting}" for setting in layout.split()]
    return [*COMMON, "data.train=rows.jsonl", f"run.dir={name}", *model, *system]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Gives the folder, and each run's error, after all runs on that many processes."""
    folder, errors, draw = tmp_path_factory.mktemp("layouts"), {}, random.Random(0)
    rows = [[draw.choice([*b"abcdefgh \xf0", 256]) for _ in range(17)] for _ in range(120)]
    masked = [[-100] * (cut := draw.randrange(15)) + row[cut:] for row in rows]
    write_jsonl(
        folder / "rows.jsonl", [{"input_ids": a, "labels": b} for a, b in zip(rows, masked, strict=True)]
    )
    stock_model("gpt2").save_pretrained(folder / "stock")
    write_base(folder / "base", "llama", num_key_value_heads=2)
    write_base(folder / "mixture", "qwen3_moe", tied=False, num_experts=4)
    write_jsonl(folder / "dolly.jsonl", instructions())
    write_jsonl(folder / "pairs.jsonl", pairs())
    write_jsonl(folder / "answered.jsonl", [{"prompt": p["prompt"], "answer": p["chosen"]} for p in pairs()])
    write_jsonl(folder / "quiz.jsonl", questions(150))

    def after(count):
        os.chdir(folder)
        if not errors:
            errors[1] = {name: train(*overrides(name, model)) for name, model in MODELS.items()}
            train(*overrides("moving", MODELS["experts"]), "train.steps=2")
        for size in (size for size in LAYOUTS if size <= count and size not in errors):
            wanted = {
                f"{model} {layout}": (MODELS[model], f"{layout} sanity_checks=true", None)
                for processes, layout, model in CASES
                if processes == size
            } | OTHERS.get(size, {})
            wanted |= {
                name: (model, f"{layout} sanity_checks=true", None)
                for name, (processes, model, layout) in (TUNINGS | POST_TRAININGS).items()
                if processes == size
            }
            wanted |= {
                f"{case} {layout}": (BY_FAMILY[case], f"{layout} sanity_checks=true", None)
                for case, layout in FAMILY_CASES
                if size == 4
            }
            errors[size] = None  # So that a crash is not run again for each test.
            errors[size] = train_all(
                size, {name: (overrides(name, *rest), fault) for name, (*rest, fault) in wanted.items()}
            )
        return errors[count]

    return after


def assert_same_run(found, expected, zero=1e-12):
    for kind, key, limit in (
        ("train", "loss", 1e-4),
        ("train", "grad_norm", 1e-3),
        ("eval", "val_loss", 1e-4),
    ):
        ours, theirs = ({line["step"]: line[key] for line in metrics(run, kind)} for run in (found, expected))
        assert {step: ours[step] for step in theirs} == pytest.approx(theirs, rel=limit, abs=zero), key
    ours, theirs = weights(found), weights(expected)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert torch.equal(ours[name], theirs[name]) or relative_error(ours[name], theirs[name]) < 1e-3, name
    assert weights(found, "optimizer").keys() == weights(expected, "optimizer").keys()
    assert metrics(found, "sample") == metrics(expected, "sample") != []


def test_the_reference_runs_clip_and_leave_experts_idle(runs):
    runs(1)
    assert all(line["grad_norm"] > 0.1 for model in MODELS for line in metrics(model))
    assert all(line["expert_load_min"] == 0 for line in metrics("experts"))


@pytest.mark.parametrize(("count", "layout", "model"), CASES)
def test_a_layout_is_the_run_of_one_process(runs, count, layout, model):
    assert runs(count)[f"{model} {layout}"] is None
    assert_same_run(f"{model} {layout}", model)


@pytest.mark.parametrize(("case", "layout"), FAMILY_CASES)
def test_every_family_is_the_run_of_one_process_on_every_axis(runs, case, layout):
    assert runs(4)[f"{case} {layout}"] is None
    if not Path(case).exists():
        train(*overrides(case, BY_FAMILY[case]))
    assert_same_run(f"{case} {layout}", case)


@pytest.mark.parametrize(
    ("keys", "layout", "reason"),
    [
        ("family=gemma4", "pp=2", "model.hidden_size_per_layer_input needs each layer's own embedding"),
        ("num_kv_shared_layers=1", "pp=2", "model.num_kv_shared_layers needs an earlier layer's keys"),
        ("family=qwen3_5 linear_num_key_heads=3", "tp=2", "2 does not divide model.linear_num_key_heads"),
        ("family=qwen3_5", "cp=2", "gated_delta layers of qwen3_5 carry a state along the sequence"),
        ("family=lfm2", "cp=2", "carry a state along the sequence"),
        ("family=llama", "cp=4", "4 does not divide model.num_attention_heads (2)"),
        ("family=llama", "cp=3", "data.sequence_length (16) cannot be cut into 3 equal slices"),
        ("family=gemma4 num_global_key_value_heads=1", "tp=2", "not divide model.num_global_key_value_heads"),
    ],
)
def test_a_layout_that_a_family_cannot_take_is_refused_before_any_work(keys, layout, reason, tiny):
    ended = cli("train", *tiny, *settings(keys), f"system.{layout}")
    assert ended.code == 2 and reason in " ".join(ended.err.split()) and not Path("run").exists()


def test_a_wrongly_scaled_gradient_is_noticed(runs):
    runs(2)
    with pytest.raises(AssertionError, match="grad_norm"):
        assert_same_run("wrong", "qwen3")
    assert "gradient norm" in [
        check.name for check in compare_runs(Path("wrong"), Path("qwen3")) if not check.holds
    ]


def test_collectives_compile_with_their_block(runs):
    assert runs(2)["compiled"] is None
    assert_same_run("compiled", "qwen3")


def test_experts_compile_with_any_count_of_rows(runs):
    assert runs(2)["compiled experts"] is None
    assert_same_run("compiled experts", "experts")


@pytest.mark.parametrize("name", IN_16_BITS)
def test_weights_gathered_in_bf16_give_one_process_s_fp32_gradients(runs, name):
    """A micro-batch is one row on any layout, so only a sum in 16 bits could make much difference."""
    assert runs(2)[name] is None
    alone = train(*overrides(f"{name} alone", IN_16_BITS[name][0]))
    ours, theirs = weights(name, "optimizer"), weights(alone.run_dir, "optimizer")
    for slot in (slot for slot in theirs if slot.endswith((".exp_avg", ".momentum")) and theirs[slot].any()):
        assert relative_error(ours[slot], theirs[slot]) < 1e-5, slot


@pytest.mark.skipif(not build.suits_this_cpu(), reason="the kernels need x86 Linux with AVX2")
def test_in_int16_a_layout_stays_within_the_stated_limits_of_one_process(runs):
    errors = runs(2)
    train(*overrides("int16 alone", INT16))
    train(*overrides("int16 exact", [*INT16, "system.precision=fp32", "train.steps=1"]))
    for name in (f"int16 {layout}" for layout in IN_INT16):
        assert errors[name] is None
        assert metrics(name)[0]["grad_norm"] != pytest.approx(
            metrics("int16 exact")[0]["grad_norm"], rel=1e-6
        )
        for key, limit in zip(("loss", "grad_norm"), INT16_LIMITS, strict=True):
            found, expected = ([line[key] for line in metrics(run)] for run in (name, "int16 alone"))
            assert found == pytest.approx(expected, rel=limit), name


def test_the_sanity_checks_notice_a_copy_that_drifts(runs):
    assert "after step 1, the ranks' copies of norm.weight differ" in runs(2)["drifting"]


def test_with_dropout_copies_agree_and_a_resume_changes_no_bit(runs):
    assert runs(2)["dropout"] is None
    assert_same_bits("resumed", "dropout")


def test_all_ranks_skip_the_steps_that_one_process_skips_in_fp16(runs):
    assert runs(2)["overflow"] is None
    train(*overrides("overflow alone", OTHERS[2]["overflow"][0]))
    assert metrics("overflow", "skipped") == metrics("overflow alone", "skipped") != []
    assert metrics("overflow", "eval")[0]["val_loss"] == pytest.approx(
        metrics("overflow alone", "eval")[0]["val_loss"], rel=0.02
    )


def test_a_run_moves_from_layout_to_layout_and_back(runs):
    runs(4)
    assert isotron.export("moving", "exported").architecture == "isotron"
    train(*overrides("moving", MODELS["experts"]))
    assert [line["step"] for line in metrics("moving", "eval")] == [2, 4, 7, 10]
    assert_same_run("moving", "experts")


def test_each_rank_reads_its_part_of_a_stock_model(runs):
    assert runs(4)["imported"] is None
    train(*overrides("imported alone", OTHERS[4]["imported"][0]))
    assert_same_run("imported", "imported alone")


@pytest.mark.parametrize("name", TUNINGS)
def test_tuning_and_its_evaluation_are_the_same_on_any_layout(runs, name):
    count, model, _ = TUNINGS[name]
    assert runs(count)[name] is None
    train(*overrides(alone := f"{name} alone", model))
    assert_same_run(name, alone)
    assert metrics(name, "task") == metrics(alone, "task") != []
    assert metrics(name, "test")[0]["test_loss"] == pytest.approx(
        metrics(alone, "test")[0]["test_loss"], rel=1e-4
    )
    assert (
        Path(name, "answers/step_000000010.jsonl").read_text()
        == Path(alone, "answers/step_000000010.jsonl").read_text()
    )


@pytest.mark.parametrize("name", POST_TRAININGS)
def test_post_training_and_its_samples_are_the_same_on_any_layout(runs, name):
    count, model, _ = POST_TRAININGS[name]
    assert runs(count)[name] is None
    train(*overrides(alone := f"{name} alone", model))
    assert_same_run(name, alone, zero=1e-7)  # GRPO's loss is a sum of advantages that cancel.
    assert metrics(name, "completion") == metrics(alone, "completion")


def test_frozen_weights_in_bf16_are_sharded_beside_adapters_in_fp32(runs):
    assert runs(2)["adapted in bf16"] is None
    train(*overrides("bf16 alone", OTHERS[2]["adapted in bf16"][0]))
    assert metrics("adapted in bf16")[-1]["loss"] == pytest.approx(
        metrics("bf16 alone")[-1]["loss"], rel=0.02
    )


@pytest.mark.parametrize("name", ["rolled back", "rolled back in stages"])
def test_one_ranks_bad_gradient_rolls_all_ranks_back(runs, poison, name):
    assert runs(2)[name] is None
    poison([5, 6])
    train(*overrides(alone := f"{name} alone", GUARDED))
    assert metrics(name, "rollback") == metrics(alone, "rollback") != []
    assert_same_run(name, alone)
    assert metrics(name)[-1]["grad_norms"] == pytest.approx(metrics(alone)[-1]["grad_norms"], rel=1e-3)


def test_one_ranks_full_disk_is_the_error_of_all(runs):
    assert "step_000000004 could not be saved: No space left" in runs(2)["full disk"]
    assert [path.name for path in Path("full disk/checkpoints").iterdir()] == ["step_000000002"]
