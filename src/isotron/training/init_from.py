"""What a run takes from the model that `model.init_from` names: its shape, tokenizer and adapters."""

import statistics
from dataclasses import replace
from pathlib import Path

from isotron.checkpoint import Store
from isotron.checkpoint.remote import is_url
from isotron.config import Config, PortableConfig, either
from isotron.config.cost import adaptable
from isotron.config.families import family_named
from isotron.config.learning_rates import with_tuning_optimizer
from isotron.config.loading import with_run_dir
from isotron.config.lora import is_target, spellings
from isotron.config.presets import ON_THE_HUB, PRESETS
from isotron.config.resume import inherit
from isotron.config.schema import LoraConfig
from isotron.config.shape import whole_model, with_stored_model
from isotron.data import Tokenizer
from isotron.data.vocabulary import LEARNED, fixed_tokenizer
from isotron.errors import InputError, collected_notices, naming_key, notice, some, suggestion
from isotron.interop.finding import canonical_name, find_model
from isotron.interop.stored import StoredModel

DEFAULT_LORA_TARGETS = LoraConfig().targets
_EXPERT_TARGETS = {"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"}


def with_start(config: Config) -> tuple[Config, StoredModel | None]:
    """Find the model that `model.init_from` names. Return the config with its architecture, and the model."""
    if not (given := config.model.init_from):
        return config, None
    with naming_key("model.init_from"):
        stored = find_model(given)
    model = stored.model
    if (config.model.vocab_size or 0) > (model.vocab_size or 0):  # A run's own config has the grown size.
        with collected_notices():
            size = _rows_for(stored, start_tokenizer(config, stored))
        model = model.model_copy(update={"vocab_size": size})
    config = with_stored_model(config, model)
    rows, length = config.model.max_position_embeddings, config.data.sequence_length
    whole = rows == stored.model.max_position_embeddings and not family_named(stored.model.family).rotary
    if whole and isinstance(length, int) and length != rows:
        notice(
            f"The position embedding keeps its {rows:,} rows. "
            f"model.max_position_embeddings={length} crops it."
        )
    config = config.updated({"model.init_from": pinned_name(given, stored)})
    if config.lora.init == "adapter":
        return _with_adapters_of(config, stored), replace(stored, is_continued=True)
    if stored.base or stored.is_adapters:
        trained = "new adapters are trained on top" if config.lora.rank else "all weights are trained"
        notice(
            f"The adapter of {stored.name} is merged into its base, and {trained}. "
            "lora.init=adapter goes on training that adapter instead."
        )
    return config, stored


def pinned_name(given: str, stored: StoredModel) -> str:
    """Return the model's name to store. For a run that is a checkpoint, since the run may train further."""
    if stored.checkpoint and is_url(stored.name):
        return f"{given.partition('/checkpoints/step_')[0].rstrip('/')}/checkpoints/{stored.folder.name}"
    return str(stored.folder) if stored.checkpoint else stored.name


def _with_adapters_of(config: Config, stored: StoredModel) -> Config:
    """Fill in the `lora` keys with which a run continues a stored adapter without changing its outputs."""
    if not (stored.base or stored.is_adapters):
        raise InputError(f"lora.init: {stored.name} is not an adapter. Leave the key out, and set lora.rank.")
    adapters, lora = stored.adapters(), config.lora
    if not (pairs := adapters.pairs):
        raise InputError(
            f"lora.init: {stored.name} adapts no projection. Leave the key out, and set lora.rank."
        )
    ranks = {len(pair.down) for pair in pairs.values()}
    if (rank := lora.rank or max(ranks)) < max(ranks):
        raise InputError(
            f"lora.rank: {stored.name} has the rank {max(ranks)}, which cannot shrink. Leave it out."
        )
    names = tuple(sorted({name.split(".")[-2] for name in pairs}))
    targets = names if lora.targets == DEFAULT_LORA_TARGETS else lora.targets
    arch = stored.arch
    matrices = [one for layer in range(arch.num_hidden_layers) for one in adaptable(arch, layer)]
    chosen = [one.name for one in matrices if is_target(targets, one.name, one.role, arch.family)]
    if left_out := [name for name in names if name not in chosen and not arch.plugin_parts]:
        raise InputError(
            f"lora.targets: {stored.name} adapts {some(left_out)} too. Add that, or leave it out."
        )
    if ranks != {rank} or len(chosen) > len(pairs):
        notice(
            f"Every {some(dict.fromkeys(chosen), 9)} gets an adapter of rank {rank}. "
            f"What that adds to {stored.name} starts at zero."
        )
    if frozen := [*(adapters.wholes if stored.base else ()), *adapters.other_pairs]:
        notice(f"{stored.name} also changes {some(frozen)}. That is kept, and is not trained further.")
    alpha = either(lora.alpha, round(rank * statistics.mode(pair.scale for pair in pairs.values()), 9))
    return config.updated({"lora.rank": rank, "lora.alpha": alpha, "lora.targets": targets})


def with_shape_of_start(config: Config) -> Config:
    """Fill in the starting model's architecture, for planning. A model that has a preset needs no network."""
    config = with_tuning_optimizer(config)
    if not (config.model.init_from or config.model.family or config.model.hidden_size):
        parent = config.checkpoint.branch_from
        if own := Store(Path(with_run_dir(config).run.dir)).whole():
            return inherit(config, own[-1].config, same_hardware=False)
        if parent and not is_url(parent):
            return with_stored_model(config, find_model(parent).model, parent)
    if preset := ON_THE_HUB.get(canonical_name(config.model.init_from or ".")):
        return with_stored_model(config, whole_model(PRESETS[preset]))
    return with_start(config)[0]


def start_tokenizer(config: Config, stored: StoredModel) -> Tokenizer | None:
    """Return the tokenizer to use with a stored model, or None if the data must decide it."""
    settings = config.tokenizer
    # Another trainer's checkpoint has only its tokenizer's name, which may mean nothing here.
    if stored.foreign and settings.name != "auto":
        return None if settings.name in LEARNED else fixed_tokenizer(settings)
    with naming_key("model.init_from"):
        is_auto = settings.name == "auto"
        own = stored.whole_tokenizer(None, settings.separator) if is_auto else stored.learned_tokenizer()
    if own and settings.name in LEARNED:
        raise InputError(
            f"tokenizer.name: a new {settings.name} tokenizer would not match the ids that {stored.name} has "
            "learned. Set tokenizer.name=auto to use the model's own."
        )
    if settings.name in ("auto", *LEARNED):
        return own
    named = fixed_tokenizer(settings)
    if own and not own.vocabulary.items() <= named.vocabulary.items():
        notice(
            f"tokenizer.name: {settings.name} gives some ids another meaning than {stored.name} has learned."
        )
    return named


def _rows_for(stored: StoredModel, tokenizer: Tokenizer | None) -> int:
    """Return the embedding's size, grown if the tokenizer extends the one that the model has learned."""
    size = stored.model.vocab_size or 0
    if not tokenizer or tokenizer.size <= size:
        return size
    own = stored.learned_tokenizer()
    extends = (
        own.vocabulary.items() <= tokenizer.vocabulary.items()
        if own
        else tokenizer.size_without_added <= size
    )
    if not extends:
        raise InputError(
            f"tokenizer.name: {stored.name} has {size:,} ids, and the tokenizer has {tokenizer.size:,} "
            "tokens that do not begin with the model's. Name the one that it was trained with."
        )
    return tokenizer.size


def with_rows_for(config: Config, stored: StoredModel, tokenizer: Tokenizer | None) -> Config:
    """Grow the embedding for a tokenizer that has more tokens than the stored model has rows."""
    if (size := _rows_for(stored, tokenizer)) == stored.model.vocab_size:
        return config
    notice(f"The embeddings grow from {stored.model.vocab_size:,} rows to {size:,}, for the new tokens.")
    return config.updated({"model.vocab_size": max(size, config.model.vocab_size or 0)})


def first_new_id(config: Config, stored: StoredModel) -> int:
    """Return the lowest token id that the stored model's tokenizer or its embedding lacks."""
    with collected_notices():
        known = stored.learned_tokenizer() or start_tokenizer(config, stored)
    return min(known.size, stored.arch.vocab_size) if known else stored.arch.vocab_size


def with_new_rows_tuned(config: Config, stored: StoredModel, tokenizer: Tokenizer | None) -> Config:
    """Add every new token to `lora.tokens`, since a frozen row would never learn what its token means."""
    new = set(range(first_new_id(config, stored), tokenizer.size if tokenizer else 0))
    new |= stored.adapters().ids if stored.is_continued else set()
    return (
        config.updated({"lora.tokens": tuple(sorted({*either(config.lora.tokens, ()), *new}))})
        if new
        else config
    )


def check_lora(config: PortableConfig) -> None:
    """Refuse `lora.tokens` and `lora.targets` that the model lacks, and say what stays frozen."""
    model, lora = config.model, config.lora
    if (last := max(lora.tokens, default=0)) >= model.vocab_size:
        raise InputError(
            f"lora.tokens: the model has no id {last:,}. Its ids are below {model.vocab_size:,}."
        )
    matrices = [one for layer in range(model.num_hidden_layers) for one in adaptable(model, layer)]
    known = {word for one in matrices for word in spellings(one.name, one.role, model.family)}
    if model.num_experts and not all(word in _EXPERT_TARGETS for word in lora.targets):
        # A list that was written for any model names them too, and gets the notice below.
        known |= _EXPERT_TARGETS
    # The default names latent attention's role too, which most models lack.
    unknown = [
        word for word in lora.targets if word not in known and (word != "latent" or len(lora.targets) == 1)
    ]
    if unknown and not model.plugin_parts:
        hint = suggestion(unknown[0], known)
        if unknown[0] in ("embed_tokens", "lm_head"):
            hint = " To train rows of the embedding and the head, list their ids in lora.tokens."
        elif model.num_experts and unknown[0] in _EXPERT_TARGETS:
            hint = " Routed experts get no adapters."
        forms = family_named(model.family).hugging_face
        theirs = forms[0].weight_names if forms else {}
        raise InputError(
            f"lora.targets: this model has no projection {unknown[0]}.{hint} "
            f"It has {', '.join(dict.fromkeys(theirs.get(one.name, one.name) for one in matrices))}."
        )
    if model.hidden_size_per_layer_input and config.written.tokenizer.add_tokens not in ("auto", ()):
        notice(
            "The new tokens' per-layer embeddings stay frozen. If they are new rows, "
            "--format peft is refused."
        )
    if model.num_experts:
        notice("The routed experts and their routers stay frozen, and get no adapters.")
