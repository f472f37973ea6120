"""The layers that stand in for attention with a state of fixed size: Gated DeltaNet and short convolutions.

Both forget everything where a document starts, so packed examples cannot see each other.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron import plugins
from isotron.config import Architecture
from isotron.kernels import ops
from isotron.model.context import Context, LayerCache
from isotron.model.layers import Linear, RMSNorm, Weighted, unweighted_rms_norm
from isotron.roles import Role

_UNIT_EPS = 1e-6


class CausalConv(Weighted):
    """A causal depthwise convolution. Its weight is (channels, taps), with the current token's last."""

    def __init__(self, channels: int, taps: int, bias: bool = False) -> None:
        super().__init__((channels, taps), Role.OTHER, bias)
        self.by_head = True
        self.draw = lambda empty, generator: empty.uniform_(-(taps**-0.5), taps**-0.5, generator=generator)

    def forward(
        self,
        x: Tensor,
        context: Context,
        state: list[Tensor] | None,
        activation: ops.Activation | None = None,
    ) -> Tensor:
        """x: (batch, length, channels). `state` gives the inputs before x, if any, and gets the last ones."""
        assert context.positions is not None
        if state is None:
            return ops.causal_conv(x, self.weight, self.bias, context.positions, activation)
        kept = self.weight.shape[1] - 1
        x = torch.cat([state.pop(0) if len(state) else x.new_zeros(len(x), kept, x.shape[2]), x], 1)
        state.append(x[:, x.shape[1] - kept :].clone())
        positions = F.pad(context.positions, (kept, 0))
        return ops.causal_conv(x, self.weight, self.bias, positions, activation)[:, kept:]


def _states(cache: LayerCache | None, count: int) -> list[list[Tensor] | None]:
    """Return a holder for each of a layer's states. It is empty at first, and None without a cache."""
    return [cache.buffers[index : index + 1] if cache else None for index in range(count)]


def _store_states(cache: LayerCache | None, states: list[list[Tensor] | None], length: int) -> None:
    if cache:
        cache.buffers, cache.length = [state[0] for state in states if state], cache.length + length


class ShortConv(nn.Module):
    """LFM2's gated short convolution: out_proj(C * conv(B * u)), for projections B, C and u."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width, bias = arch.hidden_size, arch.conv_bias
        self.in_gate = Linear(width, width, Role.HIDDEN, bias, 3 * width)
        self.out_gate = Linear(width, width, Role.HIDDEN, bias, 3 * width)
        self.in_value = Linear(width, width, Role.HIDDEN, bias, 3 * width)
        self.conv = CausalConv(width, arch.linear_conv_kernel_dim, bias)
        self.out_proj = Linear(width, width, Role.OUTPUT, bias)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> Tensor:
        states = _states(cache, 1)
        mixed = self.conv(self.in_gate(x) * self.in_value(x), context, states[0])
        _store_states(cache, states, x.shape[1])
        return self.out_proj(self.out_gate(x) * mixed)


class GatedDeltaNet(nn.Module):
    """Yang, Kautz and Hatamizadeh's Gated DeltaNet, as Qwen3.5 has it. A state maps keys to values."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width, heads, taps = arch.hidden_size, arch.linear_num_value_heads, arch.linear_conv_kernel_dim
        self.key_size, self.value_size = arch.linear_key_head_dim, arch.linear_value_head_dim
        keys, values = arch.linear_num_key_heads * self.key_size, heads * self.value_size
        self.in_q, self.in_k, self.in_v, self.in_proj_z, self.in_proj_b, self.in_proj_a = (
            Linear(width, size, Role.HIDDEN, False, 2 * (keys + values + heads))
            for size in (keys, keys, values, values, heads, heads)
        )
        self.conv_q, self.conv_k, self.conv_v = (CausalConv(size, taps) for size in (keys, keys, values))
        self.A_log = Weighted((heads,), Role.BIAS).split_by_head()
        self.dt_bias = Weighted((heads,), Role.BIAS).split_by_head()
        # As in Mamba-2, the heads start with memories from a few tokens to a thousand.
        self.A_log.draw = lambda empty, generator: empty.uniform_(1, 16, generator=generator).log_()
        self.dt_bias.draw = lambda empty, generator: empty.uniform_(
            math.log(1e-3), math.log(0.1), generator=generator
        )
        self.norm = RMSNorm(self.value_size, arch, may_be_zero_centered=False)
        self.out_proj = Linear(values, width, Role.OUTPUT, False)
        self.activation = plugins.get("activation", arch.hidden_act)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> Tensor:
        assert context.positions is not None
        size, states = self.key_size, _states(cache, 4)
        q = self.conv_q(self.in_q(x), context, states[0], self.activation).unflatten(2, (-1, size))
        k = self.conv_k(self.in_k(x), context, states[1], self.activation).unflatten(2, (-1, size))
        v = self.conv_v(self.in_v(x), context, states[2], self.activation).unflatten(2, (-1, self.value_size))
        # Keys get a length of 1, and queries one of 1 / sqrt(size).
        q = unweighted_rms_norm(q, _UNIT_EPS / size, 1 / size)
        k = unweighted_rms_norm(k, _UNIT_EPS / size, size**-0.5)
        beta = self.in_proj_b(x).float().sigmoid()
        log_decay = -self.A_log.weight.exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias.weight)
        memory = states[3]
        out, last = ops.gated_delta_rule(
            q, k, v, beta, log_decay, context.positions, memory.pop() if memory else None
        )
        if memory is not None:
            memory.append(last)
        _store_states(cache, states, x.shape[1])
        return self.out_proj(ops.gated(F.silu, self.in_proj_z(x), self.norm(out, x.dtype).flatten(2)))


LINEAR_ATTENTION = {"gated_delta": GatedDeltaNet, "short_conv": ShortConv}
