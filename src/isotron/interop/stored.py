"""Finds the model that a user names: a run, a checkpoint, a remote, a Hugging Face folder or a hub id.

The last two may be PEFT adapters, and `BASE+ADAPTER` gives one its base.
"""

import json
import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotron import atomic
from isotron.checkpoint import Checkpoint, Manifest, Store, find_checkpoint
from isotron.checkpoint.manifest import DamagedError, best_first, folder_name
from isotron.checkpoint.remote import Remote, is_url
from isotron.checkpoint.sync import RemoteSync, last_upload
from isotron.config import Architecture, Config
from isotron.config.families import family_named
from isotron.config.hugging_face import CONFIG, OWN_TYPE, from_hugging_face, read_json, text_settings
from isotron.config.loading import check_parts, read_run_file, user_path
from isotron.config.model import ModelConfig
from isotron.config.resolved import sized
from isotron.config.run_file import is_run_folder
from isotron.config.schema import TokenizerConfig
from isotron.config.shape import whole_model
from isotron.config.stages import staged
from isotron.data import Tokenizer, cache
from isotron.data.cache import digest
from isotron.data.hub_files import first_hub_file, hub_file
from isotron.data.sentencepiece import UnconvertedError
from isotron.data.sources.file import File
from isotron.data.tokenizer import DEFINITION, GENERATION, files_in, files_to_import
from isotron.data.vocabulary import LEARNED, SHORT_NAMES, character_tokenizer, fixed_tokenizer
from isotron.errors import InputError, IsotronError, log, notice, some, suggestion, without_secrets
from isotron.interop.foreign import Foreign, find_foreign
from isotron.outside import retried

if TYPE_CHECKING:
    from isotron.interop.adapters import Adapters

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WEIGHT_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")
_FOUR_BITS = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)
_ALWAYS_STATED = ("hidden_size", "num_hidden_layers", "vocab_size", "max_position_embeddings")


@dataclass(frozen=True)
class StoredModel:
    """A model on disk or on the hub, with its config and tokenizer. Its weights are not loaded."""

    name: str
    """An absolute path or a hub id."""
    folder: Path
    model: ModelConfig
    """The resolved model config."""
    context: int
    """The context length, in tokens, that the model was trained for."""
    checkpoint: Checkpoint | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The contents of `config.json`, for a Hugging Face model. Of a vision-language one, its text model's."""
    on_hub: bool = False
    revision: str | None = None
    """This is the hub's revision, if an adapter has asked for one of its base."""
    foreign: Foreign | None = None
    base: "StoredModel | None" = None
    """This is the model that a PEFT adapter adapts."""
    peft: "Adapters | None" = field(default=None, compare=False, repr=False)
    is_continued: bool = False
    """This is true if a run goes on training the projections' adapters, so that they are not merged in."""

    @cached_property
    def arch(self) -> Architecture:
        check_parts(Config(model=self.model))
        return Architecture.of(self.model)

    def file(self, name: str) -> Path | None:
        """Return the path of a file, or None. A hub model's is downloaded now, at the config's commit."""
        if self.on_hub:
            return hub_file(self.name.rpartition("+")[2], name, self.folder.name)
        return self.folder / name if (self.folder / name).is_file() else None

    def first_file(self, names: tuple[str, ...]) -> Path | None:
        return next(filter(None, map(self.file, names)), None)

    @property
    def unread_quantization(self) -> str | None:
        """Return how the weights are quantised, if they are, and not in MXFP4, which is read."""
        given = self.settings.get("quantization_config")
        method = (
            str(given.get("quant_method", "") if isinstance(given, dict) else "") or "by an unnamed method"
        )
        return method if given and method != "mxfp4" else None

    def weight_files(self) -> list[Path]:
        """Return the weight files of a Hugging Face or foreign model. A hub model's are downloaded now."""
        if self.foreign:
            return self.foreign.files
        if self.base:
            return list(filter(None, [self.first_file(_ADAPTER_FILES)]))
        if method := self.unread_quantization:
            raise InputError(f"{self.name} is quantised ({method}). Use the model that it was made from.")
        if not (index := self.first_file(_WEIGHT_FILES)):
            raise InputError(f"{self.name} has no weights: none of {', '.join(_WEIGHT_FILES)} was found.")
        if index.suffix != ".json":
            return [index]
        shards = _json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and name == Path(name).name for name in shards.values()
        ):
            raise InputError(f"{index} cannot be used: its weight_map must name files of the same folder.")
        found = {name: self.file(name) for name in sorted(set(shards.values()))}
        if missing := [name for name, path in found.items() if path is None]:
            raise InputError(f"{self.name} lacks {missing[0]}, which {index.name} names.")
        return list(filter(None, found.values()))

    @property
    def is_adapters(self) -> bool:
        return bool(self.checkpoint and self.checkpoint.config.lora.rank)

    @cached_property
    def adapted(self) -> "StoredModel | None":
        """Return the base of a LoRA run or of a PEFT adapter, or None for a model with all its weights."""
        return _frozen_base(self.checkpoint) if self.checkpoint and self.is_adapters else self.base

    def adapters(self) -> "Adapters":
        """Return what a LoRA run or a PEFT adapter changes in its base."""
        from isotron.interop.adapters import Adapters

        if self.peft:
            return self.peft
        assert self.checkpoint, "only a run or a PEFT folder has adapters"
        return Adapters.read(self.checkpoint)

    def merged_adapters(self) -> "Adapters":
        """Return the part of the adapters that is merged into the weights."""
        return replace(self.adapters(), pairs={}) if self.is_continued else self.adapters()

    def fingerprint(self) -> str:
        """Return a hash of the files that hold the weights."""
        files = sorted(self.folder.glob("model/*.safetensors")) if self.checkpoint else self.weight_files()
        own = digest(*(File.local(path).identity() for path in files))
        if not (self.base and self.peft):
            return own
        scales = sorted(
            (name, pair.scale) for name, pair in (self.peft.pairs | self.peft.other_pairs).items()
        )
        return digest(own, self.base.fingerprint(), scales)

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder / "tokenizer" if self.checkpoint else self.folder

    def tokenizer(self, name: str | None = None, separator: str | None = "auto") -> Tokenizer | None:
        """Load the model's tokenizer, if there is one. `name` supplies one for a model that has none.

        Added tokens that the embedding has no rows for are left out.
        """
        tokenizer, size = self.whole_tokenizer(name, separator), self.arch.vocab_size
        if not tokenizer or tokenizer.size <= size:
            return tokenizer
        advice = "Training from it, with model.init_from, adds their rows."
        if tokenizer.size_without_added > size:
            raise InputError(
                f"{self.name} has {size:,} ids, and the tokenizer has {tokenizer.size:,} tokens."
                + f" {advice}" * (not name)
            )
        beyond = [token for token in tokenizer.special_tokens if tokenizer.vocabulary[token] >= size]
        notice(f"{self.name} has no embedding for {some(sorted(beyond))}, read as plain text. {advice}")
        return tokenizer.within(size)

    def whole_tokenizer(self, name: str | None = None, separator: str | None = "auto") -> Tokenizer | None:
        """Load the tokenizer with all of its tokens, which may be more than the embedding has rows."""
        if DEFINITION not in (files := self._tokenizer_files(converts=not name)):
            return self._other_tokenizer(name, separator)
        if name:
            raise InputError(f"{self.name} has a tokenizer of its own, which {name} cannot replace.")
        tokenizer = self._own_tokenizer(files, separator)
        # Gemma 3's text models have no row for their tokenizer's last token, which stands for an image.
        if tokenizer.special_id("image_token") == self.arch.vocab_size == tokenizer.size - 1:
            tokenizer = tokenizer.within(self.arch.vocab_size)
        if self._lacks_its_bos(tokenizer):
            tokenizer = tokenizer.with_bos()
        stops = {"eos_token_id": self.stop_ids(tokenizer)} if self.base else {}
        if settings := self.generation_settings() | stops:
            tokenizer.files[GENERATION] = json.dumps(settings).encode()
        return tokenizer

    def _lacks_its_bos(self, tokenizer: Tokenizer) -> bool:
        """Say whether a pretrained model needs BOS. isotron's own runs and exports state it themselves."""
        is_ours = self.checkpoint or OWN_TYPE in self.settings
        has_bos = tokenizer.special_id("bos_token") not in (None, tokenizer.separator_id)
        return family_named(self.model.family).needs_bos and has_bos and not is_ours

    def learned_tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer that says which ids the model has learned, if it has a readable one."""
        try:
            return None if self.foreign else self.whole_tokenizer()
        except UnconvertedError:  # The user has named another.
            return None

    def _tokenizer_files(self, converts: bool) -> dict[str, bytes]:
        """Return the tokenizer's files. An adapter's are laid over its base's, unless they are complete."""
        if self.checkpoint:
            return files_in(self.tokenizer_folder)

        def find(name: str) -> Path | None:
            own = self.file(name)
            return self.base.file(name) if self.base and not own and name == CONFIG else own

        files = files_to_import(find) if converts or self.file(DEFINITION) else {}
        return (
            self.base._tokenizer_files(converts) | files if self.base and DEFINITION not in files else files
        )

    def _other_tokenizer(self, name: str | None, separator: str | None) -> Tokenizer | None:
        """Load the named tokenizer, or else the one that another trainer's checkpoint refers to."""
        if name in LEARNED:
            raise InputError(
                f"A new {name} tokenizer would not match the model's ids. Name the one that made them."
            )
        known = name or (self.foreign.tokenizer if self.foreign else None)
        if isinstance(known, list):
            return character_tokenizer(known, separator)
        return fixed_tokenizer(TokenizerConfig(name=known, separator=separator)) if known else None

    def _own_tokenizer(self, files: dict[str, bytes], separator: str | None) -> Tokenizer:
        if separator == "auto" and self.checkpoint:
            separator = self.checkpoint.config.tokenizer.separator
        elif separator == "auto":
            separator = (self.settings.get(OWN_TYPE) or {}).get("separator", "auto")
        read = Tokenizer if self.checkpoint else Tokenizer.imported
        origin = str(self.tokenizer_folder)
        try:
            return read(files, separator, origin)
        except InputError:
            if separator != "auto":
                raise
        return read(files, next(map(str, self.stop_ids(None)), None), origin)

    def generation_settings(self) -> dict[str, Any]:
        """Return `generation_config.json`, with the `eos_token_id` of `config.json` as a default."""
        path = self.tokenizer_folder / GENERATION if self.checkpoint else self.file(GENERATION)
        stated = {key: self.settings[key] for key in ["eos_token_id"] if self.settings.get(key) is not None}
        stated = self.base.generation_settings() if self.base else stated
        return stated | (_json(path) if path and path.is_file() else {})

    def stop_ids(self, tokenizer: Tokenizer | None) -> list[int]:
        """Return the token ids that end a text. For a run, its document separator comes first."""
        stated = self.generation_settings().get("eos_token_id")
        ids = stated if isinstance(stated, list) else [stated]
        size = self.arch.vocab_size
        if tokenizer and stated is None:
            ids = [tokenizer.separator_id, tokenizer.special_id("eos_token")]
        elif tokenizer and self.checkpoint:
            ids = [tokenizer.separator_id, *ids]
        elif tokenizer and self.base:  # Trainers save a new end of turn only in the adapter's tokenizer.
            ids = [*ids, tokenizer.special_id("eos_token")]
        elif self.checkpoint and (self.checkpoint.config.tokenizer.separator or "").isdecimal():
            ids = [int(self.checkpoint.config.tokenizer.separator or 0)]
        usable = [token for token in ids if isinstance(token, int) and 0 <= token < size]
        if odd := [token for token in ids if token is not None and not any(token is i for i in usable)]:
            notice(f"The eos_token_id {odd[0]!r} of {self.name} is not one of its ids, and ends no text.")
        return list(dict.fromkeys(usable))


def canonical_name(name: str) -> str:
    """Return a model's name as an absolute path or a full hub id, which holds in any working directory."""
    if pair := _base_and_adapter(name):
        return "+".join(map(canonical_name, pair))
    path = user_path(name)
    return str(path.absolute()) if os.path.lexists(path) else SHORT_NAMES.get(name, name)


def _base_and_adapter(name: str) -> tuple[str, str] | None:
    """Split `BASE+ADAPTER`. A path may hold a plus too, so the adapter is the shortest end that exists."""
    if "+" not in name or is_url(name) or os.path.lexists(user_path(name)):
        return None
    pairs = [(name[:i], name[i + 1 :]) for i in range(len(name) - 2, 0, -1) if name[i] == "+"]
    local = [pair for pair in pairs if os.path.lexists(user_path(pair[1]))]
    return next(iter(local or [pair for pair in pairs if _HUB_ID.fullmatch(pair[1])]), None)


def find_model(name: str | os.PathLike[str], best: bool = False) -> StoredModel:
    """Find a model by its path, URL or hub id.

    A run means its newest checkpoint, or its best. For a hub model, only the config is downloaded so far.
    """
    return _found(os.fspath(name), best)


def _found(
    given: str, best: bool = False, revision: str | None = None, above: tuple[str, ...] = ()
) -> StoredModel:
    """Find a model. `above` are the adapters whose base it is."""
    base, given = _base_and_adapter(given) or (None, given)
    path, name = user_path(given), canonical_name(given)
    if base and os.path.lexists(path) and not (path / ADAPTER_CONFIG).is_file():
        raise InputError(f"{given} has no {ADAPTER_CONFIG}, and only a PEFT adapter can follow {base}+.")
    if remote := fetched(given, best) if is_url(given) else _from_its_remote(path, best):
        return _of_a_run(without_secrets(name), remote)
    if os.path.lexists(path) and not Store(path).folders() and (foreign := find_foreign(path.absolute())):
        return _of_another_trainer(foreign)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long.
        advice = "isotron writes GGUF and does not read it" if path.suffix == ".gguf" else "Give its folder"
        raise InputError(f"{given} is a file, not a model's folder. {advice}.")
    if on_hub := not os.path.lexists(path):
        if not _HUB_ID.fullmatch(name) or (given == name and path.parent.is_dir()):
            raise InputError(
                f"{given} does not exist. Give a run folder, one of its checkpoints, "
                f"a Hugging Face folder or a hub id.{suggestion(given, SHORT_NAMES)}"
            )
    elif is_run_folder(path) or not any((path / file).is_file() for file in (CONFIG, ADAPTER_CONFIG)):
        return _of_a_run(name, find_checkpoint(path, best))
    if best:
        raise InputError(f"{given} is one model and not a run, so it has no best checkpoint.")
    if name in above:
        raise InputError("It is the adapter itself.")
    return _with_any_adapter(name, on_hub, revision, base, above)


def _frozen_base(checkpoint: Checkpoint) -> StoredModel:
    """Find the model that a LoRA run started from, and refuse it if its weights have changed since."""
    name = checkpoint.config.model.init_from
    assert name, "a LoRA run starts from a model"
    try:
        base = as_frozen_by(checkpoint, find_model(name))
        if base.fingerprint() != checkpoint.manifest.fingerprints["model.init_from"]:
            raise InputError("Its weights have changed.")
    except InputError as error:
        raise InputError(
            f"{checkpoint.folder} holds only adapters, and needs {name} as it was. {error}"
        ) from None
    return base


def as_frozen_by(checkpoint: Checkpoint, start: StoredModel) -> StoredModel:
    """Return the model that a LoRA run started from, as that run freezes it."""
    frozen = checkpoint.manifest.fingerprints.get("model.init_from")
    if start.base and start.base.name == start.name and start.base.fingerprint() == frozen:
        notice(f"The run in {checkpoint.config.run.dir} began without that adapter, and so leaves it out.")
        return start.base
    return replace(start, is_continued=checkpoint.config.lora.init == "adapter")


def _of_a_run(name: str, checkpoint: Checkpoint) -> StoredModel:
    run = sized(config := staged(checkpoint.config, checkpoint.manifest.step))
    context = run.model.max_position_embeddings if run.init_from else run.data.sequence_length
    return StoredModel(name, checkpoint.folder.absolute(), config.model, context, checkpoint)


def _of_another_trainer(foreign: Foreign) -> StoredModel:
    """Wrap another trainer's checkpoint, under its own path, since its run may continue to other weights."""
    name = str(foreign.files[0] if foreign.tool == "nanoGPT" else foreign.folder)
    context = Architecture.of(foreign.model).max_position_embeddings
    return StoredModel(name, foreign.folder, foreign.model, context, foreign=foreign)


def _from_its_remote(folder: Path, best: bool) -> Checkpoint | None:
    """Download the wanted checkpoint from the run's remote if its folder lacks it, or else return None."""
    if not is_run_folder(folder) or (Store(folder).folders() and not best):
        return None
    settings = read_run_file(folder)[0].checkpoint
    if not settings.remote:
        return None
    if not Store(folder).folders():
        last = last_upload(folder)
        return fetched(settings.remote, best, last["at"][1] if last else None)
    try:
        remote_sync = RemoteSync(folder, settings)
        remote_sync.look(can_do_without=True)
    except IsotronError as error:
        notice(f"{error} Only the checkpoints in {folder} are compared.")
        return None
    lowest = best_first(remote_sync.manifests())[:1]
    if lowest and not (remote_sync.store.folder / folder_name(lowest[0].step)).exists():
        return fetched(settings.remote, best)
    return None


def _with_any_adapter(
    name: str, on_hub: bool, revision: str | None, given_base: str | None, above: tuple[str, ...]
) -> StoredModel:
    """Open a Hugging Face folder or repository, which holds a model, a PEFT adapter, or both."""
    first = first_hub_file(name, (CONFIG, ADAPTER_CONFIG), revision) if on_hub else None
    if on_hub and not first:
        raise InputError(f"{name} is not a folder, and the hub gave no {CONFIG} for it. Check the name.")
    files = StoredModel(name, first.parent if first else Path(name), ModelConfig(), 0, on_hub=on_hub)
    if not (config := files.file(ADAPTER_CONFIG)):
        if given_base:
            raise InputError(
                f"{name} has no {ADAPTER_CONFIG}, and only a PEFT adapter can follow {given_base}+."
            )
        if not on_hub and (stray := files.first_file(_ADAPTER_FILES)):
            notice(f"{stray} is not applied, since there is no {ADAPTER_CONFIG} beside it.")
        return replace(
            _hugging_face_model(name, files.folder / CONFIG, on_hub), revision=revision if on_hub else None
        )
    from isotron.interop.adapters import check_peft_settings, read_peft

    settings = _json(config)
    is_beside = not given_base and bool(files.file(CONFIG) and files.first_file(_WEIGHT_FILES))
    alone = f" To use the weights beside it alone, move {ADAPTER_CONFIG} out of a copy of the folder."
    weights = files.first_file(_ADAPTER_FILES)
    try:
        check_peft_settings(name, settings)
        if not weights:
            raise InputError(f"{name} has an {ADAPTER_CONFIG}, but no {' or '.join(_ADAPTER_FILES)}.")
    except InputError as error:
        raise InputError(f"{error}{alone * is_beside}") from None
    if is_beside:
        notice(
            f"{name} holds full weights and an adapter, which is applied to them, as in transformers.{alone}"
        )
        base = _hugging_face_model(name, files.folder / CONFIG, on_hub)
    else:
        base = _base_for(name, settings, given_base, above)
    adapters, arch = read_peft(weights, settings, base.arch, base.settings)
    changed = {"vocab_size": arch.vocab_size, "tie_word_embeddings": arch.tie_word_embeddings}
    return replace(
        files,
        name=f"{base.name}+{name}" if given_base else name,
        model=base.model.model_copy(update=changed),
        context=base.context,
        settings=base.settings,
        base=base,
        peft=adapters,
    )


def _base_for(name: str, settings: dict[str, Any], given: str | None, above: tuple[str, ...]) -> StoredModel:
    """Find an adapter's base: the given one, or else the one that its config names."""
    named = given or settings.get("base_model_name_or_path")
    if not (named and isinstance(named, str)):
        raise InputError(f"The adapter {name} names no base. Give it, as in BASE+{name}")
    unquantised = "It is quantised. Give the model that it was made from"
    in_training = "In training, lora.quantize=nf4 holds that in 4 bits."
    start = f"The adapter {name} needs its base, {named}."
    if _FOUR_BITS.search(named) and not os.path.lexists(user_path(named)):
        raise InputError(f"{start} {unquantised}, as in {_FOUR_BITS.sub('', named)}+{name}. {in_training}")
    revision = None if given or not settings.get("revision") else str(settings["revision"])
    try:
        base = _found(named, revision=revision, above=(*above, name))
    except InputError as error:
        raise InputError(
            f"{start} {error}" + f" If it is elsewhere, give BASE+{name}" * (not given)
        ) from None
    if base.unread_quantization:
        raise InputError(f"{start} {unquantised}, as in BASE+{name}. {in_training}")
    if not base.settings:
        raise InputError(f"{start} It is not a Hugging Face model. Export it, and give the export.")
    return base


def _hugging_face_model(name: str, config: Path, on_hub: bool) -> StoredModel:
    settings = _json(config)
    try:
        model = whole_model(from_hugging_face(settings := text_settings(settings)))
        if missing := [key for key in _ALWAYS_STATED if not getattr(model, key)]:
            raise ValueError(f"it has no {missing[0]}")
        if not isinstance((settings.get(OWN_TYPE) or {}).get("separator"), str | None):
            raise ValueError("its separator is not text")
    except (ValueError, InputError) as error:
        raise InputError(f"{name}/{CONFIG} cannot be used: {str(error).rstrip('.')}.") from None
    context = (settings.get(OWN_TYPE) or {}).get("context")
    if not isinstance(context, int) or context < 1:
        context = Architecture.of(model).max_position_embeddings
    return StoredModel(name, config.parent, model, context, None, settings, on_hub)


def _json(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be used: {error}.") from None


def fetched(url: str, best: bool = False, own_step: int | None = None) -> Checkpoint:
    """Download a checkpoint into the cache. `url` is a `checkpoint.remote`, or one checkpoint under it.

    `own_step` is the last step that a run folder has uploaded. Later ones are another folder's.
    """
    named = re.fullmatch(r"(.*)/checkpoints/step_(\d+)/?", url)
    remote = Remote(named[1] if named else url)

    def catalogue() -> list[Manifest]:
        steps = [int(named[2])] if named else remote.steps()
        if own_step is not None and own_step in steps:
            steps = [step for step in steps if step <= own_step]
        elif own_step is not None and steps:
            raise InputError(
                f"{remote.place(own_step)}, the last checkpoint of this folder, is gone. "
                f"To use the run as the remote has it now, name {remote.name} in place of the folder."
            )
        if not (there := remote.manifests(steps, {}, lambda step, fault: notice(fault))):
            remote.check_not_foreign()
        return list(there.values())

    there = retried(catalogue, remote.name, first_contact=own_step is None)
    for manifest in best_first(there) if best else reversed(there):
        entry = cache.entry("checkpoints", manifest.sealed())
        with cache.building(entry):
            if (folder := entry / folder_name(manifest.step)).exists():
                try:
                    return Checkpoint.read(folder)
                except DamagedError as fault:
                    notice(f"{fault} It is downloaded again.")
                    atomic.remove_folder(folder)
            log.info("Downloading %s", remote.place(manifest.step))
            try:
                return retried(partial(remote.download, manifest, folder), remote.name)
            except DamagedError as fault:
                notice(str(fault))
    raise InputError(f"{remote.place(int(named[2])) if named else remote.name} holds no whole checkpoint.")
