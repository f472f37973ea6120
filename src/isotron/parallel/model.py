"""Applies each parallel axis to a model, and runs this rank's forward and backward passes."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotron import hardware
from isotron.config import Config, settled
from isotron.model.decoder import weighted_modules
from isotron.model.lora import decoder_of
from isotron.model.moe import MoE
from isotron.model.stats import StepStats
from isotron.model.transforms import casting_once, use_fp8
from isotron.optim.optimizer import Partners, local, total_norm
from isotron.parallel import data
from isotron.parallel.groups import ProcessGroups
from isotron.parallel.muon import SharedMuon
from isotron.parallel.pipeline import Pipeline, StageRelay
from isotron.parallel.placement import computed_box, held_box, holders, spreads
from isotron.parallel.tensor import TensorSplit
from isotron.roles import Role
from isotron.shards import Shard


class ParallelModel:
    def __init__(self, config: Config, groups: ProcessGroups) -> None:
        """The model is still on the meta device. `system` must be resolved."""
        self.groups, layout, system = groups, groups.layout, config.system
        self.model = decoder_of(config, settled(system.precision))
        self.spreads = spreads(self.model, settled(system.pipeline_cuts) if layout.pp > 1 else ())
        self.micro_batch_size: int = settled(system.micro_batch_size)
        self.rows = layout.rows(settled(config.train.batch_size))
        """Of this rank in one step, with padding."""
        self.partners: Partners | None = None
        self._pipeline: Callable[[], Pipeline] | None = None
        self._replicated: list[tuple[dist.ProcessGroup, list[str]]] = []
        """Groups whose ranks each have a term of these weights' gradients, which FSDP does not add up."""
        if not groups.alone:
            self._cut()
            self._connect(config)
        if system.precision == "fp8":
            use_fp8(self.model, settled(hardware.capabilities(groups.device).fp8_dtypes))
        # FSDP casts as it gathers, and with activation checkpointing there is no memory to spare.
        self._casts_once = (
            self.model.compute_dtype != torch.float32
            and self.rows > self.micro_batch_size
            and layout.dp == 1
            and system.recompute == "none"
        )
        # FSDP shows other objects under these names while it has them gathered.
        self.parameters: dict[str, Tensor] = {}
        """Those that are trained."""
        self.shards: dict[str, Shard] = {}

    def allocate(self, device: torch.device) -> None:
        self.model.to_empty(device=device)
        every = dict(self.model.named_parameters())
        self.parameters = {name: weight for name, weight in every.items() if weight.requires_grad}
        for name, tensor in (every | dict(self.model.named_buffers())).items():
            spread = self.spreads[name]
            box = held_box(spread, self.groups.layout, self.groups.rank)
            assert local(tensor).shape == tuple(map(len, box)), f"FSDP has dealt {name} out in another way"
            self.shards[name] = Shard(local(tensor).detach(), box, spread.shape)

    @property
    def changing(self) -> dict[str, Shard]:
        """All that a checkpoint holds."""
        return {name: shard for name, shard in self.shards.items() if not self.spreads[name].frozen}

    def copies(self, name: str) -> list[int]:
        """The ranks that hold what we hold of a tensor. Empty, if that is nothing."""
        return holders(self.spreads[name], self.groups.layout).get(self.shards[name].box, [])

    def _cut(self) -> None:
        """Shrink each weight to this rank's box, and drop what belongs to other stages."""
        model, groups = self.model, self.groups
        for path, module in weighted_modules(model).items():
            for name, whole in list(module.named_parameters(recurse=False)):
                box = computed_box(self.spreads[f"{path}.{name}"], groups.layout, groups.rank)
                cut = whole.new_empty(tuple(map(len, box)))
                setattr(module, name, nn.Parameter(cut, whole.requires_grad))
            if module.role == Role.OUTPUT:
                module.bias_share = 1 / groups.layout.tp
        ours = {name for name, spread in self.spreads.items() if groups.place.pp_rank in spread.stages}
        for key in list(model.layers):
            if not any(name.startswith(f"layers.{key}.") for name in ours):
                del model.layers[key]
        for name in ("embed_tokens", "embed_positions", "norm", "lm_head"):
            if f"{name}.weight" not in ours:
                setattr(model, name, None)

    def _connect(self, config: Config) -> None:
        """Join the cut model to the other ranks' parts. All ranks make their groups in this order."""
        layout = self.groups.layout
        trained = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
        if layout.tp > 1:
            self._connect_parts(trained)
        if layout.ep > 1:
            self._connect_experts()
        if layout.pp > 1:
            self._connect_stages(config, trained)
        if layout.dp > 1:
            self._connect_replicas(trained)
        self.partners = Partners(self._norm, SharedMuon(self.groups, self.spreads))

    def _connect_parts(self, trained: list[str]) -> None:
        model, groups, layout = self.model, self.groups, self.groups.layout
        group = groups.mesh("part", rest=layout.size // layout.tp, part=layout.tp).get_group()
        model.split = TensorSplit(
            group.group_name, layout.tp, groups.place.tp_rank, model.arch.vocab_size, layout.sequence_parallel
        )
        self._replicated.append((group, [name for name in trained if self.spreads[name].cut is None]))

    def _connect_replicas(self, trained: list[str]) -> None:
        layout = self.groups.layout
        whole = {name for name, spread in self.spreads.items() if not spread.is_gathered}
        data.shard(self.model, self.groups, whole)
        group = self.groups.mesh("replica", stage=layout.pp, replica=layout.dp, part=layout.tp).get_group()
        self._replicated.append((group, [name for name in trained if name in whole]))

    def _connect_experts(self) -> None:
        from isotron.parallel.expert import dispatch

        layout = self.groups.layout
        rest = layout.size // (layout.ep * layout.tp)
        group = self.groups.mesh("experts", rest=rest, experts=layout.ep, part=layout.tp).get_group()
        for module in self.model.modules():
            if isinstance(module, MoE):
                module.dispatch = partial(dispatch, group)

    def _connect_stages(self, config: Config, trained: list[str]) -> None:
        model, layout = self.model, self.groups.layout
        group = self.groups.mesh("stage", stage=layout.pp, rest=layout.size // layout.pp).get_group()
        model.relay = relay = StageRelay(group)
        passes = -(-self.rows // self.micro_batch_size)
        self.rows = passes * self.micro_batch_size  # A schedule takes only whole micro-batches.
        shape = self.micro_batch_size, settled(config.data.sequence_length)
        schedule = settled(config.system.pipeline_schedule)
        self._pipeline = cache(lambda: Pipeline(model, relay, schedule, passes, shape))
        if len(self.spreads["embed_tokens.weight"].stages) > 1:  # It is also the last stage's head.
            pairs = list(map(list, zip(layout.ranks_of(0), layout.ranks_of(layout.pp - 1), strict=True)))
            ends, _ = dist.new_subgroups_by_enumeration(pairs)
            self._replicated.append((ends, [name for name in trained if len(self.spreads[name].stages) > 1]))

    def backward(
        self,
        batch: tuple[Tensor, Tensor, Tensor | None],
        scale: Tensor,
        loops: int,
        before_each: Callable[[int], object],
    ) -> StepStats:
        """Leave the whole step's gradients in the parameters.

        `batch` is this rank's ids, targets and positions. `before_each` takes a micro-batch's number.
        """
        stats = StepStats(self.model.arch, scale.device)
        with casting_once(self.model) if self._casts_once else nullcontext():
            if self._pipeline:
                before_each(0)
                self._pipeline().run(*batch, scale, loops, stats)
            else:
                layout, size, rows = self.groups.layout, self.micro_batch_size, len(batch[0])
                for start in range(0, rows, size):
                    before_each(start // size)
                    if layout.dp > 1:
                        data.before_micro_batch(self.model, layout.zero, last=start + size >= rows)
                    micro_batch = [x if x is None else x[start : start + size] for x in batch]
                    self.model(*micro_batch, scale, loops, stats).backward()
        self._sum_replicated_gradients()
        for total in stats.totals:
            self.groups.all_reduce(total)
        return stats

    def _sum_replicated_gradients(self) -> None:
        for group, names in self._replicated:
            if grads := [local(settled(self.parameters[name].grad)) for name in names]:
                flat = torch.cat([grad.flatten() for grad in grads])
                dist.all_reduce(flat, group=group)
                totals = zip(grads, flat.split([grad.numel() for grad in grads]), strict=True)
                torch._foreach_copy_(grads, [total.view_as(grad) for grad, total in totals])

    def release(self) -> None:
        """Drop the weights that an evaluation has left gathered, before their shards are changed."""
        for module in self.model.modules():
            getattr(module, "reshard", lambda: None)()

    def layer_norms(self, scale: Tensor) -> dict[str, Tensor]:
        """Of the gradients, by `layers.N` or the name of a part outside the layers."""
        parts = {
            name: ".".join(name.split(".")[: 2 if name.startswith("layers.") else 1])
            for name, spread in self.spreads.items()
            if spread.trained and not spread.frozen
        }
        squares = scale.new_zeros(len(names := list(dict.fromkeys(parts.values()))))
        for name, weight in self.parameters.items():
            if self.copies(name)[:1] == [self.groups.rank]:
                squares[names.index(parts[name])] += total_norm([local(settled(weight.grad))]).square()
        return dict(zip(names, self.groups.all_reduce(squares).sqrt() / scale, strict=True))

    def _norm(self, grads: dict[str, Tensor]) -> Tensor:
        """Each element counts once, on the first rank that holds it."""
        ours = [grad for name, grad in grads.items() if self.copies(name)[:1] == [self.groups.rank]]
        square = total_norm(ours).square() if ours else torch.zeros((), device=self.groups.device)
        return self.groups.all_reduce(square).sqrt()
