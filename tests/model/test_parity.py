"""The decoder against transformers' models, with the same random weights."""

import pytest
import torch
import transformers

from isotron.config import Architecture, load_config
from isotron.config.derive import without_data
from isotron.model import Decoder
from isotron.model.parameters import parameter_counts
from tests.support import decoder, relative_error, training_loss

GROUPED = ["model.num_attention_heads=4", "model.num_key_value_heads=2"]
CASES = {
    "qwen3": [*GROUPED, "model.head_dim=24", "model.rope_theta=1e6"],
    "llama": ["model.family=llama", *GROUPED, "model.tie_word_embeddings=false"],
    "llama with biases": ["model.family=llama", "model.bias=true"],
    "gpt2": ["model.family=gpt2"],
    "gpt2 as in nanoGPT": ["model.family=gpt2", "model.bias=false", "model.hidden_act=gelu"],
}
GPT2_NAMES = {
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "layers": "h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "norm": "ln_f",
    "self_attn": "attn",
    "o_proj": "c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


def reference(arch):
    keys = [
        "vocab_size",
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "max_position_embeddings",
    ]
    values = {key: getattr(arch, key) for key in [*keys, "tie_word_embeddings"]}
    if arch.family == "gpt2":
        values |= {"activation_function": arch.hidden_act, "bos_token_id": 0, "eos_token_id": 0}
    else:
        keys = [
            "num_key_value_heads",
            "head_dim",
            "intermediate_size",
            "rms_norm_eps",
            "attention_bias",
            "mlp_bias",
        ]
        values |= {key: getattr(arch, key) for key in keys}
        values["rope_parameters"] = {"rope_type": "default", "rope_theta": arch.rope_theta}
    config = transformers.AutoConfig.for_model(arch.family, **values)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def in_their_layout(tensors, family):
    if family != "gpt2":
        return {
            name if name.startswith("lm_head") else f"model.{name}": value for name, value in tensors.items()
        }
    theirs = {}
    for name, value in tensors.items():
        if "q_proj" in name:
            value = torch.cat([tensors[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        elif "k_proj" in name or "v_proj" in name:
            continue
        words = [GPT2_NAMES.get(word, word).replace("q_proj", "c_attn") for word in name.split(".")]
        theirs[".".join(["transformer", *words])] = value.T if "proj.weight" in name else value
    return theirs


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_match_transformers(case):
    torch.manual_seed(0)
    ours = decoder(*CASES[case])
    for parameter in ours.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    theirs, family = reference(ours.arch), ours.arch.family
    given = in_their_layout(dict(ours.named_parameters()), family)
    for name, parameter in theirs.named_parameters():
        parameter.data.copy_(given[name] if ours.arch.bias or "bias" not in name else 0)

    tokens = torch.randint(97, (4, 151))  # Several blocks of attention, and two chunks of the loss.
    ids, targets = tokens[:, :-1], tokens[:, 1:].clone()
    targets[0, 5:40] = -100
    logits = theirs(ids).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    expected.backward()
    loss = training_loss(ours, ids, targets, None, 1 / int((targets >= 0).sum()))
    loss.backward()

    torch.testing.assert_close(ours.logits(ours(ids).hidden), logits, rtol=1e-4, atol=1e-5)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    for name, grad in in_their_layout({n: p.grad for n, p in ours.named_parameters()}, family).items():
        assert relative_error(grad, theirs.get_parameter(name).grad) < 1e-4, name


@pytest.mark.parametrize(
    ("preset", "count"), [("qwen3-0.6b", 596_049_920), ("gpt2", 124_439_808), ("smollm2-135m", 134_515_008)]
)
def test_presets_have_their_published_sizes(preset, count):
    config = without_data(load_config(None, [f"model.preset={preset}"]))
    assert parameter_counts(Decoder(Architecture.of(config.model))).total() == count
