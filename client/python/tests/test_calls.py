"""What a call carries besides its steps, and how it waits out a refusal."""

import asyncio

import pytest

import kernelserve
from kernelserve.transport.call import Call
from proxy import status
from support import MIB, assert_close, assert_same, normal, wait_until

X = normal(4, 4)
PAIR = {"a": X, "b": X}
TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.fixture
def address(scheme, proxy):
    return scheme + proxy.address


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(Call, "sleep", lambda _, taken: seconds.append(taken))
    return seconds


def test_a_traceparent_comes_from_the_call_or_the_client(proxy, address):
    other = TRACE.replace("4bf9", "aaaa")
    with kernelserve.Client(address, traceparent=lambda: other) as ks:
        ks.run("add", PAIR, traceparent=TRACE)
        ks.run("add", PAIR)
        with pytest.raises(kernelserve.InvalidArgument, match="traceparent"):
            ks.run("add", PAIR, traceparent=TRACE + "\r\nx: y")
    assert [call["traceparent"] for call in proxy.calls["Run"]] == [TRACE, other]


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
    proxy.spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN", 100), 3)
    with kernelserve.Client(address) as ks:
        assert_same(ks.run("add", {"a": ks.zeros(1), "b": X})["out"], X)
    assert len(set(waits)) == 3
    assert all(0.1 * 2**i <= seconds <= 0.15 * 2**i for i, seconds in enumerate(waits))


def test_an_error_has_the_servers_message_reason_and_hint(proxy, address):
    proxy.spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN", 5))
    with (
        kernelserve.Client(address, retries=0) as ks,
        pytest.raises(kernelserve.ResourceExhausted, match=r"^spoilt: 100% é$") as caught,
    ):
        ks.run("add", PAIR)
    assert (caught.value.reason, caught.value.retry_after) == ("NOT_RUN", 0.005)


def test_a_refused_fetch_is_repeated_without_its_request(proxy, address, waits):
    x = normal(MIB)
    proxy.spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN", 5), 2, "ReadTensor")
    with kernelserve.Client(address) as ks:
        assert_same(ks.run("relu", {"x": x})["out"], x.clip(0) + 0)
    assert len(proxy.calls["Run"]) == 1 and len(waits) == 2


def test_cancelling_a_task_ends_its_wait(proxy):
    async def main():
        async with kernelserve.connect_async(proxy.address) as ks:
            task = asyncio.ensure_future(ks.run("add", PAIR, traceparent=TRACE))
            await asyncio.to_thread(wait_until, lambda: proxy.calls["Run"])
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not ks._client._balancer.home.calls)

    proxy.spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN", 10_000), 9)
    asyncio.run(main())
    assert [call["traceparent"] for call in proxy.calls["Run"]] == [TRACE]
