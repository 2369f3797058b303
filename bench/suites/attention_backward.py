"""bf16 attention_backward against cuDNN's backward pass, through PyTorch's autograd."""

from collections.abc import Iterator
from functools import partial

import torch

from measure import Case, accuracy_rule
from suites.attention import dense_inputs, sdpa

SHAPES = ((1024, 64), (8192, 64), (1024, 128), (8192, 128))


def _scores(q: torch.Tensor, k: torch.Tensor, causal: bool) -> torch.Tensor:
    scores: torch.Tensor = q @ k.mT * q.shape[-1] ** -0.5
    return scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores


def _case(tokens: int, dim: int, causal: bool) -> Case:
    leaves = {name: x.requires_grad_() for name, x in dense_inputs(tokens, dim).items()}
    out = sdpa(leaves, causal)()
    d_out = torch.randn_like(out)
    inputs = {name: x.detach() for name, x in leaves.items()}
    heads = zip(*(inputs[name].flatten(0, 1).float() for name in "qk"), strict=True)
    lse = torch.stack([_scores(q, k, causal).logsumexp(-1) for q, k in heads])

    checked = "q" if causal else "k"

    def last_head(dtype: torch.dtype) -> torch.Tensor:
        x = {name: inputs[name][-1, -1].to(dtype).clone().requires_grad_() for name in "qkv"}
        head = _scores(x["q"], x["k"], causal).softmax(-1) @ x["v"]
        return torch.autograd.grad(head, x[checked], d_out[-1, -1].to(dtype))[0]

    return Case(
        name=f"S={tokens} D={dim} {'causal' if causal else 'full'}",
        op="attention_backward",
        inputs=inputs | {"out": out.detach(), "lse": lse.view(out.shape[:3]), "d_out": d_out},
        attrs={"layout": "bhsd", "causal": causal},
        peers={
            "cuDNN": partial(torch.autograd.grad, out, [*leaves.values()], d_out, retain_graph=True)
        },
        output="d" + checked,
        check=accuracy_rule(
            last_head(torch.float64), last_head(out.dtype), lambda grad: grad[-1, -1]
        ),
    )


def cases() -> Iterator[Case]:
    for tokens, dim in SHAPES:
        for causal in (False, True):
            with torch.enable_grad():
                case = _case(tokens, dim, causal)
            yield case
