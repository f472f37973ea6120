"""The attention kernels that only a GPU uses, against dense masks and against uncached generation."""

import pytest
import torch
from torch.nn import functional as F

import isotron
from isotron.infer.generation import Sampling
from isotron.kernels.flex import within_bounds
from tests.cuda.device import DEVICE, MODELS, NEEDS_THE_DEVICE, ON_GPU
from tests.infer.test_generation import FAMILIES, PROMPTS, continued
from tests.support import branches, decoder, gradients, logits, positions_of, relative_error, settings, train

pytestmark = NEEDS_THE_DEVICE


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
def test_flex_attention_within_documents_windows_and_branches_is_attention_under_a_dense_mask(dtype, limit):
    torch.manual_seed(0)
    columns = torch.arange(400)
    documents = columns - positions_of([5, 300, 95], [128, 128, 144], [400])
    inputs = [torch.randn(3, 400, heads, 32).to(dtype) for heads in (4, 2, 2)]
    grad = torch.randn(3, 400, 4, 32).to(dtype)
    for window in (400, 150, None):
        if window:
            first_keys, gaps = documents.maximum(columns - window + 1), None
            mask = (columns <= columns[:, None]) & (columns >= first_keys[:, None, :, None])
        else:  # Answers share their prompts.
            first_keys, gaps, mask = (torch.cat([x] * 3) for x in branches())
        exact = [x.double().requires_grad_() for x in inputs]
        by_head = [x.transpose(1, 2) for x in exact]
        expected = F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(1, 2)
        ours = [x.to(DEVICE).requires_grad_(ON_GPU) for x in inputs]  # A CPU's Flex has no backward pass.
        found = within_bounds(first_keys.to(DEVICE), gaps if gaps is None else gaps.to(DEVICE))(*ours)
        assert relative_error(found.detach().cpu(), expected.detach()) < limit
        if ON_GPU:
            found.backward(grad.to(DEVICE))
            expected.backward(grad.double())
            for x, reference in zip(ours, exact, strict=True):
                assert relative_error(x.grad.cpu(), reference.grad) < limit


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "starcoder2 sliding_window=50", "recurrent"])
def test_packed_documents_are_learned_as_if_each_stood_alone(family):
    torch.manual_seed(0)
    keys, lengths = settings(f"family={family}"), [70, 1, 200, 29]
    ids, targets = torch.randint(97, (2, 1, 300))
    pairs = zip(ids.split(lengths, 1), targets.split(lengths, 1), strict=True)
    alone = sum(gradients(decoder(*keys), *pair, None) for pair in pairs)
    packed = (x.to(DEVICE) for x in (ids, targets, positions_of(lengths)))
    assert relative_error(gradients(decoder(*keys, device=DEVICE), *packed), alone) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cached_batch_gives_what_each_whole_text_gives_on_the_cpu(family):
    keys, expected = settings(f"{family} initializer_range=0.5"), []
    reference = decoder(*keys)
    for prompt, count in zip(PROMPTS, (20, 20, 5), strict=True):  # The longest leaves the batch early.
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(logits(reference, torch.tensor([ids]))[0, -1].argmax()))
        expected.append(ids[len(prompt) :])
    assert len({token for text in expected for token in text}) > 3
    model = decoder(*keys, device=DEVICE)
    for cache in (True, False):
        assert continued(model, PROMPTS, Sampling(20, temperature=0, cache=cache)) == expected


@pytest.mark.parametrize("model", ["qwen3", "experts"])
def test_a_trained_model_recites_its_text_with_and_without_the_cache_in_bf16(small, model, tmp_path):
    text = "the quick brown fox jumps over a lazy dog. "
    (tmp_path / "loop.txt").write_text(text * 400)
    learning = ["data.train=loop.txt", "data.sequence_length=64", "train.steps=60"]
    train(*small, *MODELS[model], *learning)
    trained = isotron.load_model("run", device=DEVICE, precision="bf16")
    for cache in (True, False):
        found = isotron.generate(trained, [text[:9], text[:19]], tokens=24, temperature=0, cache=cache)
        assert found == [text[9:33], text[19:43]]
