"""The Triton kernels against torch's operators in fp64. With TRITON_INTERPRET=1 they run on a CPU too."""

import os

import pytest
import torch
from torch.nn import functional as F

from isotron.kernels import ops
from isotron.optim import muon
from tests.cuda.device import CAPABILITY, DEVICE, ON_GPU
from tests.support import relative_error

pytestmark = pytest.mark.skipif(
    CAPABILITY[0] != 9 and not os.environ.get("TRITON_INTERPRET"), reason="needs a Hopper GPU"
)
DTYPE, LIMIT = (torch.bfloat16, 4e-3) if ON_GPU else (torch.float32, 1e-5)


def drawn(*shape):
    return torch.randn(shape).to(DEVICE, DTYPE)


@pytest.mark.parametrize(("rows_of_angles", "size"), [(1, 128), (3, 16)])
def test_qk_norm_and_rotary_positions_and_their_gradients(rows_of_angles, size):
    x = drawn(3, 37, 7, size)[:, :, :5].requires_grad_()
    weight = torch.randn(size, device=DEVICE, requires_grad=True)
    angles = torch.randn(rows_of_angles, 37, 1, size // 2, device=DEVICE)
    grad = drawn(3, 5, 37, size).transpose(1, 2)
    found = ops._HopperNormAndRotate.apply(x, weight, angles.cos(), angles.sin(), 1e-3)
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
    turned = torch.complex(*F.rms_norm(exact[0], (size,), exact[1], 1e-3).chunk(2, -1)) * (1j * angles).exp()
    expected = torch.cat([turned.real, turned.imag], -1)
    pairs = zip(
        (found, *torch.autograd.grad(found, (x, weight), grad)),
        (expected, *torch.autograd.grad(expected, exact, grad.double())),
        strict=True,
    )
    assert all(relative_error(ours.detach(), theirs.detach()) < LIMIT for ours, theirs in pairs)


@pytest.mark.parametrize(("vocab_size", "width"), [(257, 320), (20_001, 20_032), (16_384, 16_384)])
def test_the_softmax_ignores_the_padding_and_keeps_a_very_unlikely_targets_loss(vocab_size, width):
    logits, targets = 30 * drawn(9, width), torch.randint(vocab_size, (9, 1), device=DEVICE)
    weights, exact = torch.rand(9, 1, device=DEVICE), logits[:, :vocab_size].double().log_softmax(1)
    chosen = ops.hopper_kernels().softmax_in_place(logits, targets, weights, vocab_size)
    assert relative_error(chosen, exact.gather(1, targets)) < 1e-5
    assert relative_error(logits, F.pad(exact.exp() * weights, (0, width - vocab_size))) < LIMIT


@pytest.mark.parametrize(("shape", "iterations"), [((200, 300), 3), ((2100, 130), 4), ((37, 50), 5)])
def test_the_fused_newton_schulz_is_as_near_the_exact_one_as_the_plain_one_is(shape, iterations):
    matrices = drawn(3, *shape) * torch.tensor([1e-4, 0, 30], device=DEVICE, dtype=DTYPE)[:, None, None]
    exact = muon._plain_newton_schulz(matrices.float().clone(), iterations, 1.5)
    plain = muon._plain_newton_schulz(matrices.clone(), iterations, 1.5)
    fused = muon._fused_newton_schulz(matrices, iterations, 1.5)
    assert not fused[1].any()
    assert relative_error(fused, exact) < max(1e-4, 1.25 * relative_error(plain, exact))
