import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """A folder of NAME.pem and NAME.key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("keys")
    new = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for name, signer, subject, names in [
        ("ca", None, "/CN=ca", None),
        ("next-ca", None, "/CN=next-ca", None),
        ("server", "ca", "/CN=server", "IP:127.0.0.1"),
        ("next-server", "next-ca", "/CN=server", "IP:127.0.0.1"),
        ("by-uri", "ca", "/CN=common", "DNS:b.example,URI:spiffe://example/a"),
        ("by-dns", "ca", "/CN=common", "DNS:b.example,DNS:c.example"),
        ("by-common", "ca", "/CN=common", None),
        ("nameless", "ca", "/O=nobody", None),
    ]:
        command = f"{new} -subj {subject} -keyout {name}.key -out {name}.pem"
        if signer:
            command += f" -CA {signer}.pem -CAkey {signer}.key -addext basicConstraints=CA:FALSE"
        if names:
            command += f" -addext subjectAltName={names}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
