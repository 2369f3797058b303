"""One of two ranks that train an accelerated stack. As a script: `ranks.py RANK FILE`."""

import datetime
import sys

import kernelserve.torch
from pairformers import boltz2, inputs, torch

STEPS = 2


def loss_of(model, rank, step):
    s, z, mask, pair_mask = inputs(lengths=(7 - rank, 3))
    torch.manual_seed(10 * rank + step)
    s, z = model(s + rank, z, mask, pair_mask)
    return (s.sin() * mask[..., None]).mean() + (z.sin() * pair_mask[..., None]).mean()


def train(rank, file):
    """Gives the model. The ranks meet through the file."""
    options = {"rank": rank, "world_size": 2, "timeout": datetime.timedelta(seconds=200)}
    torch.distributed.init_process_group("gloo", f"file://{file}", **options)
    try:
        model = kernelserve.torch.accelerate(boltz2(1).train())
        shared = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(STEPS):
            loss_of(shared, rank, step).backward()
            descend(model)
        return model
    finally:
        torch.distributed.destroy_process_group()


@torch.no_grad()
def descend(model):
    for parameter in model.parameters():
        parameter -= 10 * parameter.grad
        parameter.grad = None


if __name__ == "__main__":
    train(int(sys.argv[1]), sys.argv[2])
