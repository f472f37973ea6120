"""What a model costs: parameters, arithmetic and activation memory."""

from collections import Counter

from isotron.config import Architecture
from isotron.model.decoder import Decoder, parameter_roles
from isotron.roles import Role


def parameter_counts(model: Decoder) -> Counter[Role]:
    roles = parameter_roles(model)
    counts: Counter[Role] = Counter()
    for name, parameter in model.named_parameters():
        counts[roles[name]] += parameter.numel()
    return counts


def flops_per_token(model: Decoder, length: int) -> int:
    """Forward and backward. Causal attention is counted once, where many published figures count it twice."""
    arch, counts = model.arch, parameter_counts(model)
    matrices = counts[Role.HIDDEN] + counts[Role.OUTPUT] + model.head.numel()
    return 6 * matrices + 6 * arch.num_hidden_layers * arch.num_attention_heads * arch.head_dim * length


def activation_bytes_per_token(arch: Architecture, precision: str, recompute: str) -> int:
    """A generous estimate of what the backward pass keeps, apart from attention's probabilities."""
    size = 4 if precision == "fp32" else 2
    heads = (arch.num_attention_heads + arch.num_key_value_heads) * arch.head_dim
    products = size * (2 * arch.hidden_size + 2 * heads + 2 * arch.intermediate_size)
    block = 2 * products + 4 * (2 * arch.hidden_size + heads)
    kept = {"none": block, "selective": products + 4 * arch.hidden_size, "block": 4 * arch.hidden_size}
    return arch.num_hidden_layers * kept[recompute] + 2 * block
