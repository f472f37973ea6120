"""The public API is what `isotron` exports, and docs/api.md says the same."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import isotron
from tests.support import instructions, train, write_jsonl, write_stories

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text("utf-8")
ENTRIES = {
    name: (parameters, text)
    for name, parameters, text in re.findall(r"^### `(\w+)(.*?)`\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S)
}


def signature(function):
    """As the page writes it: without types or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return str(inspect.Signature(bare))


def test_the_page_has_an_entry_for_each_export_and_no_other():
    assert sorted(ENTRIES) == sorted(isotron.__all__) == dir(isotron)


@pytest.mark.parametrize("name", isotron.__all__)
def test_an_entry_has_the_real_signature_and_members(name):
    thing, (parameters, text) = getattr(isotron, name), ENTRIES[name]
    if parameters or inspect.isfunction(thing):
        assert parameters == signature(thing)
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", text, re.M))
    members = dict(re.findall(r"`(\w+)(.*?)`", first_cells))
    for member in filter(members.get, members):
        assert members[member] == signature(getattr(thing, member))
    if dataclasses.is_dataclass(thing) and not any(members.values()):
        assert set(members) == {field.name for field in dataclasses.fields(thing)}


def test_the_examples_run(capsys):
    write_stories("notes/stories.txt")
    write_jsonl("chats.jsonl", instructions())
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.S):
        exec(example, names)
    printed = capsys.readouterr().out
    assert re.findall(r"  # (.*)", PAGE)[-1] in printed
    assert len(set(re.findall(r"^0\.0[14] (\S+)$", printed, re.M))) == 2
    assert [turn["role"] for turn in names["dialogue"].messages] == ["user", "assistant"]


def test_overrides_may_be_a_dictionary_of_python_values():
    values = {
        "run.dir": Path("a: b/é"),
        "data.train": [{"path": "[a]*.txt", "weight": 1}],
        "data.val": False,
        "train.steps": np.int64(7),
        "optimizer.lr": 1e-5,
        "optimizer.betas": (0.8, 0.9),
        "optimizer.clip": None,
        "sample.prompts": 'He said:\n\t"no" 🦊',
        "log.wandb": "null",
    }
    config = isotron.load_config(None, values)
    assert (config.run.dir, config.train.steps, config.data.val) == ("a: b/é", 7, ())
    assert (config.data.train[0].path, config.data.train[0].weight) == ("[a]*.txt", 1)
    assert (config.optimizer.lr, config.optimizer.betas, config.optimizer.clip) == (1e-5, (0.8, 0.9), None)
    assert (config.sample.prompts, config.log.wandb) == ((values["sample.prompts"],), "null")
    assert isotron.load_config(None, "train.steps=7").train.steps == 7


def test_a_path_serves_for_a_config_and_for_a_model(tiny):
    first = train(*tiny, "train.steps=2")
    assert isotron.train("run/config.yaml") == first
    model = isotron.load_model("run")
    assert isotron.generate("run", "The", tokens=5) == isotron.generate(model, "The", tokens=5)
    assert isotron.evaluate("run", {"eval.sequences": 2})["val_tokens"] == 2 * 16


def test_importing_loads_nothing_heavy():
    code = "import sys, isotron; sys.exit(' '.join({'torch', 'numpy', 'pydantic'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)
