"""Gemma 4's per-layer inputs: each layer gets a small embedding of the token for itself."""

from torch import Tensor, nn

from isotron import plugins
from isotron.config import Architecture
from isotron.kernels import ops
from isotron.model.context import Context, TensorParallel
from isotron.model.layers import Embedding, Linear, RMSNorm, looked_up
from isotron.roles import Role


class PerLayerInputs(nn.Module):
    """Makes all layers' inputs, as the sum of a lookup and a projection of the main embedding."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.size = arch.hidden_size_per_layer_input
        outputs = arch.num_hidden_layers * self.size
        self.embedding = Embedding((arch.vocab_size, outputs), Role.EMBEDDING)
        self.projection = Linear(arch.hidden_size, outputs, Role.OTHER, False)
        self.norm = RMSNorm(self.size, arch)

    def forward(self, ids: Tensor, embedded: Tensor, tp: TensorParallel) -> tuple[Tensor, ...]:
        """embedded: (batch, length, width), in the compute dtype. Each result is (batch, length, size)."""
        dtype, by_layer = embedded.dtype, (-1, self.size)
        own = looked_up(lambda rows: self.embedding(rows).to(dtype), ids, len(self.embedding.weight), tp)
        projected = (self.projection(embedded) * embedded.shape[2] ** -0.5).unflatten(2, by_layer)
        total = self.norm(projected).add(own.unflatten(2, by_layer), alpha=self.size**0.5)
        return (total * 0.5**0.5).to(dtype).unbind(2)


class PerLayerBranch(nn.Module):
    """A block's last branch, in which the residual stream gates the layer's own input."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width, size = arch.hidden_size, arch.hidden_size_per_layer_input
        self.per_layer_input_gate = Linear(width, size, Role.LATENT, False)
        self.per_layer_projection = Linear(size, width, Role.LATENT, False)
        self.norm = RMSNorm(width, arch)
        self.activation = plugins.get("activation", arch.hidden_act)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert context.per_layer_input is not None
        gate = self.per_layer_input_gate(x.to(context.dtype))
        return self.norm(
            self.per_layer_projection(ops.gated(self.activation, gate, context.per_layer_input)), x.dtype
        )
