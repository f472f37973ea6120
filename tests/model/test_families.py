"""What every family must do, over the table of families. tests/interop compares them with transformers."""

from functools import partial

import pytest
import torch

import isotron
from isotron.config import cost, load_config
from isotron.config.derive import without_data
from isotron.config.families import family_named
from isotron.config.layout import ParallelDims
from isotron.config.resolved import sized
from isotron.infer.generation import Row, Sampling, generate_ids
from isotron.kernels import build, native
from isotron.model import Decoder
from isotron.model.context import KVCache
from isotron.model.layers import Linear
from isotron.model.parameters import parameter_counts
from isotron.model.transforms import apply_transforms
from isotron.parallel.estimate import Estimator, Setup
from tests.interop.stock import in_transformers
from tests.support import (
    BATCH,
    FAMILIES,
    SHAPE,
    architecture,
    assert_same_bits,
    cli,
    decoder,
    family,
    gradients,
    lively,
    logits,
    metrics,
    positions_of,
    relative_error,
    steps_saved,
    train,
)

every_family = pytest.mark.parametrize("case", FAMILIES)
IDS = torch.randint(97, (2, 150), generator=torch.Generator().manual_seed(0))
DOCUMENTS = (1, 2, 9, 58, 80), (64, 86)  # They start within Gated DeltaNet's chunks, and with one.
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@every_family
def test_packed_examples_cannot_see_each_other(case):
    model, positions = lively(decoder(*family(case))), positions_of(*DOCUMENTS)
    packed = logits(model, IDS, positions=positions)
    alone = [
        torch.cat([logits(model, part[None])[0] for part in row.split(sizes)])
        for row, sizes in zip(IDS, DOCUMENTS, strict=True)
    ]
    torch.testing.assert_close(packed, torch.stack(alone), **CLOSE)

    embedded = []
    model.embed_tokens.register_forward_hook(lambda module, inputs, output: embedded.append(output))
    (grad,) = torch.autograd.grad(model(IDS, positions).hidden[0, 12:70, 0].sum(), embedded)
    assert grad[0, 12:70].any(1).all() and not (grad[0, :12].any() or grad[0, 70:].any() or grad[1].any())


@every_family
def test_a_cache_changes_nothing_in_a_batch_of_uneven_prompts(case):
    model = lively(decoder(*family(case))).eval()
    if case != "phi3":  # Its angles follow the text's length, so only `generate_ids` can fill its cache.
        cache = KVCache(150)
        pieces = [logits(model, part, cache=cache) for part in IDS.split([70, 1, 1, 77, 1], 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), logits(model, IDS), **CLOSE)

    def texts(prompts, cache):
        rows = [Row(prompt, len(prompt)) for prompt in prompts]
        for row, _ in generate_ids(model, rows, Sampling(tokens=12, temperature=0.3, cache=cache), 512, 97):
            row.done = len(row.ids) == 9  # The shortest leaves the batch early.
        return [row.ids for row in rows]

    prompts = [IDS[0, :1].tolist(), IDS[1, :10].tolist(), IDS[0, :20].tolist()]
    expected = [texts([prompt], cache=False)[0] for prompt in prompts]
    assert texts(prompts, cache=True) == expected


@pytest.mark.skipif(not build.suits_this_cpu(), reason="the kernels need x86 Linux with AVX2")
@every_family
def test_the_cpu_kernels_give_the_plain_gradients(case):
    model, batch = lively(decoder(*family(case))), (IDS, IDS.roll(1), positions_of(*DOCUMENTS))
    expected = gradients(model, *batch)
    with native.using(kernels=True):
        assert 0 < relative_error(gradients(model, *batch), expected) < 2e-5


@every_family
def test_each_block_is_one_graph_also_under_activation_checkpointing(case):
    model, batch = lively(decoder(*family(case))), (IDS, IDS.roll(1), positions_of(*DOCUMENTS))
    expected = gradients(model, *batch)
    torch.compiler.reset()
    apply_transforms(model, "selective", partial(torch.compile, backend="eager"))
    assert relative_error(gradients(model, *batch), expected) < 2e-5


@every_family
def test_the_cost_model_lists_each_projection_and_the_plan_counts_every_weight(case):
    config = sized(without_data(load_config(None, [*SHAPE, *BATCH, "model.vocab_size=4000", *family(case)])))
    arch, estimator = config.model, Estimator(config, "cpu", "fp32")
    memory = estimator.memory(Setup(ParallelDims(), 1, "none"))
    assert memory["weights"] == pytest.approx(4 * parameter_counts(estimator.model).total(), rel=0.01)
    for key, layer in Decoder(arch).layers.items():
        found = [
            (path.rpartition(".")[2], *module.weight.shape)
            for path, module in layer.named_modules()
            if isinstance(module, Linear) and module.role in cost.BLOCK_MATRICES
        ]
        listed = [
            (one.name, one.outputs, one.inputs)
            for one in cost.adaptable(arch, int(key))
            for _ in range(one.copies)
        ]
        assert sorted(listed) == sorted(found)


@pytest.mark.parametrize("case", [case for case in FAMILIES if case != "recurrent"])
def test_a_family_trains_from_scratch_and_is_tuned_in_full_with_lora_and_with_qlora(case, tiny, stories):
    def assert_learns_and_exports(run):
        losses = [line["val_loss"] for line in metrics(run, "eval")]
        assert losses[-1] < losses[0]
        exported, ours = (
            isotron.export(run, f"{run}-export"),
            isotron.load_model(run, device="cpu", precision="fp32"),
        )
        assert exported.architecture in [
            form.model_type for form in family_named(case.split()[0]).hugging_face
        ]
        ids = IDS[:, :16]
        torch.testing.assert_close(in_transformers(exported.path)(ids).logits, ours.logits(ids), **CLOSE)
        return ours

    quick = ["train.steps=4", "eval.every=2", "eval.sequences=8", "sample.every=0", "schedule.warmup_steps=0"]
    train(*tiny, *family(case), *quick)
    assert_learns_and_exports("run")
    (completion,) = isotron.load_model("run", device="cpu", precision="bf16").complete(
        ["a"], tokens=3, ignore_eos=True
    )
    assert completion.text
    tuning = [*BATCH, *quick, "tokenizer.name=auto", f"data.train={stories}", "model.init_from=run-export"]
    for name, keys in {
        "full": [],
        "qlora": ["lora.rank=2", "lora.quantize=nf4"],
        "lora": ["lora.rank=2"],
    }.items():
        train(*tuning, *keys, f"run.dir={name}", "system.device=cpu", "optimizer.lr_scale=5")
        tuned = assert_learns_and_exports(name)
    assert any(name.startswith("PEFT") for name in isotron.export("lora", "peft", format="peft").differences)
    adapted = isotron.load_model("peft", device="cpu", precision="fp32")
    torch.testing.assert_close(adapted.logits(IDS[:, :16]), tuned.logits(IDS[:, :16]), **CLOSE)


@pytest.mark.parametrize("case", ["gemma4", "qwen3_next", "gpt_oss", "deepseek_v3"])
def test_a_family_with_buffers_or_parts_of_its_own_resumes_bit_for_bit(case, tiny, stop_at):
    given = [*tiny, *family(case), "train.steps=4", "data.mask_documents=true", "sample.every=0"]
    train(*given, "run.dir=whole")
    stop_at(2)
    cli("train", *given)
    assert steps_saved("run") == [2]
    train(*given)
    assert_same_bits("run", "whole")


def test_an_activation_that_clamped_experts_would_ignore_is_refused():
    with pytest.raises(isotron.InputError, match="would ignore relu"):
        architecture("model.family=gpt_oss", "model.hidden_act=relu")
    assert architecture("model.family=gpt_oss", "model.hidden_act=relu", "model.swiglu_limit=0").num_experts
