"""The record of a stored model, which gives its config, its files, its tokenizer and its stop tokens."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotron.checkpoint import Checkpoint
from isotron.config import Architecture, Config
from isotron.config.families import family_named
from isotron.config.hugging_face import CONFIG, OWN_TYPE, read_json
from isotron.config.loading import check_parts
from isotron.config.model import ModelConfig
from isotron.config.schema import TokenizerConfig
from isotron.data import Tokenizer
from isotron.data.cache import digest
from isotron.data.hub_files import hub_file
from isotron.data.sentencepiece import UnconvertedError
from isotron.data.sources.file import File
from isotron.data.tokenizer import DEFINITION, GENERATION, files_in, files_to_import
from isotron.data.vocabulary import LEARNED, character_tokenizer, fixed_tokenizer
from isotron.errors import InputError, notice, some
from isotron.interop.foreign import Foreign

if TYPE_CHECKING:
    from isotron.interop.adapters import Adapters

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHT_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")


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
    """This is true if a run continues to train the projections' adapters, so that they are not merged in."""
    averaged: tuple["StoredModel", ...] = ()
    """If there are any, the weights are the mean of these checkpoints', and `checkpoint` is the last."""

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
            return list(filter(None, [self.first_file(ADAPTER_FILES)]))
        if method := self.unread_quantization:
            raise InputError(f"{self.name} is quantised ({method}). Use the model that it was made from.")
        if not (index := self.first_file(WEIGHT_FILES)):
            raise InputError(f"{self.name} has no weights: none of {', '.join(WEIGHT_FILES)} was found.")
        if index.suffix != ".json":
            return [index]
        shards = checked_json(index).get("weight_map")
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
        from isotron.interop.finding import frozen_base  # That module builds these records.

        return frozen_base(self.checkpoint) if self.checkpoint and self.is_adapters else self.base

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
        return stated | (checked_json(path) if path and path.is_file() else {})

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


def checked_json(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be used: {error}.") from None
