from collections import Counter

import pytest
import torch

from isotron import InputError
from isotron.config.schema import TokenizerConfig
from isotron.data.vocabulary import fixed_tokenizer
from isotron.infer import generation
from isotron.infer.generation import Sampling, draw, generate_ids
from tests.support import decoder

LIVELY = "model.initializer_range=0.5"


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_the_cache_gives_what_running_the_whole_text_again_gives(family):
    model, ids = decoder(f"model.family={family}", "model.num_key_value_heads=1", LIVELY), [5, 9, 2]
    found = list(generate_ids(model, ids, Sampling(30, temperature=0), 64, 97, None))
    for _ in range(30):
        ids.append(int(model.logits(model.hidden_states(torch.tensor([ids]))[0, -1]).argmax()))
    assert found == ids[3:]
    assert len(set(found)) > 3


def test_a_seed_fixes_the_text_which_may_outgrow_a_learned_position_table():
    model = decoder("model.family=gpt2", "model.max_position_embeddings=8", "model.dropout=0.5")
    texts = [list(generate_ids(model, [1] * 12, Sampling(40, seed=seed), 8, 20, None)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert len(texts[0]) == 40
    assert max(texts[0]) < 20
    assert model.training
    stopped = list(generate_ids(model, [1] * 12, Sampling(40, seed=1), 8, 20, stop_id=texts[0][9]))
    assert stopped == texts[0][: texts[0].index(texts[0][9])]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"temperature": 1, "top_k": 2}, [0, 0.667, 0, 0.333]),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.556, 0.167, 0.278]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(settings, expected):
    logits, generator = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), torch.Generator().manual_seed(0)
    counts = Counter(draw(logits, Sampling(**settings), generator) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert set(counts) == {token for token in range(4) if expected[token]}


def test_a_character_that_spans_tokens_comes_whole(monkeypatch):
    monkeypatch.setattr(generation, "generate_ids", lambda *_: iter("é 語!".encode()))
    pieces = generation.generate_text(
        None, fixed_tokenizer(TokenizerConfig(name="bytes")), "語語", Sampling(), 8
    )
    assert list(filter(None, pieces)) == ["é", " ", "語", "!"]


def test_impossible_sampling_settings_are_refused():
    with pytest.raises(InputError, match="top-p"):
        Sampling(top_p=0)
