"""kda in bf16. PyTorch has no such operator, so its recurrence serves only as the check."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from measure import Case, accuracy_rule, random_tensor

SHAPES = ((1, 8192, 32, 128), (16, 512, 32, 128))  # Sequences, tokens, heads and D.


def _last_head(inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    q, k, v, g, beta = (x[-1, :, -1].to(dtype) for x in inputs.values())
    state = q.new_zeros(q.shape[1], v.shape[1])
    out = torch.empty_like(v)
    for t in range(len(q)):
        state *= g[t, :, None].exp()
        state += torch.outer(k[t], beta[t] * (v[t] - k[t] @ state))
        out[t] = q[t] @ state
    return out


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        inputs = {
            "q": random_tensor(*shape),
            "k": functional.normalize(random_tensor(*shape), dim=-1),
            "v": random_tensor(*shape),
            "g": functional.logsigmoid(random_tensor(*shape).float()),
            "beta": random_tensor(*shape[:3]).sigmoid(),
        }
        plain = _last_head(inputs, torch.float32).bfloat16()
        yield Case(
            name="B={} T={} H={} D={}".format(*shape),
            op="kda",
            inputs=inputs,
            peers={},
            check=accuracy_rule(
                _last_head(inputs, torch.float64), plain, lambda out: out[-1, :, -1]
            ),
        )
