"""The benchmark's model shapes. All are Qwen3 blocks with tied embeddings, dense or with experts."""

from typing import NamedTuple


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

    def model_keys(self) -> dict[str, int]:
        return {
            key: value for key, value in self._asdict().items() if value and key not in ("batch", "length")
        }

    def overrides(self) -> list[str]:
        sizes = [f"train.batch_size={self.batch}", f"data.sequence_length={self.length}"]
        return [*(f"model.{key}={value}" for key, value in self.model_keys().items()), *sizes]


SHAPES = {
    "small": Shape(256, 4, 4, 2, 64, 768, 8192, 8, 256),
    "wide-vocab": Shape(512, 4, 8, 4, 64, 1536, 151_936, 2, 1024),
    "experts": Shape(256, 4, 4, 2, 64, 768, 8192, 8, 256, 32, 4, 128),
    "fine-experts": Shape(256, 4, 4, 2, 64, 768, 8192, 8, 256, 128, 8, 96),
    "qwen3-0.6b": Shape(1024, 28, 16, 8, 128, 3072, 151_936, 1, 1024),
}
