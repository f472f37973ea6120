import copy
import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from isotron import hardware
from isotron.kernels import blocked_attention as blocked
from isotron.kernels import flex, gemv
from isotron.model.layers import Weighted
from isotron.model.transforms import apply_transforms, casting_once
from isotron.objectives import DeviceBatch, StepStats
from isotron.objectives.head import summed_cross_entropy
from isotron.objectives.lm import NextToken, TokenLoss
from isotron.roles import Role
from tests.support import decoder, gradients, relative_error, training_loss


def positions_of(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("keep_up_to", [0, 1024])
def test_blocked_attention_matches_torchs(masked, keep_up_to, monkeypatch):
    monkeypatch.setattr(blocked, "KEEP_UP_TO", keep_up_to)
    torch.manual_seed(0)
    inputs = [torch.randn(2, 200, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    columns = torch.arange(200)
    first = (
        columns - positions_of([70, 1, 129], [130, 70]) if masked else torch.zeros(2, 200, dtype=torch.long)
    )
    mask = (columns <= columns[:, None]) & (columns >= first[:, None, :, None])
    by_head = [x.transpose(1, 2) for x in inputs]
    expected = F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(1, 2)
    found = blocked.blocked_attention(*inputs, first if masked else None, 0.0)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (found, expected)))


def test_attention_dropout_has_the_gradient_of_its_own_mask():
    def attend(*inputs):
        torch.manual_seed(1)
        return blocked.blocked_attention(*inputs, None, 0.3)

    inputs = [torch.randn(1, 70, 1, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert not torch.allclose(attend(*inputs), blocked.blocked_attention(*inputs, None, 0.0))
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "starcoder2 model.sliding_window=50", "recurrent"])
def test_masked_documents_are_learned_as_if_each_stood_alone(family):
    model, lengths = decoder(*f"model.family={family}".split()), [70, 1, 200, 29]
    ids, targets = torch.randint(97, (2, 1, 300))
    pairs = zip(ids.split(lengths, 1), targets.split(lengths, 1), strict=True)
    alone = sum(gradients(model, *pair, None) for pair in pairs)
    assert relative_error(gradients(model, ids, targets, positions_of(lengths)), alone) < 1e-4
    assert relative_error(gradients(model, ids, targets, None), alone) > 0.1


@pytest.mark.parametrize("length", [640, 700])
def test_the_flex_mask_lists_the_blocks_that_a_dense_mask_has(length):
    first = torch.arange(length) - positions_of([5, 395, length - 400], [128, 128, length - 256], [length])
    ours = flex.within_bounds(first).args[0]
    theirs = create_block_mask(
        lambda b, h, q, k: (k <= q) & (k >= first[b, q]), 3, None, length, length, "cpu"
    )
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    whole = length // 128
    assert torch.equal(ours.full_kv_num_blocks[..., :whole], theirs.full_kv_num_blocks[..., :whole])


@pytest.mark.slow
def test_flex_attention_gives_blocked_attentions_result():
    first = torch.arange(400) - positions_of([5, 300, 95], [400])
    q, k, v = (torch.randn(2, 400, heads, 16) for heads in (4, 2, 2))
    with torch.no_grad():  # On a CPU, FlexAttention has only a forward pass.
        found = flex.within_bounds(first)(q, k, v)
    torch.testing.assert_close(found, blocked.blocked_attention(q, k, v, first, 0.0))


def with_z_loss(logits, targets):
    return {
        "loss": F.cross_entropy(logits, targets, reduction="none"),
        "z_loss": 0.3 * logits.logsumexp(1) ** 2,
    }


@pytest.mark.parametrize(("row_multiple", "spread"), [(1, 1), (64, 1), (1, 8)])
@pytest.mark.parametrize("kind", ["cross-entropy", "z-loss", "a plugin's z-loss"])
def test_the_chunked_head_gives_the_loss_and_gradients_of_the_full_logits(
    kind, row_multiple, spread, monkeypatch
):
    monkeypatch.setitem(
        hardware.BACKENDS, "cpu", replace(hardware.BACKENDS["cpu"], row_multiple=row_multiple)
    )
    torch.manual_seed(0)
    z_weight = 0 if kind == "cross-entropy" else 0.3
    model = decoder("model.hidden_size=16", f"model.z_loss={z_weight}")
    objective = TokenLoss(model.arch, "z", with_z_loss) if "plugin" in kind else NextToken(model.arch)
    # At a spread of 8, some probabilities are too small for fp32.
    hidden, head = (spread * torch.randn(1, 1200, 16)).requires_grad_(), model.head
    head.data.normal_()
    targets = torch.randint(97, (1, 1200))
    targets[0, 500:1030] = -100
    logits = (hidden @ head.T)[0]
    z_loss = 0.01 * z_weight * logits[targets[0] >= 0].logsumexp(1).square().sum()
    cross_entropy = 0.01 * F.cross_entropy(logits, targets[0], reduction="sum")
    stats = StepStats(model.arch, ("loss", "z_loss"), "cpu")
    found = objective.loss(model, hidden, DeviceBatch(targets, targets, None), torch.tensor(0.01), stats)
    torch.testing.assert_close(found, expected := cross_entropy + z_loss)
    torch.testing.assert_close(stats.sums["z_loss"], z_loss)
    assert stats.sums["loss"].item() == pytest.approx(cross_entropy.item(), rel=1e-5)
    torch.testing.assert_close(0.01 * summed_cross_entropy(model, hidden, targets), cross_entropy)
    if z_weight and spread > 1:  # The z-loss's gradient is then some hundred times the cross-entropy's.
        found, expected = found / 100, expected / 100
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, (hidden, head)) for loss in (found, expected)))


@pytest.mark.parametrize(("rows", "outputs"), [(1, 512), (6, 513)])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_matmuls_for_few_rows_are_the_plain_one_in_fp32(rows, outputs, stored):
    x, weight, bias = torch.randn(rows, 256), torch.randn(outputs, 256) / 16, torch.randn(outputs)
    weight = weight.to(stored).float()
    for matmul in (gemv.sliced, gemv.halved):
        torch.testing.assert_close(matmul(weight, bias)(x), F.linear(x, weight, bias))


def test_no_tensor_grows_with_batch_times_vocabulary():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            result = function(*arguments, **keywords or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, sizes = decoder("model.vocab_size=5000"), []
    for rows in (8, 32):
        with Largest() as largest:
            gradients(model, *torch.randint(5000, (2, rows, 64)), None)
        sizes.append(largest.size)
    assert 512 * 5000 <= sizes[0] == sizes[1] < 513 * 5000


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


@pytest.mark.parametrize("tied", [True, False])
def test_tuned_rows_get_the_gradients_of_those_rows_of_a_trained_vocabulary(tied):
    whole, ids = decoder(f"model.tie_word_embeddings={tied}"), [90, 3, 41]
    adapted = copy.deepcopy(whole).requires_grad_(False)
    adapted.tuned_ids = tuple(ids)
    adapted._place_tuned_ids(torch.device("cpu"))
    pairs = [(whole.embed_tokens, adapted.embed_tokens), (whole.lm_head, adapted.lm_head)][: 2 - tied]
    for table, frozen in pairs:
        frozen.tuned_rows = Weighted((3, 1), Role.LORA)
        frozen.tuned_rows.weight = torch.nn.Parameter(table.weight.data[ids])
        frozen.weight[ids] = 0
    batch = torch.tensor([*ids, 5, 6])[torch.randint(5, (2, 2, 20))]
    losses = [training_loss(model, *batch, None, 0.01) for model in (whole, adapted)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    for table, frozen in pairs:
        torch.testing.assert_close(frozen.tuned_rows.weight.grad, table.weight.grad[ids])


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
