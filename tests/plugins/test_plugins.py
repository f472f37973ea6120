"""Parts from a user's own file train, resume, verify and export, or are refused with the reason."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import isotron
from isotron import plugins
from isotron.tools.verify import compare_runs
from tests.parallel.ranks import train_all
from tests.plugins import parts
from tests.support import (
    all_ids,
    assert_same_bits,
    byte_ids,
    cli,
    documents,
    history,
    metrics,
    relative_error,
    settings,
    train,
    weights,
    write_jsonl,
    write_stories,
)
from tests.test_docs import follow

AWKWARD = [
    *settings("mlp_type=awkward norm_type=stock"),
    "optimizer.name=scattered",
    "objective.name=smoothed",
]


@pytest.fixture(autouse=True)
def _own_registry(own_registry, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("ideas.py").write_text(parts.IDEAS)
    yield
    for name in ("ideas", "broken", "mine"):
        sys.modules.pop(name, None)


def in_a_process(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_the_names_that_a_config_takes_without_torch_are_those_that_are_registered():
    for kind, names in plugins.BUILT_IN.items():
        own = {name for name, entry in plugins._registry[kind].items() if entry.module.startswith("isotron.")}
        assert own == set(names)


def test_the_manuals_commands_run_and_its_family_is_the_one_in_transformers():
    write_stories("notes/stories.txt")
    assert {"train", "generate", "export", "peek"} <= set(follow(parts.PAGE))
    assert metrics("runs/ideas")[-1]["z_loss"] > 0
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained("my-arcee"), torch.randint(250, (2, 9))
    assert type(theirs).__name__ == "ArceeForCausalLM"
    for ours in ("runs/arcee", "my-arcee"):
        torch.testing.assert_close(
            isotron.load_model(ours).logits(ids), theirs(ids).logits, rtol=1e-4, atol=1e-4
        )
    refused = cli("export", "runs/ideas", "out")
    assert refused.code == 2 and "model.attn_type=gated" in refused.err and not Path("out").exists()


def test_plugins_that_restate_our_parts_give_our_run(tiny):
    isotron.load_plugin("ideas.py")
    train(*tiny, "optimizer.name=adamw", "model.z_loss=1e-4", "run.dir=ours")
    train(*tiny, "optimizer.name=torch_adamw", "objective.name=z_loss", "model.attn_type=plain_subclass")
    assert [check for check in compare_runs(Path("run"), Path("ours")) if not check.holds] == []
    assert metrics("run")[-1]["z_loss"] == pytest.approx(metrics("ours")[-1]["z_loss"], rel=1e-4)


@pytest.mark.parametrize(
    "more", ["system.precision=bf16", *(f"optimizer.name={name}" for name in ("factored", "muon", "wrapper"))]
)
def test_a_stopped_run_resumes_to_the_same_bits(tiny, more, stop_at, poison, caplog):
    run = [*tiny, *AWKWARD, more, "checkpoint.every=1", "checkpoint.initial=true"]
    poison([2])
    train(*run, "run.dir=unbroken")
    poison([2]), stop_at(1, 4)
    assert [train(*run).finished for _ in range(3)] == [False, False, True]
    assert history("run") == history("unbroken") and metrics("run", "skipped")
    assert_same_bits("run", "unbroken")
    assert "does not depend on layers.0.mlp.unused" in caplog.text
    start, end = weights("run", step=0), weights("run")
    assert start["layers.1.mlp.scale"] == 1.5 != end["layers.1.mlp.scale"]
    assert not torch.equal(start["layers.0.mlp.up.weight"], start["layers.1.mlp.up.weight"])
    assert torch.equal(start["layers.0.mlp.fixed"], end["layers.0.mlp.fixed"])
    assert isotron.load_model("run").module.layers["0"].mlp.ramp.tolist() == [1, 1.25, 1.5, 1.75, 2]


def test_each_layout_gives_one_processs_run_or_is_refused(tiny, stop_at):
    tiny = [*tiny, "train.batch_size=5", "sample.every=10", "sample.tokens=2", "system.micro_batch_size=1"]
    models = {
        "awkward": [*tiny, *AWKWARD],
        "splittable": [*tiny, *AWKWARD[1:], "model.hidden_act=soft", "model.tie_word_embeddings=false"],
        "factored": [*tiny, "optimizer.name=factored", "model.norm_type=bare"],
        "large_only": [*tiny, "optimizer.name=large_only"],
        "normalised": [*tiny, "optimizer.name=normalised"],
    }
    layouts = {
        ("awkward", "dp=2 zero=3"): None,
        ("awkward", "pp=2"): None,
        ("awkward", "tp=2"): "cannot split model.mlp_type=awkward",
        ("splittable", "tp=2 sequence_parallel=true"): None,
        ("factored", "dp=2"): None,
        ("factored", "pp=2 pipeline_cuts=[2]"): None,
        ("factored", "dp=2 zero=1"): "system.zero: this layout shards each tensor",
        ("large_only", "dp=2 zero=1"): "system.zero: this layout shards each tensor",
        ("normalised", "pp=2"): "system.pp: each stage",
    }
    folders = {case: f"run-{index}" for index, case in enumerate(layouts)}
    runs = {
        folder: ([*models[model], *(f"system.{key}" for key in layout.split()), f"run.dir={folder}"], None)
        for (model, layout), folder in folders.items()
    }
    stop_at(3)  # The first layout takes over the optimizer state of one process.
    assert not train(*models["awkward"], "run.dir=run-0").finished
    errors = train_all(2, runs)
    for (model, layout), refusal in layouts.items():
        error, folder = errors[folders[model, layout]], Path(folders[model, layout])
        if refusal:
            assert refusal in error and not folder.exists()
            continue
        assert error is None
        train(*models[model], f"run.dir={model}")
        assert all(check.holds for check in compare_runs(folder, Path(model))), (model, layout)
        assert weights(folder, "optimizer").keys() == weights(model, "optimizer").keys()


def test_verify_loads_the_plugin_in_every_process_that_it_starts(tiny):
    chosen = ["model.attn_type=gated", "model.norm_type=dynamic_tanh", "objective.name=z_loss", "system.dp=2"]
    ended = cli("verify", "--plugin", "ideas.py", *tiny, *chosen, "optimizer.name=adafactor")
    assert ended.code == 0, ended.out + ended.err


def test_a_missing_part_is_named_and_only_the_commands_that_need_it_fail(tiny):
    isotron.load_plugin("ideas.py")
    train(*tiny, "train.steps=1", "model.attn_type=gated")
    train(*tiny, "train.steps=1", "optimizer.name=lion", "objective.name=z_loss", "run.dir=stock")
    for kind, name in (("attention", "gated"), ("optimizer", "lion"), ("objective", "z_loss")):
        del plugins._registry[kind][name]
    for command in (
        ("train", "run/config.yaml"),
        ("generate", "run"),
        ("eval", "run"),
        ("export", "run", "out"),
    ):
        ended = cli(*command)
        assert ended.code == 2 and "model.attn_type: no attention named gated" in ended.err
    assert "lion" in cli("train", "stock/config.yaml", "objective.name=lm").err
    assert cli("export", "stock", "out").code == cli("eval", "stock").code == cli("report", "run").code == 0


@pytest.mark.parametrize(
    ("body", "key", "code", "said"),
    [
        ("x = 1\nraise KeyError('early')", "run.seed=1", 2, 'broken.py", line 3'),
        ("def (", "run.seed=1", 2, 'broken.py", line 2'),
        ("register('activation', 'a')(lambda x: x.nothing)", "model.hidden_act=a", 1, 'broken.py", line 2'),
        ("register('callback', 'a')(lambda *_: open('absent'))", "log.callbacks=a", 1, 'broken.py", line 2'),
        ("register('activation', 'silu')", "run.seed=1", 2, "isotron has its own activation"),
        ("register('layer', 'a')", "run.seed=1", 2, "The kinds are activation"),
        ("register('objective', 'a')(lambda x, y: x.sum())", "objective.name=a", 2, 'reduction="none"'),
        ("register('optimizer', 'a')(lambda groups: 1)", "optimizer.name=a", 2, "torch.optim.Optimizer"),
        ("register('mlp', 'a')(lambda arch, layer: 1)", "model.mlp_type=a", 2, "torch.nn.Module"),
        ("register('norm', 'a')(lambda size: 1)", "model.norm_type=a", 1, "broken.py, line 2, failed in a"),
        (
            "import torch; register('activation', 'a')(torch.nn.PReLU())",
            "run.seed=1",
            2,
            "without parameters",
        ),
        ("", "model.attn_type=forgetful", 2, "sample.every=0"),
        ("", "model.attn_type=peeking", 2, "is not causal"),
        ("", "model.attn_type=unbounded data.mask_documents=true", 2, "see each other"),
        ("", "model.norm_type=batch", 2, "mixes the rows"),
        ("", "optimizer.name=secretive", 2, "a checkpoint would lose"),
    ],
)
def test_a_faulty_plugin_gets_an_error_that_shows_the_fault(tiny, body, key, code, said):
    Path("broken.py").write_text(f"from isotron import register\n{body}\n")
    ended = cli("train", *tiny, *key.split(), "sample.every=1", "--plugin", "broken.py")
    assert ended.code == code and said in ended.err and "src/isotron" not in ended.err
    assert "callback" in key or not Path("run").exists()


def test_an_installed_package_needs_no_flag_and_a_programs_own_part_cannot_reach_other_processes(tiny):
    package = Path("ideas-1.dist-info")
    package.mkdir()
    (package / "METADATA").write_text("Name: ideas\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[isotron.plugins]\nideas = ideas\n")
    program = f"""import isotron
isotron.load_config(None, ["optimizer.name=lion"])
isotron.register("activation", "own")(abs)
isotron.train(isotron.load_config(None, {[*tiny, "model.hidden_act=own", "system.dp=2"]}))"""
    assert "The activation own is registered by your program itself" in in_a_process("-c", program).stderr


@pytest.mark.parametrize("stream", [False, True])
def test_a_transform_gives_the_tokens_of_a_file_that_holds_its_results(stream, caplog):
    texts = documents()
    write_jsonl("a.jsonl", [{"id": 1}] * 150 + [{"body": text, "twice": len(text) % 2} for text in texts])
    source = {"path": "a.jsonl", "transform": "mine", "stream": stream}
    for method in ("upper", "lower"):  # An edit is not served from the cache.
        Path("mine.py").write_text(f"""import isotron
@isotron.register("transform", "mine")
def mine(record):
    return [{{"text": record["body"].{method}()}}] * (1 + record["twice"]) if "body" in record else None
#{method * len(method) * (method == "lower")}""")
        sys.modules.pop("mine", None), plugins._loaded.clear()
        isotron.load_plugin("mine.py")
        expected = [getattr(text, method)() for text in texts for _ in range(1 + len(text) % 2)]
        if stream:
            shown = cli(
                "peek", f"data.train={json.dumps(source)}", "train.steps=9", "tokenizer.name=bytes"
            ).out
            assert getattr("Story", method)() in shown and "Story" not in shown
        else:
            assert all_ids(source) == byte_ids(expected)
            assert "records left out by the transform: 150" in caplog.text


def test_a_transform_reads_plain_text_and_tables_and_its_failure_names_the_record():
    isotron.register("transform", "joined")(lambda record: "|".join(record.values()))
    write_stories("a.txt", ["one two", "three"])
    Path("a.csv").write_text("question,reply\nwho is it,me\nwhy so,so\n")
    assert all_ids({"path": "a.txt", "transform": "joined"}) == byte_ids(["one two", "three"])
    assert all_ids({"path": "a.csv", "transform": "joined"}) == byte_ids(["who is it|me", "why so|so"])
    with pytest.raises(isotron.IsotronError, match=r"(?s)a.jsonl, line 2: .*test_plugins.py\", line"):
        all_ids({"path": str(write_jsonl("a.jsonl", [{"a": "x"}, {"a": 1}])), "transform": "joined"})


def test_a_callback_gets_the_lines_of_the_metrics_file(tiny):
    lines = []
    isotron.register("callback", "kept")(lambda line, config: lines.append((line, config.run.dir)))
    train(*tiny, "log.callbacks=kept")
    written = Path("run/metrics.jsonl").read_text().splitlines()
    assert lines == [(json.loads(line), "run") for line in written]


def test_the_loaded_module_runs_hooks_and_generation_follows_its_edits(tiny):
    train(*tiny, "model.hidden_size=256")
    model, seen = isotron.load_model("run"), []
    before = isotron.generate(model, "The", tokens=3, temperature=0)
    assert model.logits("The").argmax(1)[-1] == model.encode("The" + before)[len(model.encode("The"))]
    logits = model.logits("The")
    model.module.layers["0"].self_attn.k_proj.register_forward_hook(
        lambda *call: seen.append(call[2].shape[1])
    )
    model.module.norm.weight.data.neg_()
    assert relative_error(model.logits("The"), -logits) < 1e-6
    assert isotron.generate(model, "The", tokens=3, temperature=0) != before
    assert seen[-2:] == [1, 1]
    model.module.layers["1"].self_attn.q_norm.register_forward_hook(lambda *_: seen.append("norm"))
    model.logits(
        torch.zeros(64, 16, dtype=torch.int64)
    )  # At this size, the projections are otherwise joined.
    assert seen[-2:] == [16, "norm"]
