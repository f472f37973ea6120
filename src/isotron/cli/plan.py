"""`isotron plan`."""

from typing import Annotated, Any

from typer import Option

from isotron.cli.arguments import ConfigAndOverrides, Json, read_config
from isotron.errors import collected_notices
from isotron.report.console import say, say_table
from isotron.report.metrics import as_json as dump


def command(
    arguments: ConfigAndOverrides = None,
    device: Annotated[
        str | None, Option(help="A GPU, such as H100. By default, this machine's device.")
    ] = None,
    count: Annotated[int | None, Option("--count", "--devices", help="How many there are.")] = None,
    per_node: Annotated[int, Option(help="GPUs in one node.")] = 8,
    mfu: Annotated[float, Option(help="The share of the GPU's peak rate that times assume.")] = 0.4,
    as_json: Json = False,
) -> None:
    """Say what a run would take, without data, weights or a GPU.

    For a named GPU, rank the layouts that fit.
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
    layout = ", ".join(f"{key} {plan['layout'][key]}" for key in ("dp", "tp", "pp", "ep", "zero"))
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
    if with_time:
        rows.append(("time", _time(plan)))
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
