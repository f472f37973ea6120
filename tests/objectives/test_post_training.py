"""What DPO, distillation and GRPO promise alike: exact resume, any micro-batch, LoRA, and every command."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import isotron
from isotron.config import load_config
from isotron.data.groups import Packing, Text
from isotron.data.tokens import IGNORED
from isotron.kernels import loss_ops, native
from isotron.objectives.dpo import DPO
from isotron.training.prepare import prepare_run
from tests.interop.stock import write_base
from tests.support import (
    FAMILIES,
    SHAPE,
    assert_same_bits,
    cli,
    decoder,
    family,
    history,
    lively,
    metrics,
    pairs,
    relative_error,
    train,
    weights,
    write_jsonl,
    write_stories,
)

RUN = [
    *("model.init_from=base", "data.sequence_length=72", "train.batch_size=5", "train.steps=6"),
    *("optimizer.lr=0.002", "eval.every=3", "log.every=1", "system.device=cpu", "system.precision=fp32"),
]
SAMPLED = "data.train=answered.jsonl", "objective.max_new_tokens=10"
REWARDED = *SAMPLED, "objective.rewards={name: regex, pattern: '[a-z]'}", "objective.group_size=3"
CASES = {
    "dpo": ("data.train=pairs.jsonl", "objective.name=dpo", "objective.cross_entropy=0.1"),
    "distill": ("data.train=stories.txt", "objective.teacher=teacher", "objective.cross_entropy=0.3"),
    "on-policy": (*SAMPLED, "objective.teacher=teacher", "objective.on_policy=0.5"),
    "grpo": REWARDED,
    "grpo with a penalty": (*REWARDED, "objective.beta=0.2"),
}
each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(autouse=True)
def _inputs():
    write_base("base", "llama", num_key_value_heads=2)
    write_base("teacher", "qwen3", hidden_size=32)
    write_jsonl("pairs.jsonl", pairs(50))
    write_jsonl("answered.jsonl", [{"prompt": one["prompt"], "completion": one["chosen"]} for one in pairs()])
    write_stories("stories.txt")


def run(case, name, *more):
    return train(*RUN, *CASES[case], f"run.dir={name}", *more)


def error_of(*overrides):
    ended = cli("train", *RUN, "run.dir=refused", *overrides)
    assert ended.code == 2 and not Path("refused").exists(), ended.err
    return " ".join(ended.err.split())


@each_case
@pytest.mark.parametrize("lora", [(), ("lora.rank=2", "lora.quantize=nf4", "lora.dropout=0.1")])
def test_a_stopped_run_resumes_bit_for_bit_without_its_cache(case, lora, stop_at, monkeypatch, tmp_path):
    run(case, "whole", *lora)
    stop_at(2, 5)
    for attempt in range(3):
        monkeypatch.setenv("ISOTRON_CACHE", str(tmp_path / f"cache-{attempt}"))
        run(case, "cut", *lora)
    assert_same_bits("cut", "whole")
    assert history("cut") == history("whole") and metrics("cut", "completion") == metrics(
        "whole", "completion"
    )
    assert all(line["grad_norm"] > 0 for line in metrics("whole"))


@each_case
def test_the_micro_batch_size_changes_nothing_and_every_command_knows_the_run(case):
    run(case, "one", "system.micro_batch_size=1", "system.kernels=false", "system.recompute=block")
    run(case, "run")
    for key in ("loss", "grad_norm"):
        expected = [line[key] for line in metrics("one")]
        assert [line[key] for line in metrics("run")] == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert all(relative_error(weight, weights("one")[name]) < 1e-4 for name, weight in weights("run").items())
    logged, found = metrics("run", "eval")[-1], json.loads(cli("eval", "run", "--json").out)
    own = {"dpo": "val_reward_margin", "distill": "val_kl", "on-policy": "val_kl"}.get(case, "val_reward")
    assert [found[key] for key in ("val_loss", own)] == pytest.approx(
        [logged["val_loss"], logged[own]], rel=1e-4
    )
    for command in ("peek run/config.yaml", "plan run/config.yaml", "report run", "export run out"):
        assert (ended := cli(*command.split())).code == 0, ended.err
    assert load_config("run/config.yaml").objective.name in Path("out/README.md").read_text()
    shown = {"dpo": "Reward accuracy", "distill": "KL", "on-policy": "KL"}.get(case, "no signal")
    assert shown.lower() in Path("report.html").read_text().lower()


@pytest.mark.parametrize("case", ["dpo", "grpo with a penalty"])
def test_a_run_made_longer_still_has_its_starting_weights_as_the_reference(case, monkeypatch):
    flat = "schedule.decay=constant", "schedule.warmup_steps=0"
    run(case, "whole", *flat)
    run(case, "grown", *flat, "train.steps=2")
    shutil.copytree("grown", "orphan")
    run(case, "grown", *flat)
    assert [line["loss"] for line in metrics("grown")] == pytest.approx(
        [line["loss"] for line in metrics("whole")], rel=1e-4
    )
    write_base("base", "llama", num_key_value_heads=2, seed=1)
    monkeypatch.setenv("ISOTRON_CACHE", str(Path("empty").absolute()))
    with pytest.raises(isotron.InputError, match=r"again, as its reference\. Its weights have changed"):
        run(case, "orphan", *flat)


def test_the_reference_is_scored_once_for_the_same_model_and_pairs(monkeypatch):
    scored, original = [], DPO.scored
    monkeypatch.setattr(DPO, "scored", lambda self, groups: scored.extend(groups) or original(self, groups))
    counts = []
    for name, keys in enumerate([(), ("objective.beta=0.3",), ("data.sequence_length=70",), ()]):
        if name == 3:
            write_base("base", "llama", num_key_value_heads=2, seed=1)
        run("dpo", name, "data.val=false", "objective.cross_entropy=0", *keys)
        counts.append(len(scored))
        assert metrics(str(name))[0]["loss"] == pytest.approx(0.693147, abs=1e-5)
    assert counts == [30, 30, 60, 90]


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("case", FAMILIES)
def test_answers_that_share_a_prompt_are_learned_as_if_each_stood_alone(case, kernels):
    keys = [*SHAPE, *family(case), "model.router_aux_loss_coef=0", "tokenizer.name=bytes"]
    given = [*keys, *CASES["dpo"], "data.sequence_length=72", "run.dir=run"]
    shares = prepare_run(load_config(None, given)).config.shares_prompts
    assert shares == (case not in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "phi3"))
    if not shares:
        return
    torch.manual_seed(0)
    bundles = [
        [Text.of(prompt, torch.randint(97, (length,)).tolist()) for length in lengths]
        for prompt, lengths in (([5, 6, 7, 8, 9, 10, 11, 12, 13], (9, 1, 4)), ([3], (2, 7)), ([1, 2], (8, 8)))
    ]
    found = []
    for shares_prompts in (True, False):
        rows = Packing(80, shares_prompts).pack(bundles)
        model = lively(decoder(*family(case)))
        ids, targets, positions = map(torch.from_numpy, rows[:3])
        with native.using(kernels, False):
            hidden = model(ids, positions, shares_prompts=shares_prompts).hidden
            losses = torch.nn.functional.cross_entropy(model.logits(hidden)[0], targets[0], reduction="none")
            losses[targets[0] != IGNORED].square().sum().backward()
        grads = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        found.append((rows.tokens, torch.cat(grads)))
    assert found[1][0] - found[0][0] == 2 * 8 + 1 and relative_error(found[0][1], found[1][1]) < 1e-4


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("sigmoid", 0.598139), ("sigmoid_norm", 0.656350), ("apo_zero", 0.950042), ("ipo", 18.0625)],
)
def test_a_pairs_loss_is_the_published_formulas(loss, expected):
    given = [*RUN, *CASES["dpo"], f"objective.loss={loss}", "objective.beta=0.1"]
    objective = DPO(prepare_run(load_config(None, given)).config)
    terms = objective._terms(torch.tensor([-4.0, -7]), torch.tensor([-5.0, -6]), torch.tensor([4, 2]))
    assert float(terms["loss"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.510826), (1, 0.368064), (0.5, 0.101749)])
def test_the_divergence_is_the_published_formulas(beta, expected):
    student, teacher = torch.tensor([[0.9, 0.1]]).log(), torch.zeros(1, 2)
    found = loss_ops.divergence(
        student,
        teacher,
        torch.zeros(1, 1).long(),
        torch.ones(1, 1),
        None,
        beta,
        1.0,
        loss_ops.plain_divergence,
    )
    assert float(found[0]) == pytest.approx(expected, abs=1e-6)


def test_a_model_learns_nothing_from_itself_and_with_all_cross_entropy_trains_as_if_alone():
    run("distill", "self", "objective.teacher=base", "objective.cross_entropy=0", "train.steps=1")
    assert abs(metrics("self")[0]["loss"]) < 1e-6 and metrics("self")[0]["grad_norm"] < 1e-5
    run("distill", "mixed", "objective.cross_entropy=1", "objective.temperature=2")
    train(*RUN, "data.train=stories.txt", "run.dir=alone")
    assert all(
        relative_error(weight, weights("alone")[name]) < 1e-4 for name, weight in weights("mixed").items()
    )


def test_a_teacher_may_be_a_run_with_a_padded_vocabulary_and_a_new_student_gets_its_tokenizer():
    small = *SHAPE, "data.train=stories.txt", "data.sequence_length=32", "train.steps=4"
    train(*small, "tokenizer.name=bpe", "tokenizer.vocab_size=300", "model.vocab_size=320", "run.dir=large")
    train("objective.teacher=large", "model.size=100k", *small[3:], "run.dir=student")
    student, teacher = isotron.load_model("student"), isotron.load_model("large")
    assert student.tokenizer.vocabulary == teacher.tokenizer.vocabulary and metrics("student")[-1]["kl"] > 0
    assert "has another tokenizer than the student" in error_of(*CASES["distill"], "objective.teacher=large")


def test_a_branch_with_another_loss_gets_its_own_beta_and_is_no_divergence():
    run("dpo", "first", "objective.margin=2", "objective.cross_entropy=0")
    assert metrics("first")[0]["loss"] == pytest.approx(0.693147, abs=1e-5)
    for loss, beta in (("ipo", 0.1), ("sigmoid_norm", 5)):
        branch = "checkpoint.branch_from=first", f"objective.loss={loss}", "guard.max_skipped_steps=1"
        assert train(*branch, "train.steps=9", f"run.dir={loss}").finished and not metrics(loss, "rollback")
        assert load_config(f"{loss}/config.yaml").objective.beta == beta


def test_the_loss_by_position_is_said_to_have_no_effect_on_pairs():
    ended = cli("plan", *RUN, *CASES["dpo"], "eval.by_position=true")
    assert "eval.by_position has no effect" in ended.out


def test_eval_compares_no_metric_of_the_reference_and_no_base_that_has_changed():
    run("dpo", "run")
    base = json.loads(cli("eval", "run", "--json").out)["base"]
    assert "val_cross_entropy" in base and not base.keys() & {"val_loss", "val_reward_accuracy"}
    write_base("base", "llama", num_key_value_heads=2, seed=1)
    ended = cli("eval", "run", "--json")
    assert "base" not in json.loads(ended.out) and "have changed since" in " ".join(ended.err.split())


def test_a_teacher_that_has_changed_stops_a_resume():
    run("distill", "run", "train.steps=2")
    write_base("teacher", "qwen3", hidden_size=32, seed=1)
    with pytest.raises(isotron.InputError, match=r"objective\.teacher"):
        run("distill", "run")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.train=pairs.jsonl", "objective.name=dpo"),
        ("data.train=stories.txt objective.name=dpo", "DPO needs a prompt with a chosen and a rejected"),
        ("data.train=answered.jsonl objective.name=dpo", "has the columns prompt, completion"),
        ("data.train=stories.txt objective.name=distill", "objective.teacher is not set"),
        ("data.train=stories.txt objective.teacher=./gone", "objective.teacher: "),
        ("data.train=answered.jsonl objective.name=grpo", "objective.rewards is not set"),
        ("data.train=stories.txt objective.rewards=json", "Sampling needs records with a prompt"),
        ("data.train=answered.jsonl objective.rewards=numeric", "numeric finds no number in the column"),
        ("data.train=answered.jsonl objective.rewards=numerik", "numeric"),
        ("data.train=answered.jsonl objective.rewards=regex", "regex needs a pattern"),
        ("data.train=answered.jsonl objective.rewards=json objective.max_new_tokens=72", "max_new_tokens"),
        ("data.train=pairs.jsonl objective.name=dpo objective.loss=dapo", "dpo has no loss dapo"),
        ("data.train=pairs.jsonl objective.name=orpo", "objective.name=dpo objective.loss=orpo"),
        ("data.train=pairs.jsonl objective.name=dpo objective.beta=0", "learns nothing at 0"),
    ],
)
def test_a_config_that_cannot_work_is_refused_before_any_work(keys, message):
    assert message in error_of(*keys.split())
