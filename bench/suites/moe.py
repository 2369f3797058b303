"""moe.sm90 at Qwen3-30B-A3B's shape, against a PyTorch layer built on _grouped_mm.

GB/s count the weights of the experts that a token chose. The peer always has bf16 weights.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.functional import silu

from measure import Case, accuracy_rule
from suites.mxfp8 import Quantized, random_quantized

EXPERTS = 128
CHOICES = 8
HIDDEN = 2048
INNER = 768
TOKENS = (16, 64, 512, 4096)


def grouped_layer(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """Nothing in it waits for the host."""
    ids = inputs["ids"]
    experts, order = ids.flatten().sort()
    every = torch.arange(len(inputs["w_down"]), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    rows = inputs["x"][order // ids.shape[1]]
    gate, up = torch._grouped_mm(rows, inputs["w_gate_up"].mT, offs=ends).chunk(2, -1)
    results = torch._grouped_mm(silu(gate) * up, inputs["w_down"].mT, offs=ends)
    by_token = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, ids.shape)
    return torch.bmm(inputs["weights"].unsqueeze(1), by_token).squeeze(1)


def looped_layer(inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """It finds each expert's tokens beforehand, since that waits for the host."""
    ids, x = inputs["ids"], inputs["x"].to(dtype)
    routes = [(expert, *torch.where(ids == expert)) for expert in ids.unique().tolist()]

    def run() -> torch.Tensor:
        out = torch.zeros_like(x)
        for expert, tokens, places in routes:
            gate, up = (x[tokens] @ inputs["w_gate_up"][expert].to(dtype).T).chunk(2, -1)
            results = (silu(gate) * up) @ inputs["w_down"][expert].to(dtype).T
            out.index_add_(0, tokens, results * inputs["weights"][tokens, places, None])
        return out

    return run


def _case(tokens: int, weights: dict[str, Quantized], mxfp8: bool) -> Case:
    logits, ids = torch.randn(tokens, EXPERTS, device="cuda").topk(CHOICES)
    routed = {
        "x": torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda"),
        "ids": ids.int(),
        "weights": logits.softmax(-1).bfloat16(),
    }
    dense = {name: w.values for name, w in weights.items()}
    quantized = {name: w.elements for name, w in weights.items()}
    quantized |= {f"{name}_scale": w.scales for name, w in weights.items()}
    ours = quantized if mxfp8 else dense
    peer = partial(grouped_layer, routed | dense)
    streams = tokens * CHOICES <= 4 * EXPERTS
    chosen_bytes = sum(w.nbytes for w in ours.values()) * len(ids.unique()) / EXPERTS
    return Case(
        name=f"{tokens} tokens, {'MXFP8' if mxfp8 else 'bf16'} weights",
        op="moe",
        kernel="sm90",
        inputs=routed | ours,
        peers={"_grouped_mm layer": peer},
        check=accuracy_rule(looped_layer(routed | dense, torch.float64)(), peer()),
        unit="GB/s" if streams else "TFLOP/s",
        work=chosen_bytes if streams else None,
    )


def cases() -> Iterator[Case]:
    weights = {
        "w_gate_up": random_quantized(EXPERTS, 2 * INNER, HIDDEN, deviation=HIDDEN**-0.5),
        "w_down": random_quantized(EXPERTS, HIDDEN, INNER, deviation=INNER**-0.5),
    }
    for tokens in TOKENS:
        for mxfp8 in (False, True):
            yield _case(tokens, weights, mxfp8)
