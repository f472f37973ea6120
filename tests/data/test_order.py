import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotron import InputError
from isotron.config.sources import DataConfig
from isotron.data import Cursor
from isotron.data.background import prefetched
from isotron.data.loader import Batch
from isotron.data.tokens import Sequences
from isotron.data.windows import HeldOut, blend_counts, held_out, shuffled
from tests.support import batches, plan, rows

COUNTING = ("tokenizer.name=bpe", "model.vocab_size=60000")


def counting(name, start=0, count=1601):
    """Tokens that tell where they stand."""
    np.arange(start, start + count, dtype="<u2").tofile(name)
    return name


@given(st.integers(1, 5000), st.integers(0, 2**63 - 1))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(shuffled(index, size, seed) for index in range(size)) == list(range(size))


def test_a_shuffle_is_global_and_has_no_pattern():
    size = 10**12
    values = np.array([shuffled(index, size, 1) for index in range(4000)]) / size
    assert np.histogram(values, 4, (0, 1))[0] == pytest.approx([1000] * 4, rel=0.1)
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.05


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=8), st.integers(0, 10**15))
def test_a_blend_keeps_its_shares_and_adds_one_sample_at_a_time(weights, samples):
    counts, following = blend_counts(weights, samples), blend_counts(weights, samples + 1)
    assert sorted(b - a for a, b in zip(counts, following, strict=True)) == [0] * (len(weights) - 1) + [1]
    for count, weight in zip(counts, weights, strict=True):
        assert abs(count * sum(weights) - samples * weight) <= 1.5 * sum(weights)


@given(st.integers(2, 3000), st.floats(0.001, 0.999), st.sampled_from(["spread", "end"]))
def test_held_out_stretches_are_apart_and_leave_something_to_train_on(windows, share, where):
    stretches = held_out(windows, 16, DataConfig(val_fraction=share, val_from=where))
    assert sum(map(len, stretches)) == min(max(1, round(windows * share)), windows - 1)
    assert all(first.stop < second.start for first, second in pairwise(stretches))
    assert stretches[-1].stop == windows


def test_each_epoch_has_every_sequence_that_is_not_held_out_once_in_a_new_order():
    planned = plan(counting("a.bin"), *COUNTING, "data.val_fraction=0.2")
    (held,) = planned.loader.held_out_batches(planned.loader.validation[0], 100)
    every = batches(planned, 40)
    assert all((batch.targets == batch.ids + 1).all() for batch in every)
    starts = [row[0] for batch in every for row in batch.ids.tolist()]
    for epoch in (starts[:80], starts[80:]):
        assert sorted([*epoch, *held.ids[:, 0]]) == list(range(0, 1600, 16))
    assert starts[:80] != starts[80:]


def test_the_order_follows_the_seed_and_neither_the_batch_nor_the_runs_length():
    expected = rows(plan(counting("a.bin"), *COUNTING), 60)
    assert rows(plan("a.bin", *COUNTING, "train.batch_size=6", "train.steps=5000"), 40) == expected
    assert rows(plan("a.bin", *COUNTING, "run.seed=1"), 60) != expected


def test_stages_switch_at_their_steps_and_a_source_carries_on():
    sources = [{"path": counting("a.bin"), "weight": 0.7}, {"path": counting("b.bin", 10_000), "weight": 0.3}]
    stages = "data.stages=[{start_step: 21, train: b.bin}, {start_step: 26, train: [a.bin, ./b.bin]}]"
    planned = plan(sources, *COUNTING, stages, "train.steps=40")
    every = batches(planned, 40)
    for start in range(15):
        assert Counter(s for batch in every[start : start + 5] for s in batch.sources) == {
            "a.bin": 14,
            "b.bin": 6,
        }
    assert [batch.sources.count("b.bin") for batch in every[20:]] == [4] * 5 + [2] * 15
    from_b = [row for batch in every for row in batch.ids.tolist() if row[0] >= 10_000]
    assert from_b == rows(plan("b.bin", *COUNTING), 40)[: len(from_b)]
    for step in (0, 7, 20, 21, 25, 33):
        assert rows(planned, 40, planned.loader.seek(Cursor(), step)) == rows(planned, 40)[4 * step :]


def test_a_far_step_is_found_directly():
    planned = plan([counting("a.bin"), counting("b.bin", 10_000, 3201)], *COUNTING, "data.val=false")
    cursor = planned.loader.seek(Cursor(), 3 * 10**14)
    assert [state["taken"] for state in cursor.sources.values()] == [4 * 10**14, 8 * 10**14]
    assert len(rows(planned, cursor.step + 1, cursor)) == 4


@pytest.mark.parametrize(("length", "steps"), [("train.epochs=2", 50), ("train.tokens=1000", 16)])
def test_epochs_and_tokens_become_steps(length, steps):
    planned = plan(counting("a.bin"), *COUNTING, "data.val=false", "train.steps=null", length)
    assert planned.config.train.steps == steps


def test_a_small_validation_source_says_what_it_has_and_needs():
    with pytest.raises(InputError, match=r"data\.val: b\.bin holds 9 tokens .* needs 17"):
        plan(counting("a.bin"), *COUNTING, f"data.val={counting('b.bin', count=9)}")


def test_random_data_fills_the_vocabulary_and_needs_a_length():
    assert {
        token
        for row in rows(plan("random", "tokenizer.name=bpe", "model.vocab_size=50"), 20)
        for token in row
    } == set(range(50))
    with pytest.raises(InputError, match=r"train\.steps or train\.tokens"):
        plan("random", "train.steps=null")


def test_prefetching_passes_an_error_on_at_its_place():
    items = prefetched((6 // number for number in (3, 2, 0)), 4)
    assert [next(items), next(items)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(items)


@pytest.mark.parametrize(("count", "sequences"), [(1600, 99), (1601, 100)])
def test_a_sequence_needs_one_more_token_than_its_length(count, sequences):
    planned = plan(counting("a.bin", count=count), *COUNTING, "data.val=false")
    assert planned.loader.datasets[0].size == sequences


def test_validation_holds_out_a_million_tokens_at_most_and_a_part_of_it_is_evenly_spread():
    assert sum(map(len, held_out(10**6, 1000, DataConfig()))) == 1000
    held = HeldOut("a", None, [range(4), range(10, 14)])
    assert held.starts(100, 4) == [0, 200, 1000, 1200]


def test_a_test_set_is_scored_whole_whatever_validation_scores():
    loader = plan(counting("a.bin"), *COUNTING, "data.test_size=7", "eval.sequences=2").loader
    assert [len(loader.starts(held)) for held in (*loader.validation, *loader.test)] == [2, 7]


def test_a_stage_gives_its_shares_from_its_own_start():
    blend = [{"path": counting("a.bin"), "weight": 7}, {"path": counting("b.bin", 10_000), "weight": 3}]
    staged = plan("a.bin", *COUNTING, f"data.stages={json.dumps([{'start_step': 3, 'train': blend}])}")
    alone = batches(plan(blend, *COUNTING), 5)
    assert [batch.sources for batch in batches(staged, 7)[2:]] == [batch.sources for batch in alone]


def test_two_sources_with_the_same_tokens_each_have_an_epoch_of_their_own():
    every = batches(plan([counting("a.bin"), counting("b.bin")], *COUNTING, "data.val=false"), 50)
    for name in ("a.bin", "b.bin"):
        starts = [
            row[0] for b in every for row, source in zip(b.ids, b.sources, strict=True) if source == name
        ]
        assert sorted(starts) == list(range(0, 1600, 16))


def test_first_tokens_of_documents_and_rows_that_pad_a_rank_s_share_have_no_loss():
    sequences = Sequences.blank(1, 4, True)
    sequences.ids[0], sequences.loss_mask[0], sequences.starts[0] = [1, 2, 3, 4, 5], True, [0, 0, 1, 0, 0]
    batch = Batch.of(sequences, ["a"], mask_first_tokens=True)
    assert batch.part(0, 1, 2).targets.tolist() == [[2, -100, 4, 5], [-100] * 4]
