"""The summary at the start of a run: the data, the model and every derived setting."""

from datetime import timedelta
from typing import TYPE_CHECKING

from isotron.config import Architecture, PortableConfig, ResolvedConfig
from isotron.config.cost import matrix_parameters
from isotron.config.derive import MOST_EPOCHS
from isotron.config.layout import ParallelDims
from isotron.config.resolved import described, portable
from isotron.config.schema import TEMPLATES
from isotron.config.stages import at_step, shape_starts, tokens_until
from isotron.config.stock import stock_form
from isotron.data import Tokenizer
from isotron.data.chat.template import Chat, built_in_template
from isotron.data.corpus import Corpus
from isotron.data.datasets import Dataset
from isotron.data.groups import Groups
from isotron.errors import counted, notice, without_secrets
from isotron.report.console import say
from isotron.training.prepare import PreparedRun

if TYPE_CHECKING:
    from isotron.parallel.groups import ProcessGroups

Row = tuple[str, str]


def data_rows(prepared: PreparedRun) -> list[Row]:
    """Return the summary's rows for the tokenizer and the datasets."""
    config, loader, tokenizer = prepared.config, prepared.loader, prepared.corpus.tokenizer
    rows = [("tokenizer", f"none; ids below {config.model.vocab_size:,}")]
    if tokenizer:
        whose = "the starting model's" if config.init_from else "the teacher's"
        name = whose if config.tokenizer.name == "auto" else config.tokenizer.name
        separator = (
            "no separator"
            if tokenizer.separator is None
            else f"separator {tokenizer.separator!r} (id {tokenizer.separator_id})"
        )
        rows = [("tokenizer", f"{name}, {tokenizer.size:,} tokens, {separator}")]
        if unused := config.model.vocab_size - tokenizer.size:
            rows.append(("", f"the model has {unused:,} more ids, which never occur"))
    if prepared.corpus.has_examples and config.data.has_examples and tokenizer:
        rows.append(("chat", _chat(prepared, tokenizer)))
    for (dataset, taken), opened in zip(_taken(prepared), prepared.corpus.train.values(), strict=True):
        files = counted(len(opened.listed.files), "file")
        used = f"trains on {taken * dataset.sequences.length:,}"
        if isinstance(packed := dataset.examples, Groups):
            text = f"{packed.kept:,} {_unit(packed)} in {files}; trains on {taken / packed.kept:,.2f} epochs"
        elif packed and dataset.size:
            text = f"{packed.kept:,} examples in {files}, as {packed.rows:,} rows with "
            text += f"{packed.padding:.1%} padding; trains on {taken / dataset.size:,.2f} epochs"
        elif dataset.size and opened.count:
            tail = (opened.count - 1) % loader.length
            text = f"{opened.count:,} tokens in {files}; {used}, {taken / dataset.size:,.2f} epochs"
            text += f"; the last {tail:,} fill no sequence" if tail else ""
        else:
            text = f"{f'streamed from {files}' if opened.listed.files else 'random ids'}; {used} tokens"
        rows.append(("data", f"{dataset.name}: {text}"))
    rows += _guessed_encodings(prepared.corpus)
    for blend in loader.blends if len(loader.datasets) > 1 else ():
        shares = (
            f"{s.name} {weight / sum(blend.weights):.1%}"
            for s, weight in zip(blend.datasets, blend.weights, strict=True)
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
            text = counted(count, "sequence") + (
                f" of {held.examples.kept:,} examples" if held.examples else ""
            )
            if isinstance(held.examples, Groups):
                text = counted(count, _unit(held.examples)[:-1])
            rows.append((label, f"{held.name}: {text}{' held out' * (named is None)}"))
    return rows if loader.validation else [*rows, ("validation", "off")]


def _unit(records: Groups) -> str:
    selection = records.listed.selection
    return "labelled answers" if selection and selection.shape == "labelled" else records.unit


def _guessed_encodings(corpus: Corpus) -> list[Row]:
    rows = []
    splits = (opened.validation for opened in corpus.train.values() if opened.validation)
    for opened in (*corpus.train.values(), *splits, *corpus.val, *corpus.test):
        if names := [key.partition(":")[2] for key in opened.tally if key.startswith("encoding:")]:
            guess = f"guessed to be {' and '.join(names)}; the source's `encoding` settles it"
            rows.append(("encoding", f"{opened.listed.name}: {guess}"))
    return list(dict.fromkeys(rows))


def _chat(prepared: PreparedRun, tokenizer: Tokenizer) -> str:
    name = prepared.config.tokenizer.chat_template
    data = prepared.config.data
    named = [n for n in TEMPLATES if (tokenizer.chat_template or "").endswith(built_in_template(n))]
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
    if prepared.config.objective.records:
        learned, packing = (
            "answers",
            packing + ", with one copy of each prompt" * prepared.config.shares_prompts,
        )
    return f"{template}, whose turns end with {ends}; loss on {learned}; {packing}"


def repeat_warnings(prepared: PreparedRun) -> list[str]:
    """Return a warning for each dataset that the run repeats or never reaches."""
    sentences = []
    for dataset, taken in _taken(prepared):
        # One epoch is rounded up to whole steps.
        if dataset.size and taken >= dataset.size + min(dataset.size, prepared.loader.batch_size):
            sentences.append(
                f"{dataset.name} is repeated: the run sees it {taken / dataset.size:,.1f} times."
            )
        elif not taken:
            sentences.append(f"{dataset.name} is never trained on in so short a run.")
    return sentences


def overfitting_warnings(prepared: PreparedRun) -> list[str]:
    """Return a warning if a new run that is sized by `model.size` or `train.minutes` may overfit."""
    config, tokens = prepared.config, prepared.corpus.count
    if prepared.checkpoint or not tokens or not (config.train.minutes or config.written.model.size):
        return []
    parameters, passes = matrix_parameters(config.model), epochs(prepared)
    # A model with fewer weights than a tenth of the tokens cannot learn much of them by heart.
    repeats_too_often = passes > MOST_EPOCHS + 1 and parameters > tokens / 10
    is_too_large = passes > 2 and parameters > 3 * tokens and not config.init_from
    if not (repeats_too_often or is_too_large):
        return []
    dial = "train.minutes" if config.train.minutes else "model.size"
    remedy = "Shorten the run" if repeats_too_often else f"Lower {dial}"
    sentence = (
        f"{dial}: the model may overfit, since its {parameters / 1e6:,.2f}M parameters "
        f"see only {tokens:,} tokens, {passes:,.1f} times. {remedy}, or add text."
    )
    if config.checkpoint.keep_best and prepared.loader.validation:
        sentence += " Afterwards, --best picks the step with the lowest validation loss."
    return [sentence]


def training_rows(config: ResolvedConfig, groups: "ProcessGroups") -> list[Row]:
    """Return the summary's rows for the model, the optimizer, the schedule and the system."""
    from isotron.hardware import describe
    from isotron.model.build import decoder_of
    from isotron.model.parameters import describe_model

    model, layout = decoder_of(config), groups.layout
    system, schedule, optimizer = config.system, config.schedule, config.optimizer
    steps = config.train.steps
    batch = config.train.batch_size
    length, tokens = config.data.sequence_length, tokens_until(config.written, config.train.steps)
    micro = system.micro_batch_size
    passes = -(-layout.rows(batch) // micro)
    size = f"{micro:,}, {passes:,} a step"
    if records := config.objective.records:
        size = f"up to {micro * config.row_length:,} tokens"
    rule = {"sgd": "SGD", "adamw": "AdamW", "muon": "AdamW"}.get(optimizer.name, optimizer.name)
    updates = f"{rule} at {optimizer.lr:g}, decay {optimizer.weight_decay:g}"
    if config.lora.rank:
        updates += f"; LoRA of rank {config.lora.rank}, alpha {config.lora.alpha:g}"
        updates += f", on weights in {config.lora.quantize}" * bool(config.lora.quantize)
    elif optimizer.name == "muon":
        muon = f"momentum {optimizer.muon_momentum:g}, {optimizer.muon_iterations} iterations"
        updates = f"Muon at {optimizer.muon_lr:g}, decay {optimizer.muon_weight_decay:g}, {muon}; {updates}"
        updates += ", betas {:g} and {:g}".format(*optimizer.betas)
    if optimizer.router_lr != optimizer.lr:
        updates += f", routers at {optimizer.router_lr:g}"
    updates += ", times each matrix's multiplier under muP (experimental)" * model.arch.mup
    decay = f"{schedule.decay} decay over {schedule.decay_steps:,} to {schedule.min_lr_ratio:g} of the peak"
    warmup = schedule.warmup_steps
    plateau = schedule.plateau_steps
    phases = [f"warm-up over {counted(warmup, 'step')} from {schedule.warmup_start:.2g}"] if warmup else []
    phases += [f"{counted(plateau, 'step')} at the peak"] if plateau else []
    phases += ["constant" if schedule.decay == "constant" else decay]
    if schedule.cooldown_steps:
        phases.append(
            f"then a cooldown over {schedule.cooldown_steps:,} after step {schedule.cooldown_after:,}"
        )
    aims = [f"about {config.written.model.size:,} parameters"] if config.written.model.size else []
    aims += [f"{config.train.minutes:g} minutes, as timed at the first start"] if config.train.minutes else []
    return [
        *(("" if index else "model", line) for index, line in enumerate(describe_model(model))),
        *[("weights", f"start from {config.init_from}")] * bool(config.init_from),
        *[("aim", " and ".join(aims))] * bool(aims),
        ("export", _export(model.arch)),
        *[("objective", described(config.objective, without_secrets))] * (config.objective.name != "lm"),
        (
            "length",
            f"{counted(steps, 'step')} of {batch:,} {records.split()[-1]}, with up to {length:,} "
            "tokens in a prompt and its answer"
            if records
            else f"{counted(steps, 'step')} of {batch:,} x {length:,} tokens, "
            f"{tokens:,} in all{', documents masked' * config.data.mask_documents}",
        ),
        *_later_shapes(config),
        ("optimizer", f"{updates}; {f'clipped at {optimizer.clip:g}' if optimizer.clip else 'not clipped'}"),
        ("schedule", ", ".join(phases)),
        (
            "system",
            f"{describe(groups.device)}; {counted(system.threads, 'thread')}, {system.precision}, "
            f"{'own kernels, ' if system.kernels else ''}{'' if system.compile else 'not '}compiled",
        ),
        ("", f"micro-batches of {size}; recompute {system.recompute}"),
        ("saves", _saves(config)),
        *[("layout", _layout(layout, config))] * (layout.size > 1),
    ]


def _saves(config: ResolvedConfig) -> str:
    settings, limit = config.checkpoint, config.system.time_limit
    times = [f"every {settings.every:,} steps"] * bool(settings.every)
    times += [f"every {settings.every_minutes:g} minutes"] * bool(settings.every_minutes)
    text = ", ".join([*times, "at the end"]) + f"; copied to {without_secrets(settings.remote or '')}" * bool(
        settings.remote
    )
    return text + (f"; stops within {timedelta(seconds=round(limit))}" if limit else "")


def _later_shapes(config: ResolvedConfig) -> list[Row]:
    rows = []
    for start in shape_starts(config.written)[1:]:
        now, before = at_step(config, start), at_step(config, start - 1).model
        text = f"from step {start:,}: {now.batch_size:,} x {now.data.sequence_length:,} tokens"
        text += f", RoPE base {now.model.rope_theta:,.0f}" * (now.model.rope_theta != before.rope_theta)
        if (scaling := now.model.rope_scaling) != before.rope_scaling:
            text += f", {scaling.rope_type} scaling by {scaling.factor:g}"
        rows.append(("", text))
    return rows


def _layout(layout: ParallelDims, config: ResolvedConfig) -> str:
    system = config.system
    text = f"{layout.size} processes, dp {layout.dp}" + f" x cp {layout.cp}" * (layout.cp > 1)
    text += f" x tp {layout.tp} x pp {layout.pp}"
    text += f"; ZeRO {layout.zero} among {layout.shard_size}" * bool(layout.zero)
    text += "; sequence parallel" * layout.sequence_parallel + f"; experts over {layout.ep}" * (layout.ep > 1)
    cuts = ", ".join(map(str, system.pipeline_cuts))
    return text + f"; {system.pipeline_schedule}, with stages cut before layer {cuts}" * (layout.pp > 1)


def _export(arch: Architecture) -> str:
    if not isinstance(form := stock_form(arch), str):
        return f"as {form.form.class_name}"
    return f"{'none' if arch.has_plugins else 'for isotron alone'}: {form}"


def _taken(prepared: PreparedRun) -> list[tuple[Dataset, int]]:
    """Return each dataset with the number of its sequences that the whole run trains on."""
    loader = prepared.loader
    tokens = loader.tokens_taken(prepared.cursor, prepared.config.train.steps)
    return [
        (dataset, count // dataset.sequences.length)
        for dataset, count in zip(loader.datasets, tokens, strict=True)
    ]


def epochs(prepared: PreparedRun) -> float:
    """Return the run's number of epochs, over all datasets whose size is known."""
    sized = [(dataset.size, taken) for dataset, taken in _taken(prepared) if dataset.size]
    return sum(taken for _, taken in sized) / max(1, sum(size for size, _ in sized))


def tell_learning_rate(prepared: PreparedRun, config: PortableConfig, step: int) -> None:
    """Say where a resumed or branched run's learning rate starts and ends. A jump is always a notice."""

    def at(of: PortableConfig, step: int) -> str:
        factor, optimizer = of.schedule.lr_factor(step), of.optimizer
        has_muon = optimizer.name == "muon" and not of.lora.rank
        muon = f" (Muon's {optimizer.muon_lr * factor:.3g})" * (has_muon and names_muon)
        return f"{optimizer.lr * factor:.3g}{muon}"

    source, last = prepared.checkpoint or prepared.parent, config.train.steps
    before = portable(source.config) if source else config
    names_muon = before.optimizer.muon_lr != config.optimizer.muon_lr
    start, end = at(config, step + 1), at(config, last)
    if not source:
        foreign = prepared.start.foreign if prepared.start and config.checkpoint.branch_from else None
        if foreign and foreign.optimizer and start != (reached := f"{foreign.optimizer.lr:.3g}"):
            notice(
                f"The learning rate starts at {start}, where {foreign.tool}'s was {reached}, and ends "
                f"at {end}."
            )
        return
    jumps, was = start != at(before, source.manifest.step + 1), at(before, max(1, source.manifest.step))
    if prepared.parent:
        advice = " schedule.cooldown_steps=N decays from where it was." * (
            jumps and config.checkpoint.load_schedule
        )
        (notice if jumps else say)(
            f"Branching from {source.folder}. The learning rate starts at {start}, where it was {was}, "
            f"and ends at {end}.{advice}"
        )
    elif jumps and not config.eval.only:
        notice(f"The learning rate jumps from {was} to {start}, and ends at {end} after step {last:,}.")
    elif last != before.train.steps:
        notice(
            f"The run now ends at step {last:,}, not {before.train.steps:,}. The schedule keeps its bounds, "
            f"so the learning rate continues at {start} and ends at {end}."
        )
