import copy

import pytest
import torch
from torch.nn import functional as F

from isotron.kernels import grouped, ops
from isotron.objectives import StepStats
from tests.support import decoder, gradients, lively, relative_error, settings, training_loss

MOE = "family=qwen3_moe num_experts=5 moe_intermediate_size=24"


def swiglu(x, gate, up, down):
    return down @ (F.silu(gate @ x) * (up @ x))


def token_by_token(moe, x):
    router, stacks = moe.router, [part.weight for part in moe.experts.children()]
    scores = router.weight @ x
    picked = (
        (scores if router.choice_bias is None else scores + router.choice_bias).topk(router.top_k).indices
    )
    gates = scores.softmax(0)[picked]
    gates = gates / gates.sum() if router.renormalise else gates
    routed = sum(gate * swiglu(x, *(w[i] for w in stacks)) for gate, i in zip(gates, picked, strict=True))
    shared = sum(swiglu(x, *expert.parameters()) for expert in moe.shared_experts)
    gate = moe.shared_expert_gate
    return routed + shared * (1 if gate is None else (gate.weight @ x).sigmoid())


@pytest.mark.parametrize(
    "keys",
    [
        "norm_topk_prob=false num_experts_per_tok=1",
        "num_shared_experts=2 router_bias=true",
        "num_shared_experts=1 shared_expert_gate=true num_experts_per_tok=5",
    ],
)
def test_sorted_dispatch_is_the_formula_applied_to_each_token(keys):
    torch.manual_seed(0)
    moe = lively(decoder(*settings(f"{MOE} {keys}"))).layers["0"].mlp
    x, grad = torch.randn(2, 13, 32, requires_grad=True), torch.randn(2, 13, 32)
    found, extras = moe(x)
    expected = torch.stack([token_by_token(moe, token) for token in x.flatten(0, 1)]).view_as(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [x, *moe.parameters()], grad) for y in (found, expected))
    )
    assert extras["tokens_per_expert"].sum() == 26 * moe.router.top_k


@pytest.mark.parametrize("small", [0, 2**23])
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 7), (1, 3), (3, 1)])
def test_grouped_matmuls_are_the_same_in_one_call_and_in_a_loop(small, inputs, outputs, monkeypatch):
    monkeypatch.setattr(grouped, "_SMALL_MATMUL", small)
    sizes = torch.tensor([0, 4, 1, 0, 9, 2, 0])
    rows, stack = (
        torch.randn(16, inputs, requires_grad=True),
        torch.randn(7, outputs, inputs, requires_grad=True),
    )
    found = ops.grouped_linear(rows, stack, sizes.cumsum(0).int())
    expected = torch.einsum("ri,roi->ro", rows, stack.repeat_interleave(sizes, 0))
    torch.testing.assert_close(found, expected)
    for grad in (torch.randn(16, outputs), torch.randn(outputs, 16).T):
        grads = [torch.autograd.grad(y, (rows, stack), grad, retain_graph=True) for y in (found, expected)]
        torch.testing.assert_close(*grads)


def test_an_idle_expert_gets_a_zero_gradient():
    model = decoder(*settings(f"{MOE} router_bias=true"))
    model.routers()["0"].choice_bias[[0, 4]] = -100
    assert gradients(model, *torch.randint(97, (2, 2, 20)), None).isfinite().all()
    for stack in model.layers["0"].mlp.experts.parameters():
        assert [bool(grad.any()) for grad in stack.grad] == [False, True, True, True, False]


def test_torchs_grouped_kernel_gives_the_loops_gradients(monkeypatch):
    model, batch = decoder(*settings(f"{MOE} router_bias=true")), torch.randint(97, (2, 2, 20))
    model.routers()["0"].choice_bias[2] = -100
    expected = gradients(model, *batch, None)
    monkeypatch.setattr(ops, "has_grouped_kernel", lambda *_: True)
    assert relative_error(gradients(model, *batch, None), expected) < 1e-5


def test_the_balance_loss_weighs_the_probabilities_by_the_load_of_the_step_before():
    torch.manual_seed(0)
    model = decoder(*settings(f"{MOE} num_hidden_layers=1 router_aux_loss_coef=0.5"))
    router, stats, seen = model.routers()["0"], StepStats(model.arch, ("loss",), "cpu"), []
    router.rebalance(torch.tensor([10, 0, 4, 4, 2]), torch.tensor(True))
    assert router.load.tolist() == [2.5, 0, 1, 1, 0.5]
    router.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    total = training_loss(model, *torch.randint(97, (2, 3, 10)), None, 1 / 30, stats=stats)
    expected = 0.5 * (seen[0] @ router.weight.T).softmax(1).mean(0) @ router.load
    torch.testing.assert_close(stats.sums["balance_loss"], expected)
    torch.testing.assert_close(total, stats.sums["loss"] + expected)


def test_the_bias_moves_against_the_load_except_in_a_skipped_step():
    router = decoder(*settings(f"{MOE} router_bias=true")).routers()["0"]
    router.rebalance(torch.tensor([10, 0, 4, 4, 2]), torch.tensor(True))
    assert router.choice_bias.tolist() == pytest.approx([-1e-3, 1e-3, 0, 0, 1e-3])
    before = copy.deepcopy(router.state_dict())
    router.rebalance(torch.tensor([0, 20, 0, 0, 0]), torch.tensor(False))
    router.rebalance(torch.tensor([0, 0, 0, 0, 0]), torch.tensor(True))  # No row had a target.
    torch.testing.assert_close(router.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "sizes", [[0, 7, 1, 0, 9], [0, 0, 0, 0, 17], [4, 4, 4, 4, 4], [0, 1, 0, 1, 0], [0] * 5]
)
def test_tiles_of_one_size_give_each_groups_matmuls(sizes, monkeypatch):
    monkeypatch.setattr(grouped, "_operators", lambda _: (grouped._tiled_matmul, grouped._tiled_outer))
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((sum(sizes), 6), (5, 3, 6))]
    found = ops.grouped_linear(*inputs, torch.tensor(sizes).cumsum(0).int())
    expected = torch.cat([rows @ one.T for rows, one in zip(inputs[0].split(sizes), inputs[1], strict=True)])
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, grad)) for y in (found, expected)))


def test_a_kernel_that_leaves_an_empty_groups_gradient_unwritten_does_no_harm(monkeypatch):
    def stale(rows, weights, offs):
        weights.register_hook(lambda grad: grad.index_fill(0, torch.tensor(1), torch.nan))
        return rows @ weights[0]

    monkeypatch.setattr(ops, "has_grouped_kernel", lambda *_: True)
    monkeypatch.setattr(F, "grouped_mm", stale)
    weights = torch.ones(2, 8, 8, requires_grad=True)
    ops.grouped_linear(torch.ones(3, 8), weights, torch.tensor([3, 3]).int()).sum().backward()
    assert weights.grad.flatten(1).tolist() == [[3] * 64, [0] * 64]
