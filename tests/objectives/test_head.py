import copy
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from isotron import hardware
from isotron.model.layers import Weighted
from isotron.objectives import DeviceBatch, StepStats
from isotron.objectives.head import summed_cross_entropy
from isotron.objectives.lm import NextToken, TokenLoss
from isotron.roles import Role
from tests.support import decoder, gradients, training_loss


def with_z_loss(logits, targets):
    return {
        "loss": F.cross_entropy(logits, targets, reduction="none"),
        "z_loss": 0.3 * logits.logsumexp(1) ** 2,
    }


@pytest.mark.parametrize(("row_multiple", "spread"), [(1, 1), (64, 1), (1, 8)])
@pytest.mark.parametrize("kind", ["cross-entropy", "z-loss", "a plugin's z-loss"])
def test_the_chunked_head_gives_the_loss_and_gradients_of_the_full_logits(
    kind, row_multiple, spread, monkeypatch
):
    monkeypatch.setitem(
        hardware.BACKENDS, "cpu", replace(hardware.BACKENDS["cpu"], row_multiple=row_multiple)
    )
    torch.manual_seed(0)
    z_weight = 0 if kind == "cross-entropy" else 0.3
    model = decoder("model.hidden_size=16", f"model.z_loss={z_weight}")
    objective = TokenLoss(model.arch, "z", with_z_loss) if "plugin" in kind else NextToken(model.arch)
    # At a spread of 8, some probabilities are too small for fp32.
    hidden, head = (spread * torch.randn(1, 1200, 16)).requires_grad_(), model.head
    head.data.normal_()
    targets = torch.randint(97, (1, 1200))
    targets[0, 500:1030] = -100
    logits = (hidden @ head.T)[0]
    z_loss = 0.01 * z_weight * logits[targets[0] >= 0].logsumexp(1).square().sum()
    cross_entropy = 0.01 * F.cross_entropy(logits, targets[0], reduction="sum")
    stats = StepStats(model.arch, ("loss", "z_loss"), "cpu")
    found = objective.loss(model, hidden, DeviceBatch(targets, targets, None), torch.tensor(0.01), stats)
    torch.testing.assert_close(found, expected := cross_entropy + z_loss)
    torch.testing.assert_close(stats.sums["z_loss"], z_loss)
    assert stats.sums["loss"].item() == pytest.approx(cross_entropy.item(), rel=1e-5)
    torch.testing.assert_close(0.01 * summed_cross_entropy(model, hidden, targets), cross_entropy)
    if z_weight and spread > 1:  # The z-loss's gradient is then some hundred times the cross-entropy's.
        found, expected = found / 100, expected / 100
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, (hidden, head)) for loss in (found, expected)))


def test_no_tensor_grows_with_batch_times_vocabulary():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            result = function(*arguments, **keywords or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, sizes = decoder("model.vocab_size=5000"), []
    for rows in (8, 32):
        with Largest() as largest:
            gradients(model, *torch.randint(5000, (2, rows, 64)), None)
        sizes.append(largest.size)
    assert 512 * 5000 <= sizes[0] == sizes[1] < 513 * 5000


@pytest.mark.parametrize("tied", [True, False])
def test_tuned_rows_get_the_gradients_of_those_rows_of_a_trained_vocabulary(tied):
    whole, ids = decoder(f"model.tie_word_embeddings={tied}"), [90, 3, 41]
    adapted = copy.deepcopy(whole).requires_grad_(False)
    adapted.tuned_ids = tuple(ids)
    adapted._place_tuned_ids(torch.device("cpu"))
    pairs = [(whole.embed_tokens, adapted.embed_tokens), (whole.lm_head, adapted.lm_head)][: 2 - tied]
    for table, frozen in pairs:
        frozen.tuned_rows = Weighted((3, 1), Role.LORA)
        frozen.tuned_rows.weight = torch.nn.Parameter(table.weight.data[ids])
        frozen.weight[ids] = 0
    batch = torch.tensor([*ids, 5, 6])[torch.randint(5, (2, 2, 20))]
    losses = [training_loss(model, *batch, None, 0.01) for model in (whole, adapted)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    for table, frozen in pairs:
        torch.testing.assert_close(frozen.tuned_rows.weight.grad, table.weight.grad[ids])
