import asyncio

import pytest

import kernelserve
from support import MIB, Server, assert_same, noise, wait_until

ALICE, BOB = "a" * 1024, "b0b-" * 8


@pytest.fixture(scope="module")
def files(keys):
    (keys / "tokens").write_text(f"alice {ALICE}\nbob {BOB}\n")
    return keys


def tls_server(files, *flags):
    own = ["--tls-cert", files / "localhost.pem", "--tls-key", files / "localhost.key"]
    return Server(files, *own, *flags, socket=True)


@pytest.fixture(scope="module")
def with_tokens(files):
    with Server(files, "--tokens", files / "tokens", socket=True) as running:
        yield running


@pytest.fixture(scope="module")
def with_tls(files):
    with tls_server(files, "--tokens", files / "tokens") as running:
        yield running


@pytest.fixture(scope="module")
def mutual(files):
    with tls_server(files, "--tls-client-ca", files / "ca.pem") as running:
        yield running


def by_name(server):
    return server.address.replace("127.0.0.1", "localhost")


def identity(address, **options):
    """After checking that calls and transfers work."""
    data = noise(4 * MIB)
    with kernelserve.Client(address, connect_timeout=60, **options) as ks:
        assert_same(ks.put(data).numpy(), data)
        return ks.info()["identity"]


@pytest.mark.parametrize("way", ["{0.address}", "ipv4:{0.address}", "{0.local}"])
def test_a_token_is_needed(with_tokens, way):
    address = way.format(with_tokens)
    assert identity(address, token=ALICE) == "alice"
    for token in (None, "c" * 32):
        with pytest.raises(kernelserve.Unauthenticated):
            kernelserve.Client(address, token=token)


def test_a_token_comes_from_arguments_before_variables(with_tokens, tmp_path, monkeypatch):
    file = tmp_path / "token"
    file.write_text(ALICE + "\r\n", "utf-8-sig")
    monkeypatch.setenv("KERNELSERVE_TOKEN_FILE", str(file))
    assert identity(with_tokens.address) == "alice"
    monkeypatch.setenv("KERNELSERVE_TOKEN", BOB)
    assert identity(with_tokens.address) == "bob"
    assert identity(with_tokens.address, token_file=file) == "alice"
    with pytest.raises(kernelserve.Unauthenticated):
        kernelserve.Client(with_tokens.address, token="")


def test_a_token_file_is_followed(with_tokens, tmp_path):
    file = tmp_path / "token"
    file.write_text(ALICE)
    with kernelserve.Client(with_tokens.address, token_file=file) as ks:
        file.write_text(BOB)
        wait_until(lambda: ks.info()["identity"] == "bob")


def test_a_session_is_its_identitys(with_tokens):
    with kernelserve.Client(with_tokens.address, token=ALICE) as ks:
        kernelserve.Client(with_tokens.address, token=ALICE, session=ks.session).close()
        with pytest.raises(kernelserve.NotFound):
            kernelserve.Client(with_tokens.address, token=BOB, session=ks.session)


def test_tls(with_tls, files, monkeypatch):
    address = by_name(with_tls)
    assert identity(address, token=BOB, tls_ca=files / "ca.pem") == "bob"
    assert identity(f"dns:{address}", token=BOB, tls_ca=files / "ca.pem") == "bob"
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "ca.pem"))
    assert identity(f"tls://{address}", token=BOB) == "bob"


def test_tls_refuses_the_wrong_server(with_tls, with_tokens, files):
    for address, ca in [
        (by_name(with_tls), files / "next-ca.pem"),
        (f"tls://{by_name(with_tls)}", None),
        (with_tls.address, files / "ca.pem"),  # The certificate does not name it.
        (by_name(with_tls), None),
        (by_name(with_tokens), files / "ca.pem"),
    ]:
        with pytest.raises(kernelserve.Unavailable):
            kernelserve.Client(address, token=BOB, tls_ca=ca)


def test_tls_stays_on_where_python_has_no_roots(with_tokens, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing")
    with pytest.raises(kernelserve.Unavailable):
        kernelserve.Client(f"tls://{with_tokens.address}", token=BOB)


def test_mutual_tls(mutual, files, monkeypatch):
    async def through_asyncio():
        async with kernelserve.connect_async(by_name(mutual), connect_timeout=60) as ks:
            return (await ks.info())["identity"]

    monkeypatch.setenv("KERNELSERVE_TLS_CA", str(files / "ca.pem"))
    stranger = {"client_cert": files / "next-server.pem", "client_key": files / "next-server.key"}
    for options in ({}, stranger):
        with pytest.raises(kernelserve.Unavailable):
            kernelserve.Client(by_name(mutual), **options)
    monkeypatch.setenv("KERNELSERVE_CLIENT_CERT", str(files / "by-common.pem"))
    monkeypatch.setenv("KERNELSERVE_CLIENT_KEY", str(files / "by-common.key"))
    assert identity(by_name(mutual)) == asyncio.run(through_asyncio()) == "common"
    assert identity(mutual.local) == "local socket"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tls_ca": "missing.pem"}, r"CA certificate 'missing\.pem': No such file"),
        ({"tls_ca": "tokens"}, "CA certificate 'tokens'"),
        ({"client_cert": "by-common.pem"}, "both a client certificate and its key"),
        ({"client_cert": "by-common.pem", "client_key": "ca.key"}, r"'ca\.key'.*(?i:mismatch)"),
        ({"token_file": "missing"}, "token file 'missing': No such file"),
        ({"token_file": "tokens"}, "token file 'tokens' must be"),
        ({"token": "line\nbreak"}, "^the token must be [^\n]*spaces$"),
        ({"token": BOB, "token_file": "tokens"}, "exclude"),
    ],
)
def test_bad_credentials_name_their_cause(files, monkeypatch, options, message):
    monkeypatch.chdir(files)
    with pytest.raises(kernelserve.InvalidArgument, match=message):
        kernelserve.Client(**options)
