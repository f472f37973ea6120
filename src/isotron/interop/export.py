"""Exports a model as a Hugging Face folder, a GGUF file or a PEFT adapter.

The result appears under its final name only after it has been read back and compared with the model.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from isotron import atomic
from isotron.config import Architecture
from isotron.config.hugging_face import OWN_TYPE
from isotron.config.loading import user_path
from isotron.config.stock import stock_form
from isotron.data import Tokenizer
from isotron.data.tokenizer import GENERATION
from isotron.errors import InputError, IsotronError, needing_extra, notice, some, suggestion
from isotron.interop import ollama, peft
from isotron.interop.card import model_card
from isotron.interop.checking import Probe, check_in_transformers, check_weights_are, checksums, text_scores
from isotron.interop.finding import find_model
from isotron.interop.reading import load_decoder
from isotron.interop.stored import StoredModel
from isotron.interop.writing import write_folder, write_tokenizer
from isotron.kernels.eager import half_split
from isotron.model import Decoder
from isotron.model.attention import Attention, LatentAttention
from isotron.model.decoder import DTYPES

_CPU = torch.device("cpu")
_QUANTIZED = ("q8_0", "q4_0", "q4_k_m")


@dataclass(frozen=True)
class Exported:
    """The result of an export: where it is, its architecture, and how closely it matches the model."""

    path: Path
    architecture: str
    """Hugging Face's `model_type` or llama.cpp's name. It is `isotron` if only isotron loads the model."""
    rounding: float
    """The largest change in a logit of the check that comes from rounding the weights to fewer bits."""
    differences: dict[str, float] = field(default_factory=dict)
    """The largest difference in a logit after loading the export again, by the library that loaded it."""
    quantization: dict[str, float] = field(default_factory=dict)
    """What quantising cost on general text: `loss_before`, `loss_after` and `same_choice`."""
    modelfile: Path | None = None
    """Ollama's Modelfile, which lies beside a GGUF file."""


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    dtype: str = "fp32",
    best: bool = False,
    tokenizer: str | None = None,
    average: int = 1,
) -> Exported:
    """Write a model for other programs, and check the result.

    `format` is hf, gguf or peft. By default it is gguf if `out` ends in .gguf, and hf otherwise. `tokenizer`
    names a tokenizer for a model that has none. `average` takes the mean of a run's last checkpoints.
    """
    path = user_path(out)
    format = format or ("gguf" if path.suffix.lower() == ".gguf" else "hf")
    dtype, dtypes = dtype.lower(), (*DTYPES, *_QUANTIZED)
    for option, value, known in (("format", format, tuple(_WRITERS)), ("dtype", dtype, dtypes)):
        if value not in known:
            raise InputError(
                f"The {option} {value} is not one of {', '.join(known)}.{suggestion(value, known)}"
            )
    if dtype in _QUANTIZED and format != "gguf":
        raise InputError(f"The dtype {dtype} is only for GGUF. Name a file that ends in .gguf, or use bf16.")
    if format == "gguf" and (path.is_dir() or os.fspath(out).endswith(("/", os.sep))):
        path /= "model.gguf"
    _check_destination(path)
    if format == "peft" and average > 1:
        raise InputError("--average: the mean of adapters is not an adapter of their rank. Use --format hf.")
    stored = find_model(model, best, average)
    if stored.arch.has_plugins and isinstance(reason := stock_form(stored.arch), str):
        raise InputError(
            f"{stored.name} is not exported, since stock transformers could not compute it: {reason}. "
            "isotron's own commands read the run as it is, with the same --plugin."
        )
    vocabulary = stored.tokenizer(tokenizer)
    try:
        return _WRITERS[format](stored, vocabulary, path, dtype)
    except OSError as error:
        raise IsotronError(f"{path} could not be written: {error.strerror or error}.") from None


def _check_destination(path: Path) -> None:
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} exists, and an export writes over nothing. Remove it, or name another place."
        )
    if path.resolve() == Path.cwd():
        raise InputError("An export takes the place of its folder, which cannot be the current one.")
    nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{path} cannot be made, since {nearest} is not a folder that can be written.")


def _as_folder(stored: StoredModel, tokenizer: Tokenizer | None, path: Path, dtype: str) -> Exported:
    arch = stored.arch
    if isinstance(form := stock_form(arch), str):
        keys = stored.model.model_dump(mode="json", exclude_none=True, exclude={"preset", "init_from"})
        settings, obstacle = {"model_type": OWN_TYPE, "model": keys}, form
    else:
        settings, obstacle, arch = form.stored, None, form.arch
    probe = Probe(arch, stored.context)
    model_type = str(settings["model_type"])
    model, expected, rounding = _prepared(stored, arch, probe, dtype)
    with atomic.new_folder(path.resolve()) as folder:
        write_folder(folder, model, settings, stored, tokenizer, DTYPES[dtype])
        card = model_card(path.resolve().name, stored, model, model_type, obstacle, dtype, tokenizer)
        (folder / "README.md").write_text(card, "utf-8")
        sums = checksums(model)
        del model
        check_weights_are(model := load_decoder(find_model(folder), _CPU), sums)
        differences = {"isotron": probe.compare(probe.logits(model), expected, "the written model")}
        del model
        if not obstacle:
            differences |= check_in_transformers(folder, probe, expected, tokenizer)
    if obstacle:
        notice(f"Only isotron loads this export. transformers has no architecture for it: {obstacle}.")
    if model_type == "qwen2_moe" and arch.head_dim * arch.num_attention_heads != arch.hidden_size:
        notice("This export needs transformers 5. Version 4's Qwen2-MoE has no head size of its own.")
    if model_type == "olmo3" and arch.rope_local_base_freq not in (0, arch.rope_theta):
        notice("This export needs transformers 5. Version 4's OLMo 3 has one RoPE base for all layers.")
    if not obstacle and arch.num_experts and (arch.hidden_size % 8 or arch.moe_intermediate_size % 8):
        notice(
            "The experts' widths are not multiples of 8, "
            "so transformers 5 runs this model only with experts_implementation='eager'."
        )
    if not tokenizer:
        notice(f"{stored.name} has no tokenizer, so the export has none. --tokenizer can name one.")
    return Exported(path, model_type, rounding, differences)


def _as_gguf(stored: StoredModel, tokenizer: Tokenizer | None, path: Path, dtype: str) -> Exported:
    with needing_extra("gguf", "Writing GGUF"):
        from isotron.interop import gguf_layout, gguf_model, gguf_vocabulary
    if not tokenizer:
        raise InputError(
            f"A GGUF file needs a tokenizer, and {stored.name} has none. Name one with --tokenizer."
        )
    gguf_model.check_quantizer(dtype)
    name, arch = gguf_layout.gguf_form(stored.arch)
    stops = stored.stop_ids(tokenizer)
    vocabulary = gguf_vocabulary.describe(tokenizer, arch.vocab_size, stops)
    recipe = ollama.modelfile(path.name, tokenizer, stops, vocabulary["add_bos_token"])
    modelfile = path.with_name(f"{path.name.removesuffix('.gguf')}.Modelfile")
    if not (modelfile.is_file() and modelfile.read_bytes() == recipe.encode()):
        _check_destination(modelfile)
    probe = Probe(arch, stored.context)
    exact = "fp32" if dtype in _QUANTIZED else dtype
    model, expected, rounding = _prepared(stored, arch, probe, exact, gguf_layout.is_rounded)
    result = Exported(path, name, rounding, modelfile=modelfile)
    with atomic.new_file(path) as file:
        gguf_model.write(
            file, name, model, vocabulary, dtype, gguf_vocabulary.model_name(path.stem, tokenizer)
        )
        if dtype in _QUANTIZED:
            before, chosen = text_scores(model, tokenizer, stored.context)
            gguf_model.read_back_quantized(file, name, model, dtype)
            after, chosen_now = text_scores(model, tokenizer, stored.context)
            same = float((chosen == chosen_now).float().mean())
            cost = {"loss_before": before, "loss_after": after, "same_choice": same}
            rounding = float((probe.logits(model) - expected).abs().max())
            result = replace(result, rounding=rounding, quantization=cost)
        else:
            sums = checksums(model)
            gguf_model.read_back(file, name, model)
            check_weights_are(model, sums)
            result.differences["isotron"] = probe.compare(probe.logits(model), expected, "the written file")
        atomic.write_text(modelfile, recipe)
    ollama.note_other_splitting(name, tokenizer, vocabulary.get("tokenizer_pre"))
    return result


def _as_adapters(stored: StoredModel, tokenizer: Tokenizer | None, path: Path, dtype: str) -> Exported:
    if not (stored.is_adapters or stored.base):
        raise InputError(
            f"{stored.name} was not trained with lora.rank, so it has no adapters. Use --format hf."
        )
    peft.check_base(stored, rounds := peft.Rounds.of(stored))
    base, rows, probe = rounds.base, stored.arch.vocab_size, Probe(stored.arch, stored.context)
    if kind := rounds.quantized:
        notice(
            f"The adapters were trained on {base.name} in {kind}. Without a BitsAndBytesConfig, PEFT loads "
            "it unquantised, which is a slightly different model. --format hf gives the trained one."
        )
    if rows != max(base.arch.vocab_size, tokenizer.size if tokenizer else 0):
        notice(f"Before PEFT loads this adapter, call resize_token_embeddings({rows}) on its base.")
    model = load_decoder(stored, _CPU, rounds_base=False)
    expected, differences, rounding = probe.logits(model), {}, 0.0
    card = model_card(path.resolve().name, stored, model, "peft", None, dtype, tokenizer)
    dropout = stored.checkpoint.config.lora.dropout if stored.checkpoint else 0.0
    with atomic.new_folder(path.resolve()) as folder:
        settings = peft.write_adapters(folder, rounds, model, dropout, DTYPES[dtype])
        del model
        (folder / "README.md").write_text(card, "utf-8")
        if tokenizer:
            write_tokenizer(folder, tokenizer, stored.arch.max_position_embeddings)
        if not (folder / GENERATION).exists():  # The README's code reads it.
            stops = {"eos_token_id": stored.stop_ids(tokenizer) or None}
            (folder / GENERATION).write_text(json.dumps(stops), "utf-8")
        if found := peft.peft_logits(folder, probe, base, rows):
            reader, logits = found
            if dtype == "fp32":
                differences[reader] = probe.compare(logits, expected, reader)
            else:
                rounding = float((logits - expected).abs().max())
    peft.note_for_vllm(rounds, settings["r"])
    if added := set(stored.stop_ids(tokenizer)) - set(base.stop_ids(tokenizer)):
        notice(
            f"PEFT takes its stop tokens from {base.name}, which lacks the id {some(sorted(added))}. "
            "Pass it the adapter's generation_config.json, as its README shows."
        )
    return Exported(path, "peft", rounding, differences)


_WRITERS = {"hf": _as_folder, "gguf": _as_gguf, "peft": _as_adapters}


def _prepared(
    stored: StoredModel,
    arch: Architecture,
    probe: Probe,
    dtype: str,
    is_rounded: Callable[[str, Tensor], bool] = lambda name, tensor: True,
) -> tuple[Decoder, Tensor, float]:
    """Return the model as it will be stored, its logits, and the most that rounding has changed one."""
    model = load_decoder(stored, _CPU)
    exact = probe.logits(model)
    if arch != model.arch:
        model = converted(model, arch)
        probe.compare(probe.logits(model), exact, "the model in its exported form")
    if dtype == "fp32":
        return model, exact, 0.0
    for name, tensor in model.state_dict().items():
        if is_rounded(name, tensor) and not tensor.copy_(tensor.to(DTYPES[dtype])).isfinite().all():
            raise InputError(f"{name} has values that are too large for {dtype}. Use bf16 or fp32.")
    rounded = probe.logits(model)
    return model, rounded, float((rounded - exact).abs().max())


@torch.no_grad()
def converted(model: Decoder, arch: Architecture) -> Decoder:
    """Return an equivalent model with the architecture `arch`. It takes over and edits the model's tensors.

    `arch` may add weights, which become zeros, pair rotary features the other way, and lack muP's scale.
    """
    old = model.arch
    for attention in (module for module in model.modules() if isinstance(module, Attention)):
        if old.mup and not arch.mup:
            scaled = attention.q_norm or attention.q_proj
            for parameter in scaled.parameters():
                parameter.mul_(old.head_dim**-0.5)
                if getattr(scaled, "zero_centered", False):
                    parameter.add_(old.head_dim**-0.5 - 1)
        if old.rope_interleaved != arch.rope_interleaved:
            order, rotated = torch.arange(size := attention.head_dim), int(size * old.partial_rotary_factor)
            order = torch.cat([half_split(order[:rotated]), order[rotated:]])
            order = order if old.rope_interleaved else order.argsort()
            for name in ("q_proj", "k_proj", "q_norm", "k_norm"):
                for parameter in part.parameters() if (part := getattr(attention, name, None)) else ():
                    by_head = parameter.unflatten(0, (-1, size))
                    by_head.copy_(by_head[:, order])
    for latent in (module for module in model.modules() if isinstance(module, LatentAttention)):
        queries = (latent.q_up_nope, latent.q_up_rope) if latent.q_down else (latent.q_nope, latent.q_rope)
        for layer in queries if old.mup and not arch.mup else ():
            layer.weight.mul_(old.query_size**-0.5)
    result = Decoder(replace(arch, dropout=old.dropout))
    have = model.state_dict()
    tensors = {name: have.pop(name, None) for name in result.state_dict()}
    assert not have, f"the conversion would lose {list(have)}"
    zeros = {name: torch.zeros(t.shape) for name, t in result.state_dict().items() if tensors[name] is None}
    result.load_state_dict(tensors | zeros, assign=True)
    return result.train(False)
