import ml_dtypes
import numpy as np
import pytest

import kernelserve
from kernelserve import Step
from support import MIB, assert_same, noise, normal, python

DTYPES = [np.float32, np.float16, np.int32, np.int64, np.uint8]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu]
LAYOUTS = {
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "sliced": lambda x: x[:, ::-1, 1::2],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
}


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__ = source.__dlpack__
        self.__dlpack_device__ = source.__dlpack_device__


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_round_trips_as_numpy_and_dlpack(ks, dtype, shape):
    array = noise(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
    tensor = ks.put(array)
    assert_same(np.asarray(tensor), array)
    assert_same(ks.put(OnlyDLPack(tensor)).numpy(), array)


def test_numpy_reads_a_resident_tensor_through_dlpack(ks):
    x = normal(2, 3)
    assert_same(np.from_dlpack(ks.put(OnlyDLPack(x.T))), x.T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 1201, 1001)], ids=["inline", "chunked"])
def test_any_layout_acts_as_the_clean_array(ks, layout, shape):
    array = LAYOUTS[layout](normal(*shape))
    clean = np.array(array, np.float32, order="C")
    assert_same(ks.run("add", {"a": array, "b": np.float32(-0.0)})["out"], clean)


def test_float64_is_computed_as_f32_and_said_once():
    script = """
import warnings, numpy as np, kernelserve
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    ks, x = kernelserve.connect(), np.full(2, 0.1)
    print(ks.run("add", {"a": x, "b": x + 1})["out"].dtype, ks.put(x).dtype)
print(sum("float64" in str(warning.message) for warning in said))
"""
    assert python("-c", script).split() == ["float32", "float32", "1"]


def test_narrow_integers_are_widened_and_bools_kept(ks):
    assert_same(ks.put(np.array([-3], np.int8)).numpy(), np.array([-3], np.int32))
    assert_same(ks.put(np.array([2**32 - 1], ">u4")).numpy(), np.array([2**32 - 1], np.int64))
    assert_same(ks.put([True, False]).numpy(), np.array([True, False]))
    with pytest.raises(kernelserve.InvalidArgument, match="only to f32, f16 or bf16"):
        ks.put([2**40], "i32")


def test_every_bf16_pattern_round_trips(ks):
    patterns = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    assert_same(ks.put(patterns).numpy(), patterns)


def test_f32_rounds_to_the_nearest_even_bf16(ks):
    high = np.arange(0x7F80, dtype=np.uint32)[:, None]
    bits = high << 16 | np.array([0x7FFF, 0x8000, 0x8001], np.uint32)
    expected = np.hstack([high, high + high % 2, high + 1]).astype(np.uint16)
    assert_same(ks.put(bits.view(np.float32), "bf16").numpy().view(np.uint16), expected)


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("bfloat16", ml_dtypes.bfloat16),
        ("BF16", ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        ("torch.float16", np.float16),
        (np.dtype(ml_dtypes.bfloat16), ml_dtypes.bfloat16),
        ("half", np.float16),
        (np.dtype("f2"), np.float16),
    ],
)
def test_dtype_spellings(ks, spelling, dtype):
    x = normal(2)
    assert ks.zeros(2, spelling).dtype == dtype
    assert ks.run("add", {"a": x, "b": x}, out_dtype=spelling)["out"].dtype == dtype


def test_an_unknown_dtype_lists_the_known_ones(ks):
    with pytest.raises(kernelserve.InvalidArgument, match="'f64'; expected one of f32, f16"):
        ks.zeros(MIB, "f64")


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *_, **__):
        return NotImplemented


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ma.array(normal(2), mask=[0, 1]), "is a masked array"),
        (normal(2).view(WithUnits), "is a WithUnits"),
        ([[np.ma.array(normal(2), mask=[0, 1])]], "a list that holds a masked array"),
    ],
)
def test_an_array_that_means_more_than_its_elements_is_refused(ks, array, message):
    for call in (
        lambda: ks.put(array),
        lambda: ks.put(array, replicate=True),
        lambda: ks.run("relu", {"x": array}),
        lambda: ks.run("relu", {"x": normal(2)}, out=array),
        lambda: kernelserve.ops.mm(array, array),
    ):
        with pytest.raises(kernelserve.InvalidArgument, match=message):
            call()


def test_harmless_subclasses_are_arrays(ks, tmp_path):
    x = normal(2, 3)
    np.save(tmp_path / "x.npy", x)
    for array in (np.load(tmp_path / "x.npy", "r"), np.ma.array(x, mask=False), list(x)):
        assert_same(ks.put(array).numpy(), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("number", [3, 0.1, np.float64(0.1)])
def test_a_number_takes_the_dtype_of_the_tensor_beside_it(ks, dtype, number):
    x, typed = np.abs(normal(5, dtype=dtype)), np.array(number, dtype)
    for op in ("add", "sub", "mul", "div", "pow"):
        for name, other in ("ab", "ba"):
            expected = ks.run(op, {name: typed, other: x})["out"]
            assert_same(ks.run(op, {name: number, other: x})["out"], expected)
    expected = ks.run("mul", {"a": x, "b": typed})["out"]
    assert_same(ks.run("mul", {"a": ks.put(x), "b": number})["out"], expected)
    for first in (Step("relu", {"x": x}), Step("cast", {"x": np.float32(x)}, out_dtype=dtype)):
        assert_same(ks.run_steps([first, Step("mul", {"a": first, "b": number})])["out"], expected)


@pytest.mark.parametrize("number", [1e5, 1e-9])
def test_a_number_that_the_dtype_cannot_hold_is_refused(ks, number):
    with pytest.raises(kernelserve.InvalidArgument, match="out of the range of f16"):
        ks.run("div", {"a": normal(2, dtype=np.float16), "b": number})


def test_an_index_stays_an_integer(ks):
    weight = normal(3, 2, dtype=ml_dtypes.bfloat16)
    assert_same(ks.run("embedding", {"weight": weight, "ids": 2})["out"], weight[2])
