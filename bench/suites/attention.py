"""attention and its backward pass, against PyTorch's back ends."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from measure import Case, Check, accuracy_rule, random_tensor
from suites.decode import Shape, step_case

BATCH = 4
HEADS = 8
CHECKED_ROWS = 48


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
    """bf16 prefill attention against cuDNN, through PyTorch's scaled_dot_product_attention."""
    for tokens, dim in ((1024, 64), (8192, 64), (1024, 128), (8192, 128), (8192, 256)):
        for causal in (False, True):
            yield dense_case(tokens, dim, causal)


def flash_cases() -> Iterator[Case]:
    """attention.sm80 against PyTorch's FlashAttention-2, which uses the same instructions."""
    for case in cases():
        peer = sdpa(dict(case.inputs), bool(case.attrs["causal"]), SDPBackend.FLASH_ATTENTION)
        yield replace(case, kernel="sm80", peers={"FlashAttention-2": peer})


def _masked_case(name: str, shape: tuple[int, int, int, int], **terms: torch.Tensor) -> Case:
    inputs = {key: random_tensor(*shape) for key in "qkv"}
    joined = terms["mask"]
    if "bias" in terms:  # PyTorch takes one mask, so it gets their sum.
        joined = terms["bias"].where(joined, -torch.inf)

    def attend(dtype: torch.dtype) -> torch.Tensor:
        """The first head."""
        head = {key: x[:1, :1].to(dtype) for key, x in inputs.items()}
        return _scores(head | {"mask": joined[:1, :1]}, False).softmax(-1) @ head["v"]

    return Case(
        name=f"{list(shape)} {name}",
        op="attention",
        inputs=inputs | terms,
        attrs={"layout": "bhsd"},
        peers={"cuDNN": sdpa(inputs | {"mask": joined}, causal=False)},
        check=accuracy_rule(attend(torch.float64), attend(torch.bfloat16), lambda out: out[:1, :1]),
    )


def _padding(batch: int, keys: int) -> torch.Tensor:
    lengths = torch.linspace(keys // 2, keys, batch, device="cuda").view(batch, 1, 1, 1)
    return torch.arange(keys, device="cuda") < lengths


def masked_cases() -> Iterator[Case]:
    """Masks that hide whole blocks, and a bias that a batch shares."""
    padding = _padding(8, 2048)
    for dim in (64, 128):
        shape = (8, 16, 2048, dim)
        yield _masked_case("padding", shape, mask=padding)
        causal = padding.expand(8, 1, 2048, 2048).tril()
        yield _masked_case("padding and causal in one mask", shape, mask=causal)
    for n in (384, 509, 768):
        bias = random_tensor(1, 4, n, n)
        yield _masked_case("padding and bias", (n, 4, n, 32), mask=_padding(n, n), bias=bias)


def _f32_case(shape: tuple[int, int, int, int], causal: bool, biased: bool) -> Case:
    inputs = {name: torch.randn(shape, device="cuda") for name in "qkv"}
    if biased:
        inputs["mask"] = torch.randn(*shape[:3], shape[2], device="cuda")

    def attend(dtype: torch.dtype) -> torch.Tensor:
        """The first head."""
        head = {name: x[:1, :1].to(dtype) for name, x in inputs.items()}
        return _scores(head, causal).softmax(-1) @ head["v"]

    return Case(
        name=f"f32 {list(shape)}{' causal' if causal else ''}{' bias' if biased else ''}",
        op="attention",
        inputs=inputs,
        attrs={"layout": "bhsd", "causal": causal},
        peers={"PyTorch": sdpa(inputs, causal, SDPBackend.EFFICIENT_ATTENTION)},
        check=accuracy_rule(attend(torch.float64), attend(torch.float32), lambda out: out[:1, :1]),
    )


def f32_cases() -> Iterator[Case]:
    """Split products against PyTorch's memory-efficient kernel, which splits into TF32."""
    yield _f32_case((BATCH, HEADS, 2048, 64), causal=False, biased=False)
    yield _f32_case((BATCH, HEADS, 2048, 128), causal=True, biased=False)
    yield _f32_case((1, 16, 768, 24), causal=False, biased=True)


def _scores(x: dict[str, torch.Tensor], causal: bool) -> torch.Tensor:
    """Of one head."""
    scores: torch.Tensor = x["q"] @ x["k"].mT * x["q"].shape[-1] ** -0.5
    if (mask := x.get("mask")) is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    return scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores


CUDNN = {"cuDNN": SDPBackend.CUDNN_ATTENTION}


def _backward_case(
    name: str, inputs: dict[str, torch.Tensor], causal: bool, backends: dict[str, SDPBackend]
) -> Case:
    leaves = {key: inputs[key].detach().requires_grad_() for key in "qkv"}
    with torch.enable_grad():
        outs = {peer: sdpa(inputs | leaves, causal, one)() for peer, one in backends.items()}
    out = next(iter(outs.values())).detach().contiguous()
    d_out = torch.randn_like(out)
    batch, heads = out.shape[:2]

    def head(index: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        parts = {key: x.expand(batch, heads, -1, -1) for key, x in inputs.items()}
        one = {key: x[divmod(index, heads)] for key, x in parts.items()}
        return one | {key: one[key].to(dtype).clone() for key in "qkv"}

    lse = [_scores(head(i, torch.float32), causal).logsumexp(-1) for i in range(batch * heads)]
    checked = "q" if causal else "k"

    def last_head(dtype: torch.dtype) -> torch.Tensor:
        x = head(batch * heads - 1, dtype)
        leaf = x[checked].requires_grad_()
        with torch.enable_grad():
            result = _scores(x, causal).softmax(-1) @ x["v"]
        return torch.autograd.grad(result, leaf, d_out[-1, -1].to(dtype))[0]

    return Case(
        name=name,
        op="attention_backward",
        inputs=inputs | {"out": out, "lse": torch.stack(lse).view(out.shape[:3]), "d_out": d_out},
        attrs={"layout": "bhsd", "causal": causal},
        peers={
            peer: partial(torch.autograd.grad, own, [*leaves.values()], d_out, retain_graph=True)
            for peer, own in outs.items()
        },
        output="d" + checked,
        check=accuracy_rule(
            last_head(torch.float64), last_head(out.dtype), lambda grad: grad[-1, -1]
        ),
    )


def backward_cases() -> Iterator[Case]:
    """bf16 attention_backward against cuDNN's backward pass, through PyTorch's autograd."""
    for tokens, dim in ((1024, 64), (8192, 64), (1024, 128), (8192, 128)):
        for causal in (False, True):
            name = f"S={tokens} D={dim} {'causal' if causal else 'full'}"
            yield _backward_case(name, dense_inputs(tokens, dim), causal, CUDNN)


def backward_masked_cases() -> Iterator[Case]:
    """attention_backward with masks, and with wide heads."""
    keys = torch.arange(1024, device="cuda")
    padding = _padding(8, 1024)
    masks = {
        "padding": padding,
        "padding and causal in one mask": padding & (keys <= keys[:, None]),
        "bias": random_tensor(1, 16, 1024, 1024),
    }
    for dim in (64, 128):
        inputs = {name: random_tensor(8, 16, 1024, dim) for name in "qkv"}
        for kind, mask in masks.items():
            name = f"[8,16,1024,{dim}] {kind}"
            yield _backward_case(name, inputs | {"mask": mask}, False, CUDNN)
    flash = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    for shape, causal in ((2, 8, 2048, 256), True), ((3, 7, 3000, 192), False):
        inputs = {name: random_tensor(*shape) for name in "qkv"}
        name = f"{list(shape)} {'causal' if causal else 'full'}".replace(", ", ",")
        yield _backward_case(name, inputs, causal, CUDNN | flash)


TOKENS = 8192
DIM = 128
WINDOW = 1024
MIXED_LENGTHS = (700, 8192, 33, 2500, 5000, 150, 1024, 7001, 3333, 420, 4096, 319)


def _indices(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _packed(causal: bool) -> Case:
    inputs = {name: random_tensor(sum(MIXED_LENGTHS), HEADS, DIM) for name in "qkv"}
    offsets = _indices([0, *accumulate(MIXED_LENGTHS)])

    def visible(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        own, other = (torch.bucketize(tokens, offsets, right=True) for tokens in (i, j))
        return (own == other) & ((j <= i) | (not causal))

    pairs = sum(n * (n + 1) // 2 if causal else n * n for n in MIXED_LENGTHS)
    return Case(
        name=f"packed {'causal' if causal else 'full'}",
        op="attention",
        inputs={**inputs, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets},
        attrs={"causal": causal},
        peers={},
        check=check_rows(inputs, visible, lambda tensor: tensor.transpose(0, 1)[None]),
        work=4 * HEADS * DIM * pairs,
    )


def _paged(causal: Case, page: int) -> Case:
    pages = BATCH * TOKENS // page
    table = torch.randperm(pages, device="cuda")
    inputs = {
        "q": causal.inputs["q"],
        "block_table": table.view(BATCH, -1).int(),
        "kv_lens": _indices([TOKENS] * BATCH),
    }
    for name in "kv":
        in_order = causal.inputs[name].view(BATCH, HEADS, -1, page, DIM).transpose(1, 2)
        inputs[name] = in_order.reshape(pages, HEADS, page, DIM)[table.argsort()]
    return replace(causal, name=f"causal, pages of {page}", inputs=inputs)


def _masked(full: Case, dtype: torch.dtype) -> Case:
    shown = torch.rand(TOKENS, TOKENS, device="cuda") < 0.5
    mask = shown if dtype == torch.bool else torch.where(shown, 0, -torch.inf).to(dtype)
    inputs = {**full.inputs, "mask": mask}
    return replace(
        full,
        name=f"{str(dtype).removeprefix('torch.')} mask",
        inputs=inputs,
        peers={"cuDNN": sdpa(inputs, causal=False)},
        check=check_rows(inputs, lambda i, j: shown[i, j]),
    )


def _options() -> Iterator[Case]:
    full, causal = (dense_case(TOKENS, DIM, is_causal) for is_causal in (False, True))
    inputs = dict(causal.inputs)
    yield from (full, causal)
    yield replace(
        causal,
        name=f"causal, window of {WINDOW}",
        attrs={**causal.attrs, "window_left": WINDOW - 1},
        check=check_rows(inputs, lambda i, j: (j <= i) & (i - j < WINDOW)),
    )
    yield replace(
        causal,
        name="causal, softcap",
        attrs={**causal.attrs, "softcap": 30.0},
        check=check_rows(inputs, lambda i, j: j <= i, softcap=30),
    )
    yield from (_paged(causal, page) for page in (16, 256))
    yield from (_masked(full, dtype) for dtype in (torch.bool, torch.bfloat16))


def options_cases() -> Iterator[Case]:
    """Prefill attention with other head sizes and with options.

    cuDNN gets the same masks, but runs the plain causal problem beside a window, a softcap or
    pages. Packed sequences have no peer: compare their TFLOP/s with that of the dense rows.
    """
    yield from _options()
    yield from (_packed(causal) for causal in (False, True))
    for tokens, dim, value_dim in ((TOKENS, 192, 128), (TOKENS, 96, 0), (2048, 512, 0)):
        for causal in (False, True):
            yield dense_case(tokens, dim, causal, value_dim)


def unaligned_cases() -> Iterator[Case]:
    """The Hopper kernels for a paged cache whose head size is not a multiple of 8."""
    decode = "sm90_decode_unaligned"
    for dim in (60, 100, 127, 250):
        shape = Shape(f"B=32, 8192 keys, D={dim}", [8192] * 32, 16, dim=dim)
        yield replace(step_case(shape), kernel=decode)
    yield replace(step_case(Shape("B=1, 131072 keys, D=100", [131072], 16, dim=100)), kernel=decode)
    chunk = Shape("B=4, 1024 queries, 4096 keys, D=100", [4096] * 4, 16, dim=100, queries=1024)
    for kernel in ("sm90_unaligned", decode):
        yield replace(step_case(chunk), kernel=kernel, unit="TFLOP/s", work=None)
