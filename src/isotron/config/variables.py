"""Expands environment variables in a config's paths, as a shell would have on the command line."""

import glob
import os
import re

from isotron.config.schema import Config
from isotron.config.sources import Source
from isotron.errors import InputError, notice, without_secrets

_PATH_KEYS = (
    *("run.dir", "model.init_from", "objective.teacher", "tokenizer.name", "system.stop_file", "profile.dir"),
    *("checkpoint.remote", "checkpoint.branch_from", "log.tensorboard", "log.results", "log.benchmark_csv"),
    "model.preset",
)
_VARIABLE = re.compile(r"\$\{([^}]*)\}|\$([A-Za-z_]\w*)", re.ASCII)


def expanded(key: str, path: str) -> str:
    """Replace `$NAME` and `${NAME}` in a path, unless it exists as it is written."""

    def value(match: re.Match[str]) -> str:
        if match[2] and path.startswith(("http://", "https://")):  # A query may have options such as $format.
            return match[0]
        if not (found := os.environ.get(name := match[1] or match[2] or "")):
            raise InputError(
                f"{key}: {without_secrets(path)} names the environment variable {name}, which is not set. "
                "Set it, or write the path out."
            )
        return found

    if not (first := _VARIABLE.search(path)):
        return path
    if os.path.lexists(path) or next(glob.iglob(path, recursive=True), None):  # noqa: PTH207
        if first[1] or first[2] in os.environ:
            notice(f"{key}: {path} exists under this very name, so {first[0]} is not read as a variable.")
        return path
    return _VARIABLE.sub(value, path)


def with_variables(config: Config) -> Config:
    """Expand the variables in every key that holds a path."""

    def sources(key: str, given: tuple[Source, ...] | None) -> tuple[Source, ...] | None:
        return given and tuple(one.model_copy(update={"path": expanded(key, one.path)}) for one in given)

    before, data = config.flat(), config.data
    values: dict[str, object] = {
        key: expanded(key, before[key]) for key in _PATH_KEYS if isinstance(before[key], str)
    }
    values |= {key: sources(key, before[key]) for key in ("data.train", "data.val", "data.test")}
    values["data.stages"] = tuple(
        stage.model_copy(update={"train": sources("data.stages", stage.train)}) for stage in data.stages
    )
    values["eval.tasks"] = tuple(expanded("eval.tasks", task) for task in config.eval.tasks)
    return config.updated({key: value for key, value in values.items() if value != before[key]})
