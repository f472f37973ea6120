"""Finds the model that a user names: a run, a checkpoint, a remote, a Hugging Face folder or a hub id."""

import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from isotron import atomic
from isotron.checkpoint import Checkpoint, Manifest, Store, find_checkpoint
from isotron.checkpoint.manifest import DamagedError, best_first, folder_name
from isotron.checkpoint.remote import Remote, is_url
from isotron.checkpoint.sync import RemoteSync, last_upload
from isotron.config import Architecture, Config
from isotron.config.hugging_face import CONFIG, OWN_TYPE, from_hugging_face, read_json
from isotron.config.loading import check_parts, read_run_file, user_path
from isotron.config.model import ModelConfig
from isotron.config.resolved import sized
from isotron.config.run_file import is_run_folder
from isotron.config.schema import TokenizerConfig
from isotron.config.shape import whole_model
from isotron.data import Tokenizer, cache
from isotron.data.cache import digest
from isotron.data.hub_files import hub_file
from isotron.data.sources.file import File
from isotron.data.tokenizer import DEFINITION, FILES, GENERATION, files_in
from isotron.data.vocabulary import LEARNED, SHORT_NAMES, character_tokenizer, fixed_tokenizer
from isotron.errors import InputError, IsotronError, log, notice, some, suggestion, without_secrets
from isotron.interop.foreign import Foreign, find_foreign
from isotron.outside import retried

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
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
    """The contents of `config.json`, for a Hugging Face model."""
    on_hub: bool = False
    foreign: Foreign | None = None

    @cached_property
    def arch(self) -> Architecture:
        check_parts(Config(model=self.model))
        return Architecture.of(self.model)

    def file(self, name: str) -> Path | None:
        """Return the path of a file, or None. A hub model's is downloaded now, at the config's commit."""
        if self.on_hub:
            return hub_file(self.name, name, self.folder.name)
        return self.folder / name if (self.folder / name).is_file() else None

    def weight_files(self) -> list[Path]:
        """Return the weight files of a Hugging Face or foreign model. A hub model's are downloaded now."""
        if self.foreign:
            return self.foreign.files
        if quantised := self.settings.get("quantization_config"):
            method = quantised.get("quant_method", "") if isinstance(quantised, dict) else ""
            raise InputError(f"{self.name} is quantised ({method}). Use the model that it was made from.")
        if single := self.file(WEIGHTS):
            return [single]
        if not (index := self.file(INDEX)):
            raise InputError(
                f"Neither {WEIGHTS} nor {INDEX} was found for {self.name}. "
                "Pickled weights are not read; transformers' save_pretrained writes them as safetensors."
            )
        shards = _json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and name == Path(name).name for name in shards.values()
        ):
            raise InputError(f"{index} cannot be used: its weight_map must name files of the same folder.")
        found = {name: self.file(name) for name in sorted(set(shards.values()))}
        if missing := [name for name, path in found.items() if path is None]:
            raise InputError(f"{self.name} lacks {missing[0]}, which {INDEX} names.")
        return list(filter(None, found.values()))

    @property
    def is_adapters(self) -> bool:
        return bool(self.checkpoint and self.checkpoint.config.lora.rank)

    def fingerprint(self) -> str:
        """Return a hash of the files that hold the weights."""
        files = sorted(self.folder.glob("model/*.safetensors")) if self.checkpoint else self.weight_files()
        return digest(*(File.local(path).identity() for path in files))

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
        if not (self.tokenizer_folder.is_dir() if self.checkpoint else self.file(DEFINITION)):
            tokenizer = self._other_tokenizer(name, separator)
        elif name:
            raise InputError(f"{self.name} has a tokenizer of its own, which {name} cannot replace.")
        else:
            if self.on_hub:
                for file in FILES[1:]:
                    self.file(file)  # This downloads it.
            tokenizer = self._own_tokenizer(separator)
            if settings := self.generation_settings():
                tokenizer.files[GENERATION] = json.dumps(settings).encode()
        return tokenizer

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

    def _own_tokenizer(self, separator: str | None) -> Tokenizer:
        if separator == "auto" and self.checkpoint:
            separator = self.checkpoint.config.tokenizer.separator
        elif separator == "auto":
            separator = (self.settings.get(OWN_TYPE) or {}).get("separator", "auto")
        read = Tokenizer if self.checkpoint else Tokenizer.imported
        files, origin = files_in(self.tokenizer_folder), str(self.tokenizer_folder)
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
        elif self.checkpoint and (self.checkpoint.config.tokenizer.separator or "").isdecimal():
            ids = [int(self.checkpoint.config.tokenizer.separator or 0)]
        usable = [token for token in ids if isinstance(token, int) and 0 <= token < size]
        if odd := [token for token in ids if token is not None and not any(token is i for i in usable)]:
            notice(f"The eos_token_id {odd[0]!r} of {self.name} is not one of its ids, and ends no text.")
        return list(dict.fromkeys(usable))


def canonical_name(name: str) -> str:
    """Return a model's name as an absolute path or a full hub id, which holds in any working directory."""
    path = user_path(name)
    return str(path.absolute()) if os.path.lexists(path) else SHORT_NAMES.get(name, name)


def find_model(name: str | os.PathLike[str], best: bool = False) -> StoredModel:
    """Find a model by its path, URL or hub id.

    A run means its newest checkpoint, or its best. For a hub model, only the config is downloaded so far.
    """
    given = os.fspath(name)
    path, name = user_path(given), canonical_name(given)
    if remote := fetched(given, best) if is_url(given) else _from_its_remote(path, best):
        return _of_a_run(without_secrets(name), remote)
    if os.path.lexists(path) and not Store(path).folders() and (foreign := find_foreign(path.absolute())):
        return _of_another_trainer(foreign)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long.
        advice = "isotron writes GGUF and does not read it" if path.suffix == ".gguf" else "Give its folder"
        raise InputError(f"{given} is a file, not a model's folder. {advice}.")
    if on_hub := not os.path.lexists(path):
        hub_id = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name)
        if not hub_id or (given == name and path.parent.is_dir()):
            raise InputError(
                f"{given} does not exist. Give a run folder, one of its checkpoints, "
                f"a Hugging Face folder or a hub id.{suggestion(given, SHORT_NAMES)}"
            )
    elif (path / "adapter_config.json").is_file() and not (path / CONFIG).is_file():
        raise InputError(
            f"{given} holds a PEFT adapter, which isotron writes and does not read. "
            "Give its run, or a merged model."
        )
    elif is_run_folder(path) or not (path / CONFIG).is_file():
        return _of_a_run(name, find_checkpoint(path, best))
    if best:
        raise InputError(f"{given} is one model and not a run, so it has no best checkpoint.")
    return _hugging_face_model(name, on_hub)


def _of_a_run(name: str, checkpoint: Checkpoint) -> StoredModel:
    run = sized(checkpoint.config)
    context = run.model.max_position_embeddings if run.init_from else run.data.sequence_length
    return StoredModel(name, checkpoint.folder.absolute(), checkpoint.config.model, context, checkpoint)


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


def _hugging_face_model(name: str, on_hub: bool) -> StoredModel:
    config = hub_file(name, CONFIG) if on_hub else Path(name, CONFIG)
    if not config:
        raise InputError(f"{name} is not a folder, and the hub gave no {CONFIG} for it. Check the name.")
    settings = _json(config)
    try:
        model = whole_model(from_hugging_face(settings))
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
            notice(
                f"{remote.place(own_step)} is gone, so this uses the run as another folder has continued it."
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
