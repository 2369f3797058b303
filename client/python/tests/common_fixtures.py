"""The fixtures that the Python tests of every folder share."""

import subprocess

import pytest

from proxy import Proxy
from support import PROGRAM, Server, tool


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.getbasetemp(), socket=True) as shared:
        yield shared


@pytest.fixture
def extension(monkeypatch):
    """Puts the build's own `_kernelserve` within reach, in this process and in its children."""
    libraries = str(PROGRAM.parents[1] / "lib")
    monkeypatch.syspath_prepend(libraries)
    monkeypatch.setenv("PYTHONPATH", libraries, prepend=":")
    pytest.importorskip("_kernelserve")


@pytest.fixture
def proxy(server):
    """Stands in front of the shared server, and spoils calls on demand."""
    with Proxy(server.address) as running:
        yield running


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """A folder of NAME.pem and NAME.key."""
    openssl, folder = tool("openssl"), tmp_path_factory.mktemp("keys")
    new = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for name, signer, subject, names in [
        ("ca", None, "/CN=ca", None),
        ("next-ca", None, "/CN=next-ca", None),
        ("server", "ca", "/CN=server", "IP:127.0.0.1"),
        ("next-server", "next-ca", "/CN=server", "IP:127.0.0.1"),
        ("localhost", "ca", "/CN=server", "DNS:localhost"),
        ("only-common", "ca", "/CN=localhost", None),
        ("common-and-ip", "ca", "/CN=localhost", "IP:127.0.0.1"),
        ("common-and-id", "ca", "/CN=localhost", "RID:1.2.3"),
        ("second-common", "ca", "/CN=other/CN=localhost", None),
        ("middle-ca", "ca", "/CN=middle-ca", None),
        ("far-server", "middle-ca", "/CN=server", "IP:127.0.0.1"),
        ("self-signed", None, "/CN=test", "IP:127.0.0.1"),
        ("by-uri", "ca", "/CN=common", "DNS:b.example,URI:spiffe://example/a"),
        ("by-dns", "ca", "/CN=common", "DNS:b.example,DNS:c.example"),
        ("by-common", "ca", "/CN=common", None),
        ("nameless", "ca", "/O=nobody", None),
    ]:
        command = f"{new} -subj {subject} -keyout {name}.key -out {name}.pem"
        if signer:
            command += f" -CA {signer}.pem -CAkey {signer}.key"
        if not name.endswith("ca") and signer:
            command += " -addext basicConstraints=CA:FALSE"
        if names:
            command += f" -addext subjectAltName={names}"
        subprocess.run([openssl, *command.split()], cwd=folder, check=True, capture_output=True)
    for command in (  # `req` cannot make a certificate that expires at once.
        "req -new -key server.key -subj /CN=server -addext subjectAltName=IP:127.0.0.1 -out csr",
        "x509 -req -in csr -copy_extensions copy -CA ca.pem -CAkey ca.key -days 0 -out expired.pem",
    ):
        subprocess.run([openssl, *command.split()], cwd=folder, check=True, capture_output=True)
    with (folder / "far-server.pem").open("a") as chain:
        chain.write((folder / "middle-ca.pem").read_text())
    (folder / "expired.key").symlink_to("server.key")
    return folder
