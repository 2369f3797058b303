"""Stand-ins for cuEquivariance's triangle attention and attention with a pair bias."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernelserve import _grad
from kernelserve._client import Client
from kernelserve._errors import InvalidArgument, Unimplemented
from kernelserve.torch import functions, library, operands
from kernelserve.torch.compiler import is_traced
from kernelserve.torch.operands import Operand, checked, with_rank
from kernelserve.torch.request import Request, client_for


def triangle_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    bias: Operand,
    mask: Operand | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
    client: Client | None = None,
) -> Tensor:
    """cuEquivariance's function of this name. As there, the result always has a batch axis."""
    if return_aux:
        raise Unimplemented("triangle_attention has no return_aux")
    autocast = operands.autocast_of(q, k, v)
    inputs = {n: operands.activation(t, n, autocast) for n, t in {"q": q, "k": k, "v": v}.items()}
    inputs["bias"] = checked(bias, "bias")
    if kv_lengths is not None:
        if mask is not None:
            raise InvalidArgument("give either mask or kv_lengths, not both")
        mask = torch.arange(k.shape[-2], device=kv_lengths.device) < kv_lengths
    if mask is not None:
        inputs["mask"] = checked(mask, "mask")
    inputs = {name: with_rank(value, 5) for name, value in inputs.items()}
    out = library.call("triangle_attention_core", client, inputs, scale=scale, autocast=autocast)
    return operands.widened(out, q)


class _Layer:
    """Makes a call for each part of the layer, which autograd and the compiler can follow.

    `weights` has cuEquivariance's names, such as `w_ln_a` and `b_proj_q`.
    """

    def __init__(
        self,
        client: Client | None,
        weights: Mapping[str, Any],
        dtype: torch.dtype,
        norm: str,
        eps: float,
    ) -> None:
        self.client, self.weights, self.dtype, self.kind, self.eps = (
            client,
            weights,
            dtype,
            norm,
            eps,
        )

    def call(self, op: str, inputs: Mapping[str, Any], **attrs: Any) -> Any:
        return library.call(op, self.client, inputs, **attrs)

    def norm(self, name: str, x: Any) -> Any:
        affine = {"weight": self.weights.get(f"w_{name}"), "bias": self.weights.get(f"b_{name}")}
        given = {kind: value for kind, value in affine.items() if value is not None}
        return self.call(self.kind, {"x": x, **given}, eps=self.eps, label=name)

    def linear(self, name: str, x: Any) -> Any:
        weight, bias = self.weights[f"w_{name}"], self.weights.get(f"b_{name}")
        if isinstance(weight, Tensor) and operands.autocast_dtype(weight) != x.dtype:
            weight = weight.to(x.dtype)
        return functions.linear(x, weight, bias, client=self.client)

    def pair_bias(self, z: Any) -> Any:
        z = z.to(self.dtype) if isinstance(z, Tensor) else z
        return self.permute(self.linear("proj_z", self.norm("ln_z", z)), (0, 3, 1, 2))

    def heads(self, name: str, x: Any, shape: tuple[int, ...]) -> Any:
        x = self.linear(f"proj_{name}", x)
        if f"w_ln_{name}" in self.weights or f"b_ln_{name}" in self.weights:
            x = self.norm(f"ln_{name}", x)
        return self.permute(self.reshape(x, shape), (0, 1, 3, 2, 4))

    def gated(self, gate: Any, x: Any) -> Any:
        return gate.sigmoid() * x

    def permute(self, x: Any, order: tuple[int, ...]) -> Any:
        return x.permute(order)

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        return operands.reshape(x, shape)

    def results(self, out: Any, z_proj: Any, _like: Operand, _shape: Any) -> tuple[Any, Any]:
        return out, z_proj


class _OneRequest(_Layer):
    """Collects the parts as the steps of one request."""

    def __init__(self, client: Client, *settings: Any) -> None:
        super().__init__(client, *settings)
        self._request = Request(client, {})
        self._weight_ids = set(map(id, self.weights.values()))

    def call(self, op: str, inputs: Mapping[str, Any], **attrs: Any) -> Any:
        placed = {n: self._request.place(v, id(v) in self._weight_ids) for n, v in inputs.items()}
        return self._request.add(op, placed, **attrs)

    def linear(self, name: str, x: Any) -> Any:
        inputs = {"x": x}
        for ours, theirs in (("weight", f"w_{name}"), ("bias", f"b_{name}")):
            if theirs in self.weights:
                inputs[ours] = self._request.place(self.weights[theirs], True, self.dtype)
        return self._request.add("fused_linear", inputs, label=name)

    def pair_bias(self, z: Any) -> Any:
        weights = self.weights
        if self.kind != "layer_norm" or "w_ln_z" not in weights or "b_proj_z" in weights:
            return super().pair_bias(z)
        inputs = {"z": z, "norm.weight": weights["w_ln_z"], "norm.bias": weights.get("b_ln_z")}
        inputs["proj.weight"] = weights["w_proj_z"]
        precision = "default" if self.dtype.itemsize == 2 else "exact"
        return self.call(
            "pair_bias", inputs, eps=self.eps, precision=precision, out_dtype=self.dtype
        )

    def gated(self, gate: Any, x: Any) -> Any:
        return self.call("mul", {"a": self.call("sigmoid", {"x": gate}), "b": x})

    def permute(self, x: Any, order: tuple[int, ...]) -> Any:
        return self.call("transpose", {"x": x}, perm=order)

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        return self.call("reshape", {"x": x}, shape=shape)

    def results(self, out: Any, z_proj: Any, like: Operand, shape: Any) -> tuple[Any, Any]:
        out.out = self._request.output(like, like.shape, self.dtype)
        if z_proj is not None:
            z_proj.out = self._request.output(like, shape, self.dtype)
        self._request.run()
        return out.out, None if z_proj is None else z_proj.out


def _key_mask(given: Operand, batch: int, replicas: int, n: int, inf: float) -> Tensor:
    mask = operands.require_tensor(checked(given, "mask"), "the mask of attention_pair_bias")
    if mask.shape != (batch, n) and mask.shape != (batch * replicas, n):
        raise InvalidArgument(f"mask is {list(mask.shape)}; expected [B,N] or [B*M,N]")
    if inf < 1e4:
        raise Unimplemented(f"inf is {inf}; a mask hides keys wholly, so it must be 1e4 or more")
    mask = mask != 0
    if inf < 1e8:  # The logits survive the subtraction, so hiding every key hides none.
        mask = mask | ~mask.any(-1, keepdim=True)
    return mask.reshape(batch, -1, 1, 1, n).expand(-1, replicas, -1, -1, -1)


def attention_pair_bias(
    single_repr: Operand,
    pair_repr: Operand,
    mask: Operand | None,
    num_heads: int,
    w_ln_a: Operand,
    b_ln_a: Operand | None,
    w_proj_q: Operand,
    b_proj_q: Operand | None,
    w_proj_k: Operand,
    w_proj_v: Operand,
    w_proj_g: Operand,
    w_proj_o: Operand,
    w_proj_z: Operand | None = None,
    b_proj_o: Operand | None = None,
    b_proj_z: Operand | None = None,
    w_ln_z: Operand | None = None,
    b_ln_z: Operand | None = None,
    inf: float = 1e6,
    eps: float = 1e-5,
    attn_scale: float | None = None,
    return_z_proj: bool = False,
    is_cached_z_proj: bool = False,
    *,
    b_proj_k: Operand | None = None,
    b_proj_v: Operand | None = None,
    w_ln_q: Operand | None = None,
    b_ln_q: Operand | None = None,
    w_ln_k: Operand | None = None,
    b_ln_k: Operand | None = None,
    b_proj_g: Operand | None = None,
    norm_kind: str = "layer_norm",
    client: Client | None = None,
) -> tuple[Tensor, Tensor | None]:
    """cuEquivariance's function of this name. The weights stay resident while they live."""
    modules = {
        "ln_a": (w_ln_a, b_ln_a),
        "ln_z": (w_ln_z, b_ln_z),
        "ln_q": (w_ln_q, b_ln_q),
        "ln_k": (w_ln_k, b_ln_k),
        "proj_q": (w_proj_q, b_proj_q),
        "proj_k": (w_proj_k, b_proj_k),
        "proj_v": (w_proj_v, b_proj_v),
        "proj_g": (w_proj_g, b_proj_g),
        "proj_o": (w_proj_o, b_proj_o),
        "proj_z": (w_proj_z, b_proj_z),
    }
    weights = {
        f"{kind}_{name}": checked(value, f"{kind}_{name}")
        for name, pair in modules.items()
        for kind, value in zip("wb", pair, strict=True)
        if value is not None
    }
    if norm_kind not in ("layer_norm", "rms_norm"):
        raise InvalidArgument(f"norm_kind is {norm_kind!r}; expected 'layer_norm' or 'rms_norm'")
    if w_proj_z is None and not is_cached_z_proj:
        raise InvalidArgument("w_proj_z is needed, unless is_cached_z_proj is set")
    s = operands.activation(single_repr, "single_repr", operands.autocast_of(single_repr))
    z = checked(pair_repr, "pair_repr")
    if s.ndim != 3 or z.ndim != 4 or z.shape[0] == 0 or s.shape[0] % z.shape[0]:
        shapes = f"{list(s.shape)} and {list(z.shape)}"
        raise InvalidArgument(
            f"single_repr and pair_repr are {shapes}; expected [B*M,N,D], [B,...]"
        )
    batch, replicas, n = z.shape[0], s.shape[0] // z.shape[0], s.shape[1]
    settings = weights, operands.result_dtype(operands.dtype_of(s)), norm_kind, eps
    given = [s, z, *weights.values()]
    if is_traced() or _grad.tracked(given):
        layer = _Layer(client, *settings)
    else:
        layer = _OneRequest(client_for(given, client), *settings)

    bias = z if is_cached_z_proj else layer.pair_bias(z)
    # The replicas share a bias and have a mask each, as the rows of triangle attention do.
    x = layer.norm("ln_a", s)
    core = {c: layer.heads(c, x, (batch, replicas, n, num_heads, -1)) for c in "qkv"}
    core["bias"] = layer.reshape(bias, (batch, 1, num_heads, n, n))
    core["mask"] = None if mask is None else _key_mask(mask, batch, replicas, n, inf)
    heads = layer.call("triangle_attention_core", core, scale=attn_scale)
    heads = layer.reshape(layer.permute(heads, (0, 1, 3, 2, 4)), (s.shape[0], n, -1))
    out = layer.linear("proj_o", layer.gated(layer.linear("proj_g", x), heads))
    fresh = bias if return_z_proj and not is_cached_z_proj else None
    out, z_proj = layer.results(out, fresh, s, (batch, num_heads, n, n))
    return operands.widened(out, s), z if return_z_proj and is_cached_z_proj else z_proj
