"""Finds the model that a user names: a run, a checkpoint, a remote, a Hugging Face folder or a hub id.

The last two may be PEFT adapters, and `BASE+ADAPTER` gives one its base.
"""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from isotron import atomic
from isotron.checkpoint import Checkpoint, Manifest, Store, find_checkpoint
from isotron.checkpoint.manifest import DamagedError, best_first, folder_name
from isotron.checkpoint.remote import Remote, is_url
from isotron.checkpoint.sync import RemoteSync, last_upload
from isotron.config import Architecture
from isotron.config.hugging_face import CONFIG, OWN_TYPE, from_hugging_face, text_settings
from isotron.config.loading import read_run_file, user_path
from isotron.config.model import ModelConfig
from isotron.config.resolved import sized
from isotron.config.run_file import is_run_folder
from isotron.config.shape import whole_model
from isotron.config.stages import staged
from isotron.data import cache
from isotron.data.hub_files import first_hub_file
from isotron.data.vocabulary import SHORT_NAMES
from isotron.errors import InputError, IsotronError, counted, log, notice, some, suggestion, without_secrets
from isotron.interop.foreign import Foreign, find_foreign
from isotron.interop.stored import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES, StoredModel, checked_json
from isotron.outside import retried

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")
_FOUR_BITS = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)
_ALWAYS_STATED = ("hidden_size", "num_hidden_layers", "vocab_size", "max_position_embeddings")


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


def find_model(name: str | os.PathLike[str], best: bool = False, average: int = 1) -> StoredModel:
    """Find a model by its path, URL or hub id.

    A run means its newest checkpoint, or its best. For a hub model, only the config is downloaded so far.
    `average` is the number of checkpoints, up to that one, whose mean is wanted.
    """
    if average < 1:
        raise InputError(f"--average: found {average}, but it must be 1 or more.")
    if average > 1 and best:
        raise InputError("--best names one checkpoint, and --average the last few. Give one of them.")
    stored = _found(os.fspath(name), best)
    return _with_earlier(stored, average) if average > 1 else stored


def _with_earlier(last: StoredModel, count: int) -> StoredModel:
    """Return the mean of a run's checkpoints, without those that were kept for their loss or had diverged."""
    if not last.checkpoint:
        raise InputError(f"--average: {last.name} is one model and not a run, so it has no checkpoints.")
    if last.folder.parent.name != "checkpoints":
        raise InputError(f"--average needs the checkpoints of {last.name} in a run folder on this machine.")
    step = last.checkpoint.manifest.step
    earlier = [
        found
        for found in Store(last.folder.parent.parent).whole()
        if 0 < found.manifest.step < step
        and not (found.manifest.only_as_best or found.manifest.doubtful or found.manifest.transient)
    ][1 - count :]
    steps = [f"{found.manifest.step:,}" for found in (*earlier, last.checkpoint)]
    if len(steps) < count:
        raise InputError(
            f"--average: {last.name} has {counted(len(steps), 'checkpoint')} to average, and not {count:,}: "
            f"step {some(steps, 9)}. A run keeps more with checkpoint.keep_last and checkpoint.every."
        )
    members = (*(_of_a_run(last.name, Checkpoint.read(found.folder)) for found in earlier), last)
    if other := next((one for one in members if one.arch != last.arch), None):
        raise InputError(
            f"--average: {other.folder} has other model settings than step {step:,}. Take fewer."
        )
    log.info("Averaging the checkpoints of steps %s", some(steps, 20))
    return replace(last, averaged=members)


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


def frozen_base(checkpoint: Checkpoint) -> StoredModel:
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
        remote_sync.refresh(can_do_without=True)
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
        if not on_hub and (stray := files.first_file(ADAPTER_FILES)):
            notice(f"{stray} is not applied, since there is no {ADAPTER_CONFIG} beside it.")
        return replace(
            _hugging_face_model(name, files.folder / CONFIG, on_hub), revision=revision if on_hub else None
        )
    from isotron.interop.adapters import check_peft_settings, read_peft

    settings = checked_json(config)
    is_beside = not given_base and bool(files.file(CONFIG) and files.first_file(WEIGHT_FILES))
    alone = f" To use the weights beside it alone, move {ADAPTER_CONFIG} out of a copy of the folder."
    weights = files.first_file(ADAPTER_FILES)
    try:
        check_peft_settings(name, settings)
        if not weights:
            raise InputError(f"{name} has an {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_FILES)}.")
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
    settings = checked_json(config)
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
