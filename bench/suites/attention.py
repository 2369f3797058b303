"""bf16 prefill attention against cuDNN, through PyTorch's scaled_dot_product_attention."""

from collections.abc import Callable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from measure import Case, Check, accuracy_rule

BATCH = 4
HEADS = 8
CHECKED_ROWS = 48


def random_tensor(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def sdpa(
    inputs: dict[str, torch.Tensor], causal: bool, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION
) -> Callable[[], torch.Tensor]:
    """The peer on [B,H,S,D] inputs, held to one back end."""

    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                inputs["q"], inputs["k"], inputs["v"], inputs.get("mask"), is_causal=causal
            )

    return run


def check_rows(
    inputs: dict[str, torch.Tensor],
    visible: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    as_bhsd: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    softcap: float = 0,
) -> Check:
    """Checks some rows of every head. `visible` takes a column of queries and a row of keys."""
    q, k, v = (as_bhsd(inputs[name]) for name in "qkv")
    rows = torch.linspace(0, q.shape[2] - 1, CHECKED_ROWS, device="cuda").long()
    hidden = ~visible(rows[:, None], torch.arange(k.shape[2], device="cuda")[None])

    def attend(dtype: torch.dtype) -> torch.Tensor:
        scores = q[:, :, rows].to(dtype) @ k.to(dtype).mT * q.shape[3] ** -0.5
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.to(dtype)

    return accuracy_rule(
        attend(torch.float64), attend(q.dtype), lambda out: as_bhsd(out)[:, :, rows]
    )


def dense_inputs(tokens: int, dim: int, value_dim: int = 0) -> dict[str, torch.Tensor]:
    dims = {"q": dim, "k": dim, "v": value_dim or dim}
    return {name: random_tensor(BATCH, HEADS, tokens, size) for name, size in dims.items()}


def dense_case(tokens: int, dim: int, causal: bool, value_dim: int = 0) -> Case:
    inputs = dense_inputs(tokens, dim, value_dim)
    peers = {"cuDNN": sdpa(inputs, causal)}
    if dim > 256:
        peers = {"PyTorch": sdpa(inputs, causal, SDPBackend.EFFICIENT_ATTENTION)}
    sizes = f"S={tokens} D={dim}" + (f"/{value_dim}" if value_dim else "")
    return Case(
        name=f"{sizes} {'causal' if causal else 'full'}",
        op="attention",
        inputs=inputs,
        attrs={"layout": "bhsd", "causal": causal},
        peers=peers,
        check=check_rows(inputs, lambda i, j: (j <= i) | (not causal)),
    )


def cases() -> Iterator[Case]:
    for tokens, dim in ((1024, 64), (8192, 64), (1024, 128), (8192, 128), (8192, 256)):
        for causal in (False, True):
            yield dense_case(tokens, dim, causal)
