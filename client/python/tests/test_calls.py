"""What a call carries besides its steps, and when it is repeated."""

import asyncio

import pytest

import kernelserve
from kernelserve._scope import Scope
from support import assert_close, assert_same, kv_append_inputs, normal, wait_until

X = normal(4, 4)
PAIR = {"a": X, "b": X}
TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.fixture(params=["", "ipv4:"], ids=["link", "grpcio"])
def address(request, proxy):
    return request.param + proxy.address


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(Scope, "sleep", lambda _, taken: seconds.append(taken))
    return seconds


def test_a_traceparent_comes_from_the_call_or_the_client(proxy, address):
    other = TRACE.replace("4bf9", "aaaa")
    with kernelserve.Client(address, traceparent=lambda: other) as ks:
        ks.run("add", PAIR, traceparent=TRACE)
        ks.run("add", PAIR)
        with pytest.raises(kernelserve.InvalidArgument, match="traceparent"):
            ks.run("add", PAIR, traceparent=TRACE + "\r\nx: y")
    assert [call["traceparent"] for call in proxy.metadata["Run"]] == [TRACE, other]


def test_a_priority_comes_from_the_call_or_the_client(sent):
    with kernelserve.Client(priority="low") as ks:
        for priority in (None, "high", "normal"):
            assert_same(ks.run("add", PAIR, priority=priority)["out"], X + X)
        with pytest.raises(kernelserve.InvalidArgument, match="expected 'low', 'normal' or"):
            ks.run("add", PAIR, priority="urgent")
    names = sent["Run"][0].DESCRIPTOR.fields_by_name["priority"].enum_type.values_by_number
    assert [names[run.priority].name[9:] for run in sent["Run"]] == ["LOW", "HIGH", "NORMAL"]


def test_the_full_space_is_searched_on_request(ks, sent):
    assert_close(kernelserve.ops.mm(X, X, space="full"), X @ X)
    assert sent["Run"][0].steps[0].space == "full"
    assert ks.run("gemm", PAIR, space="full").candidates_timed == 0  # The winner is known.
    with pytest.raises(kernelserve.InvalidArgument, match="space"):
        ks.run("gemm", PAIR, space="outer")


def test_a_profile_lists_the_launches(ks):
    unprofiled = ks.run("gemm", PAIR)
    assert (unprofiled.launches, unprofiled.sections) == ([], {})
    launches = ks.run("gemm", PAIR, profile=True).launches
    assert launches and all(launch.name and launch.us >= 0 for launch in launches)


def test_a_hinted_refusal_is_retried_after_growing_waits(proxy, address, waits):
    proxy.spoil_runs(3, "RESOURCE_EXHAUSTED", retry_ms=100)
    with kernelserve.Client(address) as ks:
        assert_same(ks.run("add", {"a": ks.zeros(1), "b": X})["out"], X)
    assert len(set(waits)) == 3
    assert all(0.1 * 2**i <= seconds <= 0.15 * 2**i for i, seconds in enumerate(waits))


@pytest.mark.parametrize(
    ("retry_ms", "options", "attempts"),
    [(5, {"retries": 2}, 3), (5, {"retries": 0}, 1), (0, {}, 1), (9000, {"timeout": 8}, 1)],
    ids=["bounded", "off", "unhinted", "past the deadline"],
)
def test_retries_end(proxy, address, waits, retry_ms, options, attempts):
    proxy.spoil_runs(9, "RESOURCE_EXHAUSTED", retry_ms)
    with kernelserve.Client(address, **options) as ks:
        with pytest.raises(kernelserve.ResourceExhausted, match=r"^spoilt: 100% é$") as caught:
            ks.run("add", PAIR)
        assert caught.value.retry_after == (retry_ms / 1000 or None)
    assert len(proxy.metadata["Run"]) == attempts == len(waits) + 1


@pytest.mark.parametrize("code", ["UNAVAILABLE", "CANCELLED"])
def test_a_lost_reply_is_asked_for_again_unless_a_tensor_changed(ks, proxy, address, code):
    with kernelserve.Client(address, session=ks.session) as other:
        inputs = kv_append_inputs(ks)
        proxy.spoil_runs(1, code, after_running=True)
        assert_same(other.run("add", {"a": ks.zeros(1), "b": X})["out"], X)
        proxy.spoil_runs(1, code, retry_ms=1, after_running=True)
        with pytest.raises(kernelserve.Unavailable, match="spoilt"):
            other.run("kv_append", inputs)
    assert len(proxy.metadata["Run"]) == 3
    assert_same(inputs["k_cache"].numpy()[0, 1], inputs["k"][0])


def test_a_request_that_may_have_hurt_its_server_is_not_repeated(proxy):
    proxy.spoil_runs(1, "INTERNAL")
    with kernelserve.Client(proxy.address) as ks, pytest.raises(kernelserve.Error) as caught:
        ks.run("add", PAIR)
    assert caught.value.code == "INTERNAL" and len(proxy.metadata["Run"]) == 1


def test_cancelling_a_task_ends_its_wait(proxy):
    async def main():
        async with kernelserve.connect_async(proxy.address) as ks:
            task = asyncio.ensure_future(ks.run("add", PAIR, traceparent=TRACE))
            await asyncio.to_thread(wait_until, lambda: proxy.metadata["Run"])
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not ks._client._replicas.home.calls)

    proxy.spoil_runs(9, "RESOURCE_EXHAUSTED", retry_ms=10_000)
    asyncio.run(main())
    assert [call["traceparent"] for call in proxy.metadata["Run"]] == [TRACE]
