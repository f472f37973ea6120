"""How far each precision's loss and gradients are from fp32's, on a trained model and real text.

python -m benchmarks.precision --text FILE [--model MODEL] [--rows 8] [--length 512]
"""

import argparse
from pathlib import Path

import torch

import isotron
from benchmarks.stream import quick_bf16
from isotron.interop.finding import find_model
from isotron.interop.reading import load_decoder
from isotron.kernels import native
from isotron.objectives import DeviceBatch, StepStats
from isotron.objectives.lm import NextToken


def loss_and_gradients(stored, ids: torch.Tensor, precision: str) -> tuple[float, list[torch.Tensor]]:
    model = load_decoder(stored, torch.device("cpu"), precision).requires_grad_()
    with native.using(True, integers=precision == "int16"), quick_bf16():
        batch, stats = DeviceBatch(ids[:, :-1], ids[:, 1:], None), StepStats(model.arch, (), "cpu")
        loss = NextToken(model.arch).forward(model, batch, torch.tensor(1 / ids[:, 1:].numel()), None, stats)
        loss.backward()
    return loss.item(), [weight.grad for weight in model.parameters()]


def generation_log_probs(name: str, ids: torch.Tensor, precision: str) -> torch.Tensor:
    """Inference mode makes a loaded model multiply by its packed weights, as it does when it generates."""
    model = isotron.load_model(name, device="cpu", precision=precision).decoder
    with torch.inference_mode():
        return model.logits(model(ids[:, :-1]).hidden).double().log_softmax(-1)


def print_row(name: str, found: tuple[float, list], exact: tuple[float, list]) -> None:
    errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(found[1], exact[1], strict=True)])
    print(f"| {name} | {abs(found[0] - exact[0]):.5f} | {errors.median():.2%} | {errors.max():.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()
    rows, length = arguments.rows, arguments.length
    stored = find_model(arguments.model)
    text = arguments.text.read_text(encoding="utf-8")[: 20 * rows * length]
    ids = torch.tensor(stored.tokenizer(None).encode(text)[: rows * (length + 1)]).view(rows, -1)
    exact = loss_and_gradients(stored, ids, "fp32")
    print(
        "| Precision | Error of the loss | Of the median tensor's gradient | Of the worst "
        "|\n|---|---|---|---|"
    )
    for precision in ("int16", "bf16"):
        print_row(precision, loss_and_gradients(stored, ids, precision), exact)
    print("\n| Generation in | KL divergence from fp32 | Same likeliest token |\n|---|---|---|")
    reference = generation_log_probs(arguments.model, ids, "fp32")
    for precision in ("int16", "int8"):
        found = generation_log_probs(arguments.model, ids, precision)
        same = (found.argmax(-1) == reference.argmax(-1)).float().mean()
        divergence = (reference.exp() * (reference - found)).sum(-1).mean()
        print(f"| {precision} | {divergence:.1e} | {same:.2%} |")


if __name__ == "__main__":
    main()
