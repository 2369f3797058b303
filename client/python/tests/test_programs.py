import asyncio
import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import kernelserve
from kernelserve import Input, InvalidArgument, NotFound, Step
from support import (
    MIB,
    Server,
    assert_close,
    assert_same,
    kv_append_inputs,
    normal,
    python,
    wait_until,
)

X, W = normal(3, 8), normal(5, 8)
FOREVER = {"rounds": 10**12, "carry": {"n": "out"}}


def mlp(weight):
    h = Step("relu", {"x": Input("x")}, label="activation")
    return [h, Step("gemm", {"a": h, "b": weight}, trans_b=True)]


def expected(x, weight=W):
    return np.maximum(x, 0) @ weight.T


def counter():
    return [Step("add", {"a": Input("n", "i64"), "b": 1})]


def recorder(ks):
    """Steps that count, and leave the count in the resident tensor that they come with."""
    inputs = kv_append_inputs(ks)
    count = Step("add", {"a": Input("n"), "b": 1})
    return [Step("kv_append", inputs | {"k": Input("n")}), count], inputs["k_cache"]


def programs(ks):
    return ks.info()["usage"]["programs"]


@pytest.fixture
def either(scheme, server):
    with kernelserve.connect(scheme + server.address, timeout=60) as client:
        yield client


def test_calls_in_any_shape_and_layout(ks):
    program = ks.program(mlp(ks.put(W)))
    assert (program.inputs, program.outputs) == (("x",), ("out",))
    for rows in (3, 1, 3, 3, 0, 0, 7):
        x = normal(8, rows).T
        result = program(x=x)
        assert_close(result["out"], expected(x))
        assert result["out"].flags.writeable
    for x in (X.astype(">f4"), ks.put(X)) * 2:
        assert_close(program({"x": x})["out"], expected(X))


def test_a_repeated_call_sends_no_steps_and_asks_for_none(ks, sent):
    steps = mlp(ks.put(W))
    program = ks.program(steps)
    results = [program(x=X) for _ in range(4)]
    assert [request.call.list_steps for request in sent["Run"]] == [True, False, False, False]
    assert len(sent["CreateProgram"]) == 1 and not any(request.steps for request in sent["Run"])
    for result in results:
        assert (
            result.kernel
            == result[steps[1]].kernel
            == ks.run_steps([Step("gemm", {"a": X, "b": W}, trans_b=True)]).kernel
        )
        assert [step.label for step in result.steps] == ["activation", ""]
        assert result.timing.kernel_us > 0
    assert results[-1].replayed == (results[-1].device != "cpu")


@pytest.mark.parametrize("spin", [(0, 1e-9), (0, 1e4), (1e4, 2e4)])
def test_a_reply_that_is_polled_for_may_be_early_late_or_an_error(own_server, monkeypatch, spin):
    monkeypatch.setattr("kernelserve._binding._HAS_CORES", True)
    monkeypatch.setattr("kernelserve._binding.spin_around", lambda _: spin)
    with kernelserve.connect(own_server.address, timeout=60) as ks:
        program = ks.program([Step("embedding", {"weight": W, "ids": Input("ids")})])
        for row in range(4):
            assert_same(program(ids=np.array([row]))["out"], W[[row]])
        with pytest.raises(InvalidArgument, match="ids"):
            program(ids=np.array([5]))
        with own_server.frozen(), pytest.raises(kernelserve.DeadlineExceeded):
            program(ids=np.array([0]), timeout=0.05)


def test_the_keywords_of_run(ks):
    program = ks.program(mlp(W))
    kept = program(x=X, keep=True, priority="high", timeout=30)["out"]
    assert_close(kept.numpy(), expected(X))
    out = np.empty((3, 5), np.float32)
    assert program(x=X, out=out)["out"] is out
    assert_close(out, expected(X))
    assert all(step.kernel_us > 0 for step in program(x=X, profile=True).steps)
    with pytest.raises(InvalidArgument, match="priority"):
        program(x=X, priority="urgent")


@pytest.mark.parametrize("client", ["ks", "local"])
def test_large_constants_inputs_and_outputs(request, client):
    ks = request.getfixturevalue(client)
    constant, x = normal(2 * MIB), normal(2 * MIB)
    program, total = ks.program([Step("add", {"a": Input("x"), "b": constant})]), x + constant
    constant[:] = 0
    for _ in range(2):
        assert_same(program(x=x)["out"], total)
        assert program(x=1.0)["out"].shape == total.shape
    assert len(ks.tensors()) == 1


def test_named_outputs_and_results_by_step(ks):
    top = Step("topk", {"x": Input("x")}, k=2, outputs=["indices"], label="top")
    doubled = Step("mul", {"a": top["values"], "b": 2})
    result = ks.program([top, doubled])(x=X)
    assert list(result) == ["top.indices", "out"]
    assert_same(result[top]["indices"], np.argsort(-X)[:, :2])
    assert result[doubled["out"]] is result["out"]

    program = ks.program([top, doubled], outputs={"best": top["values"], "twice": doubled})
    result = program(x=X)
    assert_same(result["twice"], 2 * result["best"])
    assert result[doubled]["out"] is result["twice"]
    assert [list(program(x=X, outputs=["best"])) for _ in range(2)] == [["best"]] * 2
    assert_same(pickle.loads(pickle.dumps(result)).steps[0]["values"], result["best"])


def test_run_has_labels_and_results_by_step(ks, no_cycle_collector):
    first = Step("relu", {"x": ks.put(X)}, outputs=["out"], label="first")
    result = ks.run_steps([first, Step("exp", {"x": first})])
    assert result[first].label == "first"
    assert_same(result[first]["out"], np.maximum(X, 0))
    with pytest.raises(KeyError):
        result[Step("relu", {"x": X})]
    del first
    assert ks.tensors() == []  # The result holds no step.
    with pytest.raises(InvalidArgument, match="step 0 'mine'"):
        ks.run("gemm", {"a": X, "b": X}, label="mine")


def test_numbers_follow_dtypes_along_many_steps(ks):
    steps = [Step("mul", {"a": Input("x", "bf16"), "b": 1})]
    for _ in range(3000):
        steps.append(Step("mul", {"a": steps[-1], "b": -1}))
    x = X.astype(ml_dtypes.bfloat16)
    assert_same(ks.program(steps)(x=x)["out"], x)
    assert_same(ks.run("sub", {"a": np.int32([5]), "b": 1})["out"], np.int32([4]))
    with pytest.raises(InvalidArgument, match=r"0\.5, which its dtype, i32, cannot hold"):
        ks.run("add", {"a": np.int32([5]), "b": 0.5})


def test_mistakes_are_named(ks):
    step = Step("relu", {"x": Input("x")})
    with pytest.raises(InvalidArgument, match="only the steps of a program"):
        ks.run_steps([step])
    for steps in ([], step):
        with pytest.raises(InvalidArgument, match="one or more steps"):
            ks.program(steps)
    with pytest.raises(TypeError, match="not iterable"):
        iter(step)
    with pytest.raises(InvalidArgument, match="a dictionary from names to steps"):
        ks.program([step], outputs=[step])
    with pytest.raises(InvalidArgument, match="nothing"):
        ks.program([Step("nothing", {"x": Input("x")})])
    with pytest.raises(InvalidArgument, match="'y' must come from one of the program's steps"):
        ks.program(mlp(W), outputs={"y": step})
    with pytest.raises(InvalidArgument, match="to the program's call"):
        ks.program([Step("relu", {"x": Input("x")}, keep=True)])
    with pytest.raises(InvalidArgument, match="replicated"):
        cache = ks.put(normal(1, 2, 1, 4), replicate=True)
        ks.program([Step("kv_append", kv_append_inputs(ks) | {"k_cache": cache})])
    program = ks.program(mlp(W))
    for inputs, message in [({}, "x"), ({"x": X, "y": X}, "y"), ({"x": X.T}, "step 1")]:
        with pytest.raises(InvalidArgument, match=rf"\b{message}\b"):
            program(**inputs)
    with pytest.raises(InvalidArgument, match="by name: x"):
        program(X)
    with pytest.raises(InvalidArgument, match="'carry' is a dictionary"):
        program.loop(x=X, rounds=2, carry=["x"])


def test_a_bad_index_fails_its_call_alone(ks):
    inputs = kv_append_inputs(ks)
    rows = Step("embedding", {"weight": W[:, :4], "ids": Input("ids")}, label="lookup")
    append = Step("kv_append", inputs | {"k": rows})
    program = ks.program([rows, append], outputs={"rows": rows})
    for index in (0, 1, 2, 3):
        program(ids=np.array([[index]]))
        with pytest.raises(InvalidArgument, match="'lookup'"):
            program(ids=np.array([[5]]))
        assert_same(inputs["k_cache"].numpy()[0, 1, 0], W[index, :4])


def test_a_program_and_its_tensors_go_together(own_server, no_cycle_collector):
    with kernelserve.connect(own_server.address) as ks:
        released, dropped = (ks.program(mlp(ks.put(W))) for _ in range(2))
        results = [program(x=X) for program in (released, dropped)]
        assert (programs(ks), len(ks.tensors())) == (2, 2)
        released.release()
        with pytest.raises(NotFound, match="released"):
            released(x=X)
        del dropped
        assert (programs(ks), ks.tensors(), len(results)) == (0, [], 2)


def test_a_program_comes_back_where_its_weights_do(own_server):
    with kernelserve.connect(own_server.address, timeout=60) as ks:
        lasting = [ks.program(mlp(weight)) for weight in (W, ks.put(W, replicate=True))]
        lost = ks.program(mlp(ks.put(W)))
        count = ks.program(counter())
        for program in (*lasting, lost):
            program(x=X)
        own_server.restart()
        assert [int(r["out"]) for r in count.loop(n=0, rounds=2, carry={"n": "out"})] == [1, 2]
        for program in lasting:
            assert_close(program(x=X)["out"], expected(X))
        with pytest.raises(NotFound, match="went with its session"):
            lost(x=X)
        ks._ask("ReleasePrograms", handles=[p.handle for p in ks._ask("ListPrograms").programs])
        assert_close(lasting[0](x=X)["out"], expected(X))


def test_calls_spread_over_replicas_unless_a_tensor_holds_them(server, tmp_path):
    with Server(tmp_path) as other, kernelserve.connect(f"{server.address},{other.address}") as ks:
        wait_until(lambda: all(ks.replicas.values()))
        free, held = ks.program(mlp(ks.put(W, replicate=True))), ks.program(mlp(ks.put(W)))
        x = ks.put(X)
        assert {free(x=X).server for _ in range(6)} == set(ks.replicas)
        assert len({r.server for _ in range(6) for r in (held(x=X), free(x=x))}) == 1
        other.kill()
        for _ in range(4):
            assert_close(free(x=X)["out"], expected(X))


def test_threads_share_a_program(ks):
    program, batches = ks.program(mlp(W)), [normal(1 + n % 5, 8) for n in range(100)]
    with ThreadPoolExecutor(8) as threads:
        for x, result in zip(batches, threads.map(lambda x: program(x=x), batches), strict=True):
            assert_close(result["out"], expected(x))


def test_a_loop_carries_outputs_and_stops_itself(either):
    (count,) = counter()
    done = Step("less", {"a": 3, "b": count})
    program = either.program([count, done], outputs={"out": count, "done": done})
    rounds = list(program.loop(n=0, stop="done", outputs=["out"], **FOREVER))
    assert [dict(result) for result in rounds] == [{"out": n} for n in (1, 2, 3, 4)]
    assert rounds[-1][count].kernel.startswith("add.")
    assert [int(result["out"]) for result in program.loop(n=7, rounds=2)] == [8, 8]


def test_loops_keep_their_connection(ks):
    program, pool = ks.program(counter()), ks._balancer.home.endpoint.pool
    before = list(pool._idle)
    list(program.loop(n=0, rounds=3))
    with contextlib.closing(program.loop(n=0, **FOREVER)) as loop:
        next(loop)
    assert program(n=1)["out"] == 2 and pool._idle == before


def test_a_loop_takes_a_large_input(local):
    x = normal(2 * MIB)
    part = Step("slice", {"x": Input("x")}, start=-2)
    program = local.program([part, Step("add", {"a": part, "b": Input("n")})])
    loop = program.loop(x=x, n=np.zeros(2, np.float32), rounds=200, carry={"n": "out"})
    assert_close(list(loop)[-1]["out"], 200 * x[-2:])
    assert local.tensors() == []


def test_no_round_runs_once_a_loop_is_closed(either):
    steps, cache = recorder(either)
    loop = either.program(steps).loop(n=np.zeros((1, 1, 4), np.float32), **FOREVER)
    assert [next(loop)["out"].max() for _ in range(3)] == [1, 2, 3]
    loop.close()
    at_close = cache.numpy()
    assert at_close.max() >= 2
    assert_same(cache.numpy(), at_close)


def test_a_loop_gives_its_rounds_and_then_its_error(either):
    (count,) = counter()
    row = Step("embedding", {"weight": W, "ids": count}, label="lookup")
    program, seen = either.program([count, row], outputs={"out": count}), []
    with pytest.raises(InvalidArgument, match="'lookup'"):
        seen.extend(int(result["out"]) for result in program.loop(n=0, **FOREVER))
    assert seen == [1, 2, 3, 4]
    with pytest.raises(InvalidArgument, match="missing"):
        next(program.loop(n=0, rounds=2, carry={"n": "missing"}))
    with pytest.raises(InvalidArgument, match="rounds is 0"):
        program.loop(n=0, rounds=0)
    with pytest.raises(kernelserve.DeadlineExceeded):
        sum(1 for _ in either.program(counter()).loop(n=0, timeout=0.2, **FOREVER))


def test_a_process_can_end_in_the_middle_of_a_loop(server, scheme):
    script = """
import sys, kernelserve
sys.unraisablehook = print
count = kernelserve.Step("add", {"a": kernelserve.Input("n", "i64"), "b": 1})
loop = kernelserve.connect(sys.argv[1]).program([count]).loop(n=0, rounds=10**12)
print(next(loop)["out"])
"""
    assert python("-c", script, scheme + server.address) == "1\n"


def test_asyncio(own_server, scheme):
    async def drain(loop):
        async for _ in loop:
            pass

    async def main():
        async with kernelserve.connect_async(scheme + own_server.address) as ks:
            program = await ks.program(mlp(await ks.put(W)))
            kept = (await program(x=await ks.put(X), keep=True))["out"]
            assert_close(await kept.numpy(), expected(X))
            await program.release()

            count = await ks.program(counter())
            loop = count.loop(n=0, rounds=3, carry={"n": "out"})
            assert [int(result["out"]) async for result in loop] == [1, 2, 3]
            async with contextlib.aclosing(count.loop(n=0, **FOREVER)) as loop:
                assert (await anext(loop))["out"] == 1
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(drain(count.loop(n=0, **FOREVER)), 0.2)
            assert (await count(n=1))["out"] == 2

    asyncio.run(main())


def test_attention_follows_the_lengths_and_pages_that_the_steps_before_it_write(ks):
    """Hopper's kernel guesses them before those steps end, and finds the last call's."""
    q, k, v = (normal(*s, 2, 64).astype(np.float16) for s in ((2, 1), (12, 16), (12, 16)))
    fixed = {"q": ks.put(q), "k": ks.put(k), "v": ks.put(v)}
    slow = Step("gemm", {"a": ks.put(normal(256, 256)), "b": ks.put(normal(256, 256))})
    made = {n: Step("add", {"a": Input(n, "i32"), "b": 1}) for n in ("kv_lens", "block_table")}
    program = ks.program([slow, *made.values(), Step("attention", fixed | made)])
    rng = np.random.default_rng(0)
    given = {"kv_lens": np.int32([96, 40]), "block_table": np.arange(12, dtype="i4").reshape(2, 6)}
    for call in range(12):
        name = list(given)[call % 2]
        given[name] = rng.permuted(given[name])
        alone = ks.run("attention", fixed | given)
        assert_same(program({n: x - 1 for n, x in given.items()})["out"], alone["out"])
