"""The commands that inspect a config or a run: plan, verify, report, prepare, peek, config and recipes."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text
from typer import Argument, Option

from isotron.cli.arguments import Advise, ConfigAndOverrides, Json, Metric, read_config
from isotron.errors import collected_notices, needing_extra, notice, printable
from isotron.report.console import say, say_styled, say_table
from isotron.report.metrics import as_json as dump

if TYPE_CHECKING:
    from isotron.config import Config
    from isotron.data import Batch, Tokenizer
    from isotron.training.prepare import PreparedRun


def plan_command(
    arguments: ConfigAndOverrides = None,
    device: Annotated[
        str | None, Option(help="A GPU, such as H100. By default, this machine's device.")
    ] = None,
    count: Annotated[int | None, Option("--count", "--devices", help="The number of GPUs.")] = None,
    per_node: Annotated[int, Option(help="GPUs in one node.")] = 8,
    mfu: Annotated[float, Option(help="The model FLOPs utilisation that times assume.")] = 0.4,
    as_json: Json = False,
) -> None:
    """Estimate a run's size, memory and time, without data, weights or a GPU.

    For a named GPU, rank the parallel layouts that fit.
    """
    with collected_notices() as notes:
        config = read_config(arguments)
    from isotron.hardware import BACKENDS
    from isotron.tools.plan import forecast

    if device in BACKENDS:  # nanoGPT has a flag of this name.
        config, device = config.updated({"system.device": device}), None
    plan = forecast(config, device, count, per_node, mfu)
    plan["notes"] = notes + plan["notes"]
    if as_json:
        say(dump(plan))
    else:
        _say_plan(plan, with_time=bool(device))


def _say_plan(plan: dict[str, Any], with_time: bool) -> None:
    active = plan["active_parameters"]
    used = f", of which a token uses {active:,}" if active < plan["parameters"] else ""
    steps = (
        f"{plan['steps']:,} steps, {plan['tokens']:,} in all"
        if plan["steps"]
        else "the steps follow the data"
    )
    layout = ", ".join(f"{key} {plan['layout'][key]}" for key in ("dp", "cp", "tp", "pp", "ep", "zero"))
    layout += f", micro-batches of {plan['micro_batch_size']}"
    rows = [
        ("parameters", f"{plan['parameters']:,}{used}"),
        ("tokens", f"{plan['tokens_per_step']:,} a step; {steps}"),
        ("checkpoint", f"{plan['checkpoint_gib']:,.2f} GiB"),
        ("layout", f"{plan['devices']:,} x {plan['device']}, {plan['precision']}: {layout}"),
        ("memory", f"{plan['memory_gib']:,.2f} GiB on a device: {_by_kind(plan['memory_gib_by_kind'])}"),
    ]
    if sent := plan["sent_gib_per_step"]:
        rows.append(("traffic", f"{sum(sent.values()):,.2f} GiB from a device in a step: {_by_kind(sent)}"))
    if with_time and plan["fits"]:
        rows.append(("time", f"{_time(plan)}: {_by_kind(plan['step_seconds_by_kind'])}"))
    say_table(rows)
    if plan["layouts"]:
        say("\nLayouts that fit, the fastest first:")
        say_table(
            [(f"{_time(row)}, {row['memory_gib']:.0f} GiB", row["overrides"]) for row in plan["layouts"]]
        )
    for note in plan["notes"]:
        say(f"note: {note}")


def _by_kind(sizes: dict[str, float]) -> str:
    return ", ".join(f"{kind} {size:,.2f}" for kind, size in sizes.items())


def _time(figures: dict[str, Any]) -> str:
    total = f", {figures['hours']:,.1f} h" if figures["hours"] else ""
    return f"{figures['step_seconds']:.3g} s a step{total}"


def verify_command(
    arguments: ConfigAndOverrides = None,
    shrink: Annotated[
        bool, typer.Option(help="Make a large model and batch small, keeping their parts.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Check that this config is the same run on its layout, device and precision, and after a kill."""
    config = read_config(arguments)
    from isotron.tools.verify import verify

    result = verify(config, shrink)
    checks = result.checks
    holds = all(check.holds for check in checks)
    if as_json:
        listed = [asdict(check) | {"holds": check.holds} for check in checks]
        say(dump({"holds": holds} | asdict(result) | {"checks": listed}))
    else:
        rows = []
        for check in checks:
            verdict = "ok" if check.holds else "FAILS"
            rows.append((check.name, f"{check.found:<8.2g} limit {check.limit:<7g} {verdict}  {check.where}"))
        say_table(rows)
        where = f"on {result.device} ({result.hardware}) in {result.precision}"
        say(f"Verified {where}: it is the same run." if holds else f"Not verified {where}: the runs differ.")
    raise typer.Exit(0 if holds else 1)


def report_command(
    runs: Annotated[
        list[str],
        Argument(metavar="RUN...", help="Runs' folders, the URLs of their remotes, or a sweep's folder."),
    ],
    out: Annotated[Path, Option(help="The page. It replaces an earlier report, and nothing else.")] = Path(
        "report.html"
    ),
    metric: Metric = None,
    advise: Advise = None,
) -> None:
    """Write one HTML page of plots, events, samples and settings, which needs no network."""
    with needing_extra("report", "A report"):
        from isotron.report.page import write_report

    write_report(runs, out, metric, advise)
    say(f"Wrote {out}")


def prepare_command(arguments: ConfigAndOverrides = None) -> None:
    """Tokenize the data ahead of time. `train` does the same when it needs to."""
    config = read_config(arguments)
    from isotron.cache_folder import cache_root
    from isotron.training.prepare import preview_run
    from isotron.training.summary import data_rows

    say_table(data_rows(preview_run(config)))
    say(f"The data is ready. Its cache is {cache_root()}")


def peek_command(
    arguments: ConfigAndOverrides = None,
    step: Annotated[int, typer.Option(min=1, max=10**15, help="Steps count from 1.")] = 1,
    before_rollback: Annotated[
        int | None, typer.Option(min=1, help="The step as it was before the rollback with this number.")
    ] = None,
    color: Annotated[
        bool | None, typer.Option("--color/--no-color", help="By default, on a terminal.", show_default=False)
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the batch that a step trains on.

    ⟦Brackets⟧ hold tokens with no loss, and ‖ starts a document or an example that sees nothing before it.
    In colour, what is trained is green.
    """
    prepared = _prepared(read_config(arguments))
    if step > (prepared.config.train.steps or 0):
        notice(
            f"The run ends at step {prepared.config.train.steps:,}. This is what a longer one would train on."
        )
    cursor = prepared.loader.seek(prepared.cursor_before(step, before_rollback), step - 1)
    with closing(prepared.loader.batches(cursor, step)) as batches:
        batch, _ = next(batches)
    if batch.groups and not as_json:
        _peek_at_groups(batch, step, prepared.corpus.tokenizer, color)
        return
    for row, source in enumerate(batch.sources):
        ids, targets = batch.ids[row].tolist(), batch.targets[row].tolist()
        positions = list(range(len(ids))) if batch.positions is None else batch.positions[row].tolist()
        if as_json:
            say(json.dumps({"input_ids": ids, "targets": targets, "positions": positions, "source": source}))
            continue
        say(
            f"step {step:,}, row {row + 1} of {len(batch.sources)}, from {source}: "
            f"loss on {sum(t >= 0 for t in targets):,} of {len(ids):,} tokens"
        )
        say_styled(_indented("", _marked(ids, targets, positions, prepared.corpus.tokenizer)), color)


def _peek_at_groups(batch: "Batch", step: int, tokenizer: "Tokenizer | None", color: bool | None) -> None:
    """Show each pair or prompt by itself, since a packed row holds several and lacks their last tokens."""
    for number, group in enumerate(batch.groups, 1):
        source, texts = group.origin, [text.ids.tolist() for text in group.example_texts]
        say(f"step {step:,}, {source.unit[:-1]} {number} of {len(batch.groups)}, from {source.listed.name}")
        shared = min(int(text.loss_mask.argmax()) or len(text.ids) for text in group.example_texts)
        shared = len(commonprefix([ids[:shared] for ids in texts]))
        say_styled(_indented("prompt", [(f"⟦{_decoded(texts[0][:shared], tokenizer)}⟧", False)]), color)
        for label, text in zip(
            ("chosen", "rejected") if source.unit == "pairs" else ("", "answer"), group.texts, strict=True
        ):
            if label and text:
                marked = zip(text.ids[shared:].tolist(), text.loss_mask[shared:].tolist(), strict=True)
                spans = (
                    (_decoded([i for i, _ in run], tokenizer), on)
                    for on, run in groupby(marked, itemgetter(1))
                )
                say_styled(_indented(label, [(part if on else f"⟦{part}⟧", on) for part, on in spans]), color)
        if source.unit == "prompts":
            columns = source.record(group.number)[1]["columns"]
            say_styled(_indented("columns", [(json.dumps(columns, ensure_ascii=False), False)]), color)


def _indented(label: str, parts: Iterable[tuple[str, bool]]) -> Text:
    margin = f"    {label:<9}| " if label else "    | "
    text = Text(margin)
    for part, has_loss in parts:
        first, *others = printable(part).split("\n")
        text.append(first, "green" if has_loss else "dim")
        for line in others:
            text.append("\n" + "| ".rjust(len(margin))).append(line, "green" if has_loss else "dim")
    return text


def _prepared(config: "Config") -> "PreparedRun":
    """Prepare the run for `peek`.

    As for `train`, a remote alone may name a run. Its checkpoint has the tokenizer and any rollbacks.
    """
    from isotron.config.loading import with_run_dir
    from isotron.interop.finding import fetched
    from isotron.training.prepare import prepare_from, preview_run
    from isotron.training.resuming import with_stored_config

    url = config.checkpoint.remote
    if url and not (config.data.timeline() or config.checkpoint.branch_from):
        return prepare_from(with_run_dir(with_stored_config(config)), fetched(url))
    return preview_run(config)


def _marked(
    ids: list[int], targets: list[int], positions: list[int], tokenizer: "Tokenizer | None"
) -> Iterator[tuple[str, bool]]:
    """Yield spans of text, and whether each has loss. A token has loss if it is the previous one's target."""

    def span_key(index: int) -> tuple[int, bool]:
        return index - positions[index], targets[max(0, index - 1)] >= 0

    for (_, has_loss), group in groupby(range(len(ids)), span_key):
        indices = list(group)
        tokens = ids[indices[0] : indices[-1] + 1]
        if indices[0] > 0 and positions[indices[0]] == 0:
            yield "‖", False
        if not has_loss and indices[-1] == len(ids) - 1 and (filler := _trailing_repeats(tokens)) > 3:
            lead = _decoded(tokens[:-filler], tokenizer)
            gap = " " if lead else ""
            yield f"⟦{lead}{gap}{filler:,} x {_decoded(tokens[-1:], tokenizer)}⟧", False
        else:
            yield _decoded(tokens, tokenizer) if has_loss else f"⟦{_decoded(tokens, tokenizer)}⟧", has_loss


def _trailing_repeats(tokens: list[int]) -> int:
    return len(list(next(groupby(reversed(tokens)))[1]))


def _decoded(tokens: list[int], tokenizer: "Tokenizer | None") -> str:
    return tokenizer.decode(tokens) if tokenizer else "".join(f"{token} " for token in tokens)


def config_command(
    arguments: ConfigAndOverrides = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema, with each key's meaning.")
    ] = False,
) -> None:
    """Print the config with its defaults, and with all that can be derived without data or hardware."""
    from isotron.config import Config, to_yaml
    from isotron.config.derive import is_timed, without_data
    from isotron.config.loading import with_run_dir
    from isotron.config.unused import unused_settings

    if schema:
        say(json.dumps(Config.model_json_schema(), indent=2))
        return
    config = with_run_dir(read_config(arguments))
    for sentence in unused_settings(config):
        notice(sentence)
    if not config.model.hidden_size and (
        config.model.init_from or config.checkpoint.branch_from or config.checkpoint.allow_changes
    ):
        from isotron.training.init_from import with_shape_of_start

        config = with_shape_of_start(config)
    config = without_data(config)
    if is_timed(config):
        notice("train.minutes is resolved when the run starts. `isotron plan` gives an estimate.")
    elif config.model.size_to_derive:
        notice("model.size is resolved once the vocabulary is known. `isotron plan` gives an estimate.")
    say(to_yaml(config), end="")


def recipes_command(
    name: Annotated[str | None, Argument(help="A recipe to print, as a start for your own.")] = None,
) -> None:
    """List the bundled configs, which any command takes by name."""
    from isotron.config.loading import recipes
    from isotron.errors import InputError, suggestion

    texts = {stem: path.read_text("utf-8") for stem, path in recipes().items()}
    if name is None:
        say_table([(stem, text.partition("\n")[0].lstrip("# ")) for stem, text in texts.items()])
    elif name in texts:
        say(texts[name], end="")
    else:
        raise InputError(
            f"{name} is not a recipe.{suggestion(name, texts) or ' `isotron recipes` lists them.'}"
        )
