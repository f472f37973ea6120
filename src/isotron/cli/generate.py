"""`isotron generate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from isotron.cli.arguments import (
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
from isotron.errors import InputError
from isotron.process import tune_process
from isotron.report.console import say


def command(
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
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = 0,
    stop: Annotated[list[str] | None, Option(help="End a text before this string. Repeatable.")] = None,
    stop_token: Annotated[
        list[str] | None, Option(help="End a text at this token or id. Repeatable.")
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's stop tokens.")] = False,
    loops: Loops = None,
    cache: Annotated[bool, Option(help="Without it, each token is computed from the whole text.")] = True,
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
        stop=stop or (),
        stop_tokens=stop_tokens,
        ignore_eos=ignore_eos,
        loops=loops,
        cache=cache,
        batch_size=batch_size,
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
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"--prompt-file: {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"--prompt-file: {path} is not UTF-8 text, at byte {error.start:,}.") from None
