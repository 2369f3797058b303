"""Decode against PyTorch's attention, which gets the same keys unpaged and heads first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from measure import Case, Check, OwnPeer, accuracy_rule, random_tensor


@dataclass
class Shape:
    """One decode step. A page size of 0 stands for an unpaged cache."""

    name: str
    lengths: Sequence[int]
    page: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    queries: int = 1
    value_dim: int = 0  # If set, the cache is latent: the values are the first of each key.


SHAPES = [
    *(Shape("B=32, 8192 keys", [8192] * 32, page) for page in (16, 256, 1, 0)),
    *(Shape("B=1, 131072 keys", [131072], page) for page in (16, 256)),
    Shape("B=29, 9001 keys", [9001] * 29, 16),
    Shape("B=256, 1024 keys", [1024] * 256, 16),
    Shape("B=1, 4096 keys", [4096], 16),
    Shape("65536 keys and 63 x 1000", [1000] * 63 + [65536], 16),
    Shape("B=32, 8192 keys, D=64", [8192] * 32, 16, dim=64),
    Shape("B=32, 4096 keys, D=256", [4096] * 32, 16, dim=256),
    Shape("B=32, 8192 keys, 64 heads, 8 queries", [8192] * 32, 16, heads=64, queries=8),
]


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """One sequence in eager PyTorch; every tensor is [tokens, heads, D]."""
    grouped = q.unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->qhgk", grouped, k) * q.shape[-1] ** -0.5
    return torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)


def _check_last_sequence(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Check:
    exact = _attend(q.double(), k.double(), v.double())
    return accuracy_rule(exact, _attend(q, k, v), lambda out: out[-1])


def step_case(shape: Shape) -> Case:
    batch, longest = len(shape.lengths), max(shape.lengths)
    page = shape.page or longest
    counts = [-(-length // page) for length in shape.lengths]
    order = (torch.randperm if shape.page else torch.arange)(sum(counts), device="cuda")
    table = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), batch_first=True)
    q = random_tensor(batch, shape.queries, shape.heads, shape.dim)
    k = random_tensor(sum(counts), page, shape.kv_heads, shape.dim)
    v = k[..., : shape.value_dim] if shape.value_dim else random_tensor(*k.shape)
    cache = {"k": k} if shape.value_dim else {"k": k, "v": v}
    inputs = {"q": q, **cache}
    if shape.page:
        inputs["block_table"] = table.int()
        inputs["kv_lens"] = torch.tensor(shape.lengths, dtype=torch.int32, device="cuda")

    peers = {}
    if min(shape.lengths) == longest:
        unpaged = [q, *(x[table].flatten(1, 2)[:, :longest] for x in (k, v))]
        if shape.value_dim:  # Heads become queries, or PyTorch would copy the cache for each.
            unpaged[0] = q.flatten(1, 2).unsqueeze(2)
        operands = (x.transpose(1, 2).contiguous() for x in unpaged)
        peers["PyTorch"] = partial(scaled_dot_product_attention, *operands, enable_gqa=True)
    last = (x[table[-1]].flatten(0, 1)[: shape.lengths[-1]] for x in (k, v))
    return Case(
        name=f"{shape.name}, " + (f"pages of {page}" if shape.page else "unpaged"),
        op="attention",
        inputs=inputs,
        peers=peers,
        check=_check_last_sequence(q[-1], *last),
        attrs={"value_dim": shape.value_dim} if shape.value_dim else {},
        unit="GB/s",
        work=len(cache) * sum(shape.lengths) * k[0, 0].nbytes + 2 * q.nbytes,
    )


def cases() -> Iterator[Case]:
    return map(step_case, SHAPES)


def latent_cases() -> Iterator[Case]:
    """DeepSeek-V3's cache, with all of its heads and with a shard's."""
    for heads, queries in (16, 1), (16, 2), (128, 1), (128, 2):
        for batch, keys in (128, 8192), (32, 4096), (1, 32768):
            name = f"B={batch}, {keys} keys, {heads} heads, {queries} queries"
            case = step_case(Shape(name, [keys] * batch, 64, heads, 1, 576, queries, 512))
            if heads == 128:
                case = replace(case, unit="TFLOP/s", work=None)
            yield case


def mixed_cases() -> Iterator[Case]:
    """A chunk among single tokens in one call, against one call for each kind."""
    for chunk, tokens, keys in (2048, 127, 4096), (3000, 50, 7000):
        step = step_case(Shape("", [keys] * (1 + tokens), 16))
        q = torch.cat([random_tensor(chunk, *step.inputs["q"].shape[2:]), step.inputs["q"][1:, 0]])
        offsets = torch.tensor([0, *range(chunk, len(q) + 1)], dtype=torch.int32, device="cuda")
        parts = [
            dict(step.inputs)
            | {name: step.inputs[name][rows].clone() for name in ("block_table", "kv_lens")}
            | {"q": queries}
            for rows, queries in ((slice(1), q[None, :chunk]), (slice(1, None), q[chunk:, None]))
        ]
        attrs = {"causal": True}
        yield replace(
            step,
            name=f"{chunk} queries and {tokens} tokens, {keys} keys",
            inputs={**step.inputs, "q": q, "cu_seqlens_q": offsets},
            attrs=attrs,
            peers={"two calls": [OwnPeer("attention", part, attrs, "") for part in parts]},
            unit="TFLOP/s",
            work=None,
        )
