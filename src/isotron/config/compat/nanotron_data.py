"""Translates nanotron's `data_stages` into our sources and stages."""

from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from isotron.config.compat.reader import REQUIRED, Keys
from isotron.config.fields import AsNumber, Count, NonNegative, Share, Text, Texts, Whole, as_list
from isotron.errors import notice

_Sources = list[dict[str, Any]]


@dataclass
class Data:
    """The `data` keys that the stages give, and the facts about the data that other sections need."""

    keys: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    vocab_size: int | None = None
    has_examples: bool = False
    only_tokens: bool = True
    sources: int = 1


def read_stages(root: Keys, length: int | None, equal_weights: bool) -> Data:
    """Read `data_stages`. A blend without weights is uniform with `equal_weights`, or else follows sizes."""
    data, stages, seeds = Data(), [], []
    for index, values in enumerate(root("data_stages", list, [])):
        stage = root.part(values, f"data_stages[{index}]")
        name = stage("name", Text, REQUIRED)
        start = stage("start_training_step", Count, REQUIRED)
        if stage("sequence_length", Count, length) != length:
            stage.refuse("sequence_length", "it must equal tokens.sequence_length")
        (inner := stage.section("data", required=True)).ignore("num_loading_workers")
        seeds.append((start, inner("seed", Whole, 42)))
        stages.append({"name": name, "start_step": start, "train": _sources(inner, data, equal_weights)})
    if not stages:
        return data
    stages.sort(key=lambda stage: stage["start_step"])
    for ours, theirs in (("name", "name"), ("start_step", "start_training_step")):
        if len({stage[ours] for stage in stages}) < len(stages):
            root.refuse("data_stages", f"two stages have the same {theirs}")
    if stages[0]["start_step"] != 1:
        root.refuse("data_stages", "one stage must have start_training_step 1")
    if len({seed for _, seed in seeds}) > 1:
        notice(
            "data_stages: a source keeps its order from stage to stage, so the first stage's seed serves all."
        )
    data.sources = len({str(source | {"weight": None}) for stage in stages for source in stage["train"]})
    data.keys = {"train": stages[0]["train"], "stages": stages[1:], "seed": min(seeds)[1]}
    if data.has_examples:
        data.keys["packing"] = "none"
    return data


def _sources(stage: Keys, data: Data, equal_weights: bool) -> _Sources:
    dataset = stage.section("dataset")
    if "dataset" not in stage:
        return [{"path": "random"}]
    if ("dataset_folder" in dataset) == ("hf_dataset_or_datasets" in dataset):
        stage.refuse("dataset", "it needs either dataset_folder or hf_dataset_or_datasets")
    return _folders(dataset, data, equal_weights) if "dataset_folder" in dataset else _hub_sets(dataset, data)


def _hub_sets(dataset: Keys, data: Data) -> _Sources:
    dataset.ignore("dataset_processing_num_proc_per_process", "dataset_overwrite_cache")
    is_map = isinstance(dataset.values["hf_dataset_or_datasets"], dict)
    given = dataset("hf_dataset_or_datasets", dict[str, Share] if is_map else Texts)
    options = {"subset": dataset("hf_dataset_config_name", Text)}
    data.only_tokens = False
    if {"sft_dataloader", "debug_max_samples"} & dataset.values.keys():
        dataset.ignore("sft_dataloader")
        options |= {"shape": "completion", "first": dataset("debug_max_samples", Count)}
        data.has_examples = True
    else:
        options["text_key"] = dataset("text_column_name", Text, "text")
    splits = dataset("hf_dataset_splits", Texts, ("train",))
    return [
        {"path": name, **options, **({"split": split} if split != "train" else {})}
        | ({"first": given[name]} if is_map and given[name] < 1 else {})
        for name in given
        for split in splits
    ]


def _folders(dataset: Keys, data: Data, equal_weights: bool) -> _Sources:
    dataset.ignore(
        "return_positions",
        "shuffle_files",
        "skip_in_stream",
        "pad_samples_to_global_batch_size",
        "use_old_brrr_dataloader",
    )
    is_map = isinstance(dataset.values["dataset_folder"], dict)
    folders = dataset("dataset_folder", dict[str, NonNegative] if is_map else Texts)

    def each(key: str, kind: Any) -> list[Any]:
        values = dataset(key, Annotated[list[kind], BeforeValidator(as_list)], [None] * len(folders))
        if len(values) != len(folders):
            dataset.refuse(key, f"it has {len(values)} items, and dataset_folder has {len(folders)}")
        return values

    weights = each("dataset_weights", NonNegative)
    if is_map and "dataset_weights" in dataset:
        dataset.refuse("dataset_weights", "dataset_folder gives the weights already")
    weights = list(folders.values()) if is_map else weights
    if all(weight == 0 for weight in weights):
        dataset.refuse("dataset_folder", "it needs a folder with a weight above 0")
    if len(folders) > 1 and weights[0] is None:
        how = (
            "are equal, as in nanotron of 2025"
            if equal_weights
            else "follow their sizes, as in nanotron of 2024"
        )
        notice(f"{dataset.path}dataset_weights is null, so the folders' weights {how}.")
        weights = [1 if equal_weights else None] * len(folders)
    width = dataset("token_size_in_bytes", Annotated[Literal[2, 4], AsNumber])
    paths = [
        read_path or folder
        for read_path, folder in zip(each("dataset_read_path", Text), folders, strict=True)
    ]
    for name in filter(None, [dataset("tokenizer_name", Text), *map(_recorded_tokenizer, paths)]):
        check_tokenizers(data.tokenizer, name, f"{dataset.path}dataset_folder")
        data.tokenizer = data.tokenizer or name
    data.vocab_size = dataset("vocab_size", Count, data.vocab_size)
    return [
        {"path": path, "weight": weight, "first": most, "token_bytes": width}
        for path, weight, most in zip(paths, weights, each("dataset_max_tokens", Count), strict=True)
        if weight != 0
    ]


def check_tokenizers(first: str | None, second: str | None, key: str) -> None:
    """Warn if two tokenizer names differ. It is not an error, since one tokenizer can have many names."""
    if first and second and PurePath(first).name.lower() != PurePath(second).name.lower():
        notice(f"{key}: the tokenizers {first} and {second} are both named. They must give the same ids.")


def _recorded_tokenizer(folder: str) -> str | None:
    try:
        first = min(Path(folder).glob("*.ds.metadata"), default=None)
        name = first.read_text("utf-8").partition("\n")[0].partition("|")[0] if first else ""
    except (OSError, ValueError):
        return None
    return name if name and name != "Unknown Tokenizer" else None
