"""Health checks, failover, and the home of a client's tensors."""

import pytest
from proxy import Proxy, not_serving, status
from support import free_address, wait_until

ADD = "run add a=x b=x"


@pytest.fixture
def pair(client, server, own_server):
    """Relays to two servers, by address, to which the client is connected."""
    with Proxy(server.address) as first, Proxy(own_server.address) as second:
        client(f"connect {first.address},{second.address}")
        client("array x 2 2 1")
        wait_until(lambda: len(client("serving")) == 2)
        yield {relay.address: relay for relay in (first, second)}


def answerers(client):
    return {client(ADD)[0] for _ in range(20)}


def test_calls_follow_the_replicas_health(client, pair):
    first, second = pair
    assert answerers(client) == {first, second}
    pair[first].spoil(status("RESOURCE_EXHAUSTED", "NOT_RUN", retry_ms=60_000))
    assert answerers(client) == {first, second}
    pair[first].health = not_serving
    wait_until(lambda: client("serving") == [second])
    assert answerers(client) == {second}
    pair[first].health = None
    wait_until(lambda: len(client("serving")) == 2)
    assert answerers(client) == {first, second}


def test_a_fault_is_not_taken_to_the_other_replicas(client, pair):
    for relay in pair.values():
        relay.spoil(status("INTERNAL"))
    assert client.failure(ADD) == ("INTERNAL", None)
    assert sum(len(relay.calls["Run"]) for relay in pair.values()) == 1


def test_the_home_stays_with_its_tensors_through_a_stall(client, pair):
    client("put old 2 2 1")
    home = client("run relu x=old")[0]
    pair[home].health = status("DEADLINE_EXCEEDED")
    wait_until(lambda: home not in client("serving"))
    client("put new 2 2 2")
    assert client.value("run add a=old b=new") == 3


def test_no_call_fails_while_a_healthy_replica_is_at_hand(client, server, own_server, route):
    dying, healthy = route(own_server.address), route(server.address)
    client(f"connect {route(free_address())},{dying},{healthy}")
    client("array x 2 2 1")
    wait_until(lambda: len(client("serving")) == 2)
    assert answerers(client) == {dying, healthy}
    own_server.kill()
    assert answerers(client) == {healthy}
    client("put w 2 2 1")
    assert client("run relu x=w")[0] == healthy
