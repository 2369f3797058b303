"""Programs with a batch axis. tests/kserve has their calls from several clients at once."""

import asyncio

import numpy as np
import pytest

import kernelserve
from kernelserve import Input, InvalidArgument, Step
from support import assert_close, normal

X, BIAS = normal(3, 8), normal(8)


def biased():
    return [Step("add", {"a": Input("x"), "b": Input("bias", batched=False)})]


def test_a_call_reports_its_batch(ks):
    program, plain = ks.program(biased(), batch_axis=0), ks.program(biased())
    assert (program.batch_axis, plain.batch_axis) == (0, None)
    for _ in range(3):  # Later calls reuse the first one's request.
        result = program(x=X, bias=BIAS)
        assert_close(result["out"], X + BIAS)
        assert (result.timing.batch_calls, result.timing.batch_rows) == (1, 3)
    assert plain(x=X, bias=BIAS).timing.batch_calls == 0


def test_the_asyncio_client_takes_the_axis(server):
    async def main():
        async with kernelserve.connect_async(server.address) as client:
            program = await client.program(biased(), batch_axis=0)
            assert program.batch_axis == 0
            return await asyncio.gather(*(program(x=X * i, bias=BIAS) for i in range(8)))

    for i, result in enumerate(asyncio.run(main())):
        assert_close(result["out"], X * i + BIAS)
        assert result.timing.batch_rows == 3 * result.timing.batch_calls > 0


@pytest.mark.parametrize(
    ("op", "attrs", "cause"),
    [
        ("softmax", {"axis": 0}, "mixes the rows of a batch, unless it has an 'axis' other"),
        ("mean", {}, "mixes the rows"),
        ("reshape", {"shape": "3,-1"}, "a 'shape' that starts with -1"),
        ("batch_norm", {}, "not known to keep the rows"),
    ],
)
def test_a_step_that_mixes_rows_is_named_when_the_program_is_made(ks, op, attrs, cause):
    first = Step("exp", {"x": Input("x")})
    with pytest.raises(InvalidArgument, match=f"step 1 'culprit': {op}: .*{cause}"):
        ks.program([first, Step(op, {"x": first}, label="culprit", **attrs)], batch_axis=0)


def test_what_depends_on_shapes_is_refused_by_the_call(ks):
    softmax = ks.program([Step("softmax", {"x": Input("x")})], batch_axis=0)
    assert_close(softmax(x=X)["out"].sum(-1), np.ones(3))
    with pytest.raises(InvalidArgument, match="softmax: it mixes the rows"):
        softmax(x=BIAS)
    unmarked = ks.program([Step("add", {"a": Input("x"), "b": Input("bias")})], batch_axis=0)
    with pytest.raises(InvalidArgument, match="must be marked as not batched"):
        unmarked(x=X, bias=BIAS)
    # Here the sizes agree by chance.
    with pytest.raises(InvalidArgument, match="mixes the rows of input 'b'"):
        unmarked(x=normal(8, 8), bias=BIAS)


def test_bad_arguments_are_refused(ks):
    for axis in (1, -1, False, "0"):
        with pytest.raises(InvalidArgument, match="expected 0 or None"):
            ks.program(biased(), batch_axis=axis)
    with pytest.raises(InvalidArgument, match="two values of 'batched'"):
        ks.program([Step("add", {"a": Input("x"), "b": Input("x", batched=False)})], batch_axis=0)
