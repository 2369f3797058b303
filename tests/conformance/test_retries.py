"""Which failures a client sends again, and what its errors say about whether the call ran."""

import pytest
from kernelserve import _wire
from proxy import (
    ENHANCE_YOUR_CALM,
    INTERNAL_ERROR,
    REFUSED_STREAM,
    goaway,
    http_error,
    reset,
    status,
)

ADD, STEP = "run add a=x b=x", "run sgd_step param=w grad=x lr:1"
BUSY = status("RESOURCE_EXHAUSTED", "NOT_RUN", retry_ms=1)


class Rig:
    """A connected client. Each STEP that runs takes 1 from `w`."""

    def __init__(self, client, proxy, address, options=""):
        self.client, self.proxy = client, proxy
        client(f"connect {address} {options}")
        client("array x 2 2 1")
        client("put w 2 2 0")
        self.sends()

    def sends(self):
        """The Run calls since the last time."""
        return len(self.proxy.calls.pop("Run", []))

    def steps_run(self):
        return -self.client.value("get w")


@pytest.fixture
def rig(client, proxy):
    return Rig(client, proxy, proxy.address)


def test_a_refusal_is_retried_five_times(client, proxy, route):
    rig = Rig(client, proxy, route(proxy.address))
    proxy.spoil(BUSY, 5)
    assert client.value(ADD) == 2 and rig.sends() == 6
    proxy.spoil(BUSY, 5)
    client(STEP)
    assert rig.sends() == 6 and rig.steps_run() == 1
    proxy.spoil(BUSY, 6)
    assert client.failure(STEP) == ("RESOURCE_EXHAUSTED", "NOT_RUN")
    assert rig.sends() == 6 and rig.steps_run() == 1


def test_the_waits_grow_and_each_attempt_carries_the_calls_options(rig, client, proxy):
    trace = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
    proxy.spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN", retry_ms=20), 2)
    client(f"{ADD} priority=high traceparent={trace}")
    client(ADD)
    first, second, third, plain = proxy.calls["Run"]
    assert second["time"] - first["time"] >= 0.02 and third["time"] - second["time"] >= 0.04
    assert first["traceparent"] == third["traceparent"] == trace and "traceparent" not in plain
    assert _wire.decode("RunRequest", third["data"][5:])[0].priority == 2  # PRIORITY_HIGH.
    assert ("user-agent" in plain) == (client.kind in ("grpcio", "cpp-channels"))
    assert client.failure(f"{ADD} traceparent=00-12") == ("INVALID_ARGUMENT", None)


def test_a_change_that_a_stopping_server_refused_is_sent_again(rig, client, proxy):
    proxy.spoil(status("UNAVAILABLE", "NOT_RUN"))
    client(STEP)
    assert rig.sends() == 2 and rig.steps_run() == 1
    proxy.spoil(status("UNAVAILABLE", "NOT_RUN"), 2)
    assert client.failure(STEP) == ("UNAVAILABLE", "NOT_RUN") and rig.sends() == 2
    proxy.spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN", retry_ms=3_600_000))  # Too long to wait.
    assert client.failure(STEP) == ("RESOURCE_EXHAUSTED", "NOT_RUN") and rig.sends() == 1


def test_retries_keep_to_their_count_the_hint_and_the_deadline(client, proxy):
    rig = Rig(client, proxy, proxy.address, "retries=2 timeout=8")
    for retry_ms, sends in [(1, 3), (None, 1), (9000, 1)]:
        proxy.spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN", retry_ms), sends)
        assert client.failure(ADD) == ("RESOURCE_EXHAUSTED", "NOT_RUN")
        assert rig.sends() == sends


def test_a_change_that_may_have_run_is_sent_once(rig, client, proxy):
    answers = [
        (status("UNAVAILABLE"), "UNAVAILABLE"),
        (status("CANCELLED"), "UNAVAILABLE"),
        (status("RESOURCE_EXHAUSTED", retry_ms=1), "RESOURCE_EXHAUSTED"),
        (reset(ENHANCE_YOUR_CALM), "RESOURCE_EXHAUSTED"),
        (http_error(502), "UNAVAILABLE"),
    ]
    for count, (answer, code) in enumerate(answers, 1):
        proxy.spoil(answer, after_running=True)
        assert client.failure(STEP) == (code, None)
        assert rig.sends() == 1 and rig.steps_run() == count
    proxy.spoil(reset(INTERNAL_ERROR), after_running=True)
    assert client.failure(STEP)[1] is None and rig.sends() == 1


def test_a_lost_reply_is_asked_for_again_but_a_fault_is_not(rig, client, proxy):
    proxy.spoil(status("UNAVAILABLE"), after_running=True)
    assert client.value(ADD) == 2 and rig.sends() == 2
    proxy.spoil(status("UNAVAILABLE"), after_running=True)
    assert client.value("run add a=w b=x") == 1 and rig.sends() == 2  # It only reads `w`.
    proxy.spoil(status("INTERNAL"))
    assert client.failure(ADD) == ("INTERNAL", None) and rig.sends() == 1


def test_not_run_is_said_only_if_no_attempt_may_have_run(rig, client, proxy):
    proxy.spoil(status("UNAVAILABLE"), after_running=True)
    proxy.spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN"))
    assert client.failure(ADD) == ("RESOURCE_EXHAUSTED", None)


def test_a_change_that_the_transport_refused_is_sent_again(rig, client, proxy):
    proxy.spoil(goaway)
    client(STEP)
    assert rig.sends() == 2 and rig.steps_run() == 1
    proxy.spoil(reset(REFUSED_STREAM))
    if client.kind == "grpcio":  # It tells this reset from others only in its wording.
        assert client.failure(STEP) == ("UNAVAILABLE", None)
    else:
        client(STEP)
        assert rig.sends() == 2 and rig.steps_run() == 2


def test_http_statuses_map_to_grpcs_codes(rig, client, proxy):
    codes = {400: "INTERNAL", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}
    codes |= {404: "UNIMPLEMENTED", 413: "UNKNOWN", 500: "UNKNOWN"}
    for http, code in (codes | dict.fromkeys((429, 502, 503, 504), "UNAVAILABLE")).items():
        proxy.spoil(http_error(http))
        assert client.failure(STEP) == (code, None), http
    assert client.value(ADD) == 2
