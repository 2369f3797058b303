"""Python numbers as operands of arithmetic, which take the dtype of the tensor beside them."""

import math
from collections.abc import Mapping

import numpy as np

from kernelserve import _arrays, _dtypes
from kernelserve._dtypes import Array, DType
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Step, StepOutput

# Elsewhere a number may be an index or a seed, whose dtype must not follow its neighbours'.
_ARITHMETIC = frozenset(("add", "sub", "mul", "div", "pow"))
_F32_OUTPUTS = frozenset(("lse", "mean", "rstd"))


def _dtype_of(value: object) -> DType:
    """Follows an earlier step by the operators' common rule. The server refuses a wrong guess."""
    if isinstance(value, StepOutput):
        value = None if value.name in _F32_OUTPUTS else value.step
    if not isinstance(value, Step):
        return _arrays.floating_dtype(value)
    if "out_dtype" in value.attrs:
        return _dtypes.parse(value.attrs["out_dtype"])
    return _dtype_of(next((v for v in value.inputs.values() if not _is_number(v)), None))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _rounded(number: float, dtype: DType, what: str) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        array = np.array(float(number), dtype)
    is_lost = number and math.isfinite(number) and abs(float(array)) in (0, math.inf)
    if is_lost and dtype.itemsize == 2:
        raise InvalidArgument(
            f"{what} is {number:g}, which is out of the range of {_dtypes.NAMES[dtype]}, the dtype"
            " of the other operand; cast that to f32"
        )
    return array


def typed_inputs(step: Step) -> Mapping[str, object]:
    if step.op not in _ARITHMETIC:
        return step.inputs
    inputs = dict(step.inputs)
    for name, other in ("ab", "ba"):
        if isinstance(number := inputs.get(name), int | float):
            dtype = _dtype_of(inputs.get(other))
            inputs[name] = _rounded(number, dtype, f"{step.op}: input {name!r}")
    return inputs
