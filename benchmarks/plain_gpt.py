"""nanoGPT's CPU recipe in a plain fp32 PyTorch loop. It takes a dataset's folder and a file to save to."""

import json
import math
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, LAYERS, HEADS, LENGTH, BATCH = 65, 128, 4, 4, 64, 12
STEPS, WARM_UP, PEAK, FLOOR, EVERY, EVAL_BATCHES = 2000, 100, 1e-3, 1e-4, 250, 20


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.first(x)).chunk(3, 2)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                writes = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS if writes else 1))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        hidden = self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight)
        return F.cross_entropy(F.linear(hidden, self.tokens.weight).flatten(0, 1), windows[:, 1:].flatten())


def main(folder: str, out: str) -> None:
    torch.manual_seed(1337)
    splits = [
        torch.from_numpy(np.fromfile(f"{folder}/{name}.bin", np.uint16).astype(np.int64))
        for name in ("train", "val")
    ]
    model, best = Model(), math.inf
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == n], "weight_decay": 0.1 * (n - 1)}
        for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def batch(ids: torch.Tensor) -> torch.Tensor:
        return ids[torch.randint(len(ids) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]

    for step in range(STEPS + 1):
        if step % EVERY == 0:
            with torch.no_grad():
                losses = [
                    sum(model(batch(ids)).item() for _ in range(EVAL_BATCHES)) / EVAL_BATCHES
                    for ids in splits
                ]
            if step and losses[1] < best:
                best = losses[1]
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out)
        if step == STEPS:
            break
        falling = FLOOR + (PEAK - FLOOR) * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = PEAK * (step + 1) / (WARM_UP + 1) if step < WARM_UP else falling
        (loss := model(batch(splits[0]))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: {loss.item():.4f}")
    started, windows = time.perf_counter(), splits[1].unfold(0, LENGTH + 1, LENGTH)
    with torch.no_grad():
        whole = sum(model(part).item() * len(part) for part in windows.split(32)) / len(windows)
    print(json.dumps({"val_loss": whole, "scoring_seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])
