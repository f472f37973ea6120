"""An export's model card: what the model is, how it was trained, and how to load it."""

import re
from pathlib import PurePath

from isotron import __version__
from isotron.config import PortableConfig
from isotron.config.families import find_form
from isotron.config.hugging_face import WRAPPER
from isotron.config.resolved import described, portable
from isotron.config.stages import at_step
from isotron.data import Tokenizer
from isotron.errors import printable, without_secrets
from isotron.interop.stored import StoredModel
from isotron.model import Decoder
from isotron.model.parameters import describe_model

_BEFORE_AN_ADAPTER = re.compile(r"\+(?=/)")  # This splits BASE+/path/to/adapter.
_LOAD_MODEL = """\
from transformers import AutoModelForCausalLM
from transformers import AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(path)
tokenizer = AutoTokenizer.from_pretrained(path)"""
_LOAD_ADAPTERS = """\
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

model = AutoPeftModelForCausalLM.from_pretrained(path)
tokenizer = AutoTokenizer.from_pretrained(path)
model.generation_config = GenerationConfig.from_pretrained(path)"""
_LOAD_WRAPPED = """\
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

base = AutoModelForImageTextToText.from_pretrained(PeftConfig.from_pretrained(path).base_model_name_or_path)
tokenizer = AutoTokenizer.from_pretrained(path)
if len(tokenizer) > base.get_input_embeddings().num_embeddings:
    base.resize_token_embeddings(len(tokenizer))
model = PeftModel.from_pretrained(base, path)
model.generation_config = GenerationConfig.from_pretrained(path)"""
_CHAT = """\
chat = [{"role": "user", "content": "Hello!"}]
options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
inputs = tokenizer.apply_chat_template(chat, **options)"""
_WITH_ISOTRON = """\
import isotron

print(isotron.generate(isotron.load_model(path), "The", tokens=50))"""


def model_card(
    title: str,
    stored: StoredModel,
    model: Decoder,
    model_type: str,
    obstacle: str | None,
    dtype: str,
    tokenizer: Tokenizer | None,
) -> str:
    """Return an export's README.md. `obstacle` is why transformers cannot load the model, if it cannot."""
    facts = {
        "Model": "; ".join(describe_model(model)),
        "Context": f"{stored.context:,} tokens",
        "Weights": dtype,
    }
    if checkpoint := stored.checkpoint:
        manifest = checkpoint.manifest
        facts |= _training(portable(checkpoint.config), manifest.step, manifest.tokens_seen)
        if steps := [f"{one.checkpoint.manifest.step:,}" for one in stored.averaged if one.checkpoint]:
            facts["Mean of the steps"] = "; ".join(steps)
        elif manifest.val_loss is not None and checkpoint.config.objective.name == "grpo":
            facts["Validation reward"] = f"{0 - manifest.val_loss:.4f}"
        elif manifest.val_loss is not None:
            facts["Validation loss"] = f"{manifest.val_loss:.4f}"
        facts["Hardware"] = f"{_literal(manifest.hardware)}, {checkpoint.config.system.precision}"
    else:
        facts["Converted from"] = _named(stored.name)
    chats = bool(tokenizer and tokenizer.chat_template)
    if obstacle:
        library, usage = "isotron", _WITH_ISOTRON
        kind = f"transformers cannot load this model, since {obstacle}. isotron loads it."
    elif model_type == "peft":
        base = stored
        while base.adapted:
            base = base.adapted
        library, usage = "peft", _usage(_LOAD_WRAPPED if WRAPPER in base.settings else _LOAD_ADAPTERS, chats)
        kind = "These are LoRA adapters for the model that it started from."
    else:
        library, usage = "transformers", _usage(_LOAD_MODEL, chats)
        form = find_form(model_type)[1]
        kind = f"It is a `{form.class_name}`, for transformers {'4 or ' * form.transformers_4}5."
    lines = [
        "---",
        f"library_name: {library}",
        "pipeline_tag: text-generation",
        "tags: [isotron]",
        "---",
        f"\n# {_literal(title)}\n",
        f"A language model, exported by isotron {__version__}. {kind}\n",
        "| Fact | Value |\n|---|---|",
        *(f"| {name} | {value} |" for name, value in facts.items()),
        '\n```python\npath = "."  # This folder.\n',
        usage,
        "```\n",
    ]
    return "\n".join(lines)


def _usage(loading: str, chats: bool) -> str:
    inputs = _CHAT if chats else 'inputs = tokenizer("The", return_tensors="pt")'
    return f"{loading}\n{inputs}\nprint(tokenizer.decode(model.generate(**inputs, max_new_tokens=50)[0]))"


def _training(config: PortableConfig, step: int, tokens: int) -> dict[str, str]:
    config = at_step(config, step)
    optimizer, batch = config.optimizer, config.batch_size
    records, length = config.objective.records, config.data.sequence_length
    sources = dict.fromkeys(_named(source.path) for stage in config.data.timeline() for source in stage.train)
    rule = "adamw" if config.lora.rank and optimizer.name == "muon" else optimizer.name
    muon = f"Muon at {optimizer.muon_lr:g}, and AdamW" if rule == "muon" else rule
    if config.tokenizer.name != "auto":
        tokenizer = _named(config.tokenizer.name)
    else:
        tokenizer = "that model's" if config.init_from else "the teacher's"
    facts = {
        "Started from": _named(config.init_from) if config.init_from else "random weights",
        "Data": ", ".join(sources),
        "Tokenizer": tokenizer,
        "Training": f"{tokens:,} tokens; step {step:,} of {config.train.steps:,}",
    }
    if config.objective.name != "lm":
        facts["Objective"] = _literal(described(config.objective, _bare_name))
    facts["Batch"] = f"{batch:,} {f'{records} of up to' if records else 'x'} {length:,} tokens"
    facts["Optimizer"] = f"{muon} at {optimizer.lr:g}; {config.schedule.decay} schedule"
    if (lora := config.lora).rank:
        quantized = f", on weights in {lora.quantize}" if lora.quantize else ""
        facts["LoRA"] = f"rank {lora.rank}, alpha {lora.alpha:g}{quantized}"
    return facts | {"Seed": str(config.run.seed)}


def _named(location: str) -> str:
    return " + ".join(_literal(_bare_name(one)) for one in _BEFORE_AN_ADAPTER.split(location))


def _bare_name(location: str) -> str:
    """Shorten a path or URL for a card, which is published: without the user's folders or a URL's secrets."""
    if len(parts := _BEFORE_AN_ADAPTER.split(location)) > 1:
        return " + ".join(map(_bare_name, parts))
    path = PurePath(location)
    if path.parent.name == "checkpoints":
        return f"{path.parent.parent.name}, {path.name}"
    return path.name if path.is_absolute() else without_secrets(location)


def _literal(text: str) -> str:
    """Format text as inline code, so that Markdown does not interpret it."""
    text = re.sub(r"[\t\n]", " ", printable(text)).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
