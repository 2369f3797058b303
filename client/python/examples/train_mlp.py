"""Trains a small classifier on the server. Each step is one request, and the weights never leave.

If PyTorch is installed, it trains the same network, and the losses are compared.
"""

import importlib.util

import numpy as np

import kernelserve
from kernelserve import Step

FEATURES, HIDDEN, CLASSES, BATCH, STEPS, RATE = 16, 64, 4, 128, 60, 0.03

random = np.random.default_rng(0)
inputs = random.standard_normal((STEPS, BATCH, FEATURES), np.float32)
labels = np.abs(inputs[..., :CLASSES]).argmax(-1)  # No linear model can learn this.
initial = {
    "w1": random.standard_normal((HIDDEN, FEATURES), np.float32) / FEATURES**0.5,
    "b1": np.zeros(HIDDEN, np.float32),
    "w2": random.standard_normal((CLASSES, HIDDEN), np.float32) / HIDDEN**0.5,
    "b2": np.zeros(CLASSES, np.float32),
}


def train_on_the_server(ks: kernelserve.Client) -> list[float]:
    p = {name: ks.put(array) for name, array in initial.items()}
    adam = {
        name: {
            "param": param,
            "exp_avg": ks.zeros(param.shape),
            "exp_avg_sq": ks.zeros(param.shape),
        }
        for name, param in p.items()
    }
    losses = []
    for count, (x, target) in enumerate(zip(inputs, labels, strict=True), 1):
        before = Step("gemm", {"a": x, "b": p["w1"], "c": p["b1"]}, trans_b=True)
        hidden = Step("gelu", {"x": before})
        logits = Step("gemm", {"a": hidden, "b": p["w2"], "c": p["b2"]}, trans_b=True)
        loss = Step("cross_entropy", {"logits": logits, "target": target}, outputs=["out"])

        d_hidden = Step("gemm", {"a": loss["grad"], "b": p["w2"]})
        d_before = Step("activation_backward", {"x": before, "d_out": d_hidden}, activation="gelu")
        gradients = {
            "w1": Step("gemm", {"a": d_before, "b": x}, trans_a=True),
            "b1": Step("sum", {"x": d_before}, axis=0),
            "w2": Step("gemm", {"a": loss["grad"], "b": hidden}, trans_a=True),
            "b2": Step("sum", {"x": loss["grad"]}, axis=0),
        }
        updates = [
            Step("adam_step", {**adam[name], "grad": gradient}, step=count, lr=RATE)
            for name, gradient in gradients.items()
        ]

        steps = [before, hidden, logits, loss, d_hidden, d_before, *gradients.values(), *updates]
        losses.append(float(ks.run_steps(steps).steps[steps.index(loss)]["out"]))
    return losses


def train_with_pytorch() -> list[float]:
    import torch
    from torch.nn.functional import cross_entropy, gelu, linear

    p = {name: torch.tensor(array, requires_grad=True) for name, array in initial.items()}
    optimizer = torch.optim.Adam(p.values(), lr=RATE)
    losses = []
    for x, target in zip(torch.tensor(inputs), torch.tensor(labels), strict=True):
        loss = cross_entropy(linear(gelu(linear(x, p["w1"], p["b1"])), p["w2"], p["b2"]), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


with kernelserve.connect() as client:
    ours = train_on_the_server(client)
print(f"In {STEPS} steps the loss fell from {ours[0]:.3f} to {ours[-1]:.3f}.")

if importlib.util.find_spec("torch"):
    np.testing.assert_allclose(ours, train_with_pytorch(), rtol=1e-4)
    print("Each step's loss agrees with PyTorch's.")
