import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from isotron.kernels import blocked_attention as blocked
from isotron.kernels import flex, gemv
from tests.support import branches, positions_of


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


def test_the_flex_mask_and_blocked_attention_skip_a_prompts_other_answers():
    first, gaps, mask = branches(640)
    ours = flex.within_bounds(first, gaps).args[0]
    theirs = create_block_mask(lambda b, h, q, k: mask[b, 0, q, k], 1, None, 640, 640, "cpu")
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)
    assert torch.equal(create_mask(ours.mask_mod, 1, 1, 640, 640, "cpu"), mask)
    inputs = [torch.randn(1, 640, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    by_head = [x.transpose(1, 2) for x in inputs]
    expected = F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(1, 2)
    found = blocked.blocked_attention(*inputs, first, 0.0, gaps=gaps)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (found, expected)))


@pytest.mark.slow
def test_flex_attention_gives_blocked_attentions_result():
    first = torch.arange(400) - positions_of([5, 300, 95], [400])
    q, k, v = (torch.randn(2, 400, heads, 16) for heads in (4, 2, 2))
    with torch.no_grad():  # On a CPU, FlexAttention has only a forward pass.
        found = flex.within_bounds(first)(q, k, v)
    torch.testing.assert_close(found, blocked.blocked_attention(q, k, v, first, 0.0))


@pytest.mark.parametrize(("rows", "outputs"), [(1, 512), (6, 513)])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_matmuls_for_few_rows_are_the_plain_one_in_fp32(rows, outputs, stored):
    x, weight, bias = torch.randn(rows, 256), torch.randn(outputs, 256) / 16, torch.randn(outputs)
    weight = weight.to(stored).float()
    for matmul in (gemv.sliced, gemv.halved):
        torch.testing.assert_close(matmul(weight, bias)(x), F.linear(x, weight, bias))
