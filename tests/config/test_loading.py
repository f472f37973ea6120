import re
from pathlib import Path

import pytest

from isotron import InputError
from isotron.config import Config, load_config, to_yaml
from isotron.config.derive import with_length, with_sizes, without_data
from isotron.config.loading import RECIPES, with_run_dir
from isotron.config.sources import Source
from isotron.config.unused import unused_settings
from tests.support import shared


def from_text(text, *overrides, encoding="utf-8"):
    Path("job.yaml").write_bytes(text.encode(encoding))
    return load_config("job.yaml", overrides)


@pytest.mark.parametrize("in_file", [True, False])
def test_values_are_converted_by_their_keys_type(in_file):
    values = {"optimizer.lr": "3e-4", "train.steps": "1e4", "eval.every": "10_000", "run.dir": "no"}
    values |= {"data.train": "007", "system.compile": "false", "optimizer.clip": "null"}
    text = "\n".join(
        "{}: {{{}: {}}}".format(*key.split("."), value) for key, value in list(values.items())[:-1]
    )
    overrides = [f"{key}={value}" for key, value in values.items()]
    config = from_text(text, overrides[-1]) if in_file else load_config(None, overrides)
    assert (config.optimizer.lr, config.train.steps, config.eval.every) == (3e-4, 10_000, 10_000)
    assert (config.run.dir, config.data.train[0].path) == ("no", "007")
    assert config.system.compile is False
    assert config.optimizer.clip is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "train.step is not a key. Did you mean train.steps?"),
        ("trian.steps=5", "Did you mean train.steps?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("data.stream=true", "It belongs to a source"),
        ("data.train={path: a, wieght: 1}", "Did you mean weight?"),
        ("train.steps=1.5", "train.steps: found 1.5, but it must be a whole number"),
        ("train.steps=0", "train.steps: found 0"),
        ("train.steps=true", "train.steps"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("optimizer.name=adam", "Did you mean adamw?"),
        ("model.dropout=1", "model.dropout"),
        ("model.preset=qwen3-06b", "Did you mean qwen3-0.6b?"),
        ("model.head_dim=15", "even head size"),
        ("system.zero=4", "system.zero: found 4, but it must be 0, 1, 2 or 3"),
        ("data.train=[{path: a, weight: 1}, b]", "a weight to every source"),
        ("data.stages=[{start_step: 5, train: a}]", "nothing is trained on before step 5"),
        ("checkpoint.allow_changes=optimiser.lr", "Did you mean optimizer.lr?"),
    ],
)
def test_a_bad_override_is_refused_by_name(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 1\n  steps: 2", "job.yaml, line 3: train.steps is repeated"),
        ("train: {steps: 1}\ntrain: {batch_size: 2}", "line 2: train is repeated"),
        ("train: {steps: 1, epochs: 2}", "train.steps and train.epochs each set"),
        ("train:\n\tsteps: 1", "line 2: not valid YAML"),
        ("modle: {}", "Did you mean model?"),
        ("just words", "is not a config"),
        ("model: {hidden_size: 100, num_attention_heads: 3}", "does not divide"),
        ("model: {preset: gpt2}\ndata: {sequence_length: 2048}", "more than model.max_position_embeddings"),
        ("run: !!python/object/apply:os.mkdir [made]", "run: found"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        from_text(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_notepad_loads(encoding):
    assert from_text("run:\r\n  dir: café\r\n", encoding=encoding).run.dir == "café"


def test_a_length_override_replaces_the_files_in_any_unit():
    config = without_data(
        from_text("train: {steps: 5, batch_size: 2}", "train.tokens=1000", "data.sequence_length=8")
    )
    assert config.train.steps == 63


@pytest.mark.parametrize("recipe", [path.stem for path in RECIPES.glob("*.yaml")])
def test_a_printed_recipe_loads_as_itself(recipe):
    config = without_data(load_config(recipe, ["sample.prompts=['null', \"a\\n\\e\", 'no']"]))
    assert from_text(to_yaml(config)) == config


def test_the_run_folder_expands_the_date_and_the_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    folder = with_run_dir(load_config(None, ["run.dir=r/%date-%jobid"])).run.dir
    assert re.fullmatch(r"r/20\d\d-\d\d-\d\d_[\d-]{8}-77", folder)


def test_a_hugging_face_config_gives_the_presets_shape():
    for name, preset in {"Qwen3-0.6B": "qwen3-0.6b", "SmolLM2-135M.v5": "smollm2-135m"}.items():
        sources = shared(f"hf_configs/{name}.config.json"), preset
        found, expected = (
            without_data(load_config(None, [f"model.preset={s}"])).model.model_dump() for s in sources
        )
        assert {key for key in found if found[key] != expected[key]} <= {"preset", "initializer_range"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["rope_scaling={type: odd}"], "rope_scaling.rope_type: found 'odd'"),
        (["rope_scaling={rope_type: yarn}"], "needs a factor"),
        (["rope_scaling={rope_type: linear, factor: 2, beta_fast: 8}"], "has no beta_fast"),
        (["rope_scaling={rope_type: linear, facter: 2}"], "Did you mean factor"),
        (["rope_scaling.factor=2"], "model.rope_scaling={factor: VALUE"),
        (["num_experts=2", "num_experts_per_tok=3"], "3 is more than model.num_experts"),
        (["num_hidden_layers=2", "mlp_only_layers=[2]"], "there is no layer 2"),
        (["family=recurrent", "num_hidden_layers=2"], "prelude_layers"),
        (["family=recurrent", "qk_rope_head_dim=7"], "even"),
        (["family=recurrent", "act_threshold=1.5"], "model.act_threshold"),
        (["family=gpt2", "attn_type=mla"], "needs rotary positions"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(keys, words):
    with pytest.raises(InputError, match=re.escape(words)):
        load_config(None, [f"model.{key}" for key in keys])


def test_keys_of_parts_that_a_model_lacks_are_named_unless_a_preset_gave_them():
    assert unused_settings(load_config(None, ["model.preset=recurrent-1b"])) == []
    assert unused_settings(load_config(None, ["model.preset=recurrent-1b", "model.attn_type=gqa"])) == []
    assert unused_settings(load_config(None, ["model.num_experts_per_tok=2", "model.ponder_cost=1"])) == [
        "model.ponder_cost has no effect, since the family is not recurrent.",
        "model.num_experts_per_tok has no effect, since there are no experts.",
    ]


def test_more_data_gets_a_larger_model_and_batch_and_fewer_repeats():
    def derived(tokens):
        config = with_sizes(Config(), tokens)
        config = with_length(config, tokens, tokens // config.data.sequence_length)
        step_tokens = config.train.batch_size * config.data.sequence_length
        return config.model.hidden_size, step_tokens, config.train.steps * step_tokens / tokens

    small, large = derived(500_000), derived(2_000_000_000)
    assert small[0] < large[0]
    assert small[1] < large[1]
    assert (small[2], large[2]) == pytest.approx((4, 1), rel=0.01)


def test_a_setting_without_effect_is_named():
    assert unused_settings(Config()) == []
    config = load_config(None, ["optimizer.name=adamw", "optimizer.muon_lr=0.1"])
    assert unused_settings(config) == ["optimizer.muon_lr has no effect, since the optimizer is adamw."]


def test_the_manual_gives_every_key_its_meaning():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text().replace("\\|", "|")
    sections = {f"{name}.": field.annotation for name, field in Config.model_fields.items()} | {"": Source}
    for prefix, section in sections.items():
        for key, field in section.model_fields.items():
            meaning = re.escape(" ".join((field.description or "").split()))
            assert re.search(rf"\| `{prefix}{key}` \|.*{meaning} \|", page), key


def test_variables_in_paths_are_expanded_or_refused_unless_the_path_exists_as_written(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/big")
    monkeypatch.delenv("ABSENT", raising=False)
    Path("job.yaml").write_text(
        "run: {dir: '${SCRATCH}/a'}\ncheckpoint: {remote: 's3://b$SCRATCH'}\nmodel: {init_from: $SCRATCH/m}\n"
        "data: {train: $SCRATCH/*.txt, val: 'https://a.test/b?$format=json',"
        " stages: [{start_step: 5, train: $SCRATCH}]}"
    )
    config = load_config("job.yaml")
    assert (config.run.dir, config.checkpoint.remote, config.model.init_from) == (
        "/big/a",
        "s3://b/big",
        "/big/m",
    )
    paths = [sources[0].path for sources in (config.data.train, config.data.val, config.data.stages[0].train)]
    assert paths == ["/big/*.txt", "https://a.test/b?$format=json", "/big"]
    for key in ("run.dir", "data.train", "log.tensorboard", "eval.tasks", "tokenizer.chat_template"):
        with pytest.raises(InputError, match=rf"{key}: .* the environment variable ABSENT, which is not set"):
            load_config(None, [key + "=${ABSENT}/a"])
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("config.json").write_text('{"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2}')
    for preset in ("$HOME/config.json", "~/config.json"):
        assert load_config(None, [f"model.preset={preset}"]).model.hidden_size == 32
    Path("${SCRATCH}/a").mkdir(parents=True)
    assert load_config("job.yaml").run.dir == "${SCRATCH}/a"
