"""What a resumed run takes from its stored config and its checkpoint, and which changes it refuses."""

import os
import re
from pathlib import Path, PurePath

from isotron.charsets import decode
from isotron.checkpoint import Checkpoint, Store
from isotron.checkpoint.remote import Remote, is_url
from isotron.config import Config, either
from isotron.config.derive import is_timed
from isotron.config.loading import (
    from_run_config,
    read_run_file,
    user_path,
    with_run_dir,
    with_stored_defaults,
)
from isotron.config.resolved import sized
from isotron.config.resume import (
    BY_CONTENT,
    ChangedRunError,
    changed_settings,
    inherit,
    refuse_changes,
    sets_only_paths,
    with_stored_values,
)
from isotron.config.run_file import RUN_CONFIG, is_run_folder
from isotron.config.shape import check_shape
from isotron.data import Tokenizer
from isotron.data.tokenizer import ADDED_TOKENS, reading_added_tokens
from isotron.errors import InputError, IsotronError, collected_notices
from isotron.interop.finding import canonical_name
from isotron.outside import retried
from isotron.training.branching import like_the_parent
from isotron.training.init_from import DEFAULT_LORA_TARGETS


def with_stored_config(config: Config) -> Config:
    """Apply the config on top of a stored run's, if it names only a remote or a parent and no data.

    The same holds for a remote with the data's new paths, which must not reset the retention to its default.
    Any other config keeps the defaults that its run last had.
    """
    url, parent = config.checkpoint.remote, config.checkpoint.branch_from
    if not config.data.timeline():
        if parent:
            return _with_branch_config(config, parent)
        return _with_remote_config(config, Remote(url)) if url else config
    if url and not parent and sets_only_paths(config):
        return _with_own_config(with_run_dir(config)) or _with_remote_config(config, Remote(url))
    own = Path(with_run_dir(config).run.dir, RUN_CONFIG)
    if is_run_folder(own.parent):
        return with_stored_defaults(config, own.read_text("utf-8-sig", "replace"), str(own))
    if url and not Store(own.parent).folders() and (newest := _newest_config(Remote(url))):
        return with_stored_defaults(config, *newest)
    return config


def _newest_config(remote: Remote) -> tuple[str, str] | None:
    """Return the text of the remote's newest `config.yaml`, and its URL."""
    try:
        newest = retried(remote.newest_config, remote.name, first_contact=True)
    except IsotronError as error:
        raise type(error)(f"checkpoint.remote: {error}") from None
    return (newest[1], f"{remote.place(newest[0])}/{RUN_CONFIG}") if newest else None


def _with_remote_config(config: Config, remote: Remote) -> Config:
    if not (newest := _newest_config(remote)):
        if config.data.timeline():  # It is a new run.
            return config
        raise InputError(f"data.train is not set, and {remote.name} holds no run to resume.")
    return from_run_config(*newest, config)


def _with_branch_config(config: Config, parent: str) -> Config:
    """Give a branch its default folder, and the config that is stored there, or else its parent's."""
    run = re.sub(r"/checkpoints/step_\d+$", "", parent.rstrip("/"))
    usual_folder = f"runs/{Path(run).name}-branch" if is_url(run) else f"{run}-branch"
    config = config.updated({"run.dir": either(config.run.dir, usual_folder)})
    return _with_own_config(config) or like_the_parent(config, parent)


def _with_own_config(config: Config) -> Config | None:
    """Apply the config on top of the run folder's own, if that folder has a checkpoint.

    Such a run needs neither its parent nor a working remote.
    """
    own = user_path(config.run.dir) / RUN_CONFIG
    if is_run_folder(own.parent) and Store(own.parent).folders():
        return from_run_config(decode(own.read_bytes(), own), str(own), config)
    return None


def check_settings(config: Config, checkpoint: Checkpoint) -> None:
    """Refuse to resume with other settings. It reads only the manifest, so it can precede a download."""
    with collected_notices():
        resumed_config(with_stored_model_names(config, checkpoint.config), checkpoint, None)


def resumed_config(config: Config, checkpoint: Checkpoint, hardware: str | None) -> Config:
    """Fill the config from the checkpoint, and refuse the changes that show before any data is read."""
    config = with_stored_values(config, checkpoint.config)
    config = inherit(config, checkpoint.config, checkpoint.manifest.hardware == hardware)
    changes = changes_since(config, checkpoint)
    changes.pop("tokenizer.separator", None)  # It has several spellings until the tokenizer is loaded.
    if config.checkpoint.branch_from not in (None, checkpoint.config.checkpoint.branch_from):
        changes["checkpoint.branch_from"] = "a branch needs a run.dir, and a checkpoint.remote, of its own"
    if "train.minutes" in changes:
        raise ChangedRunError(
            f"train.minutes {changes['train.minutes']}, "
            f"but the run in {config.run.dir} has resolved it to {checkpoint.config.train.steps:,} steps. "
            "Raise train.steps to train it further, or set run.dir to start a new run."
        )
    refuse_changes(config, changes)
    check_shape(config)
    rows = (before := sized(checkpoint.config).model).max_position_embeddings
    if not before.rotary and (config.model.max_position_embeddings or rows) > rows:
        raise InputError(
            "model.max_position_embeddings: "
            f"the run has learned {rows:,} positions, and its position embedding cannot grow."
        )
    return config


def changes_since(config: Config, source: Checkpoint) -> dict[str, str]:
    """Return the changed settings. A teacher and LoRA's base may move, as their fingerprints are compared."""
    changes = changed_settings(config, source.config)
    changes.pop("objective.teacher", None)
    return {key: text for key, text in changes.items() if key != "model.init_from" or not config.lora.rank}


def with_stored_model_names(config: Config, stored: Config) -> Config:
    """Keep the stored spelling of `model.init_from` and of the teacher, if the config names the same models.

    Without LoRA, a resume reads nothing from `model.init_from`, so that may have moved or been deleted.
    """
    teacher, earlier = config.objective.teacher, stored.objective.teacher
    is_gone = earlier and PurePath(earlier).is_absolute() and not os.path.lexists(earlier)
    # If it is another teacher after all, its fingerprint shows that.
    if teacher and earlier and _may_name(teacher, earlier) and not is_gone:
        config = config.updated({"objective.teacher": earlier})
    given, before = config.model.init_from, stored.model.init_from
    if not (given and before):
        return config
    if config.lora.init == stored.lora.init == "adapter":  # The first start took these from the adapter.
        targets = stored.lora.targets if config.lora.targets == DEFAULT_LORA_TARGETS else config.lora.targets
        config = config.updated({"lora.rank": config.lora.rank or stored.lora.rank, "lora.targets": targets})
    pieces = given.split("+"), before.split("+")  # An adapter may follow its base.
    same = _may_name(given, before) or (len(pieces[0]) == len(pieces[1]) and all(map(_may_name, *pieces)))
    if (
        config.lora.rank
        and (PurePath(before).is_absolute() or "+/" in before)
        and not os.path.lexists(before)
    ):
        same = False  # The frozen weights are read again, from where they are now.
    return config.updated({"model.init_from": before if same else canonical_name(given)})


def _may_name(given: str, before: str) -> bool:
    """Return whether a name may be another spelling of a stored path, or of that checkpoint's run."""
    path, parts = PurePath(before), PurePath(given).parts
    names = [path, *list(path.parents)[: 2 * (path.parent.name == "checkpoints")]]
    return any(
        PurePath(canonical_name(given)) == name or name.parts[-len(parts) :] == parts for name in names
    )


def stored_tokenizer(config: Config, checkpoint: Checkpoint) -> Tokenizer | None:
    """Load the checkpoint's tokenizer, unless the config names another, or a file that may have changed."""
    name, folder = config.tokenizer.name, checkpoint.folder / "tokenizer"
    if name == checkpoint.config.tokenizer.name == "auto":
        return Tokenizer.load(folder, config.tokenizer.separator)
    if Path(name).name != Path(checkpoint.config.tokenizer.name).name or not folder.is_dir():
        return None
    if config.tokenizer.separator != checkpoint.config.tokenizer.separator:
        return None
    stored = Tokenizer.load(folder, config.tokenizer.separator)
    names_a_file = Path(name).is_absolute() and Path(name).exists()
    # A run that began without the tokens which only the settings list would now read other ids from the file.
    legacy = (Path(name) if Path(name).is_dir() else Path(name).parent) / ADDED_TOKENS
    listed = legacy.read_bytes() if names_a_file and legacy.is_file() else None
    with reading_added_tokens(name):
        return None if names_a_file and not stored.tokens_only_in_settings(listed) else stored


def with_earlier_timing(config: Config, given_hash: str) -> Config:
    """Reuse what an earlier start resolved `train.minutes` to, even if it was killed before it saved."""
    if not (is_timed(config) and is_run_folder(folder := Path(config.run.dir))):
        return config
    stored, record = read_run_file(folder)
    # With other settings, a key that is now unset would be inherited.
    if not record or record.timed_for != given_hash:
        return config
    inherited = inherit(config, stored, same_hardware=False)
    same_files = all(inherited.flat()[key] == stored.flat()[key] for key in BY_CONTENT)
    return inherited if same_files and not changed_settings(inherited, stored) else config
