"""The benchmark's model shapes. All have tied embeddings, and those without a family have Qwen3's blocks."""

from typing import NamedTuple

RANK = 16


class Shape(NamedTuple):
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    batch: int
    length: int
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    family: str = ""
    more: tuple[tuple[str, int], ...] = ()
    """These are further `model` keys, which transformers names alike."""
    lora_on: str = ""
    """If this names a model of this shape, adapters of rank `RANK` are trained on all its linear layers."""

    def model_keys(self) -> dict[str, int | str]:
        given = self._asdict().items()
        return {
            key: value for key, value in given if value and key not in ("batch", "length", "more", "lora_on")
        } | dict(self.more)

    def overrides(self) -> list[str]:
        sizes = [f"train.batch_size={self.batch}", f"data.sequence_length={self.length}"]
        if self.lora_on:
            return [f"model.init_from={self.lora_on}", f"lora.rank={RANK}", *sizes]
        return [*(f"model.{key}={value}" for key, value in self.model_keys().items()), *sizes]

    def shrunk(self) -> "Shape":
        """Return the same kind of model and batch at a size whose step takes a CPU milliseconds."""
        grouped = self.num_key_value_heads < self.num_attention_heads
        experts = (4, 2, 32) if self.num_experts else (0, 0, 0)
        return Shape(64, 2, 2, 1 if grouped else 2, 32, 256, 257, 4, 32, *experts, self.family)


_DELTA_NET = (
    *(("linear_num_key_heads", 16), ("linear_num_value_heads", 16)),
    *(("linear_key_head_dim", 128), ("linear_value_head_dim", 128)),
)
SHAPES = {
    "small": Shape(256, 4, 4, 2, 64, 768, 8192, 8, 256),
    "wide-vocab": Shape(512, 4, 8, 4, 64, 1536, 151_936, 2, 1024),
    "experts": Shape(256, 4, 4, 2, 64, 768, 8192, 8, 256, 32, 4, 128),
    "fine-experts": Shape(256, 4, 4, 2, 64, 768, 8192, 8, 256, 128, 8, 96),
    "qwen3-0.6b": Shape(1024, 28, 16, 8, 128, 3072, 151_936, 1, 1024),
    "tiny": Shape(128, 4, 4, 2, 32, 384, 2048, 16, 128),
    "characters": Shape(64, 2, 4, 4, 16, 128, 65, 32, 64),
    "between": Shape(384, 6, 6, 2, 64, 1024, 32_000, 4, 512),
    "gpt2": Shape(384, 4, 6, 6, 64, 1536, 8192, 8, 256, family="gpt2"),
    "odd-llama": Shape(360, 5, 6, 2, 60, 1000, 10_007, 6, 300, family="llama"),
    "lora": Shape(576, 30, 9, 3, 64, 1536, 49_152, 2, 512, lora_on="HuggingFaceTB/SmolLM2-135M"),
    # The blocks of Gemma 3 270M and Qwen3.5 0.8B, once through their patterns of layers, and gpt-oss's at a
    # quarter of the width. The small vocabulary lets the blocks decide the result.
    "gemma3": Shape(
        640, 6, 4, 1, 256, 2048, 32_768, 2, 1024, family="gemma3", more=(("sliding_window", 512),)
    ),
    "qwen3.5": Shape(1024, 4, 8, 2, 256, 3584, 32_768, 2, 1024, family="qwen3_5", more=_DELTA_NET),
    "gpt-oss": Shape(720, 2, 16, 2, 64, 720, 32_768, 2, 1024, 32, 4, 720, family="gpt_oss"),
    "gpu-gpt2-124m": Shape(768, 12, 12, 12, 64, 3072, 50_257, 32, 1024, family="gpt2"),
    "gpu-qwen3-0.6b": Shape(1024, 28, 16, 8, 128, 3072, 151_936, 8, 2048),
    "gpu-experts": Shape(1024, 12, 16, 8, 128, 3072, 50_304, 8, 2048, 32, 4, 512),
}


def flops_per_token(shape: Shape, attention_twice: bool = False) -> int:
    """Published figures count causal attention twice, as if nothing were masked."""
    from isotron.config import Architecture, cost, load_config
    from isotron.config.derive import without_data

    config = without_data(load_config(None, [*shape._replace(lora_on="").overrides(), "train.steps=1"]))
    lora = config.lora.model_copy(update={"rank": RANK * bool(shape.lora_on)})
    attention = 6 * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim * shape.length
    return (
        cost.flops_per_token(Architecture.of(config.model), shape.length, lora) + attention * attention_twice
    )
