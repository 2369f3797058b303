"""Stand-ins for cuEquivariance's triangle attention and attention with a pair bias."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from kernelserve import _arrays, _dtypes, _grad
from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._errors import InvalidArgument, Unimplemented
from kernelserve._steps import Step
from kernelserve.torch import operands
from kernelserve.torch.compiler import graph_break
from kernelserve.torch.operands import autocast
from kernelserve.torch.weights import as_inputs


def _forbid_backward(results: Iterable[Tensor], inputs: Iterable[object], name: str) -> None:
    if sources := _grad.tracked(inputs):
        for result in results:
            _grad.forbid_backward(result, sources, f"kernelserve.torch.{name} has no gradients")


def _five_axes(tensor: Tensor, name: str) -> Tensor:
    _arrays.require_plain(tensor, name)
    return tensor.reshape((1,) * (5 - tensor.ndim) + tuple(tensor.shape))


@graph_break
def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
    client: Client | None = None,
) -> Tensor:
    """cuEquivariance's function of this name. As there, the result always has a batch axis."""
    if return_aux:
        raise Unimplemented("triangle_attention has no return_aux")
    inputs = {n: _five_axes(autocast(t, n), n) for n, t in {"q": q, "k": k, "v": v}.items()}
    inputs["bias"] = _five_axes(bias, "bias")
    if kv_lengths is not None:
        if mask is not None:
            raise InvalidArgument("give either mask or kv_lengths, not both")
        mask = torch.arange(inputs["k"].shape[-2], device=kv_lengths.device) < kv_lengths
    if mask is not None:
        inputs["mask"] = _five_axes(mask, "mask")
    out = operands.output_like(inputs["q"], inputs["q"].shape)
    step = Step("triangle_attention_core", inputs, out=out, scale=scale)
    (client or default_client())._perform([step])
    _forbid_backward([out], [q, k, v, bias], "triangle_attention")
    return out.to(inputs["q"].dtype)


class _Layer:
    """Collects steps. `weights` has cuEquivariance's names, such as `w_ln_a` and `b_proj_q`."""

    def __init__(self, weights: Mapping[str, Any], dtype: torch.dtype, norm: str, eps: float):
        self.steps: list[Step] = []
        self.weights, self._dtype, self._norm, self._eps = weights, dtype, norm, eps

    def add(self, op: str, inputs: Mapping[str, object], **options: Any) -> Step:
        self.steps.append(Step(op, inputs, **options))
        return self.steps[-1]

    def norm(self, name: str, x: object) -> Step:
        affine = {"weight": self.weights.get(f"w_{name}"), "bias": self.weights.get(f"b_{name}")}
        return self.add(self._norm, {"x": x, **affine}, eps=self._eps, label=name)

    def linear(self, name: str, x: object, **options: Any) -> Step:
        inputs = {"x": x}
        for ours, theirs in (("weight", f"w_{name}"), ("bias", f"b_{name}")):
            if (value := self.weights.get(theirs)) is not None:
                if _arrays.floating_dtype(value) != _dtypes.parse(self._dtype):
                    value = self.add("cast", {"x": value}, out_dtype=self._dtype)
                inputs[ours] = value
        return self.add("fused_linear", inputs, label=name, **options)

    def pair_bias(self, z: Tensor, out: Tensor | None) -> Step:
        weights = self.weights
        if self._norm == "layer_norm" and "w_ln_z" in weights and "b_proj_z" not in weights:
            inputs = {"z": z, "norm.weight": weights["w_ln_z"], "norm.bias": weights.get("b_ln_z")}
            inputs["proj.weight"] = weights.get("w_proj_z")
            precision = "default" if self._dtype.itemsize == 2 else "exact"
            options = {"eps": self._eps, "precision": precision, "out_dtype": self._dtype}
            return self.add("pair_bias", inputs, out=out, **options)
        projected = self.linear("proj_z", self.norm("ln_z", z.to(self._dtype)))
        return self.add("transpose", {"x": projected}, perm=(0, 3, 1, 2), out=out)

    def heads(self, name: str, x: Step, shape: tuple[int, ...]) -> Step:
        x = self.linear(f"proj_{name}", x)
        if self.weights.keys() & {f"w_ln_{name}", f"b_ln_{name}"}:
            x = self.norm(f"ln_{name}", x)
        return self.add("transpose", {"x": self.reshape(x, shape)}, axis0=2, axis1=3)

    def reshape(self, x: object, shape: tuple[int, ...]) -> Step:
        return self.add("reshape", {"x": x}, shape=shape)


def _key_mask(mask: Tensor, batch: int, replicas: int, n: int, inf: float) -> Tensor:
    _arrays.require_plain(mask, "mask")
    if mask.shape not in ((batch, n), (batch * replicas, n)):
        raise InvalidArgument(f"mask is {list(mask.shape)}; expected [B,N] or [B*M,N]")
    if inf < 1e4:
        raise Unimplemented(f"inf is {inf}; a mask hides keys wholly, so it must be 1e4 or more")
    mask = mask != 0
    if inf < 1e8:  # The logits survive the subtraction, so hiding every key hides none.
        mask = mask | ~mask.any(-1, keepdim=True)
    return mask.reshape(batch, -1, 1, 1, n).expand(-1, replicas, -1, -1, -1)


@graph_break
def attention_pair_bias(
    single_repr: Tensor,
    pair_repr: Tensor,
    mask: Tensor | None,
    num_heads: int,
    w_ln_a: Tensor,
    b_ln_a: Tensor | None,
    w_proj_q: Tensor,
    b_proj_q: Tensor | None,
    w_proj_k: Tensor,
    w_proj_v: Tensor,
    w_proj_g: Tensor,
    w_proj_o: Tensor,
    w_proj_z: Tensor | None = None,
    b_proj_o: Tensor | None = None,
    b_proj_z: Tensor | None = None,
    w_ln_z: Tensor | None = None,
    b_ln_z: Tensor | None = None,
    inf: float = 1e6,
    eps: float = 1e-5,
    attn_scale: float | None = None,
    return_z_proj: bool = False,
    is_cached_z_proj: bool = False,
    *,
    b_proj_k: Tensor | None = None,
    b_proj_v: Tensor | None = None,
    w_ln_q: Tensor | None = None,
    b_ln_q: Tensor | None = None,
    w_ln_k: Tensor | None = None,
    b_ln_k: Tensor | None = None,
    b_proj_g: Tensor | None = None,
    norm_kind: str = "layer_norm",
    client: Client | None = None,
) -> tuple[Tensor, Tensor | None]:
    """cuEquivariance's function of this name. The weights stay resident while they live."""
    weights = {n: v for n, v in locals().items() if n[:2] in ("w_", "b_") and v is not None}
    if norm_kind not in ("layer_norm", "rms_norm"):
        raise InvalidArgument(f"norm_kind is {norm_kind!r}; expected 'layer_norm' or 'rms_norm'")
    if w_proj_z is None and not is_cached_z_proj:
        raise InvalidArgument("w_proj_z is needed, unless is_cached_z_proj is set")
    s = autocast(single_repr, "single_repr")
    _arrays.require_plain(pair_repr, "pair_repr")
    if s.ndim != 3 or pair_repr.ndim != 4 or not len(pair_repr) or len(s) % len(pair_repr):
        shapes = f"{list(s.shape)} and {list(pair_repr.shape)}"
        raise InvalidArgument(
            f"single_repr and pair_repr are {shapes}; expected [B*M,N,D], [B,...]"
        )
    batch, replicas, n = len(pair_repr), len(s) // len(pair_repr), s.shape[1]
    client, out = client or default_client(), operands.output_like(s, s.shape)
    layer = _Layer(as_inputs(client, weights), out.dtype, norm_kind, eps)

    bias, z_proj, results = pair_repr, pair_repr, [out]
    if not is_cached_z_proj:
        z_proj = operands.output_like(s, (batch, num_heads, n, n)) if return_z_proj else None
        bias = layer.pair_bias(pair_repr, z_proj)
        results += [z_proj] if return_z_proj else []
    # The replicas share a bias and have a mask each, as the rows of triangle attention do.
    x = layer.norm("ln_a", s)
    core: dict[str, object] = {
        c: layer.heads(c, x, (batch, replicas, n, num_heads, -1)) for c in "qkv"
    }
    core["bias"] = layer.reshape(bias, (batch, 1, num_heads, n, n))
    core["mask"] = None if mask is None else _key_mask(mask, batch, replicas, n, inf)
    heads = layer.add("triangle_attention_core", core, scale=attn_scale)
    heads = layer.reshape(layer.add("transpose", {"x": heads}, axis0=2, axis1=3), (len(s), n, -1))
    gate = layer.add("sigmoid", {"x": layer.linear("proj_g", x)})
    layer.linear("proj_o", layer.add("mul", {"a": gate, "b": heads}), out=out)
    client._perform(layer.steps)
    _forbid_backward(results, [single_repr, pair_repr, *weights.values()], "attention_pair_bias")
    return out.to(s.dtype), z_proj if return_z_proj else None
