"""Ordinary work, directly and through each proxy."""

from contextlib import closing

import kernelserve
import pytest


def test_tensors_of_any_size_and_errors_pass(client, server, route):
    client(f"connect {route(server.address)}")
    for rows in (1, 300, 4200):
        client(f"array x {rows} 1024 2")
        client(f"put w {rows} 1024 3")
        assert client("get w")[0] == str(rows * 1024)
        assert client.value("run add a=x b=w") == 5
        assert client.failure("run nonesuch x=w") == ("INVALID_ARGUMENT", None)


@pytest.mark.parametrize("route", ["nginx"], indirect=True)
def test_each_change_runs_once_although_nginx_renews_its_connections(client, server, route):
    client(f"connect {route(server.address)}")
    client("put w 1 1 0")
    client("put g 1 1 1")
    for _ in range(1050):  # nginx sends a GOAWAY after 1,000 requests.
        client("run sgd_step param=w grad=g lr:1")
    assert client.value("get w") == -1050


@pytest.mark.parametrize("scheme", ["", "ipv4:"], ids=["direct", "grpcio"])
def test_a_loop_streams_and_stops(server, route, scheme):
    with kernelserve.connect(scheme + route(server.address), timeout=60) as ks:
        count = ks.program([kernelserve.Step("add", {"a": kernelserve.Input("n", "i64"), "b": 1})])
        for _ in range(3):
            assert [r["out"] for r in count.loop(n=0, rounds=2, carry={"n": "out"})] == [1, 2]
            with closing(count.loop(n=0, rounds=10**12, carry={"n": "out"})) as endless:
                assert [next(endless)["out"] for _ in range(3)] == [1, 2, 3]
