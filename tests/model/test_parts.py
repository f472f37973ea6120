import math
from contextlib import nullcontext

import pytest
import torch

from isotron.model import initialise
from isotron.model.transforms import apply_transforms, casting_once
from isotron.shards import Shard
from tests.support import decoder, gradients, positions_of, relative_error, training_loss


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "starcoder2 model.sliding_window=50", "recurrent"])
def test_masked_documents_are_learned_as_if_each_stood_alone(family):
    model, lengths = decoder(*f"model.family={family}".split()), [70, 1, 200, 29]
    ids, targets = torch.randint(97, (2, 1, 300))
    pairs = zip(ids.split(lengths, 1), targets.split(lengths, 1), strict=True)
    alone = sum(gradients(model, *pair, None) for pair in pairs)
    assert relative_error(gradients(model, ids, targets, positions_of(lengths)), alone) < 1e-4
    assert relative_error(gradients(model, ids, targets, None), alone) > 0.1


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "recurrent"])
@pytest.mark.parametrize("recompute", ["selective", "block"])
def test_recomputation_keeps_less_and_changes_no_gradient_under_dropout(recompute, family):
    model = decoder("model.dropout=0.2", f"model.family={family}")
    batch, results, kept = torch.randint(97, (2, 2, 80)), [], []
    for setting in ("none", recompute):
        apply_transforms(model, setting)
        kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept[-1].append(x.numel()) or x, lambda x: x):
            results.append(gradients(model, *batch, None))
    assert torch.equal(*results)
    assert sum(kept[1]) < sum(kept[0]) / 4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_matmuls_give_fp32_gradients_near_the_exact_ones(precision):
    batch = torch.randint(97, (2, 2, 40), generator=torch.Generator().manual_seed(0))
    found = gradients(decoder(precision=precision), *batch, None)
    assert found.dtype == torch.float32
    assert 1e-5 < relative_error(found, gradients(decoder(), *batch, None)) < 0.05


def test_weights_that_are_cast_once_give_the_same_fp32_gradients():
    model, results = decoder("model.family=qwen3_moe", "model.num_shared_experts=1", precision="bf16"), []
    batches, masters = torch.randint(97, (3, 2, 2, 20)), list(model.parameters())
    for context in (nullcontext(), casting_once(model)):
        model.zero_grad()
        with context:
            dtypes = {weight.dtype for weight in model.parameters()}
            for batch in batches:
                training_loss(model, *batch, None, 0.01).backward()
        results.append([weight.grad for weight in masters])
    assert dtypes == {torch.float32, torch.bfloat16}
    assert all(now is before for now, before in zip(model.parameters(), masters, strict=True))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_initial_weights_follow_their_roles():
    wide = ["model.hidden_size=256", "model.family=gpt2"]
    block = decoder(*wide).layers["0"]
    assert block.mlp.up_proj.weight.std().item() == pytest.approx(0.1, rel=0.02)
    assert block.mlp.down_proj.weight.std().item() == pytest.approx(0.1 / math.sqrt(4), rel=0.02)
    assert block.input_layernorm.weight.eq(1).all()
    assert not block.mlp.up_proj.bias.any()
    assert not torch.equal(block.self_attn.k_proj.weight, block.self_attn.v_proj.weight)
    other = decoder(*wide, "model.init=truncated_normal", "model.init_output=zero").layers["0"]
    assert 0.29 < other.mlp.up_proj.weight.abs().max() <= 0.3 + 1e-7 < block.mlp.up_proj.weight.abs().max()
    assert not other.self_attn.o_proj.weight.any()


def test_a_weight_depends_on_its_name_and_not_on_the_other_weights():
    shallow, deep = (decoder(f"model.num_hidden_layers={n}", f"model.vocab_size={n}00") for n in (2, 3))
    assert torch.equal(shallow.layers["1"].mlp.up_proj.weight, deep.layers["1"].mlp.up_proj.weight)


def test_a_large_matrix_is_drawn_in_distinct_tiles_and_a_shard_of_it_is_the_same():
    model = decoder("model.vocab_size=70000")
    whole = model.embed_tokens.weight.detach()
    assert float(whole.std()) == pytest.approx(0.1, rel=0.01) and len(whole[:, :4].unique(dim=0)) == len(
        whole
    )
    shard = Shard(torch.empty(100, 9), (range(69_900, 70_000), range(5, 14)), tuple(whole.shape))
    initialise(model, 1, {"embed_tokens.weight": shard})
    assert torch.equal(shard.tensor, whole[69_900:, 5:14])
