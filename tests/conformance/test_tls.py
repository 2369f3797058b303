"""Which servers a client trusts, and that TLS changes nothing else."""

import pytest
from harness import Failure, nginx_with_tls, tls_tunnel
from proxy import REFUSED_STREAM, goaway, reset
from support import Server

TOKEN = "t" * 32
THROUGH_GRPC = ("grpcio", "cpp-channels")


@pytest.fixture(scope="module")
def mutual(keys):
    flags = ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    with Server(keys, *flags, "--tls-client-ca", keys / "ca.pem") as running:
        yield running


def showing(keys, name):
    return f"tls_ca={keys}/ca.pem client_cert={keys}/{name}.pem client_key={keys}/{name}.key"


def move_tensors(client):
    for rows in (1, 4200):  # The second takes two connections.
        client(f"array x {rows} 1024 2")
        client(f"put w {rows} 1024 3")
        assert client.value("run add a=x b=w") == 5
    assert client.failure("run nonesuch x=w") == ("INVALID_ARGUMENT", None)


def assert_refused(client, line, cause=""):
    with pytest.raises(Failure) as caught:
        client(line)
    if client.kind == "grpcio":  # It gives no reason, and checks some names only for each call.
        assert caught.value.status in [("UNAVAILABLE", None), ("UNAUTHENTICATED", None)]
    else:
        assert caught.value.status == ("UNAVAILABLE", "NOT_RUN")
    if client.kind not in THROUGH_GRPC:
        assert cause in str(caught.value).lower()


@pytest.mark.parametrize(
    ("certificate", "host", "ca"),
    [
        ("localhost", "localhost", "ca"),
        ("only-common", "localhost", "ca"),
        ("far-server", "127.0.0.1", "ca"),
        ("far-server", "127.0.0.1", "middle-ca"),
        ("server", "127.0.0.1", "server"),
    ],
)
def test_a_good_certificate_is_accepted(client, proxy, keys, tmp_path, certificate, host, ca):
    with tls_tunnel(proxy.address, tmp_path, keys, certificate) as address:
        client(f"connect {address.replace('127.0.0.1', host)} tls_ca={keys}/{ca}.pem token={TOKEN}")
        (call,) = proxy.calls["OpenSession"]
        assert (call[":scheme"], call["authorization"]) == ("https", f"Bearer {TOKEN}")
        assert ("user-agent" in call) == (client.kind in THROUGH_GRPC)


@pytest.mark.parametrize(
    ("certificate", "host", "ca", "cause"),
    [
        ("localhost", "127.0.0.1", "ca", "ip address mismatch"),
        ("by-dns", "localhost", "ca", "hostname mismatch"),
        ("common-and-ip", "localhost", "ca", "hostname mismatch"),
        ("common-and-id", "localhost", "ca", "hostname mismatch"),
        ("second-common", "localhost", "ca", "hostname mismatch"),
        ("next-server", "127.0.0.1", "ca", "unable to get local issuer"),
        ("server", "127.0.0.1", "localhost", "unable to get local issuer"),
        ("server", "tls://127.0.0.1", None, ""),
        ("self-signed", "127.0.0.1", "ca", "signed certificate"),
        ("expired", "127.0.0.1", "ca", "expired"),
    ],
)
def test_any_other_is_sent_nothing(client, proxy, keys, tmp_path, certificate, host, ca, cause):
    with tls_tunnel(proxy.address, tmp_path, keys, certificate) as address:
        line = f"connect {address.replace('127.0.0.1', host)} token={TOKEN}"
        assert_refused(client, f"{line} tls_ca={keys}/{ca}.pem" if ca else line, cause)
    assert not proxy.calls


def test_a_peer_without_http2_or_tls_is_sent_nothing(client, server, proxy, keys, tmp_path):
    options = f"token={TOKEN} tls_ca={keys}/ca.pem"
    with tls_tunnel(proxy.address, tmp_path, keys, alpn="") as address:
        assert_refused(client, f"connect {address} {options}", "does not offer http/2")
    if client.kind not in THROUGH_GRPC:  # Its list of ciphers differs between its versions.
        weak = "alpn h2 ssl-max-ver TLSv1.2 ciphers ECDHE-ECDSA-AES128-SHA256"
        with tls_tunnel(proxy.address, tmp_path, keys, alpn=weak) as address:
            assert_refused(client, f"connect {address} {options}", "handshake failure")
    assert not proxy.calls
    assert_refused(client, f"connect {server.address} {options}", "tls")


def test_mutual_tls(client, mutual, keys):
    for options in (f"tls_ca={keys}/ca.pem", showing(keys, "next-server")):
        assert client.failure(f"connect {mutual.address} {options}")[0] == "UNAVAILABLE"
    client(f"connect {mutual.address} {showing(keys, 'far-server')}")  # It sends its chain.
    client(f"connect {mutual.address} {showing(keys, 'by-dns')}")
    assert client("identity") == ["b.example"]
    move_tensors(client)


def test_through_nginx(client, server, keys, tmp_path):
    with nginx_with_tls(server.address, tmp_path, keys) as address:
        client(f"connect {address} tls_ca={keys}/ca.pem")
        move_tensors(client)
        client("close")


def test_a_change_that_the_transport_refused_is_sent_again(client, proxy, keys, tmp_path):
    answers = [goaway] if client.kind == "grpcio" else [goaway, reset(REFUSED_STREAM)]
    with tls_tunnel(proxy.address, tmp_path, keys) as address:
        client(f"connect {address} tls_ca={keys}/ca.pem")
        client("array g 2 2 1")
        client("put w 2 2 0")
        for count, answer in enumerate(answers, 1):
            proxy.calls.pop("Run", None)
            proxy.spoil(answer)
            client("run sgd_step param=w grad=g lr:1")
            assert len(proxy.calls["Run"]) == 2 and client.value("get w") == -count
