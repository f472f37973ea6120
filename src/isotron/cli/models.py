"""The commands that use a trained model: generate, chat, eval and export."""

import json
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from isotron.charsets import decode
from isotron.cli.arguments import (
    Average,
    Best,
    Device,
    Json,
    Loops,
    Model,
    Precision,
    Temperature,
    TokenizerName,
    TopK,
    TopP,
)
from isotron.config.fields import unescaped
from isotron.errors import InputError, collected_notices, notice
from isotron.process import tune_process
from isotron.report.comparison import beside_base
from isotron.report.console import say, scores, task_scores
from isotron.report.metrics import as_json as dump

_HELP = "/reset forgets the chat, and /exit or Ctrl-D ends it. Ctrl-C stops an answer. A \\ continues a line."
_Penalty = Annotated[float, Option(help="Above 1, tokens that have occurred become less likely. 1 is off.")]


def generate_command(
    model: Model,
    prompt: Annotated[
        list[str] | None,
        Option(help="Text to continue; repeat it for a batch. With none, a document starts."),
    ] = None,
    prompt_file: Annotated[
        list[Path] | None, Option(help="A UTF-8 file whose whole text is a prompt.")
    ] = None,
    samples: Annotated[int, Option("--samples", "--num-samples", help="Texts for each prompt.")] = 1,
    tokens: Annotated[int, Option("--tokens", "--max-new-tokens", help="The most to generate.")] = 200,
    temperature: Temperature = 0.8,
    top_k: TopK = 40,
    top_p: TopP = 1.0,
    repetition_penalty: _Penalty = 1.0,
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = 0,
    stop: Annotated[
        list[str] | None, Option(help="End a text before this string, where \\n is a newline. Repeatable.")
    ] = None,
    stop_token: Annotated[
        list[str] | None, Option(help="End a text at this token or id. Repeatable.")
    ] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Continue past the model's stop tokens.")
    ] = False,
    loops: Loops = None,
    cache: Annotated[
        bool, Option(help="Use a KV cache. Without it, each token needs the whole text.")
    ] = True,
    batch_size: Annotated[int, Option(help="The most texts that are generated together.")] = 32,
    device: Device = "auto",
    precision: Precision = "auto",
    tokenizer: TokenizerName = None,
    best: Best = False,
    benchmark_csv: Annotated[
        Path | None, Option(help="Time the generation, and add a row to this file in nanotron's format.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Continue one prompt, or several."""
    prompts = [*(prompt or []), *map(_read_prompt, prompt_file or [])] or [""]
    tune_process()
    from isotron.infer.generation import Sampling
    from isotron.infer.loading import load_model

    stop_tokens = [int(token) if token.isascii() and token.isdigit() else token for token in stop_token or []]
    sampling = Sampling(
        tokens=tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        samples=samples,
        stop=[unescaped(text) for text in stop or ()],
        stop_tokens=stop_tokens,
        ignore_eos=ignore_eos,
        loops=loops,
        cache=cache,
        batch_size=batch_size,
        repetition_penalty=repetition_penalty,
    )
    loaded = load_model(model, best=best, device=device, precision=precision, tokenizer=tokenizer)
    if benchmark_csv:
        from isotron.infer.benchmark import time_generation

        time_generation(loaded, prompts, sampling, benchmark_csv)
        return
    if as_json or len(prompts) * samples > 1:
        for index, completion in enumerate(loaded.complete(prompts, **asdict(sampling))):
            plain = ("---\n" if index else "") + completion.prompt + completion.text
            say(json.dumps(asdict(completion)) if as_json else plain)
        return
    pieces = loaded.pieces(prompts, sampling)
    say(prompts[0], end="")
    for _, piece in pieces:
        say(piece, end="")
    say()


def _read_prompt(path: Path) -> str:
    try:
        return decode(path.read_bytes(), f"--prompt-file: {path}")
    except OSError as error:
        raise InputError(f"--prompt-file: {path} cannot be read: {error.strerror}.") from None


def chat_command(
    model: Model,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    template: Annotated[
        str | None, Option(help="chatml, instruction, plain or a Jinja file. By default the model's.")
    ] = None,
    tokens: Annotated[int, Option("--tokens", "--max-new-tokens", help="The longest answer.")] = 512,
    temperature: Temperature = 0.8,
    top_k: TopK = 40,
    top_p: TopP = 1.0,
    repetition_penalty: _Penalty = 1.0,
    seed: Annotated[int, Option(help="The same seed gives the same chat.")] = 0,
    loops: Loops = None,
    device: Device = "auto",
    precision: Precision = "auto",
    best: Best = False,
) -> None:
    """Talk to a model. From a pipe, each line is one turn."""
    tune_process()
    from isotron.infer.dialogue import Dialogue
    from isotron.infer.generation import Sampling
    from isotron.infer.loading import load_model

    sampling = Sampling(
        tokens, temperature, top_k, top_p, seed, loops=loops, repetition_penalty=repetition_penalty
    )
    loaded = load_model(model, best=best, device=device, precision=precision)
    dialogue = Dialogue(loaded, system, template, **asdict(sampling))
    live = sys.stdin.isatty()
    if live:
        with suppress(ImportError):
            import readline  # noqa: F401 - It gives `input` editing and a history.
        say(_HELP, stream=sys.stderr)
    while (text := _next_turn(live)) is not None and text.strip() not in ("/exit", "/quit"):
        if text.strip() == "/reset":
            dialogue.reset()
        elif text.strip():
            try:
                with collected_notices() as notes:  # A notice would otherwise interrupt the answer.
                    for piece in dialogue.stream(text):
                        say(piece, end="")
                say("\n" if live else "")
                for note in notes:
                    notice(note)
            except (KeyboardInterrupt, InputError) as error:
                if not live:
                    raise
                say("\n")
                notice(str(error) or "The answer is stopped.")


def _next_turn(live: bool) -> str | None:
    lines: list[str] = []
    first, further = (">>> ", "... ") if live else ("", "")
    try:
        while (line := input(further if lines else first)).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) if lines else None
    except UnicodeDecodeError:
        raise InputError("The input is not valid text in this terminal's encoding.") from None
    return "\n".join([*lines, line.removesuffix("\r")])


def evaluate_command(
    model: Model,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[section.key=value]...", help="Such as data.val=PATH or eval.tasks=FILE."),
    ] = None,
    loops: Loops = None,
    best: Best = False,
    average: Average = 1,
    answers: Annotated[
        str | None,
        typer.Option(help="A new file for eval.answers. By default answers.jsonl, or the next free name."),
    ] = None,
    base: Annotated[
        str | None, Option(help="The model to compare with. By default the one that a run started from.")
    ] = None,
    no_base: Annotated[bool, Option("--no-base", help="Compare with no other model.")] = False,
    general_text: Annotated[
        str | None, Option(help="The text on which forgetting is measured. By default Python's reference.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure held-out loss, answers and tasks. A tuned model is shown beside its base."""
    if base and no_base:
        raise InputError("--base and --no-base contradict each other. Give one of them.")
    tune_process()
    from isotron.tools.evaluate import evaluate

    figures = evaluate(
        model,
        overrides or (),
        best=best,
        loops=loops,
        answers=answers,
        base=base or not no_base,
        general_text=general_text,
        average=average,
    )
    if as_json:
        say(dump(figures))
        return
    step = f"step {figures['step']:,}, " if figures["step"] else ""
    step = f"the mean of {average} checkpoints up to {step}" if average > 1 else step
    if "val_loss" in figures:
        say(f"{step}{_scored(figures, 'val')}: {scores(figures)}")
    if "test_loss" in figures:
        tested = scores(figures | {"sources": figures["test_sources"]}, test=True)
        say(f"{step}{_scored(figures, 'test')}: {tested}")
    if "answers" in figures:
        say(task_scores(figures["answers"]))
    for name, task in figures.get("tasks", {}).items():
        say(task_scores(task | {"name": name}))
    if "base" in figures:
        say(f"\n{beside_base(figures)}")
    elif "general_loss" in figures:
        say(f"{figures['general_tokens']:,} tokens of general text: loss {figures['general_loss']:.4f}")


def _scored(figures: dict[str, Any], prefix: str) -> str:
    unit = next(unit for unit in ("tokens", "pairs", "prompts") if f"{prefix}_{unit}" in figures)
    return f"{figures[f'{prefix}_{unit}']:,} {unit}"


def export_command(
    model: Model,
    out: Annotated[str, Argument(metavar="OUT", help="A new folder, or for GGUF a new file.")],
    file_format: Annotated[
        str | None,
        Option(
            "--format",
            help="hf, gguf, or peft for adapters alone. By default hf, unless OUT ends in .gguf.",
        ),
    ] = None,
    dtype: Annotated[str, Option(help="fp32, bf16 or fp16. For GGUF also q8_0, q4_0 or q4_k_m.")] = "fp32",
    tokenizer: TokenizerName = None,
    best: Best = False,
    average: Average = 1,
) -> None:
    """Write a model for transformers, llama.cpp or Ollama, and check it."""
    from isotron.interop.export import export

    result = export(
        model, out, format=file_format, dtype=dtype, best=best, tokenizer=tokenizer, average=average
    )
    say(f"Exported {result.path}: {result.architecture}, {dtype}.")
    if cost := result.quantization:
        before, after = cost["loss_before"], cost["loss_after"]
        say(
            f"Quantising changes the loss on general text by {after - before:+.4f}, from {before:.4f} to "
            f"{after:.4f}. The likeliest token is the same at {cost['same_choice']:.1%} of positions."
        )
    elif result.rounding:
        say(f"Rounding to {dtype} moves logits by up to {result.rounding:.2g}.")
    for reader, difference in result.differences.items():
        say(f"Loaded again by {reader}: logits differ by at most {difference:.2g}.")
    if result.modelfile:
        say(f"For Ollama: ollama create NAME -f {shlex.quote(str(result.modelfile))}")
