"""kda and its backward pass in bf16. PyTorch has neither, so its recurrence is only the check."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from measure import Case, OwnPeer, accuracy_rule, random_tensor

SHAPES = ((1, 8192, 32, 128), (16, 512, 32, 128))  # Sequences, tokens, heads and D.


def _last_head(inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Its out and dk."""
    q, k, v, g, beta, d_out = (x[-1, :, -1].to(dtype).clone() for x in inputs.values())
    state = q.new_zeros(q.shape[1], v.shape[1])
    rows = []
    with torch.enable_grad():
        for t, key in enumerate(k.requires_grad_()):
            state = state * g[t, :, None].exp()
            state = state + torch.outer(key, beta[t] * (v[t] - key @ state))
            rows.append(q[t] @ state)
        out = torch.stack(rows)
    return {"out": out.detach(), "dk": torch.autograd.grad(out, k, d_out)[0]}


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        inputs = {
            "q": random_tensor(*shape),
            "k": functional.normalize(random_tensor(*shape), dim=-1),
            "v": random_tensor(*shape),
            "g": functional.logsigmoid(random_tensor(*shape).float()),
            "beta": random_tensor(*shape[:3]).sigmoid(),
        }
        given = inputs | {"d_out": random_tensor(*shape)}
        exact, plain = (_last_head(given, dtype) for dtype in (torch.float64, torch.float32))
        checks = {
            output: accuracy_rule(exact[output], plain[output].bfloat16(), lambda x: x[-1, :, -1])
            for output in exact
        }
        name = "B={} T={} H={} D={}".format(*shape)
        yield Case(name=name, op="kda", inputs=inputs, peers={}, check=checks["out"])
        yield Case(
            name=f"backward {name}",
            op="kda_backward",
            inputs=given,
            peers={"portable": OwnPeer("kda_backward", given, {}, "portable")},
            output="dk",
            check=checks["dk"],
        )
