"""Applies each parallel axis to a model, runs this rank's passes, and checks that the ranks stay in sync."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotron import hardware
from isotron.config import ResolvedConfig
from isotron.data.groups import Packing
from isotron.errors import IsotronError, notice, some
from isotron.model.build import decoder_of, quantizable
from isotron.model.layers import Weighted
from isotron.model.moe import MoE
from isotron.model.parameters import weighted_modules
from isotron.model.transforms import casting_once, use_fp8
from isotron.optim.optimizer import Collectives, local, local_grad, total_norm
from isotron.parallel import data
from isotron.parallel.context import ContextParallelRank
from isotron.parallel.groups import ProcessGroups
from isotron.parallel.muon import SharedMuon
from isotron.parallel.pipeline import Pipeline, StageLinks
from isotron.parallel.placement import computed_region, held_region, holders, placements, stage_layers
from isotron.parallel.tensor import TensorParallelRank
from isotron.roles import Role
from isotron.shards import Region, Shard


class ParallelModel:
    """This rank's part of the model, with every parallel axis applied."""

    def __init__(self, config: ResolvedConfig, groups: ProcessGroups) -> None:
        """Build the model on the meta device, where it stays until `allocate` is called."""
        self.groups, layout, system = groups, groups.layout, config.system
        self.model = decoder_of(config, system.precision)
        self._cuts = system.pipeline_cuts if layout.pp > 1 else ()
        self.placements = placements(self.model, self._cuts, layout.pp)
        self._schedule = system.pipeline_schedule
        self.size_batches(config)
        self._has_noted_unused = False
        self.collectives: Collectives | None = None
        self._pipeline: Callable[[int, tuple[int, int]], Pipeline] | None = None
        self._replicated: list[tuple[dist.ProcessGroup, list[str]]] = []
        """These weights' gradients must be all-reduced over their group, since FSDP does not do it."""
        if not groups.alone:
            self._keep_own_part()
        self.quantized: dict[str, tuple[Weighted, Region]] = {}
        """QLoRA's frozen matrices are not parameters. Each replica holds its region of them whole."""
        for name in quantizable(self.model) if config.lora.quantize else ():
            module: Any = self.model.get_submodule(name.removesuffix(".weight"))
            module.weight = None
            self.quantized[name] = module, computed_region(self.placements[name], layout, groups.rank)
        if not groups.alone:
            self._connect()
        if system.precision == "fp8" and (formats := hardware.capabilities(groups.device).fp8_dtypes):
            use_fp8(self.model, formats)
        # FSDP shows other objects under these names while it has them gathered.
        self.parameters: dict[str, Tensor] = {}
        """These are the trainable parameters."""
        self.shards: dict[str, Shard] = {}

    def size_batches(self, config: ResolvedConfig) -> None:
        """Set all that follows from the batch's shape, which a stage of the data may change."""
        layout, system, kind = self.groups.layout, config.system, hardware.backend(self.groups.device)
        size = min(system.micro_batch_size, layout.rows(config.most_rows))
        self.packing = Packing.of(config, layout, size, kind.is_host and not system.compile)
        self.micro_batch_size: int = 1 if self.packing.ragged_tokens else size
        self.has_two_shapes = bool(config.objective.records) and (system.compile or kind.static_shapes)
        """If true, rows that fill no micro-batch run one by one, so a varying count needs only two shapes."""
        self.rows = self.rows_of(config.most_rows)
        """This rank computes at most so many rows in one step, padding included."""
        # FSDP casts as it gathers, and with activation checkpointing there is no memory to spare.
        self._casts_once = (
            self.model.compute_dtype != torch.float32
            and self.rows > self.micro_batch_size
            and layout.replicas == 1
            and system.recompute == "none"
        )

    def rows_of(self, total: int) -> int:
        """Return this rank's rows of a global batch, with padding. A pipeline takes whole micro-batches."""
        layout, size = self.groups.layout, self.micro_batch_size
        rows = layout.rows(total)
        return rows if layout.pp == 1 else size * layout.passes(-(-rows // size), self._schedule)

    def allocate(self, device: torch.device) -> None:
        self.model.to_empty(device=device)
        every = dict(self.model.named_parameters())
        self.parameters = {name: weight for name, weight in every.items() if weight.requires_grad}
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name in self.placements}
        for name, tensor in (every | buffers).items():
            placement = self.placements[name]
            region = held_region(placement, self.groups.layout, self.groups.rank)
            assert local(tensor).shape == tuple(map(len, region)), f"FSDP has sharded {name} differently"
            self.shards[name] = Shard(local(tensor).detach(), region, placement.shape)

    @property
    def changing(self) -> dict[str, Shard]:
        """Return the shards that are not frozen, which are what a checkpoint holds."""
        return {name: shard for name, shard in self.shards.items() if not self.placements[name].frozen}

    def copies(self, name: str) -> list[int]:
        """Return the ranks that hold the same shard of a tensor as this one, or none if it is empty."""
        return holders(self.placements[name], self.groups.layout).get(self.shards[name].region, [])

    def _keep_own_part(self) -> None:
        """Shrink each weight to the region that this rank computes with, and drop other stages' modules."""
        model, groups = self.model, self.groups
        for path, module in weighted_modules(model).items():
            for name, whole in list(module.named_parameters(recurse=False)):
                region = computed_region(self.placements[f"{path}.{name}"], groups.layout, groups.rank)
                local_part = whole.new_empty(tuple(map(len, region)))
                setattr(module, name, nn.Parameter(local_part, whole.requires_grad))
            if module.role == Role.OUTPUT:
                module.bias_share = 1 / groups.layout.tp
        ours = {
            name for name, placement in self.placements.items() if groups.place.pp_rank in placement.stages
        }
        is_last = groups.place.pp_rank == groups.layout.pp - 1
        for key in list(model.layers):
            if sum(cut <= int(key) for cut in self._cuts) % groups.layout.pp != groups.place.pp_rank:
                del model.layers[key]
        for name in ("embed_tokens", "embed_positions", "norm", "lm_head"):
            if not any(one.startswith(f"{name}.") for one in ours) and not (name == "norm" and is_last):
                setattr(model, name, None)

    def _connect(self) -> None:
        """Set up each axis's communication. All ranks must create their groups in this order."""
        layout = self.groups.layout
        trained = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
        if layout.tp > 1:
            self._connect_tp(trained)
        if layout.cp > 1:
            self._connect_cp()
        if layout.ep > 1:
            self._connect_ep()
        if layout.pp > 1:
            self._connect_pp(trained)
        if layout.replicas > 1:
            self._connect_dp(trained)
        self.collectives = Collectives(self._norm, SharedMuon(self.groups, self.placements))

    def _connect_tp(self, trained: list[str]) -> None:
        model, groups, layout = self.model, self.groups, self.groups.layout
        group = groups.mesh("tp", rest=layout.size // layout.tp, tp=layout.tp).get_group()
        model.tp = TensorParallelRank(
            group.group_name, layout.tp, groups.place.tp_rank, model.arch.vocab_size, layout.sequence_parallel
        )
        self._replicated.append((group, [name for name in trained if self.placements[name].tp_dim is None]))

    def _connect_dp(self, trained: list[str]) -> None:
        layout = self.groups.layout
        whole = {name for name, placement in self.placements.items() if not placement.is_gathered}
        data.shard(self.model, self.groups, whole)
        group = self.groups.mesh("replica", pp=layout.pp, replica=layout.replicas, tp=layout.tp).get_group()
        self._replicated.append((group, [name for name in trained if name in whole]))

    def _connect_cp(self) -> None:
        layout = self.groups.layout
        group = self.groups.mesh("cp", rest=layout.pp * layout.dp, cp=layout.cp, tp=layout.tp)
        self.model.cp = ContextParallelRank(
            group.get_group().group_name, layout.cp, self.groups.place.cp_rank
        )

    def _connect_ep(self) -> None:
        from isotron.parallel.expert import dispatch

        layout = self.groups.layout
        rest = layout.size // (layout.ep * layout.tp)
        group = self.groups.mesh("ep", rest=rest, ep=layout.ep, tp=layout.tp).get_group()
        for module in self.model.modules():
            if isinstance(module, MoE):
                module.dispatch = partial(dispatch, group)

    def _connect_pp(self, trained: list[str]) -> None:
        model, layout = self.model, self.groups.layout
        group = self.groups.mesh("pp", pp=layout.pp, rest=layout.size // layout.pp).get_group()
        model.pipeline_links = links = StageLinks(
            group, stage_layers(self._cuts, model.arch.num_hidden_layers)
        )
        self._pipeline = lru_cache(1)(partial(Pipeline, model, links, self._schedule))
        if len(self.placements["embed_tokens.weight"].stages) > 1:  # It is also the last stage's head.
            pairs = list(map(list, zip(layout.ranks_of(0), layout.ranks_of(layout.pp - 1), strict=True)))
            ends, _ = dist.new_subgroups_by_enumeration(pairs)
            self._replicated.append(
                (ends, [name for name in trained if len(self.placements[name].stages) > 1])
            )

    @contextmanager
    def accumulating_gradients(self) -> Iterator[None]:
        """Enclose a step's micro-batches. Afterwards each parameter has its gradient, summed over ranks."""
        with casting_once(self.model) if self._casts_once else nullcontext():
            yield
        unused = [name for name, weight in self.parameters.items() if weight.grad is None]
        for name in unused:
            self.parameters[name].grad = torch.zeros_like(self.parameters[name])
        if unused and not self._has_noted_unused:
            notice(f"The loss does not depend on {some(unused)}, so only weight decay changes that.")
            self._has_noted_unused = True
        self._sum_replicated_gradients()

    def micro_batches(self, rows: int) -> Iterator[slice]:
        """Yield the rows of each call of `forward_backward`. A pipeline's schedule takes them all at once."""
        layout, size = self.groups.layout, rows if self._pipeline else self.micro_batch_size
        whole = rows - rows % size if self.has_two_shapes else rows
        for start, end in pairwise([*range(0, whole, size), *range(whole, rows + 1)]):
            if layout.replicas > 1 and self._pipeline:
                data.before_a_schedule(self.model)
            elif layout.replicas > 1:
                data.before_micro_batch(self.model, layout.zero, last=end == rows)
            yield slice(start, end)

    def forward_backward(self, forward: Callable[[Any], Tensor], batch: Any) -> None:
        if self._pipeline:
            (rows, length), size = batch.targets.shape, self.micro_batch_size
            self._pipeline(rows // size, (size, length)).run(forward, batch)
        else:
            forward(batch).backward()

    def _sum_replicated_gradients(self) -> None:
        for group, names in self._replicated:
            if grads := [local_grad(self.parameters[name]) for name in names]:
                flat = torch.cat([grad.flatten() for grad in grads])
                dist.all_reduce(flat, group=group)
                totals = zip(grads, flat.split([grad.numel() for grad in grads]), strict=True)
                torch._foreach_copy_(grads, [total.view_as(grad) for grad, total in totals])

    def release(self) -> None:
        """Reshard the weights that an evaluation has left all-gathered, before their shards are changed."""
        for module in self.model.modules():
            getattr(module, "reshard", lambda: None)()

    def layer_norms(self, scale: Tensor) -> dict[str, Tensor]:
        """Return the gradient norms, by `layers.N` or the name of a module outside the layers."""
        parts = {
            name: ".".join(name.split(".")[: 2 if name.startswith("layers.") else 1])
            for name, placement in self.placements.items()
            if placement.trained and not placement.frozen
        }
        squares = scale.new_zeros(len(names := list(dict.fromkeys(parts.values()))))
        for name, weight in self.parameters.items():
            if self.copies(name)[:1] == [self.groups.rank]:
                squares[names.index(parts[name])] += total_norm([local_grad(weight)]).square()
        return dict(zip(names, self.groups.all_reduce(squares).sqrt() / scale, strict=True))

    def _norm(self, grads: dict[str, Tensor]) -> Tensor:
        """Return the global gradient norm. Each element counts once, on the first rank that holds it."""
        ours = [grad for name, grad in grads.items() if self.copies(name)[:1] == [self.groups.rank]]
        square = total_norm(ours).square() if ours else torch.zeros((), device=self.groups.device)
        return self.groups.all_reduce(square).sqrt()


def check_ranks(
    parallel_model: ParallelModel, state: dict[str, Tensor], batch: Tensor, ours: Tensor, step: int
) -> None:
    """Check that the ranks' copies of each tensor agree, and that they split one batch between them.

    `state` is the optimizer's. `batch` is the global batch's ids, and `ours` those of this rank.
    """
    groups = parallel_model.groups
    tensors = {name: shard.tensor for name, shard in parallel_model.changing.items()}
    sums = {
        (name, parallel_model.shards[owner].region): _checksum(tensor)
        for name, tensor in (tensors | state).items()
        if (owner := name if name in tensors else name.rpartition(".")[0]) and tensor.ndim
    }
    reports = groups.all_gather((sums, _checksum(batch), _checksum(ours) if ours.any() else None))
    found = defaultdict(set)
    for theirs, _, _ in reports:
        for key, checksum in theirs.items():
            found[key].add(checksum)
    if apart := sorted({name for (name, _), checksums in found.items() if len(checksums) > 1}):
        raise IsotronError(
            f"system.sanity_checks: after step {step:,}, the ranks' copies of {some(apart)} differ."
        )
    if len({checksum for _, checksum, _ in reports}) > 1:
        raise IsotronError(f"system.sanity_checks: the ranks have read different batches for step {step:,}.")
    replicas = [reports[replica * groups.layout.cp * groups.layout.tp] for replica in range(groups.layout.dp)]
    rows = [checksum for _, _, checksum in replicas if checksum]
    if len(set(rows)) < len(rows):
        if len(batch.unique(dim=0)) == len(batch):
            raise IsotronError(
                f"system.sanity_checks: two replicas trained on the same rows in step {step:,}."
            )
        notice(f"Two replicas trained on the same rows in step {step:,}, whose batch has repeated sequences.")


def _checksum(tensor: Tensor) -> tuple[int, int]:
    """Return two sums of the tensor's raw 32-bit words. The second depends on their order."""
    words = tensor.detach().reshape(-1).view(torch.int32).long()
    return int(words.sum()), int(words.cumsum(0).sum())
