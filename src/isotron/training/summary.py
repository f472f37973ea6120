"""The summary at the start of a run: the data, the model and every derived setting."""

from datetime import timedelta
from typing import TYPE_CHECKING

from isotron.config import Architecture, Config, settled
from isotron.config.derive import MOST_EPOCHS
from isotron.config.hugging_face import STOCK
from isotron.config.layout import ParallelDims
from isotron.config.schema import TEMPLATES
from isotron.config.size import cost
from isotron.config.stock import stock_form
from isotron.data.chat.template import Chat, built_in_template
from isotron.data.supplies import Supply
from isotron.errors import counted, without_secrets
from isotron.training.plan import Plan

if TYPE_CHECKING:
    from isotron.parallel.groups import ProcessGroups

Row = tuple[str, str]


def data_rows(plan: Plan) -> list[Row]:
    config, loader, tokenizer = plan.config, plan.loader, plan.corpus.tokenizer
    rows = [("tokenizer", f"none; ids below {config.model.vocab_size:,}")]
    if tokenizer:
        name = "the starting model's" if config.tokenizer.name == "auto" else config.tokenizer.name
        separator = (
            "no separator"
            if tokenizer.separator is None
            else f"separator {tokenizer.separator!r} (id {tokenizer.separator_id})"
        )
        rows = [("tokenizer", f"{name}, {tokenizer.size:,} tokens, {separator}")]
        if unused := settled(config.model.vocab_size) - tokenizer.size:
            rows.append(("", f"the model has {unused:,} more ids, which never occur"))
    if plan.corpus.has_examples and config.data.packing != "auto":
        rows.append(("chat", _chat(plan)))
    for (supply, taken), opened in zip(_taken(plan), plan.corpus.train.values(), strict=True):
        files = counted(len(opened.origin.files), "file")
        used = f"trains on {taken * loader.length:,}"
        if (packed := supply.examples) and supply.size:
            text = f"{packed.kept:,} examples in {files}, as {packed.rows:,} rows with "
            text += f"{packed.padding:.1%} padding; trains on {taken / supply.size:,.2f} epochs"
        elif supply.size and opened.count:
            tail = (opened.count - 1) % loader.length
            text = f"{opened.count:,} tokens in {files}; {used}, {taken / supply.size:,.2f} epochs"
            text += f"; the last {tail:,} fill no sequence" if tail else ""
        else:
            text = f"{f'streamed from {files}' if opened.origin.files else 'random ids'}; {used} tokens"
        rows.append(("data", f"{supply.name}: {text}"))
    for blend in loader.blends if len(loader.supplies) > 1 else ():
        shares = (
            f"{s.name} {weight / sum(blend.weights):.1%}"
            for s, weight in zip(blend.supplies, blend.weights, strict=True)
        )
        rows.append(
            (
                "stage",
                f"{blend.name + ', ' if blend.name else ''}from step {blend.start_step:,}: "
                f"{', '.join(shares)}",
            )
        )
    for label, group, named in (
        ("validation", loader.validation, config.data.val),
        ("test", loader.test, config.data.test),
    ):
        for held in group:
            count = len(loader.starts(held))
            examples = f" of {held.examples.kept:,} examples" if held.examples else ""
            rows.append(
                (label, f"{held.name}: {counted(count, 'sequence')}{examples}{' held out' * (named is None)}")
            )
    return rows if loader.validation else [*rows, ("validation", "off")]


def _chat(plan: Plan) -> str:
    tokenizer = settled(plan.corpus.tokenizer)
    name = plan.config.tokenizer.chat_template
    data = plan.config.data
    named = [n for n in TEMPLATES if settled(tokenizer.chat_template).endswith(built_in_template(n))]
    template = (
        f"the template {named[0]}"
        if named
        else "the tokenizer's template"
        if name == "auto"
        else "your template"
    )
    ends = " or ".join(Chat(tokenizer).spans.stops)
    packing = {"whole": "packed whole", "concatenate": "joined end to end", "none": "one to a row"}[
        data.packing
    ]
    learned = data.loss_on.replace("all", "all tokens")
    return f"{template}, whose turns end with {ends}; loss on {learned}; {packing}"


def repeats(plan: Plan) -> list[str]:
    sentences = []
    for supply, taken in _taken(plan):
        # One epoch is rounded up to whole steps.
        if supply.size and taken >= supply.size + min(supply.size, plan.loader.batch_size):
            sentences.append(f"{supply.name} is repeated: the run sees it {taken / supply.size:,.1f} times.")
        elif not taken:
            sentences.append(f"{supply.name} is never trained on in so short a run.")
    return sentences


def overfitting(plan: Plan) -> list[str]:
    """For a new run whose shape or length comes from `model.size` or `train.minutes`."""
    config, tokens = plan.config, plan.corpus.count
    if plan.checkpoint or not tokens or not (config.train.minutes or config.model.size):
        return []
    parameters, passes = cost(config).parameters, epochs(plan)
    # A model with fewer weights than a tenth of the tokens cannot learn much of them by heart.
    repeats_too_often = passes > MOST_EPOCHS + 1 and parameters > tokens / 10
    is_too_large = passes > 2 and parameters > 3 * tokens and not config.model.init_from
    if not (repeats_too_often or is_too_large):
        return []
    dial = "train.minutes" if config.train.minutes else "model.size"
    remedy = "Shorten the run" if repeats_too_often else f"Lower {dial}"
    sentence = (
        f"{dial}: the model may overfit, since its {parameters / 1e6:,.2f}M parameters "
        f"see only {tokens:,} tokens, {passes:,.1f} times. {remedy}, or add text."
    )
    if config.checkpoint.keep_best and plan.loader.validation:
        sentence += " Afterwards, --best picks the step with the lowest validation loss."
    return [sentence]


def training_rows(config: Config, groups: "ProcessGroups") -> list[Row]:
    from isotron.hardware import describe
    from isotron.model.cost import describe_model
    from isotron.model.lora import decoder_of

    model, layout = decoder_of(config), groups.layout
    system, schedule, optimizer = config.system, config.schedule, config.optimizer
    steps = settled(config.train.steps)
    batch = settled(config.train.batch_size)
    length = settled(config.data.sequence_length)
    micro = settled(system.micro_batch_size)
    passes = -(-layout.rows(batch) // micro)
    rule = "SGD" if optimizer.name == "sgd" else "AdamW"
    rates = f"{rule} at {optimizer.lr:g}, decay {optimizer.weight_decay:g}"
    if config.lora.rank:
        rates += f"; LoRA of rank {config.lora.rank}, alpha {config.lora.alpha:g}"
    elif optimizer.name == "muon":
        muon = f"momentum {optimizer.muon_momentum:g}, {optimizer.muon_iterations} iterations"
        rates = f"Muon at {optimizer.muon_lr:g}, decay {optimizer.muon_weight_decay:g}, {muon}; {rates}"
    if optimizer.router_lr not in ("auto", optimizer.lr):
        rates += f", routers at {optimizer.router_lr:g}"
    rates += ", times each matrix's multiplier under muP (experimental)" * model.arch.mup
    decay = f"{schedule.decay} decay over {schedule.decay_steps:,} to {schedule.min_lr_ratio:g} of the peak"
    warmup = settled(schedule.warmup_steps)
    plateau = settled(schedule.plateau_steps)
    phases = [f"warm-up over {counted(warmup, 'step')} from {schedule.warmup_start:.2g}"] if warmup else []
    phases += [f"{counted(plateau, 'step')} at the peak"] if plateau else []
    phases += ["constant" if schedule.decay == "constant" else decay]
    aims = [f"about {config.model.size:,} parameters"] if config.model.size else []
    aims += [f"{config.train.minutes:g} minutes, as timed at the first start"] if config.train.minutes else []
    return [
        *(("" if index else "model", line) for index, line in enumerate(describe_model(model))),
        *[("weights", f"start from {config.model.init_from}")] * bool(config.model.init_from),
        *[("aim", " and ".join(aims))] * bool(aims),
        ("export", _export(model.arch)),
        (
            "length",
            f"{counted(steps, 'step')} of {batch:,} x {length:,} tokens, "
            f"{steps * batch * length:,} in all{', documents masked' * config.data.mask_documents}",
        ),
        ("optimizer", f"{rates}; {f'clipped at {optimizer.clip:g}' if optimizer.clip else 'not clipped'}"),
        ("schedule", ", ".join(phases)),
        (
            "system",
            f"{describe(groups.device)}; {counted(settled(system.threads), 'thread')}, {system.precision}, "
            f"{'own kernels, ' if system.kernels else ''}{'' if system.compile else 'not '}compiled",
        ),
        ("", f"micro-batches of {micro:,}, {passes:,} a step; recompute {system.recompute}"),
        ("saves", _saves(config)),
        *[("layout", _layout(layout, config))] * (layout.size > 1),
    ]


def _saves(config: Config) -> str:
    settings, limit = config.checkpoint, config.system.time_limit
    times = [f"every {settings.every:,} steps"] * bool(settings.every)
    times += [f"every {settings.every_minutes:g} minutes"] * bool(settings.every_minutes)
    text = ", ".join([*times, "at the end"]) + f"; copied to {without_secrets(settings.remote or '')}" * bool(
        settings.remote
    )
    return text + (f"; stops within {timedelta(seconds=round(limit))}" if limit else "")


def _layout(layout: ParallelDims, config: Config) -> str:
    system = config.system
    text = f"{layout.size} processes, dp {layout.dp} x tp {layout.tp} x pp {layout.pp}"
    text += f"; ZeRO {layout.zero} among {layout.shard_size}" * bool(layout.zero)
    text += "; sequence parallel" * layout.sequence_parallel + f"; experts over {layout.ep}" * (layout.ep > 1)
    cuts = ", ".join(map(str, system.pipeline_cuts))
    return text + f"; {system.pipeline_schedule}, with stages cut before layer {cuts}" * (layout.pp > 1)


def _export(arch: Architecture) -> str:
    form = stock_form(arch)
    return (
        f"for isotron alone: {form}" if isinstance(form, str) else f"as {STOCK[form.model_type].class_name}"
    )


def _taken(plan: Plan) -> list[tuple[Supply, int]]:
    """Each source's sequences by the end of the run."""
    end = plan.loader.seek(plan.cursor, settled(plan.config.train.steps), streams=False)
    return [(supply, end.sources.get(supply.key, {}).get("taken", 0)) for supply in plan.loader.supplies]


def epochs(plan: Plan) -> float:
    """Over all sources whose size is known."""
    sized = [(supply.size, taken) for supply, taken in _taken(plan) if supply.size]
    return sum(taken for _, taken in sized) / max(1, sum(size for size, _ in sized))
