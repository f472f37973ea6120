"""GRPO's built-in rewards, a plugin's, and the sampling that they score."""

import random
from pathlib import Path

import pytest
import torch

import isotron
from isotron import plugins
from isotron.config.objective import Reward
from isotron.infer.policy import sample_with_uniforms
from isotron.objectives import rewards  # noqa: F401
from tests.interop.stock import write_base
from tests.support import assert_same_bits, cli, metrics, steps_saved, train, write_jsonl

RUN = [
    *("model.init_from=base", "data.train=prompts.jsonl", "data.val=false", "objective.max_new_tokens=4"),
    *("train.batch_size=4", "train.steps=4", "objective.group_size=4", "log.every=1", "system.device=cpu"),
]


@pytest.fixture
def prompts(own_registry):
    write_base("base", "llama", num_key_value_heads=2)
    write_jsonl("prompts.jsonl", [{"prompt": f"{n} plus 1?", "answer": n + 1} for n in range(16)])


@pytest.mark.parametrize(
    ("reward", "text", "answer", "score"),
    [
        ("numeric", "3 and 4 make 7.", "3 + 4 = 7\n#### 7", 1),
        ("numeric", "7 is wrong, so 8", "#### 7", 0),
        ("numeric", "#### 1,234\nI took 3 steps.", 1234, 1),
        ("numeric", r"So \boxed{\frac{1}{2}} in 2 steps", 0.5, 1),
        ("numeric", "It costs -$18.50", "-18.5", 1),
        ("numeric", "from 10-12", "12", 1),
        ("numeric", "<think>#### 5</think> no idea", 5, 0),
        ("numeric", "1/0", 1, 0),
        ("numeric", "9" * 5000, 1, 0),
        ("numeric", "0", 0, 1),
        ("numeric", "2", r"2\sqrt{2}", None),
        ("numeric", r"\boxed{2^{2}}", 2, 0),
        ("numeric", "0.00001", "1e-5", 1),
        ("numeric", r"\boxed{\frac{-1}{2}}", "-1/2", 1),
        ("numeric", r"\boxed{1{,}250\text{ m}}", 1250, 1),
        ("numeric", "\\boxed{42}\n#### Step 2", 42, 1),
        ("exact", r"So \boxed{\frac{\sqrt{3}}{2}}.", r"\frac{\sqrt{3}}{2}", 1),
        ("numeric", "4", None, None),
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "Paris, I think", "Paris", 0),
        ("exact", "Well: <answer> Lutetia </answer>", ["Paris", "Lutetia"], 1),
        ({"name": "exact", "pattern": r"is (\w)"}, "It is A. No, it is B.", "B", 1),
        ({"name": "exact", "pattern": r"is (\w)"}, "B", "B", 0),
        ({"name": "regex", "pattern": "^Yes"}, "Yes, it is", None, 1),
        ({"name": "regex", "pattern": "^Yes"}, "No. Yes.", None, 0),
        ("json", ' {"a": [1]}\n', None, 1),
        ("json", '{"a": NaN}', None, 0),
        ("json", "7", None, 0),
        ("json", "[" * 100_000, None, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_built_in_rewards_score(reward, text, answer, score):
    reward = Reward(**reward) if isinstance(reward, dict) else Reward(name=reward)
    assert plugins.get("reward", reward.name)(reward, text, 0.0, {"answer": answer}) == score


def test_tokens_are_drawn_with_their_probabilities_at_the_temperature():
    torch.manual_seed(0)
    logits = torch.full((600,), -torch.inf)
    logits[places := [0, 255, 256, 599]] = torch.tensor([1.0, 2, 3, 4]).log() * 2
    found = sample_with_uniforms(logits.expand(20_000, -1), 2, torch.rand(20_000, 2, dtype=torch.float64))
    assert set(found) == set(places)
    assert [found.count(place) / 20_000 for place in places] == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)


def test_the_held_out_reward_rises(prompts):
    keys = "objective.rewards={name: regex, pattern: '^[a-z]'}", "optimizer.lr=0.01", "eval.temperature=1"
    train(
        *RUN, *keys, "data.val=prompts.jsonl", "train.steps=30", "objective.max_new_tokens=1", "run.dir=run"
    )
    first, *_, last = (line["val_reward"] for line in metrics("run", "eval"))
    assert first < 0.4 and last > 0.8


def test_a_plugin_gets_trls_arguments_and_its_random_numbers_resume(prompts, stop_at):
    calls = []

    @isotron.register("reward", "own")
    async def own(prompts, completions, completion_ids, answer, **rest):
        calls.append((prompts, completions, completion_ids, answer))
        return [random.random() for _ in completions]

    chats = [{"prompt": [{"role": "user", "content": str(n)}], "answer": n} for n in range(16)]
    write_jsonl("prompts.jsonl", chats)
    train(*RUN, "objective.rewards=[own, length]", "run.dir=whole")
    asked, completions, ids, answers = calls[0]
    assert asked == [chats[answers[0]]["prompt"]] * 4 and len(ids) == 4
    assert [[turn["role"] for turn in turns] for turns in completions] == [["assistant"]] * 4
    assert metrics("whole")[0]["rewards"].keys() == {"own", "length"}
    stop_at(2)
    for _ in range(2):
        train(*RUN, "objective.rewards=[own, length]", "run.dir=cut")
    assert_same_bits("cut", "whole")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("[float('nan')] * 4", "returned nan for the completion"),
        ("['1'] * 4", "returned '1' for the completion"),
        ("[1.0]", "returned 1 scores for 4 completions"),
        ("None", "It must list a score for each"),
    ],
)
def test_a_failing_reward_stops_the_run_saved_and_names_itself_and_the_record(prompts, fault, message):
    source = (
        "import isotron\n@isotron.register('reward', 'own')\ndef own(completion_ids, trainer_state):\n"
        "    return ({}) if trainer_state.global_step == 2 else [ids[0] for ids in completion_ids]\n"
    )
    Path("own.py").write_text(source.format(fault))
    ended = cli("train", "--plugin", "own.py", *RUN, "objective.rewards=own", "run.dir=run")
    said = " ".join(ended.err.split())
    assert ended.code == 1 and message in said and "reward own" in said and "prompts.jsonl, line " in said
    assert "saved at step 2" in said and steps_saved("run") == [2]


def test_a_reward_that_needs_a_missing_column_is_refused(prompts):
    isotron.register("reward", "own")(lambda completions, solution: [0.0] * len(completions))
    with pytest.raises(
        isotron.InputError, match=r"own takes solution, which is not a column of prompts\.jsonl"
    ):
        train(*RUN, "objective.rewards=own", "run.dir=run")
