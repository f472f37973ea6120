"""Downloads a file of a model or a tokenizer from the hub, into huggingface_hub's cache."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from isotron.errors import AbsentError, DeniedError, InputError, UnavailableError, log, notice
from isotron.outside import diagnose, retried


def hub_file(repository: str, file: str, revision: str | None = None) -> Path | None:
    """Return the file's path, or None if the hub says that it does not exist. An outage raises an error."""
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    def download() -> str:
        if not isinstance(known, str):
            # Asked first, since the download would wait out an outage with retries and limits of its own.
            try:
                hub.get_hf_file_metadata(hub.hf_hub_url(repository, file, revision=revision))
            except Exception as error:
                if (failure := diagnose(error)) and failure.kind is UnavailableError:
                    raise
        return hub.hf_hub_download(repository, file, revision=revision)

    try:
        known = hub.try_to_load_from_cache(repository, file, revision=revision)
    except errors.HFValidationError:
        return None
    if constants.HF_HUB_OFFLINE:
        if not (known or revision):
            raise InputError(
                f"HF_HUB_OFFLINE is set, and {repository} is neither a path nor in the hub's cache."
            )
        if not known:
            _say_offline(repository)
        return Path(known) if isinstance(known, str) else None
    if known and not isinstance(known, str) and revision and re.fullmatch("[0-9a-f]{40}", revision):
        return None  # The cache records that this commit has no such file.
    if file.endswith((".safetensors", ".bin")) and not known:
        log.info("Fetching %s of %s", file, repository)
    try:
        return Path(retried(download, f"{file} of the hub's {repository}", first_contact=not revision))
    except AbsentError:
        return None
    except DeniedError:
        raise InputError(
            f"{repository} is not a folder, and the hub refuses its {file}. Check the name. If it is private "
            "or gated, accept its terms on its page, and log in with `hf auth login` or set HF_TOKEN."
        ) from None


def first_hub_file(repository: str, files: tuple[str, ...], revision: str | None = None) -> Path | None:
    """Return the first of these files that the repository has. Offline, it is the first in the cache."""
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    with suppress(errors.HFValidationError):
        for file in files if constants.HF_HUB_OFFLINE else ():
            if isinstance(known := hub.try_to_load_from_cache(repository, file, revision=revision), str):
                return Path(known)
    return next(filter(None, (hub_file(repository, file, revision) for file in files)), None)


@cache
def _say_offline(repository: str) -> None:
    notice(f"HF_HUB_OFFLINE is set, so only the files of {repository} that are in the hub's cache are used.")
