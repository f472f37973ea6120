"""Whole runs beside TRL's trainers. Plain SGD on all the records makes the weights show every gradient."""

import os
from pathlib import Path

import pytest
import torch
import transformers

import isotron
from isotron.infer.policy import Policy
from tests.interop.stock import in_transformers, write_base
from tests.support import cli, metrics, pairs, relative_error, train, unavailable, write_jsonl

STEPS, LR, COUNT = 3, 0.05, 6
PAIRS = pairs(COUNT)
OURS = [
    *("model.init_from=base", "data.train=data.jsonl", "data.val=false", "data.sequence_length=80"),
    *(f"train.batch_size={COUNT}", f"train.steps={STEPS}", "optimizer.name=sgd", f"optimizer.lr={LR}"),
    *("optimizer.weight_decay=0", "optimizer.clip=0", "schedule.warmup_steps=0", "schedule.decay=constant"),
    *("system.device=cpu", "system.precision=fp32", "log.every=1", "run.dir=run"),
]
THEIRS = {
    "output_dir": "trl",
    "use_cpu": True,
    "bf16": False,
    "max_steps": STEPS,
    "per_device_train_batch_size": COUNT,
    "optim": "sgd",
    "learning_rate": LR,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


@pytest.fixture
def trl(monkeypatch):
    if not Path(os.environ.get("TRL", "none"), "trl").is_dir():
        unavailable("needs TRL, as `make test` has")
    monkeypatch.syspath_prepend(os.environ["TRL"])
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    write_base("base", "llama", num_key_value_heads=2)
    import trl

    return trl


def in_trl(trainer, config, records, **more):
    import datasets

    tokenizer = transformers.AutoTokenizer.from_pretrained("base", pad_token="<|endoftext|>")
    data = datasets.Dataset.from_list(records)
    run = trainer(
        model=in_transformers("base"), args=config, train_dataset=data, processing_class=tokenizer, **more
    )
    run.train()
    return run


def assert_same_training(peer, **names):
    """`names` gives TRL's name for more of our metrics."""
    for ours, theirs in ({"loss": "loss", "grad_norm": "grad_norm"} | names).items():
        expected = [line[theirs] for line in peer.state.log_history[:STEPS]]
        assert [line[ours] for line in metrics("run")] == pytest.approx(expected, rel=2e-4, abs=2e-5), ours
    assert cli("export", "run", "out", "--dtype", "fp32").code == 0
    start, found = in_transformers("base").state_dict(), in_transformers("out").state_dict()
    for name, weight in peer.model.state_dict().items():
        assert relative_error(found[name] - start[name], weight - start[name]) < 1e-3, name


@pytest.mark.parametrize(
    ("loss", "beta", "supervised"),
    [
        ("sigmoid", 0.1, 0),
        ("sigmoid_norm", 5, 0),
        ("apo_zero", 0.05, 0),
        ("ipo", 2, 0),
        ("sigmoid", 0.5, 0.3),
    ],
)
def test_dpo(trl, loss, beta, supervised):
    write_jsonl("data.jsonl", PAIRS)
    own = f"objective.loss={loss}", f"objective.beta={beta}", f"objective.cross_entropy={supervised}"
    train(*OURS, "objective.name=dpo", *own)
    config = trl.DPOConfig(**THEIRS, beta=beta, loss_type=[loss, "sft"], loss_weights=[1, supervised])
    assert_same_training(
        in_trl(trl.DPOTrainer, config, PAIRS, ref_model=in_transformers("base")),
        reward_margin="rewards/margins",
        reward_chosen="rewards/chosen",
        log_prob_rejected="logps/rejected",
    )


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_the_losses_without_a_reference(trl, loss):
    from trl.experimental import cpo, orpo

    class OnAnswers(orpo.ORPOTrainer):
        """TRL's ORPO also learns the prompts, where its CPO, like ours, learns the chosen answers alone."""

        def concatenated_forward(self, model, batch):
            chosen, *rest, _ = super().concatenated_forward(model, batch)
            lengths = (batch["chosen_labels"] != -100).sum(1)
            return chosen, *rest, -(chosen * lengths).sum() / lengths.sum()

    write_jsonl("data.jsonl", PAIRS)
    train(*OURS, "objective.name=dpo", f"objective.loss={loss}")
    common = THEIRS | {"remove_unused_columns": False}
    if loss == "simpo":
        config = cpo.CPOConfig(**common, loss_type="simpo", cpo_alpha=0, beta=2.5, simpo_gamma=1.375)
    else:
        config = orpo.ORPOConfig(**common, beta=0.1)
    peer = in_trl(cpo.CPOTrainer if loss == "simpo" else OnAnswers, config, PAIRS)
    assert_same_training(peer, reward_margin="rewards/margins")


def test_labelled_answers(trl):
    records = [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": index % 3 == 0}
        for index, pair in enumerate(PAIRS)
    ]
    write_jsonl("data.jsonl", records)
    train(*OURS, "objective.name=dpo")
    config = trl.KTOConfig(**THEIRS, loss_type="apo_zero_unpaired")
    peer = in_trl(trl.KTOTrainer, config, records, ref_model=in_transformers("base"))
    assert_same_training(peer, reward_chosen="rewards/chosen", reward_rejected="rewards/rejected")


@pytest.fixture
def samples(monkeypatch):
    """Each step's completions by prompt, which TRL then takes in place of its own."""
    steps, sample = [], Policy.sample

    def noted(self, prompts, *rest):
        completions = sample(self, prompts, *rest)
        steps.append({bytes(ids).decode(): own for ids, own in zip(prompts, completions, strict=True)})
        return completions

    monkeypatch.setattr(Policy, "sample", noted)
    return steps


def low_bytes(completion_ids, wanted, **_):
    return [
        float(sum(token < most for token in ids)) for ids, most in zip(completion_ids, wanted, strict=True)
    ]


def ends_or_abstains(prompts, completion_ids, **_):
    return [
        None if len(text) % 2 else float(len(ids) < 12)
        for text, ids in zip(prompts, completion_ids, strict=True)
    ]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"loss": "dr_grpo", "scale_rewards": "none", "temperature": 0.7},
        {"loss": "grpo", "scale_rewards": "batch", "beta": 0.5},
        {"mask_truncated": True, "beta": 0.1, "temperature": 1.3},
    ],
)
def test_grpo(trl, samples, own_registry, keys):
    model = in_transformers("base")
    model.model.embed_tokens.weight.data[256] *= 4  # So that some completions end.
    model.save_pretrained("base")
    records = [{"prompt": pair["prompt"], "wanted": 40 * index} for index, pair in enumerate(PAIRS)]
    write_jsonl("data.jsonl", records)
    isotron.register("reward", "low")(low_bytes)
    isotron.register("reward", "ends")(ends_or_abstains)
    own = "objective.rewards=[low, {name: ends, weight: 2}]", "objective.group_size=4"
    train(*OURS, *own, "objective.max_new_tokens=12", *(f"objective.{k}={v}" for k, v in keys.items()))
    assert all(0 < line["truncated_share"] < 1 for line in metrics("run"))
    assert any(line["no_signal_share"] for line in metrics("run"))

    def replayed(prompts, trainer):
        own = samples[trainer.state.global_step]
        ids = [own[text][index % 4] for index, text in enumerate(prompts)]
        return {"prompt_ids": [[*text.encode()] for text in prompts], "completion_ids": ids, "logprobs": None}

    names = {"loss": "loss_type", "mask_truncated": "mask_truncated_completions"}
    config = trl.GRPOConfig(
        **THEIRS | {"per_device_train_batch_size": 4 * COUNT},
        **{names.get(key, key): value for key, value in keys.items()},
        num_generations=4,
        max_completion_length=12,
        reward_weights=[1, 2],
    )
    rewards = [low_bytes, ends_or_abstains]
    assert_same_training(
        in_trl(trl.GRPOTrainer, config, records, reward_funcs=rewards, rollout_func=replayed),
        reward="reward",
        **({} if keys.get("scale_rewards") == "batch" else {"no_signal_share": "frac_reward_zero_std"}),
        completion_length="completions/mean_length",
        truncated_share="completions/clipped_ratio",
    )


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_distillation_of_chats(trl, beta):
    from trl.experimental import gkd

    write_base("teacher", "qwen3", hidden_size=32)
    write_jsonl("data.jsonl", [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS])
    own = "objective.teacher=teacher", f"objective.beta={beta}", "objective.cross_entropy=0"
    train(*OURS, *own, "tokenizer.chat_template=plain", "data.packing=none")

    def collated(rows):
        texts = [([*row["prompt"].encode()], [*row["chosen"].encode(), 256]) for row in rows]
        ids = torch.tensor([(a + b + [0] * 80)[:80] for a, b in texts])
        labels = torch.tensor([([-100] * len(a) + b + [-100] * 80)[:80] for a, b in texts])
        return {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)}

    config = gkd.GKDConfig(**THEIRS, beta=beta, lmbda=0, dataset_kwargs={"skip_prepare_dataset": True})
    teacher = in_transformers("teacher")
    assert_same_training(in_trl(gkd.GKDTrainer, config, PAIRS, teacher_model=teacher, data_collator=collated))


def test_distillation_on_the_students_samples(trl, samples):
    write_base("teacher", "qwen3", hidden_size=32)
    records = [{"prompt": pair["prompt"]} for pair in PAIRS]
    write_jsonl("data.jsonl", records)
    own = "objective.on_policy=1", "objective.max_new_tokens=9", "objective.temperature=1.5"
    train(*OURS, "objective.teacher=teacher", *own)

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [samples[self.state.global_step][bytes(ids).decode()][0] for ids in prompt_ids]

    config = trl.DistillationConfig(**THEIRS, temperature=1.5, max_completion_length=9)
    assert_same_training(in_trl(Replaying, config, records, teacher_model=in_transformers("teacher")))
