import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from isotron.config import Architecture, load_config
from isotron.config.cost import flops_per_token
from isotron.config.derive import without_data
from isotron.kernels import grouped
from isotron.model import Decoder
from isotron.model.context import KVCache
from isotron.model.parameters import parameter_counts
from isotron.model.recurrence import Halting, Injection, loop_signals, loops_at
from isotron.objectives import StepStats
from tests.support import decoder, lively, logits, relative_error, settings, training_loss

IDS = torch.randint(97, (3, 12), generator=torch.Generator().manual_seed(0))
SMALL = (
    "family=recurrent vocab_size=1000 hidden_size=256 num_attention_heads=8 max_loop_iters=4 "
    "prelude_layers=1 coda_layers=1 num_experts=8 num_shared_experts=1 num_experts_per_tok=2 "
    "moe_intermediate_size=64 loop_lora_rank=8"
)
LATENT = "kv_lora_rank=32 q_lora_rank=64 qk_rope_head_dim=16 qk_nope_head_dim=16 v_head_dim=16"


@pytest.fixture(params=["attn_type=mla v_head_dim=10", "attn_type=gqa num_key_value_heads=1"])
def attention(request):
    return f"family=recurrent {request.param}"


def written_out(model, ids, loops):
    """The model from its formulas, for one row. Returns logits, and each token's loops plus remainder."""
    arch, w, length = model.arch, dict(model.named_parameters()) | dict(model.named_buffers()), len(ids)
    heads, width = arch.num_attention_heads, arch.hidden_size

    def times(name, x):
        return x @ w[f"{name}.weight"].T

    def norm(name, x):
        return w[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def rope(x):
        angles = torch.arange(length)[:, None] * 5e5 ** (-torch.arange(0, x.shape[-1], 2) / x.shape[-1])
        pairs = torch.complex(x[..., ::2], x[..., 1::2]) * torch.polar(torch.ones(()), angles)
        return torch.view_as_real(pairs).flatten(-2)

    def by_head(x, count=heads):
        return x.view(length, count, -1).transpose(0, 1)

    def attend(at, x):
        if arch.latent:
            c_q, down = norm(f"{at}.q_norm", times(f"{at}.q_down", x)), times(f"{at}.kv_down", x)
            q = torch.cat(
                [by_head(times(f"{at}.q_up_nope", c_q)), rope(by_head(times(f"{at}.q_up_rope", c_q)))], -1
            )
            up = by_head(times(f"{at}.kv_up", norm(f"{at}.kv_norm", down[:, : arch.kv_lora_rank])))
            shared = rope(down[:, arch.kv_lora_rank :]).expand(heads, -1, -1)
            k, v = torch.cat([up[..., : arch.qk_nope_head_dim], shared], -1), up[..., arch.qk_nope_head_dim :]
        else:
            q, k = rope(by_head(times(f"{at}.q_proj", x))), rope(by_head(times(f"{at}.k_proj", x), 1))
            v = by_head(times(f"{at}.v_proj", x), 1)
        scores = q @ k.mT / math.sqrt(q.shape[-1]) + torch.full((length, length), -torch.inf).triu(1)
        return times(f"{at}.o_proj", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))

    def swiglu(at, x, index=...):
        gate, up, down = (w[f"{at}.{part}_proj.weight"][index] for part in ("gate", "up", "down"))
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def experts(at, x):
        z = times(f"{at}.router", x)
        picked = (z + w[f"{at}.router.choice_bias"]).topk(arch.num_experts_per_tok).indices
        s = z.softmax(-1) * torch.zeros_like(z).scatter(1, picked, 1)
        gates = s / s.sum(-1, keepdim=True)
        routed = sum(gates[:, i, None] * swiglu(f"{at}.experts", x, i) for i in range(arch.num_experts))
        return routed + sum(swiglu(f"{at}.shared_experts.{i}", x) for i in range(2))

    def block(at, x, ffn):
        x = x + attend(f"{at}.self_attn", norm(f"{at}.input_layernorm", x))
        return x + ffn(f"{at}.mlp", norm(f"{at}.post_attention_layernorm", x))

    h = e = block("layers.0", w["embed_tokens.weight"][ids], swiglu)
    at, states = "layers.1.step", []
    decay = (-(w[f"{at}.injection.log_dt.weight"] + w[f"{at}.injection.log_rate.weight"]).exp()).exp()
    for t in range(loops):
        signal = torch.tensor(
            [math.sin(t), math.sin(t / 100), math.cos(t), math.cos(t / 100)] + [0] * (width - 4)
        )
        o = block(f"{at}.block", norm(f"{at}.norm", h + signal + e), experts)
        o = o + times(
            f"{at}.lora_up", times(f"{at}.lora_down", o) * w["layers.1.lora_scale.weight"][min(t, 2)]
        )
        states.append(h := decay * h + w[f"{at}.injection.input_gain.weight"] * e + o)
    outputs, ponder = [], []
    for token in range(length) if arch.halting else ():
        given = y = 0
        for t, state in enumerate(state[token] for state in states):
            p = (times("layers.1.halt", state) + w["layers.1.halt.bias"]).sigmoid()[0]
            if given + p >= 0.99 or t == loops - 1:
                outputs.append(y + (1 - given) * state)
                ponder.append(t + 1 + (1 - given) + 0 * p)
                break
            y, given = y + p * state, given + p
    x = block("layers.2", torch.stack(outputs) if outputs else h, swiglu)
    return norm("norm", x) @ w["embed_tokens.weight"].T, ponder


@pytest.mark.parametrize(
    ("keys", "loops"), [("ponder_cost=0.1", 5), ("halting=false", 2), ("ponder_cost=0.1", 1)]
)
def test_logits_and_gradients_are_those_of_the_formulas(attention, keys, loops):
    model = lively(decoder(*settings(f"{attention} {keys}")))
    stats = StepStats(model.arch, ("loss",), "cpu")
    expected, ponder = written_out(model, IDS[0], loops)
    torch.testing.assert_close(logits(model, IDS[:1], loops=loops)[0], expected, rtol=1e-4, atol=1e-5)
    loss = F.cross_entropy(expected, IDS[1]) + 0.1 * sum(ponder) / 12
    found = training_loss(model, IDS[:1], IDS[1:2], None, 1 / 12, loops, stats)
    torch.testing.assert_close(found, loss)
    parameters = list(model.parameters())
    grads = [torch.autograd.grad(value, parameters) for value in (found, loss)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-6)
    assert stats.tokens_per_expert["1"].sum() == loops * 12 * 4
    if loops == 5:
        assert len({math.ceil(value.item()) for value in ponder}) > 1  # Tokens halt at different loops.
        assert stats.sums["loops_used"] == pytest.approx(sum(math.ceil(x.item()) - 1 for x in ponder) / 12)


def test_logits_depend_on_neither_later_tokens_nor_other_rows(attention):
    model = decoder(*settings(attention))
    torch.testing.assert_close(logits(model, IDS[1:2, :7]), logits(model, IDS)[1:2, :7])


@pytest.mark.parametrize("chunks", [[1] * 12, [5, 1, 6]])
def test_the_cache_gives_the_full_pass_and_has_a_layer_for_each_loop(attention, chunks):
    model, cache = decoder(*settings(f"{attention} initializer_range=0.02")), KVCache(12)
    pieces = [logits(model, part, cache=cache, loops=5) for part in IDS.split(chunks, 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), logits(model, IDS, loops=5), rtol=0, atol=1e-6)
    kept = [sum(kept[0, 0].numel() for kept in layer.buffers) for layer in cache.layers.values()]
    assert kept == [8 + 8 if model.arch.latent else 2 * 16] * (1 + 5 + 1)
    with pytest.raises(ValueError, match="5 loops"):
        logits(model, IDS, cache=cache, loops=4)


@pytest.mark.parametrize("loops", [1, 2, 9])
def test_each_tokens_shares_add_up_to_one(loops):
    probabilities = torch.rand(loops, 500, generator=torch.Generator().manual_seed(0)) ** 3
    halting = Halting(probabilities[0], 0.99)
    shares = torch.stack([halting.share(p, t == loops - 1) for t, p in enumerate(probabilities)])
    torch.testing.assert_close(shares.sum(0), torch.ones(500))
    assert shares.min() >= 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_decay_stays_below_one_whatever_is_learned(dtype):
    injection = Injection(7).to_empty(device="cpu").to(dtype)
    injection.log_rate.weight.data.copy_(torch.tensor([-1e30, -50, -10, 0, 5, 50, 1e30]))
    injection.log_dt.weight.data.zero_()
    assert 0 <= injection.decay().min() <= injection.decay().max() < 1


def test_fixed_values():
    loop = decoder(*settings("family=recurrent max_loop_iters=16")).layers["1"]
    assert loop_signals(4, 32, "cpu")[3].tolist() == pytest.approx(
        [0.1411, 0.03, -0.99, 0.9996] + [0] * 28, abs=1e-4
    )
    assert loop.step.injection.decay().tolist() == pytest.approx([0.36788] * 32, abs=1e-5)
    assert loop.step.injection.input_gain.weight.eq(0.1).all()
    assert loop.halt.bias.item() == pytest.approx(-math.log(15))
    assert loop.step.block.self_attn.o_proj.weight.std().item() == pytest.approx(0.1, rel=0.1)


def test_a_model_runs_in_bf16(attention):
    keys = settings(f"{attention} num_experts_per_tok=6 halting_bias=-5")  # Nothing that could flip.
    found = logits(decoder(*keys, precision="bf16").bfloat16(), IDS)
    assert relative_error(found, logits(decoder(*keys), IDS)) < 0.05


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        (f"{SMALL} {LATENT}", 1_538_626),
        (f"{SMALL} attn_type=gqa num_key_value_heads=2", 1_771_810),
        ("family=recurrent hidden_size=2048 vocab_size=32000", 436_035_842),
        ("preset=recurrent-3b vocab_size=199998", 3_557_815_042),
        ("preset=recurrent-1b", 1_064_028_034),
        ("preset=recurrent-3b", 3_041_725_186),
        ("preset=recurrent-10b", 9_981_316_994),
        ("preset=recurrent-50b", 50_374_247_426),
        ("preset=recurrent-100b", 99_545_072_130),
        ("preset=recurrent-500b", 497_849_137_154),
        ("preset=recurrent-1t", 999_326_352_386),
    ],
)
def test_parameter_counts(keys, count):
    config = without_data(load_config(None, settings(keys)))
    assert parameter_counts(Decoder(Architecture.of(config.model))).total() == count


@pytest.mark.parametrize("loops", [1, 7])
def test_flops_are_those_that_torch_counts_and_attentions(attention, loops, monkeypatch):
    monkeypatch.setattr(grouped, "_SMALL_MATMUL", 0)
    model = decoder(*settings(attention))
    with FlopCounterMode(display=False) as counter:  # It does not look into attention's operator.
        logits(model, IDS, loops=loops)
    attending = 3 * (2 + loops) * 2 * (24 + 10 if model.arch.latent else 2 * 16) * 12
    assert (
        flops_per_token(model.arch, 12, loops=loops)
        == 3 * counter.get_total_flops() / IDS.numel() + attending
    )


def test_loop_counts_are_drawn_evenly_from_the_seed_and_the_step():
    arch = decoder(*settings("family=recurrent loop_counts=[2,3,7]")).arch
    first, second = ([loops_at(arch, seed, step) for step in range(600)] for seed in (1, 2))
    assert first != second
    assert [first.count(count) for count in (2, 3, 7)] == pytest.approx([200] * 3, abs=35)
