"""Runs the Pairformer stacks and pair sublayers of another library's model on our operators."""

import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._errors import Error, InvalidArgument, NotFound
from kernelserve.models import pairformer
from kernelserve.models.pairformer import MASKS, ROLES, Sublayer
from kernelserve.models.pairformer_names import Library
from kernelserve.sharing import cuda
from kernelserve.torch import libraries, operands
from kernelserve.torch.compiler import graph_break, is_traced
from kernelserve.torch.sublayers import InProcess, Job, Stored, Tracks, run_each
from kernelserve.torch.watch import Watch
from kernelserve.transport.threads import Task

M = TypeVar("M", bound=Module)
Run = Callable[[Job], Tracks]

# The libraries use their transitions' class for much else, which is too small to be worth a call.
_PAIR_TRANSITIONS = ("", "transition_z", "z_transition", "pair_transition")
_RANKS = {"s": 2, "z": 3}  # Without the batch.


@dataclass(frozen=True)
class _Options:
    client: Client | None
    precision: str | None
    pair_dtype: torch.dtype | None
    progress: bool


@dataclass
class _Reading:
    """What a module is made of. It holds until the watch sees a new structure."""

    watch: Watch
    library: Library
    sublayers: list[Sublayer]
    inputs: set[str]
    in_process: InProcess
    stored: Stored | None = None


def _read(module: Module, watch: Watch) -> _Reading | None:
    try:
        library, sublayers = libraries.read(module)
    except InvalidArgument as error:
        name = type(module).__name__
        warnings.warn(f"this {name} runs its own, slower code: {error}", stacklevel=1)
        return None
    return _Reading(
        watch, library, sublayers, pairformer.inputs_of(sublayers), InProcess(sublayers)
    )


def _run_while_checking(stored: Stored, job: Job) -> Tracks | None:
    """None if the weights have changed. A stack's take long to read, but less than it runs."""
    verdict, on_callers_stream = [], cuda.current_stream()

    def check() -> None:
        with on_callers_stream():
            verdict.append(stored.is_current())

    checking = Task(check)
    try:
        results = stored.run(job)
    except Error:
        if checking.wait(-1) and verdict[0]:
            raise
        return None
    return results if checking.wait(-1) and verdict[0] else None


def _tensor(value: object, name: str, rank: int) -> Tensor:
    operands.checked(value, name)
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
        self._reading: _Reading | None = None  # None if the module must run its library's code.

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the module uploads its own weights."""
        return _Runner, (self._options,)

    def call(self, module: Module, given: Mapping[str, Any]) -> Tracks | None:
        """Gives the new value of each track, or None if the module's own code must run."""
        kind = libraries.kind_of(module)
        if kind == "stack" and module.training:
            return None  # Its own loop does the checkpointing, and calls the blocks.
        if (reading := self._current(module)) is None:
            return None
        is_training = module.training or reading.watch.is_training()
        is_recorded = is_training or (
            torch.is_grad_enabled()
            and any(
                getattr(value, "requires_grad", False)
                for value in (*given.values(), *reading.watch.parameters)
            )
        )
        # With `inplace_safe`, each library leaves out some of its dropout.
        if (is_recorded and kind == "stack") or (
            is_training and kind == "block" and given.get("inplace_safe")
        ):
            return None
        client = self._options.client
        if is_recorded or is_traced():
            dropout = partial(libraries.dropout, module) if kind == "block" else None
            run = partial(run_each, client, reading.sublayers, dropout)
        elif (client := client or default_client()).is_local:
            run = partial(reading.in_process.run, client)
        else:
            run = partial(self._run_stored, reading, kind == "stack")
        if kind in ("stack", "block"):
            return self._run_blocks(reading, run, given)
        return self._run_sublayer(reading, run, given)

    def _current(self, module: Module) -> _Reading | None:
        if is_traced():  # The parameters may be the tracer's, which must not be kept.
            return _read(module, Watch(module))
        with self._lock:
            if not self._watch or self._watch.sees_new_structure():
                self._watch = self._reading = None
                watch = Watch(module)
                self._reading, self._watch = _read(module, watch), watch
            return self._reading

    def _run_stored(self, reading: _Reading, is_stack: bool, job: Job) -> Tracks:
        client, stored = self._options.client or default_client(), reading.stored
        if stored and stored.client is client:
            with suppress(NotFound):  # The server has restarted, and the weights have gone with it.
                if is_stack and (results := _run_while_checking(stored, job)):
                    return results
                if not is_stack and stored.is_current():
                    return stored.run(job)
        with self._lock:
            fresh = reading.stored
            if not (
                fresh and fresh is not stored and fresh.client is client and fresh.is_current()
            ):
                reading.stored = stored = fresh = None  # The old weights go before the new come.
                is_current = reading.watch.follow_values()
                progress = self._options.progress and is_stack
                reading.stored = fresh = Stored(client, reading.sublayers, is_current, progress)
        return fresh.run(job)

    def _precision(self, products: torch.dtype) -> str:
        # Products in bf16 have fewer bits than TF32, so PyTorch's `allow_tf32` does not allow them.
        return self._options.precision or ("default" if products.itemsize == 2 else "exact")

    def _run_blocks(self, reading: _Reading, run: Run, given: Mapping[str, Any]) -> Tracks:
        tracks = {t: _tensor(given.get(t), t, _RANKS[t]) for t in _RANKS if t in reading.inputs}
        batch = operands.broadcast([x.shape[: -_RANKS[t]] for t, x in tracks.items()], "s and z")
        masks = {"s": given.get("single_mask", given.get("mask")), "z": given["pair_mask"]}
        masks_transitions = bool(given.get("_mask_trans", True))
        inputs, precisions, dtypes = {}, {}, {}
        for track, x in tracks.items():
            rank, is_autocast = _RANKS[track], torch.is_autocast_enabled(x.device.type)
            is_f32 = is_autocast and track in reading.library.f32_tracks
            dtype = torch.float32 if is_f32 else x.dtype
            if masks_transitions:
                dtype = _promoted(dtype, reading.library, masks[track])
            dtypes[track] = dtype
            if track == "z":
                dtype = self._options.pair_dtype or dtype
            inputs[track] = operands.flatten_batch(x.to(dtype), batch, rank).contiguous()
            is_own = track in reading.library.ignores_autocast
            products = dtype if is_own else operands.autocast_dtype(inputs[track])
            precisions[track] = self._precision(products)
            if masks[track] is not None and MASKS[track] in reading.inputs:
                mask = operands.expand_mask(masks[track], (*batch, *x.shape[-rank:-1]))
                inputs[MASKS[track]] = operands.flatten_batch(mask, batch, rank - 1)
        results = run(Job(inputs, precisions, {}, masks_transitions))
        return {t: y.reshape(*batch, *y.shape[1:]).to(dtypes[t]) for t, y in results.items()}

    def _run_sublayer(self, reading: _Reading, run: Run, given: Mapping[str, Any]) -> Tracks:
        op = ROLES[reading.sublayers[0].role].op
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
        y = run(Job(inputs, {"z": self._precision(dtype)}, attrs))["z"]
        if op == "transition":
            dtype = _promoted(dtype, reading.library, given.get("mask", x))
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
    In training, and on a local client, each sublayer is a call. A server gets the weights at their
    first use, and again after any change. `precision` is the operators' attribute, and by default
    follows autocast.
    `pair_dtype` is what z is held in between the sublayers of a block or a stack.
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
