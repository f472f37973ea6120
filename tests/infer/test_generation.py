import json
from collections import Counter
from pathlib import Path

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import isotron
from isotron import InputError
from isotron.config.schema import TokenizerConfig
from isotron.data.vocabulary import fixed_tokenizer
from isotron.infer.generation import Row, Sampling, draw, generate_ids
from isotron.infer.text import IncrementalDecoder
from isotron.kernels import build
from isotron.model.build import decoder_to_generate
from isotron.model.context import KVCache
from tests.support import TINY, cli, decoder, lively, logits, relative_error, settings, train

BYTES = fixed_tokenizer(TokenizerConfig(name="bytes"))
PROMPTS = [[5, 9, 2], [7], [1, 2, 3, 4, 5, 6, 7, 8, 9]]
FAMILIES = [
    "family=qwen3 num_key_value_heads=1",
    "family=qwen2 sliding_window=5 full_attention_layers=[0]",
    "family=qwen3_moe num_shared_experts=1",
    "family=llama rope_interleaved=true mup=true",
    "family=smollm3 no_rope_layer_interval=2",
    "family=starcoder2 sliding_window=4",
    "family=gpt2",
    "family=recurrent",
    "family=recurrent attn_type=gqa halting=false",
]


def continued(model, prompts, sampling, context=64, usable=97, seed=0):
    rows = [Row(prompt, seed) for prompt in prompts]
    for row, _ in generate_ids(model, rows, sampling, context, usable):
        row.done = row is rows[-1] and len(rows) > 1 and len(row.ids) == len(prompts[-1]) + 5
    return [row.ids[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cached_batch_gives_what_each_whole_text_gives_alone(family):
    model, expected = decoder(*settings(f"{family} initializer_range=0.5")), []
    for prompt, count in zip(PROMPTS, (20, 20, 5), strict=True):  # The longest leaves the batch early.
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(logits(model, torch.tensor([ids]))[0, -1].argmax()))
        expected.append(ids[len(prompt) :])
    assert len({token for text in expected for token in text}) > 3
    for cache in (True, False):
        assert continued(model, PROMPTS, Sampling(20, temperature=0, cache=cache)) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_is_prepared_for_decoding_gives_the_same_logits(family):
    plain = lively(decoder(*settings(f"{family} hidden_size=192 initializer_range=0.05"))).train(False)
    prepared = decoder_to_generate(
        plain.arch, "fp32", plain.device, lambda new: new.load_state_dict(plain.state_dict())
    )
    ids = torch.randint(97, (3, 9))
    for rows in (ids, ids[:1]):
        cache = KVCache(9)
        with torch.inference_mode():
            found = torch.cat(
                [logits(prepared, part, cache=cache) for part in rows.split([3] + [1] * 6, 1)], 1
            )
        torch.testing.assert_close(found, logits(plain, rows), rtol=1e-4, atol=1e-5)


def test_a_seed_fixes_a_text_whatever_its_batch_even_past_a_learned_position_table():
    model = decoder("model.family=gpt2", "model.max_position_embeddings=8", "model.dropout=0.5")
    alone = [continued(model, [prompt], Sampling(40), 8, 20, seed=1)[0] for prompt in PROMPTS]
    for cache in (True, False):
        assert continued(model, PROMPTS, Sampling(40, cache=cache), 8, 20, seed=1) == [
            *alone[:2],
            alone[2][:5],
        ]
    assert continued(model, PROMPTS[:1], Sampling(40), 8, 20, seed=2)[0] != alone[0]
    assert len(alone[0]) == 40
    assert max(alone[0]) < 20
    assert model.training


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"temperature": 1, "top_k": 2}, [0, 0.667, 0, 0.333]),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.556, 0.167, 0.278]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(options, expected):
    rows = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(3000, -1)
    counts = Counter(draw(rows, Sampling(**options), [torch.Generator().manual_seed(0)] * 3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert set(counts) == {token for token in range(4) if expected[token]}


def written(data, stops=()):
    writer, pieces = IncrementalDecoder(BYTES, list("語語".encode()), stops), []
    for byte in data:
        pieces += [] if writer.stopped else [writer.add(byte)]
    return list(filter(None, [*pieces, writer.finish()]))


def test_a_character_that_spans_tokens_comes_whole_or_not_at_all():
    assert written("é 語!語".encode()[:-1]) == ["é", " ", "語", "!"]


@pytest.mark.parametrize(("prompt", "text"), [("a語語", "語語a"), ("a😀\n", "\nab")])
def test_a_prompts_last_bytes_do_not_spoil_a_tokenizer_that_falls_back_on_bytes(prompt, text):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({f"<0x{i:02X}>": i for i in range(256)}, []))
    backend.decoder = tokenizers.decoders.ByteFallback()
    writer = IncrementalDecoder(backend, list(prompt.encode()), ())
    assert "".join(map(writer.add, text.encode())) == text


@given(st.text("ab語"), st.lists(st.text("ab語", min_size=1, max_size=3), max_size=2))
def test_the_pieces_are_the_text_up_to_the_first_stop_string_that_is_complete(text, stops):
    seen = next((text[:end] for end in range(len(text)) if any(stop in text[:end] for stop in stops)), text)
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
    assert "".join(written(text.encode(), stops)) == expected


@pytest.fixture(scope="module")
def run(stories, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOTRON_CACHE", str(folder.parent))
        return train(*TINY, f"data.train={stories}", f"run.dir={folder}", "train.steps=40").run_dir


def test_samples_differ_and_stop_tokens_and_strings_end_them(run):
    model, options = isotron.load_model(run), {"tokens": 30, "ignore_eos": True}
    texts = isotron.generate(model, ["the", "a small"], samples=3, batch_size=4, **options)
    assert len(set(texts)) == 6
    assert (
        isotron.generate(model, "a small", **options)
        == texts[3]
        == "".join(model.stream("a small", **options))
    )
    for stop in ({"stop": " "}, {"stop_tokens": " "}, {"stop_tokens": [32]}):
        cut = model.complete(["the", "a small"], samples=3, **options, **stop)
        assert [completion.text for completion in cut] == [text.split(" ")[0] for text in texts]
        assert [c.finish_reason for c in cut] == ["stop" if " " in text else "length" for text in texts]


def test_the_command_takes_several_prompts_and_refuses_what_cannot_work(run):
    Path("prompt.txt").write_text("an old\nowl")
    result = cli("generate", run, "--prompt", "the", "--prompt-file", "prompt.txt", "--samples", 2, "--json")
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert [(line["prompt"], line["sample"]) for line in lines] == [
        (prompt, sample) for prompt in ("the", "an old\nowl") for sample in (0, 1)
    ]
    assert cli("generate", run, "--prompt", "the").out.startswith(f"the{lines[0]['text'][:5]}")
    for flag, value, words in (
        ("--stop-token", "two words", "stop string"),
        ("--stop-token", 999, "257 tokens"),
        ("--loops", 3, "recurrent"),
        ("--prompt-file", "none.txt", "none.txt"),
    ):
        result = cli("generate", run, "--prompt", "the", flag, value)
        assert (result.code, result.out) == (2, "")
        assert words in result.err


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_model_generates_from_16_bit_weights(run, precision):
    exact, rounded = (isotron.load_model(run, precision=name).decoder for name in ("fp32", precision))
    assert rounded.head.element_size() == 2
    ids = torch.tensor([list(b"the small owl")], device=exact.head.device)
    torch.testing.assert_close(logits(rounded, ids), logits(exact, ids), atol=0.1, rtol=0)


def test_impossible_sampling_settings_are_refused():
    with pytest.raises(InputError, match="top-p"):
        Sampling(top_p=0)


@pytest.mark.skipif(not build.suits_this_cpu(), reason="the kernels need x86 Linux with AVX2")
def test_a_cpu_generates_in_int16_by_default_and_int8_is_also_what_is_scored(tiny):
    train(*tiny, "model.hidden_size=64", "train.steps=30")
    models = {
        name: isotron.load_model("run", device="cpu", precision=name) for name in ("fp32", "auto", "int8")
    }
    assert [model.decoder.has_fused_blocks for model in models.values()] == [False, True, True]
    exact, usual = (
        isotron.generate(models[name], ["Story", "A fox"], tokens=12, temperature=0)
        for name in ("fp32", "auto")
    )
    assert usual == exact
    scores = {name: model.logits("Story 0-1: the") for name, model in models.items()}
    assert torch.equal(scores["auto"], scores["fp32"])
    assert 1e-4 < relative_error(scores["int8"], scores["fp32"]) < 0.02
