import pytest
import torch

from isotron.config.resolved import optimizer_settings
from isotron.config.schema import OptimizerConfig
from isotron.model import Decoder, parameter_roles
from isotron.model.parameters import lr_multipliers
from isotron.optim import OptimizerParams, build_optimizer
from tests.support import architecture, decoder, settings, training_loss


def test_scales_and_rates_follow_the_fused_matrices():
    keys = settings("family=llama mup=true hidden_size=1024 num_attention_heads=16 intermediate_size=4096")
    rates = lr_multipliers(Decoder(architecture(*keys, "model.vocab_size=49152")))
    model = decoder(*keys, "model.num_hidden_layers=1", "model.vocab_size=2048")
    for name, std, rate in [
        ("layers.0.self_attn.k_proj", 1 / 32, 3),
        ("layers.0.self_attn.o_proj", 1 / 32, 1),
        ("layers.0.mlp.gate_proj", 1 / 32, 8),
        ("layers.0.mlp.down_proj", 1 / 128, 0.25),
        ("lm_head", 1 / 32, 48),
        ("embed_tokens", 1, 1),
    ]:
        assert model.get_submodule(name).weight.std().item() == pytest.approx(std, rel=0.01), name
        assert rates.get(f"{name}.weight", 1) == rate, name


def sizes(width, mup, rule):
    """The root mean square of each block's output at the start, and of its change over three steps."""
    model = decoder(
        *settings(f"family=llama mup={mup} hidden_size={width} num_attention_heads={width // 16}")
    )
    config = OptimizerConfig(
        name=rule, lr=0.3 if rule == "sgd" else 0.003, muon_lr=0.02, clip=0, weight_decay=0
    )
    parameters, roles = dict(model.named_parameters()), parameter_roles(model)
    trained = OptimizerParams(parameters, roles, model.device, lr_multipliers=lr_multipliers(model))
    optimizer = build_optimizer(trained, optimizer_settings(config))
    batch, outputs = torch.randint(97, (2, 4, 16), generator=torch.Generator().manual_seed(0)), []
    for block in model.layers.values():
        block.register_forward_hook(lambda _, __, result: outputs.append(result[0].detach()))
    for _ in range(4):
        training_loss(model, *batch, None, 1 / 64).backward()
        optimizer.step(1.0)
    first, last = torch.stack(outputs[:2]), torch.stack(outputs[-2:])
    return torch.stack([x.square().mean((1, 2, 3)).sqrt() for x in (first, last - first)])


@pytest.mark.parametrize("rule", ["sgd", "muon"])
def test_activations_and_their_changes_hold_steady_over_eight_times_the_width(rule):
    with_mup, without = (sizes(512, mup, rule) / sizes(64, mup, rule) for mup in (True, False))
    assert 1 / 1.5 < with_mup.min() <= with_mup.max() < 1.5
    assert without.max() > 3
