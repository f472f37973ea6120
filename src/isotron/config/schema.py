"""Every config key, with its type, default and meaning. The larger sections have files of their own."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from isotron.config.fields import (
    AsNumber,
    Auto,
    BelowOne,
    Count,
    Escaped,
    NonNegative,
    Positive,
    Ratio,
    Seconds,
    Section,
    Share,
    Text,
    Texts,
    Whole,
    abbreviated,
    as_list,
    part_name,
)
from isotron.config.model import PART_KINDS, ModelConfig
from isotron.config.objective import ObjectiveConfig
from isotron.config.sources import DataConfig
from isotron.roles import Role


class RunConfig(Section):
    dir: Text = "auto"
    """The run folder. auto is `runs/` and the config's or the data's name. Expands `%date` and `%jobid`."""
    seed: Whole = 42
    """Fixes the initial weights, the data order, dropout and samples."""


class TokenizerConfig(Section):
    name: Text = "auto"
    """`bpe` (trained on the data), `bytes`, `chars`, a hub id or a path. auto is `init_from`'s, or bpe."""
    vocab_size: Annotated[Count, Field(ge=257, le=2**24)] | Auto = "auto"
    """The vocabulary size for `bpe`. auto follows the amount of text."""
    revision: Text | None = None
    """A hub tokenizer's branch, tag or commit."""
    separator: Text | None = "auto"
    """The token after each document, or its id. auto is the tokenizer's end-of-text token; null is none."""
    add_bos: Auto | bool = "auto"
    """Put BOS before each document of text. auto does if the tokenizer of `model.init_from` adds one."""
    max_unknown: Ratio = 0.05
    """The largest share of a text's characters that the tokenizer may lack. More is an error."""
    chat_template: Text = "auto"
    """`chatml`, `instruction`, `plain`, a Jinja file or Jinja text. auto is the tokenizer's, or chatml."""
    add_tokens: Auto | Texts = "auto"
    """The template's special tokens, added where missing. auto is each `<|name|>` of a new template."""
    chat_date: Auto | date = "auto"
    """The date that a chat template gets as today. auto is the day of the run's first start."""


TEMPLATES = ("chatml", "instruction", "plain")
Roles = Annotated[tuple[Role, ...], BeforeValidator(as_list)]


class LoraConfig(Section):
    rank: Annotated[Whole, Field(le=2**16)] = 0
    """Freezes the weights of `model.init_from`, and trains adapters of this rank. 0 is off."""
    init: Literal["new", "adapter"] = "new"
    """`adapter` goes on training the one that `model.init_from` names. `new` merges that into the weights."""
    alpha: Positive | Auto = "auto"
    """An adapter's output is multiplied by alpha / rank. auto is twice the rank."""
    targets: Annotated[tuple[Text, ...], Field(min_length=1), BeforeValidator(as_list)] = (
        "hidden",
        "output",
        "latent",
    )
    """The projections that get adapters: names such as q_proj, or hidden (q, k, v, gate, up) and output."""
    dropout: BelowOne = 0.0
    """Dropout on the adapters' inputs."""
    quantize: Literal["nf4", "int8"] | None = None
    """QLoRA: holds the blocks' frozen matrices in 4.5 or 8 bits a weight."""
    tokens: Auto | Annotated[tuple[Whole, ...], BeforeValidator(as_list)] = "auto"
    """Token ids whose embedding rows are trained too. auto is those of `tokenizer.add_tokens`."""

    @property
    def is_on(self) -> bool:
        """Return whether adapters are trained. A continued adapter's rank is unset until it has been read."""
        return bool(self.rank) or self.init == "adapter"


class TrainConfig(Section):
    steps: Count | None = None
    """The run's length. Give at most one of steps, tokens, epochs and flops. By default the data sets it."""
    tokens: Annotated[Count, abbreviated("train.tokens")] | None = None
    """The length in tokens, such as `20B`, rounded up to whole steps."""
    epochs: Annotated[Positive, Field(le=1e6)] | None = None
    """The length in passes over the training data, rounded up to whole steps."""
    flops: Annotated[Positive, Field(le=1e30)] | None = None
    """The length as a compute budget, rounded up to whole steps. It derives an unset model shape too."""
    minutes: Annotated[Positive, Field(le=1e6)] | None = None
    """A time budget. The first start times a few steps, and derives the model shape and length if unset."""
    batch_size: Count | Auto = "auto"
    """The global batch size, in sequences, or in pairs or prompts. auto grows with the run's length."""
    first_step: Count | Auto = "auto"
    """The step at which the schedule and the data start. auto is 1, or follows an imported checkpoint."""

    @property
    def has_length(self) -> bool:
        return any(getattr(self, key) for key in LENGTH_KEYS)

    @model_validator(mode="after")
    def _check_one_length(self) -> Self:
        given = [f"train.{key}" for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the run's length. Keep one.")
        return self


LENGTH_KEYS = ("steps", "tokens", "epochs", "flops")


class OptimizerConfig(Section):
    name: Annotated[str, part_name("optimizer")] = "muon"
    """muon trains the hidden matrices, and AdamW the rest. With `model.init_from`, the default is adamw."""
    lr: NonNegative | Auto = "auto"
    """The peak learning rate of AdamW or SGD. auto follows the width, and is lower with `model.init_from`."""
    lr_scale: Positive = 1.0
    """Multiplies every learning rate, given or derived: `lr`, `router_lr` and `muon_lr`."""
    router_lr: NonNegative | Auto = "auto"
    """The peak learning rate of routers and the halting head. auto is `lr`, at most 0.001 under AdamW."""
    weight_decay: NonNegative = 0.1
    """The weight decay of AdamW or SGD, decoupled from the gradient."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """AdamW's betas. Unset or auto, they follow the momentum and batch of Muon from random weights."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: BelowOne = 0.0
    """SGD's momentum."""
    muon_lr: NonNegative | Auto = "auto"
    """Muon's peak learning rate. auto is 0.02, less for a small batch, and 0.002 with `model.init_from`."""
    muon_weight_decay: NonNegative = 0.1
    """Muon's weight decay."""
    muon_momentum: BelowOne | Auto = "auto"
    """Muon's Nesterov momentum. auto is 0.95, and down to 0.75 in a short run from random weights."""
    muon_iterations: Annotated[Literal[3, 4, 5], AsNumber] | Auto = "auto"
    """Newton-Schulz iterations. auto is 3, or 4 above width 256, or torch's 5 with `model.init_from`."""
    no_decay: Roles = (Role.NORM_WEIGHT, Role.BIAS, Role.INJECTION)
    """The parameter roles that are exempt from weight decay. gain means the norm weights."""
    no_decay_names: Texts = ()
    """Further parameters without weight decay, by their names in a checkpoint. `*` matches any text."""
    clip: NonNegative | None = 1.0
    """The limit on the global gradient norm. 0 or null is off."""

    @model_validator(mode="before")
    @classmethod
    def _auto_betas_are_unset(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("betas") == "auto":
            return {key: value for key, value in values.items() if key != "betas"}
        return values


class ScheduleConfig(Section):
    warmup_steps: Whole | Auto = "auto"
    """Steps of linear warm-up. auto is 5% of the run, up to 2,000 steps."""
    warmup_start: Ratio | Auto = "auto"
    """The first step's learning rate, as a fraction of the peak. auto is 1 / (warmup_steps + 1)."""
    plateau_steps: Whole | Auto = "auto"
    """Steps at the peak before the decay. auto is 0, or up to 40% of the run if `decay: auto` is linear."""
    decay: Literal["auto", "cosine", "linear", "1-sqrt", "constant"] = "auto"
    """auto is cosine. For Muon from random weights it is linear, if the plateau and decay steps are auto."""
    decay_steps: Whole | Auto = "auto"
    """Steps of decay. auto is the rest of the run."""
    min_lr_ratio: Ratio = 0.1
    """The learning rate after the decay, as a fraction of the peak."""
    cooldown_steps: Count | None = None
    """The last steps, which decay from wherever the learning rate is. A branch has only these steps."""
    cooldown_after: Whole | Auto = "auto"
    """The step after which the cooldown begins. auto is a branch's start, or else follows from the length."""
    cooldown_start: Ratio | Auto = "auto"
    """The cooldown's first learning rate, as a fraction of the peak. auto continues without a jump."""


class GuardConfig(Section):
    max_skipped_steps: Count = 25
    """After this many skipped or diverged steps in a row, the run rolls back or ends."""
    max_rollbacks: Whole = 3
    """How often a run may go back to its last good checkpoint and skip the data since then."""
    divergence_loss: NonNegative = 3.0
    """A step has diverged if its loss is this far above the running mean. 0 is off."""
    skip_spikes: bool = False
    """Skip a step whose loss or gradient norm spikes. A non-finite gradient always skips the step."""
    spike_sigmas: Positive = 6.0
    """A spike is this many running standard deviations above the running mean."""
    window: Annotated[Count, Field(ge=2)] = 100
    """The running means cover about this many steps."""


class SystemConfig(Section):
    device: Literal["auto", "cpu", "cuda", "mps", "xpu", "neuron", "tpu"] = "auto"
    """auto takes the accelerator that torch finds, or else the CPU. An AMD GPU is cuda too."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int16", "fp8"] = "auto"
    """The precision of matmuls. auto is the hardware's fastest, but never fp8. int16 is for CPUs."""
    kernels: bool | Auto = "auto"
    """isotron's own kernels. auto uses them on x86 Linux with AVX2 and g++. Hopper's need true."""
    compile: bool | Auto = "auto"
    """torch.compile. auto compiles a run that is long enough to repay it, unless the kernels are in use."""
    cuda_graph: bool = False
    """On one GPU, replay each step as a CUDA graph where that is possible. It is not yet tested on a GPU."""
    micro_batch_size: Count | Auto = "auto"
    """Sequences in one forward pass. Gradients accumulate up to `train.batch_size`."""
    recompute: Literal["none", "selective", "block"] | Auto = "auto"
    """Activation checkpointing. selective keeps matmuls' outputs. auto is block for a large QLoRA run."""
    threads: Annotated[Count, Field(le=4096)] | Auto = "auto"
    """CPU compute threads in each process. auto divides the cores among the processes."""
    deterministic: bool = False
    """Makes GPU runs reproducible bit for bit, at some cost in speed. CPU runs always are."""
    dp: Annotated[Count, Field(le=2**20)] | Auto = "auto"
    """The data-parallel size. auto is a launcher's process count, or else the GPUs', over the other axes."""
    zero: Annotated[Literal[0, 1, 2, 3], AsNumber] = 0
    """The ZeRO stage: shard the optimizer state (1), also the gradients (2), and also the weights (3)."""
    shard_size: Count | Literal["all", "node"] = "all"
    """How many replicas ZeRO shards over. `node` shards inside each node, and replicates across nodes."""
    tp: Annotated[Count, Field(le=1024)] = 1
    """Tensor parallelism: how many processes each matrix is sharded over."""
    sequence_parallel: bool = False
    """The tensor-parallel ranks also shard the residual stream along the sequence."""
    cp: Annotated[Count, Field(le=1024)] = 1
    """Context parallelism: how many processes each sequence is split among."""
    pp: Annotated[Count, Field(le=1024)] = 1
    """Pipeline parallelism: how many processes the layers are divided among."""
    pipeline_schedule: Literal["auto", "1f1b", "afab", "interleaved"] = "auto"
    """afab runs all forward passes first. interleaved gives a process several stages. auto prefers 1f1b."""
    pipeline_cuts: Auto | Annotated[tuple[Whole, ...], BeforeValidator(as_list)] = "auto"
    """The first layer of each stage after the first, counted from 0. auto balances the stages' FLOPs."""
    ep: Annotated[Count, Field(le=4096)] = 1
    """Expert parallelism: how many replicas the experts are sharded over. It must divide `dp` x `cp`."""
    timeout_minutes: Annotated[Positive, Field(le=1e6)] = 30.0
    """In a distributed run, a process that stalls this long prints its stack and ends the run."""
    time_limit: Seconds | None = None
    """Save and exit 75 before this much time has passed: `90m`, `2h`, `23:50:00`, or a number of seconds."""
    stop_file: Text = "STOP"
    """While this file exists, the run saves and exits 75. A relative path starts at the run folder."""
    sanity_checks: bool = False
    """After each step, check that copies of weights agree and that replicas had different data."""


class CheckpointConfig(Section):
    every: Whole = 500
    """Steps between saves. With 0, only the last step, the best ones and a stopped run are saved."""
    every_minutes: NonNegative = 0.0
    """Also save when the last save is this many minutes old. 0 is off."""
    initial: bool = False
    """Save the state before the first step, and keep it."""
    permanent_every: Whole = 0
    """Steps between saves that are never removed. 0 is off."""
    keep_last: Count | Literal["all"] = 2
    """How many of the newest checkpoints are kept."""
    keep_best: Whole = 1
    """How many of the steps with the lowest validation loss are also saved and kept."""
    background: bool = True
    """Write a copy of the state while training continues. It takes a checkpoint's size in host memory."""
    remote: Text | None = None
    """An fsspec URL that gets a copy of each checkpoint, and from which the run resumes."""
    upload_concurrency: Annotated[Count, Field(le=256)] = 4
    """How many files are uploaded or downloaded at once."""
    upload_retry_minutes: NonNegative = 10.0
    """How long a finished run waits for an upload that keeps failing."""
    remove_after_upload: bool = False
    """Remove each local checkpoint once its upload is confirmed."""
    branch_from: Text | None = None
    """Another run, one of its checkpoints or its remote, to start from. It may be nanotron's or nanoGPT's."""
    load_optimizer: bool = True
    """Whether a run with `branch_from` loads the optimizer state."""
    load_schedule: bool = True
    """Whether a run with `branch_from` takes the step count, and so the schedule and data position."""
    allow_changes: Texts = ()
    """Keys or sections that may differ from the checkpoint's although they change what is learned."""


class EvalConfig(Section):
    every: Whole | Auto = "auto"
    """Steps between validations; 0 is only at the end. auto is 250, or a quarter of a short tuning run."""
    sequences: Count | Literal["all"] = "all"
    """How many sequences to score from each validation source, evenly spaced and the same each time."""
    at_start: bool | Auto = "auto"
    """Also run every evaluation before the first step, as step 0. auto validates a `model.init_from`."""
    only: bool = False
    """Run every evaluation once on the current weights, and do not train."""
    by_position: bool = False
    """Also report the held-out loss by a token's position, in ranges that double."""
    train: bool = False
    """At each validation, also score the same number of training sequences, as `train_loss`."""
    answers: Whole | Literal["all"] = 0
    """How many held-out prompts to answer and score by ROUGE, from the test set or else validation."""
    answer_tokens: Annotated[Count, Field(le=2**20)] = 128
    """The most tokens in one answer."""
    temperature: NonNegative = 0.0
    """The sampling temperature for answers, and for GRPO's held-out reward. 0 is greedy."""
    top_k: Whole = 0
    """Top-k sampling for answers. 0 is off."""
    top_p: Share = 1.0
    """Top-p sampling for answers. 1 is off."""
    tasks: Texts = ()
    """Multiple-choice files, and lm-evaluation-harness tasks or their YAML files. `NAME@5` sets `fewshot`."""
    task_items: Count | Literal["all"] = "all"
    """How many of each task's first items to score."""
    fewshot: Whole | Auto = "auto"
    """Few-shot examples before each item. auto is a harness task's own number, and 0 for a file."""
    tasks_every: Whole | Auto = "auto"
    """Steps between evaluations of `answers` and `tasks`. auto is `every`. 0 is the last step only."""


class SampleConfig(Section):
    every: Whole = 100
    """Steps between samples. 0 is off."""
    tokens: Annotated[Count, Field(le=2**20)] = 64
    """The length of each sample, in tokens."""
    prompts: Texts = ()
    """The prompts to continue. With none, the model starts a new document."""
    temperature: NonNegative = 0.8
    """The sampling temperature. 0 is greedy."""
    top_k: Whole = 40
    """Top-k sampling. 0 is off."""
    top_p: Share = 1.0
    """Top-p sampling. 1 is off."""
    count: Annotated[Count, Field(le=2**16)] = 1
    """Samples for each prompt."""
    stop: Annotated[tuple[Escaped, ...], BeforeValidator(as_list)] = ()
    """A sample ends before any of these strings. `\\n` is a newline, and `\\t` a tab."""
    seed: Whole | None = None
    """The sampling seed. By default `run.seed`."""


Level = Literal["debug", "info", "warning", "error", "critical"]


class LogConfig(Section):
    every: Count = 10
    """Steps between lines in the terminal and in `metrics.jsonl`."""
    level: Level | Auto = "auto"
    """Rank 0's log level. warning leaves only notes and errors. auto is info, or a calling program's."""
    other_ranks: Level = "error"
    """The log level of the other ranks, whose lines start with their rank."""
    grad_norms: bool = False
    """Also log each layer's gradient norm."""
    callbacks: Texts = ()
    """The names of registered callbacks, which get each line of `metrics.jsonl` as it is written."""
    wandb: Text | None = None
    """A Weights & Biases project, which gets metrics, config and samples."""
    wandb_entity: Text | None = None
    """The Weights & Biases team. By default, your own."""
    wandb_name: Text | None = None
    """The run's name in Weights & Biases. By default, the run folder's name."""
    tensorboard: Annotated[bool | Text, Field(union_mode="left_to_right")] = False
    """true writes TensorBoard's files to `tensorboard` in the run folder. A path names another folder."""
    results: Text | None = "results.json"
    """A finished run's summary, in NeuronX's format. A relative path starts at the run folder."""
    benchmark_csv: Text | None = None
    """Only time a few steps, and add a row to this file in nanotron's format. Nothing is saved."""
    benchmark_steps: Count = 3
    """How many steps the benchmark times, after two warm-up steps."""


class ProfileConfig(Section):
    start: Annotated[tuple[Count, ...], BeforeValidator(as_list)] = ()
    """The first step of each window that PyTorch's profiler traces on rank 0."""
    steps: Count = 3
    """The number of steps in a window."""
    dir: Text = "profile"
    """The folder for the traces. A relative path starts at the run folder."""
    shapes: bool = False
    """Record the shapes of tensors."""
    memory: bool = False
    """Record allocations."""
    stack: bool = False
    """Record Python's calls."""


class Config(Section):
    """The settings of an isotron run."""

    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    guard: GuardConfig = GuardConfig()
    system: SystemConfig = SystemConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    sample: SampleConfig = SampleConfig()
    log: LogConfig = LogConfig()
    profile: ProfileConfig = ProfileConfig()

    @field_validator("*", mode="before")
    @classmethod
    def _empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _check_data_for_the_objective(self) -> Self:
        if (records := self.objective.records) and self.data.packing not in ("auto", "whole"):
            raise ValueError(f"data.packing: {records} are always packed whole. Leave the key out.")
        for source in () if records else self.data.sources():
            if bool(source.prompt_key) != bool(source.answer_key) and not source.rejected_key:
                raise ValueError(f"data: {source.path} needs both prompt_key and answer_key, or neither.")
        return self

    @property
    def ends_with_cooldown(self) -> bool:
        """Say whether this is a branch whose length is its cooldown's."""
        return bool(self.schedule.cooldown_steps and self.checkpoint.branch_from)

    def flat(self) -> dict[str, Any]:
        """Return every value, keyed by `section.key`."""
        return {f"{name}.{key}": value for name, section in self for key, value in section}

    def named_parts(self) -> list[tuple[str, str, str]]:
        """List each registered part that the config names, as its key, its kind and its name."""
        keys = {f"model.{key}": kind for key, kind in ({"family": "family"} | PART_KINDS).items()}
        keys |= {"optimizer.name": "optimizer", "objective.name": "objective"}
        values, sources = self.flat(), self.data.sources()
        return [
            *((key, kind, values[key]) for key, kind in keys.items() if values[key]),
            *(("objective.rewards", "reward", reward.name) for reward in self.objective.rewards),
            *(("log.callbacks", "callback", name) for name in self.log.callbacks),
            *(("data", "transform", source.transform) for source in sources if source.transform),
        ]

    def updated(self, values: dict[str, Any]) -> "Config":
        """Return a copy with these `section.key` values, which must already have their keys' types."""
        sections = dict(self)
        for dotted, value in values.items():
            name, key = dotted.split(".")
            sections[name] = sections[name].model_copy(update={key: value})
        return self.model_copy(update=sections)
