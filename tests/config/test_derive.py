"""The derived defaults, and the shapes that a size or an amount of arithmetic gives."""

import json
import re
from pathlib import Path

import pytest

from isotron import InputError
from isotron.config import Architecture, load_config
from isotron.config.cost import flops_per_token, matrix_parameters
from isotron.config.derive import with_length_for_size, without_data
from isotron.config.resolved import schedule_of
from isotron.config.resume import inherit, with_stored_values
from isotron.config.unused import unused_settings
from isotron.errors import collected_notices
from isotron.model import Decoder
from isotron.model.parameters import parameter_counts
from tests.support import cli, settings

SMALL = ["model.hidden_size=64", "model.vocab_size=300", "train.steps=200"]


def derived(*overrides, source=None, flops=None):
    return without_data(load_config(source, overrides), flops)


def parameters(config):
    return parameter_counts(Decoder(Architecture.of(config.model))).total()


def learning_rule(config):
    optimizer, schedule = config.optimizer, config.schedule
    return (
        *(optimizer.muon_momentum, optimizer.muon_iterations),
        *(schedule.plateau_steps, schedule.decay, schedule.min_lr_ratio),
    )


def test_muon_from_random_weights_holds_its_rate_and_then_lowers_it_in_a_line():
    rates = [schedule_of(derived(*SMALL).schedule).lr_factor(step) for step in (1, 11, 81, 141, 201)]
    assert rates == pytest.approx([1 / 11, 1, 1, 0.55, 0.1])
    assert (
        derived(*SMALL).optimizer.muon_momentum < derived(*SMALL, "train.steps=5000").optimizer.muon_momentum
    )


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ("train.tokens=3e5", 1024),
        ("train.tokens=3e5 optimizer.name=adamw", 2048),
        ("train.tokens=2.2e6", 4096),
        ("train.tokens=2.2e6 optimizer.name=adamw", 2048),
        ("train.tokens=5e6 model.hidden_size=1024", 8192),
        ("train.steps=500 model.hidden_size=1024", 32_768),
        ("train.steps=10 model.hidden_size=1024", 1024),
    ],
)
def test_muons_batch_grows_with_the_width_while_enough_steps_remain(keys, tokens):
    config = derived(*keys.split())
    assert config.train.batch_size * config.data.sequence_length == tokens


@pytest.mark.parametrize(
    ("keys", "muon_lr", "betas"),
    [
        ("train.steps=100", 0.01, (0.75, 0.995)),
        ("train.steps=400 train.batch_size=16", 0.02, (0.8, 0.98)),
        ("train.steps=9000 train.batch_size=99", 0.02, (0.9, 0.95)),
        ("train.steps=100 train.batch_size=1 data.sequence_length=8", 0.005, (0.75, 0.995)),
        ("train.steps=100 optimizer.betas=[0.9,0.95] optimizer.muon_lr=0.03", 0.03, (0.9, 0.95)),
        ("train.steps=100 optimizer.muon_momentum=0.8", 0.01, (0.8, 0.995)),
    ],
)
def test_muons_rate_and_adamws_betas_follow_the_batch_and_the_steps(keys, muon_lr, betas):
    optimizer = derived("model.hidden_size=256", *keys.split()).optimizer
    assert (optimizer.muon_lr, optimizer.betas) == (muon_lr, betas)


@pytest.mark.parametrize("keys", [[], ["train.steps=99", "model.size=1M"], ["optimizer.betas=[0.9,0.95]"]])
def test_a_printed_config_derives_the_betas_that_its_command_does(keys, tmp_path):
    (printed := tmp_path / "printed.yaml").write_text(cli("config", *keys).out)
    rest = ["model.vocab_size=300", "model.size=1M", "train.steps=99"]
    assert derived(*rest, source=printed).optimizer == derived(*keys, *rest).optimizer


@pytest.mark.parametrize("keys", [[], ["optimizer.betas=[0.9,0.95]", "optimizer.muon_lr=0.02"]])
def test_a_run_keeps_its_derived_or_older_betas_in_silence_when_it_is_made_longer(keys):
    stored, given = derived(*SMALL, *keys), load_config(None, [*SMALL, "train.steps=900"])
    with collected_notices() as notices:
        for config in (given, with_stored_values(given, stored)):
            assert without_data(inherit(config, stored, same_hardware=True)).optimizer == stored.optimizer
    assert not notices


@pytest.mark.parametrize("case", ["optimizer.name=adamw", "model.init_from=base", "recurrent-3b-fineweb"])
def test_what_was_not_tuned_keeps_the_usual_values(case):
    config = derived(*SMALL, case) if "=" in case else derived(source=case)
    assert learning_rule(config) == (0.95, 5, 0, "cosine", 0.1)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("decay=linear", (0, "linear", 0.1)),
        ("min_lr_ratio=0", (70, "linear", 0)),
        ("plateau_steps=7", (7, "cosine", 0.1)),
        ("decay_steps=7", (0, "cosine", 0.1)),
    ],
)
def test_a_given_shape_of_the_decay_is_not_mixed_with_the_tuned_one(key, expected):
    assert learning_rule(derived(*SMALL, f"schedule.{key}"))[2:] == expected


def test_a_runs_config_from_before_a_key_existed_means_what_that_run_did():
    text = "optimizer: {name: muon}\n"
    (
        Path("job.yaml").write_text(text),
        Path("stored.yaml").write_text(f"# isotron run config, format 1.\n{text}"),
    )
    assert [
        derived(*SMALL, source=name).optimizer.muon_iterations for name in ("job.yaml", "stored.yaml")
    ] == [3, 5]


@pytest.mark.parametrize(
    ("keys", "tied"),
    [
        ("vocab_size=2048", False),
        ("vocab_size=151936", True),
        ("vocab_size=2048 hidden_size=64", True),
        ("vocab_size=2048 tie_word_embeddings=true", True),
        ("preset=gpt2 vocab_size=2048", True),
    ],
)
def test_a_derived_shape_with_a_small_vocabulary_has_a_head_of_its_own(keys, tied):
    assert derived(*settings(keys), "train.steps=10").model.tie_word_embeddings is tied


@pytest.mark.parametrize(
    "keys",
    [
        *(
            "preset=qwen3-0.6b",
            "preset=qwen3-30b-a3b",
            "preset=gpt2",
            "preset=llama2-70b",
            "preset=recurrent-1b",
        ),
        "family=qwen2 hidden_size=512 vocab_size=999 num_experts=4 num_shared_experts=1 mlp_only_layers=[0]",
    ],
)
def test_the_count_without_torch_is_that_of_the_built_model(keys):
    config = derived(*settings(keys))
    assert matrix_parameters(Architecture.of(config.model)) == pytest.approx(parameters(config), rel=0.002)


@pytest.mark.parametrize(
    ("text", "count"), [("20M", 20e6), ("1.5b", 1.5e9), ("750k", 75e4), ("2e7", 2e7), ("1_000_000", 1e6)]
)
def test_a_size_has_several_spellings(text, count):
    assert load_config(None, [f"model.size={text}"]).model.size == count
    assert load_config(None, [f"train.tokens={text}"]).train.tokens == count


def test_a_count_that_lacks_its_suffix_is_not_rounded():
    with pytest.raises(InputError, match=r"train\.tokens.*whole"):
        load_config(None, ["train.tokens=1.5"])


@pytest.mark.parametrize(
    "keys",
    [
        *(f"size={size} vocab_size=2048" for size in ("1M", "5M", "20M", "124M", "1.5B")),
        "size=20M vocab_size=50257",
        *(
            f"size=20M vocab_size=2048 {key}"
            for key in (
                "hidden_size=256",
                "num_hidden_layers=6",
                "family=gpt2",
                "family=qwen3_moe",
                "mlp_only_layers=[6]",
            )
        ),
    ],
)
def test_a_size_gives_about_so_many_parameters_and_keeps_the_given_keys(keys):
    given = load_config(None, settings(keys))
    config = without_data(given)
    assert parameters(config) == pytest.approx(given.model.size, rel=0.15)
    assert {item for item in given.model if item[1] is not None} <= set(config.model)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("size=big", "model.size: found 'big', but it must be a count such as"),
        ("size=20", "model.size: found"),
        ("size=20M preset=gpt2", "model.size and model.preset each give the shape"),
        ("size=20M init_from=base", "model.size and model.init_from each give the shape"),
        ("size=1M vocab_size=151936", "model.size: with model.vocab_size=151936, the nearest shape"),
        ("size=1M vocab_size=300 hidden_size=1024", "model.size: with model.hidden_size=1024 and"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused(keys, words):
    with pytest.raises(InputError, match=re.escape(words)):
        derived(*settings(keys))


def test_a_size_gets_its_tokens_as_far_as_four_epochs():
    config = load_config(None, ["model.size=1M"])
    lengths = [with_length_for_size(config, corpus).train.tokens for corpus in (None, 10**9, 10**5)]
    assert lengths == [12e6, 12e6, 4e5]
    assert (
        with_length_for_size(load_config(None, ["model.size=1M", "train.steps=3"]), None).train.tokens is None
    )


def test_the_dial_as_an_override_replaces_a_files_shape_or_length():
    config = load_config("qwen3-0.6b-fineweb", ["model.size=5M", "train.minutes=3"])
    assert (config.model.preset, config.model.hidden_size, config.train.steps) == (None, None, None)
    Path("job.yaml").write_text("train: {minutes: 3}")
    assert load_config("job.yaml", ["train.steps=5"]).train.minutes is None


def test_a_dial_with_nothing_to_decide_is_named():
    config = load_config(None, [*SMALL, "model.num_hidden_layers=2", "model.size=1M", "train.minutes=3"])
    assert unused_settings(config) == [
        "model.size has no effect, since the width and the depth are given.",
        "train.minutes has no effect, since the shape and the length are given.",
    ]


@pytest.mark.parametrize("more", [[], ["model.size=1M"], ["train.tokens=1e7"], ["train.steps=2000"]])
def test_the_arithmetic_of_the_minutes_is_used_up(more):
    for flops in (1e14, 1e15):
        config = derived("train.minutes=1", "model.vocab_size=2048", *more, flops=flops)
        length = config.data.sequence_length
        used = (
            config.train.steps
            * config.train.batch_size
            * length
            * flops_per_token(Architecture.of(config.model), length)
        )
        assert (0.45 if "train." in str(more) else 0.99) < used / flops < 1.01


def test_minutes_choose_a_shape_that_the_layout_can_divide():
    given = ["train.minutes=1", "model.vocab_size=2048"]
    assert derived(*given, flops=1e11).model.num_attention_heads == 1
    assert derived(*given, "system.tp=4", flops=1e11).model.num_attention_heads == 4


def test_plan_and_config_answer_without_data():
    sized = json.loads(cli("plan", "model.size=20M", "--json").out)
    assert (sized["parameters"], sized["tokens"]) == pytest.approx((20e6, 240e6), rel=0.1)
    one, eight = (
        json.loads(cli("plan", "train.minutes=60", "--device=H100", f"--count={count}", "--json").out)
        for count in (1, 8)
    )
    assert one["parameters"] < eight["parameters"] and one["hours"] == pytest.approx(1, rel=0.05)
    assert any("train.minutes: the run will time its steps" in note for note in one["notes"])
    for key in ("model.size=20000000", "train.minutes=5.0"):
        printed = cli("config", key)
        assert f"{key.partition('=')[0]} is resolved" in printed.err
        assert key.partition(".")[2].replace("=", ": ") in printed.out and "hidden_size: null" in printed.out
