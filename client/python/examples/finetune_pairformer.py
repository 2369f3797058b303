"""Fine-tunes a small Pairformer of Boltz's on our operators, beside a copy that runs Boltz's code.

The task is to restore the hidden half of the distances between random points. Both copies see the
same batches and the same dropout, so their losses should stay together. It needs PyTorch and Boltz.
"""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import torch
from boltz.model.layers.pairformer import PairformerModule

import kernelserve
import kernelserve.torch

SINGLE, PAIR, TOKENS, BATCH = 32, 16, 12, 2


def make_model() -> Any:
    torch.manual_seed(0)
    heads = {"num_heads": 4, "pairwise_head_width": 8, "pairwise_num_heads": 2}
    parts = {
        "embed": torch.nn.Linear(2, PAIR),
        "trunk": PairformerModule(SINGLE, PAIR, num_blocks=2, v2=True, **heads),
        "pair_head": torch.nn.Linear(PAIR, 1),
        "single_head": torch.nn.Linear(SINGLE, 1),
    }
    return torch.nn.ModuleDict(parts)


def loss_on_a_batch(model: Any, device: str) -> Any:
    points = torch.randn(BATCH, TOKENS, 3, device=device)
    lengths = torch.randint(TOKENS // 2, TOKENS + 1, (BATCH, 1), device=device)
    mask = (torch.arange(TOKENS, device=device) < lengths).float()
    pair_mask = mask[:, :, None] * mask[:, None]
    distances = torch.cdist(points, points)
    is_known = (torch.rand_like(distances) < 0.5).float()
    z = model.embed(torch.stack([distances * is_known, is_known], -1))
    s, z = model.trunk(torch.randn(BATCH, TOKENS, SINGLE, device=device) / 8, z, mask, pair_mask)
    # The single track predicts each point's mean distance to the others.
    means = (distances * pair_mask).sum(-1) / lengths
    pair_errors = (model.pair_head(z)[..., 0] - distances).square() * pair_mask
    single_errors = (model.single_head(s)[..., 0] - means).square() * mask
    return pair_errors.sum() / pair_mask.sum() + single_errors.sum() / mask.sum()


def train(model: Any, steps: int, device: str) -> Iterator[float]:
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        torch.manual_seed(step)
        loss = loss_on_a_batch(model, device)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cpu", help="PyTorch's")
    args = parser.parse_args()
    plain = make_model().to(args.device)
    accelerated = kernelserve.torch.accelerate(copy.deepcopy(plain))
    runs = (train(model, args.steps, args.device) for model in (accelerated, plain))
    furthest = 0.0
    for step, (ours, theirs) in enumerate(zip(*runs, strict=True), 1):
        furthest = max(furthest, abs(ours / theirs - 1))
        if step in (1, args.steps) or step % 20 == 0:
            print(f"step {step:3}: loss {ours:.5f}, Boltz's {theirs:.5f}")
    print(f"the losses differ by at most {furthest:.1e} of Boltz's")


if __name__ == "__main__":
    main()
