"""FP8's arithmetic, on torch's CPU emulation of the scaled matmul."""

import pytest
import torch

from isotron.kernels import fp8
from isotron.model.transforms import apply_transforms, use_fp8
from tests.support import decoder, gradients, logits, relative_error, settings

FORMATS = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(x, mantissa_bits, lowest_exponent, largest):
    """The nearest value of the format, after scaling, from its definition and without its dtype."""
    scale = (largest / x.abs().max().double()).float()
    scaled = (x.detach() * scale).double()
    spacing = 2.0 ** (scaled.abs().log2().floor().clamp(min=lowest_exponent) - mantissa_bits)
    return (scaled / spacing).round() * spacing / scale


def e4m3(x):
    return rounded(x, 3, -6, 448)


def e5m2(x):
    return rounded(x, 2, -14, 57_344)


@pytest.mark.parametrize("tokens", [32, 21])
@pytest.mark.parametrize("size", [1e-7, 1.0, 1e5])
def test_the_three_matmuls_are_those_of_the_rounded_operands(size, tokens):
    torch.manual_seed(0)
    x, grad = (size * torch.randn(1, tokens, width) ** 3 for width in (128, 144))
    weight, bias = torch.randn(144, 128, requires_grad=True), size * torch.randn(144)
    y = fp8.linear(x.requires_grad_(), weight, bias, FORMATS)
    y.backward(grad)
    expected = e4m3(x) @ e4m3(weight).T + bias, e5m2(grad) @ e4m3(weight), e5m2(grad)[0].T @ e4m3(x)[0]
    for found, wanted in zip((y, x.grad, weight.grad), expected, strict=True):
        assert relative_error(found.double(), wanted) < 1e-5
    assert 0.01 < relative_error(y, x @ weight.T + bias) < 0.06


def test_zeros_stay_zeros_and_an_overflow_stays_visible():
    x, weight = torch.zeros(16, 128), torch.ones(128, 128)
    assert not fp8.linear(x, weight, None, FORMATS).any()
    x[0, 0] = torch.inf
    assert not fp8.linear(x, weight, None, FORMATS).isfinite().all()


def test_a_model_trains_its_wide_layers_in_fp8_and_is_scored_in_bf16():
    shape = settings(
        "hidden_size=128 num_attention_heads=4 num_key_value_heads=1 head_dim=32 intermediate_size=144"
    )
    plain, model = (decoder(*shape, precision=precision) for precision in ("bf16", "fp8"))
    use_fp8(model, FORMATS)
    in_fp8 = {
        path.rpartition(".")[2] for path, one in model.named_modules() if getattr(one, "fp8_formats", 0)
    }
    assert in_fp8 == {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    batch = torch.randint(97, (2, 2, 20), generator=torch.Generator().manual_seed(0))
    found = gradients(model, *batch, None)
    assert 0.03 < relative_error(found, gradients(plain, *batch, None)) < 0.3
    assert torch.equal(logits(model, batch[0]), logits(plain, batch[0]))
    apply_transforms(model, "selective")
    assert torch.equal(gradients(model, *batch, None), found)
