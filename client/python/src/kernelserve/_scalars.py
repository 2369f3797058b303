"""Python numbers as operands of arithmetic, which take the dtype of the tensor beside them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from kernelserve import _dtypes
from kernelserve._dtypes import Array, DType
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Step, StepOutput

# Elsewhere a number may be an index or a seed, whose dtype must not follow its neighbours'.
_ARITHMETIC = frozenset(
    ("add", "sub", "mul", "div", "pow", "minimum", "maximum", "floor_div", "remainder")
).union(("equal", "less", "where"))
_F32, _I32, _I64 = map(_dtypes.parse, ("f32", "i32", "i64"))
# The operators, and then the outputs, whose dtype does not follow the inputs'.
_OF_OPERATOR = {"argmax": _I64, "sample": _I64, "equal": np.dtype(bool), "less": np.dtype(bool)}
_OF_OUTPUT = {"lse": _F32, "mean": _F32, "rstd": _F32, "ids": _I32, "indices": _I64}


def as_array(number: float, dtype: DType, what: str) -> Array:
    """Refuses a number that the dtype would change by more than rounding."""
    name = _dtypes.NAMES[dtype]
    if dtype.kind in "iu":
        if number % 1 or not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
            raise InvalidArgument(f"{what} is {number!r}, which its dtype, {name}, cannot hold")
        return np.array(int(number), dtype)
    with np.errstate(over="ignore", under="ignore"):
        array = np.array(float(number), dtype)
    is_lost = number and math.isfinite(number) and abs(float(array)) in (0, math.inf)
    if is_lost and dtype.itemsize == 2:
        raise InvalidArgument(
            f"{what} is {number:g}, which is out of the range of {name}, the dtype"
            " of the other operand; cast that to f32"
        )
    return array


class Numbers:
    """Follows dtypes by the operators' common rule. The server refuses a wrong guess."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._followed = 0  # How many of them. Most requests have no number, and need none.
        self._known: dict[Step, DType | None] = {}

    def typed_inputs(self, position: int) -> Mapping[str, object]:
        step = self._steps[position]
        if step.op not in _ARITHMETIC:
            return step.inputs
        inputs = dict(step.inputs)
        for name, other in ("ab", "ba"):
            if isinstance(number := inputs.get(name), int | float):
                for index in range(self._followed, position):
                    self._known[self._steps[index]] = self._of_step(self._steps[index])
                self._followed = position
                dtype = self._of(inputs.get(other))
                if dtype is None or dtype not in (*_dtypes.FLOATING, _I32, _I64):
                    dtype = _F32
                inputs[name] = as_array(number, dtype, f"{step.op}: input {name!r}")
        return inputs

    def _of(self, value: object) -> DType | None:
        if isinstance(value, StepOutput):
            return _OF_OUTPUT.get(value.name, self._known.get(value.step))
        if isinstance(value, Step):
            return self._known.get(value)
        try:
            array = np.asarray(value) if isinstance(value, list | tuple) else value
            return _dtypes.parse(getattr(array, "dtype", None))
        except (ValueError, TypeError, RuntimeError):
            return None

    def _of_step(self, step: Step) -> DType | None:
        if "out_dtype" in step.attrs:
            return _dtypes.parse(step.attrs["out_dtype"])
        if step.op in _OF_OPERATOR:
            return _OF_OPERATOR[step.op]
        found = [self._of(v) for v in step.inputs.values() if not isinstance(v, int | float)]
        known = [dtype for dtype in found if dtype is not None]
        # Integers may be only indices, so they count where no input can be floating.
        wanted = [*_dtypes.FLOATING]
        if len(known) == len(found) and not any(dtype in wanted for dtype in known):
            wanted = [_I32, _I64]
        return next((dtype for dtype in known if dtype in wanted), None)
