"""Runs the Pairformer stacks and pair sublayers of another library's model on the server."""

import inspect
import threading
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from kernelserve import _arrays, _grad
from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._errors import InvalidArgument, NotFound, Unimplemented
from kernelserve._program import Program
from kernelserve._steps import Input
from kernelserve.models import bulk, pairformer
from kernelserve.models.pairformer import MASKS, ROLES, Sublayer
from kernelserve.models.pairformer_names import Library
from kernelserve.torch import libraries, operands
from kernelserve.torch.compiler import graph_break
from kernelserve.torch.watch import Watch

M = TypeVar("M", bound=Module)

# The libraries use their transitions' class for much else, which is too small to be worth a call.
_PAIR_TRANSITIONS = ("", "transition_z", "z_transition", "pair_transition")
_RANKS = {"s": 2, "z": 3}  # Without the batch.
_NO_GRADIENTS = "kernelserve.torch.accelerate computes no gradients"


@dataclass(frozen=True)
class _Options:
    client: Client | None
    precision: str | None
    pair_dtype: torch.dtype | None
    progress: bool


@dataclass
class _Loaded:
    """A module's weights on a server, and a program for each way in which it has been called."""

    client: Client
    library: Library
    sublayers: list[Sublayer]
    inputs: set[str]
    programs: dict[Hashable, Program] = field(default_factory=dict)

    def run(
        self,
        inputs: Mapping[str, Tensor],
        precisions: Mapping[str, str],
        masks_transitions: bool = True,
        **attrs: object,
    ) -> dict[str, Tensor]:
        key = (*inputs, *precisions.items(), masks_transitions, *attrs.items())
        if key not in self.programs:
            sublayers = [
                s
                if masks_transitions or ROLES[s.role].op != "transition"
                else replace(s, is_masked=False)
                for s in self.sublayers
            ]
            opened = {name: Input(name) for name in inputs}
            steps, outputs = pairformer.build(sublayers, opened, precisions, **attrs)
            self.programs[key] = self.client.program(steps, outputs=outputs)
        out = {t: operands.output_like(inputs[t], inputs[t].shape) for t in precisions}
        self.programs[key](inputs, out=out)
        return out


def _tensor(value: object, name: str, rank: int) -> Tensor:
    _arrays.require_plain(value, name)
    if not isinstance(value, Tensor) or value.ndim < rank:
        raise InvalidArgument(f"{name} must be a tensor with at least {rank} axes")
    return value


def _promoted(dtype: torch.dtype, library: Library, mask: Tensor | None) -> torch.dtype:
    """A library that multiplies a transition's update by an f32 mask goes on in f32."""
    if mask is None or "pair_transition" in library.unmasked:
        return dtype
    return torch.promote_types(dtype, mask.dtype)


class _Runner:
    """What an accelerated module keeps. It must not hold the module, or that would be a cycle."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._watch: Watch | None = None
        self._loaded: _Loaded | None = None  # None if the module must run as its library wrote it.

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the module uploads its own weights."""
        return _Runner, (self._options,)

    def call(self, module: Module, given: Mapping[str, Any]) -> dict[str, Tensor] | None:
        """Gives the new value of each track, or None if the module's own code must run."""
        try:
            return self._attempt(module, given)
        except NotFound:  # The server has restarted, and the weights have gone with it.
            self._watch = None
            return self._attempt(module, given)

    def _attempt(self, module: Module, given: Mapping[str, Any]) -> dict[str, Tensor] | None:
        watch, loaded = self._current(module)
        if loaded is None:
            return None
        if libraries.kind_of(module) in ("stack", "block"):
            results = self._run_blocks(loaded, given)
        else:
            results = self._run_sublayer(loaded, given)
        if sources := _grad.tracked([*given.values(), *watch.parameters]):
            for name, result in results.items():
                results[name] = result.detach()  # Autograd marks it as changed, so not as a view.
                _grad.forbid_backward(results[name], sources, _NO_GRADIENTS)
        return results

    def _current(self, module: Module) -> tuple[Watch, _Loaded | None]:
        client = self._options.client or default_client()
        with self._lock:
            watch = self._watch
            if not watch or watch.sees_change() or (self._loaded and self._loaded.client != client):
                self._watch = self._loaded = None
                watch = Watch(module)
            if module.training or watch.is_training():
                raise Unimplemented(
                    f"this {type(module).__name__} is in training mode, but {_NO_GRADIENTS} and"
                    " has no dropout; call its eval(), or train a model that is not accelerated"
                )
            if not self._watch:
                self._loaded = self._load(module, watch, client)
                self._watch = watch
            return watch, self._loaded

    def _load(self, module: Module, watch: Watch, client: Client) -> _Loaded | None:
        try:
            library, sublayers = libraries.read(module)
        except InvalidArgument as error:
            name = type(module).__name__
            warnings.warn(f"this {name} runs its own, slower code: {error}", stacklevel=1)
            return None
        watch.follow_values()
        arrays = [array for sublayer in sublayers for array in sublayer.weights.values()]
        progress = self._options.progress and libraries.kind_of(module) == "stack"
        tensors = iter(bulk.put_all(client, arrays, progress))
        sublayers = [replace(s, weights={n: next(tensors) for n in s.weights}) for s in sublayers]
        return _Loaded(client, library, sublayers, pairformer.inputs_of(sublayers))

    def _precision(self, products: torch.dtype) -> str:
        # Products in bf16 have fewer bits than TF32, so PyTorch's `allow_tf32` does not allow them.
        return self._options.precision or ("default" if products.itemsize == 2 else "exact")

    def _run_blocks(self, loaded: _Loaded, given: Mapping[str, Any]) -> dict[str, Tensor]:
        tracks = {t: _tensor(given.get(t), t, _RANKS[t]) for t in _RANKS if t in loaded.inputs}
        batch = operands.broadcast([x.shape[: -_RANKS[t]] for t, x in tracks.items()], "s and z")
        masks = {"s": given.get("single_mask", given.get("mask")), "z": given["pair_mask"]}
        masks_transitions = bool(given.get("_mask_trans", True))
        inputs, precisions, dtypes = {}, {}, {}
        for track, x in tracks.items():
            rank, is_autocast = _RANKS[track], torch.is_autocast_enabled(x.device.type)
            is_f32 = is_autocast and track in loaded.library.f32_tracks
            dtype = torch.float32 if is_f32 else x.dtype
            if masks_transitions:
                dtype = _promoted(dtype, loaded.library, masks[track])
            dtypes[track] = dtype
            if track == "z":
                dtype = self._options.pair_dtype or dtype
            inputs[track] = operands.flatten_batch(x.to(dtype), batch, rank).contiguous()
            is_own = track in loaded.library.ignores_autocast
            products = dtype if is_own else operands.autocast_dtype(inputs[track])
            precisions[track] = self._precision(products)
            if masks[track] is not None and MASKS[track] in loaded.inputs:
                mask = operands.expand_mask(masks[track], (*batch, *x.shape[-rank:-1]))
                inputs[MASKS[track]] = operands.flatten_batch(mask, batch, rank - 1)
        results = loaded.run(inputs, precisions, masks_transitions)
        return {t: y.reshape(*batch, *y.shape[1:]).to(dtypes[t]) for t, y in results.items()}

    def _run_sublayer(self, loaded: _Loaded, given: Mapping[str, Any]) -> dict[str, Tensor]:
        op = ROLES[loaded.sublayers[0].role].op
        rank = 1 if op == "transition" else 3
        x = _tensor(given.get("x", given.get("z")), "the input", rank)
        # With these, Protenix's and OpenFold3's TriMul gives the sum in place of the update.
        adds = given.get("inplace_safe") and given.get("_add_with_inplace")
        attrs = {"residual": bool(adds and not given.get("use_cueq_triangle_kernels"))}
        if op == "triangle_attention":
            attrs["transpose_bias"] = bool(given.get("transpose_bias"))
        dtype, batch = operands.autocast_dtype(x), tuple(x.shape[:-rank])
        inputs = {"z": operands.flatten_batch(x, batch, rank).contiguous()}
        if given.get("mask") is not None:
            mask = operands.expand_mask(given["mask"], x.shape[:-1])
            inputs["pair_mask"] = mask.reshape(inputs["z"].shape[:-1])
        y = loaded.run(inputs, {"z": self._precision(dtype)}, **attrs)["z"]
        if op == "transition":
            dtype = _promoted(dtype, loaded.library, given.get("mask", x))
        return {"z": y.reshape(x.shape).to(x.dtype if attrs["residual"] else dtype)}


def _new(base: Any) -> Module:
    return object.__new__(_accelerated(base))


@cache
def _accelerated(base: Any) -> type[Module]:
    """A subclass with the same name, and a `forward` with the same signature."""
    signature = inspect.signature(base.forward)

    @wraps(base.forward)
    @graph_break
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(self, *args, **kwargs).arguments
        results = self._kernelserve.call(self, given)
        if results is None:
            return base.forward(self, *args, **kwargs)
        return (results.get("s", given["s"]), results["z"]) if "s" in given else results["z"]

    def reduce(self: Module, _protocol: int) -> tuple[object, ...]:
        """By its name, pickle would find the library's class."""
        return _new, (base,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def accelerate(
    model: M,
    *,
    client: Client | None = None,
    precision: str | None = None,
    pair_dtype: torch.dtype | None = None,
    progress: bool = True,
) -> M:
    """Changes a Boltz, Protenix or OpenFold3 model, or a part of one, in place, and gives it back.

    Each Pairformer stack then runs as one call, as does each block or pair sublayer outside one.
    Weights are uploaded at their first use, and again after any change. `precision` is the
    operators' attribute, and by default follows autocast. `pair_dtype` is what z is held in
    between the sublayers of a block or a stack.
    """
    if precision not in (None, "default", "exact"):
        raise InvalidArgument(f"precision is {precision!r}; expected 'default' or 'exact'")
    if pair_dtype not in (None, torch.float32, torch.bfloat16):
        raise InvalidArgument(f"pair_dtype is {pair_dtype!r}; expected torch.float32 or bfloat16")
    found = [
        module
        for name, module in model.named_modules()
        if (kind := libraries.kind_of(module))
        and (kind != "transition" or name.rpartition(".")[2] in _PAIR_TRANSITIONS)
    ]
    if not found:
        raise InvalidArgument(
            f"this {type(model).__name__} has no Pairformer or pair sublayer of Boltz, Protenix or"
            " OpenFold3"
        )
    # Those inside a stack cost nothing unless they are called, as they are if it runs its own code.
    for module in found:
        if "_kernelserve" not in vars(module):
            module.__class__ = _accelerated(module.__class__)
        module._kernelserve = _Runner(_Options(client, precision, pair_dtype, progress))
    return model
