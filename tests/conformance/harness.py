"""A client's driver, and nginx and HAProxy with the settings that docs/proxies.md gives."""

import os
import re
import select
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import PACKAGE, PROGRAM, ROOT, free_address, tool, wait_until

KINDS = ["blocking", "asyncio", "grpcio", "cpp", "cpp-channels"]


class Failure(Exception):
    def __init__(self, code, reason, *words):
        super().__init__(" ".join([code, reason, *words]))
        self.status = code, None if reason == "-" else reason


class Driver:
    """A process that speaks the line protocol of driver.py."""

    def __init__(self, kind):
        self.kind = kind
        command = [sys.executable, Path(__file__).with_name("driver.py"), kind]
        if kind.startswith("cpp"):
            command = [tool(str(PROGRAM.with_name("conformance_driver"))), kind]
        environment = os.environ | {"PYTHONPATH": str(PACKAGE / "src")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=environment, text=True, **pipes)

    def __call__(self, line):
        """The words after `ok`."""
        print(line, file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 120)[0], f"no answer to: {line}"
        verdict, *words = self.process.stdout.readline().split()
        if verdict != "ok":
            raise Failure(*words)
        return words

    def value(self, line):
        """The one value that fills the tensor which the command gives."""
        low, high = map(float, self(line)[-2:])
        assert low == high
        return low

    def failure(self, line):
        """The code and the reason."""
        with pytest.raises(Failure) as caught:
            self(line)
        return caught.value.status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def _listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


def _documented(name):
    """The page's blocks of settings in this language."""
    return re.findall(f"```{name}\n(.*?)```", (ROOT / "docs/proxies.md").read_text(), re.S)


def _nginx(settings, folder):
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    process = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
    (folder / "conf").write_text(f"{process} http {{ access_log off; {paths}\n{settings} }}")
    return ["-e", "stderr", "-c", folder / "conf"]


def _haproxy(settings, folder):
    (folder / "conf").write_text(f"global\n  nbthread 1\n  maxconn 256\n{settings}")
    return ["-db", "-f", folder / "conf"]


@contextmanager
def _running(name, settings, target, folder):
    program, address = tool(name), free_address()
    places = {"127.0.0.1:50050": address, "127.0.0.1:50051": target}
    settings = re.sub("|".join(places), lambda found: places[found[0]], settings)
    arguments = {"nginx": _nginx, "haproxy": _haproxy}[name](settings, folder)
    with subprocess.Popen([program, *arguments]) as process:
        try:
            wait_until(lambda: _listens(address), process)
            yield address
        finally:
            process.kill()


def reverse_proxy(name, target, folder):
    """A context that gives its address, as the next two are."""
    return _running(name, _documented(name)[0], target, folder)


def nginx_with_tls(target, folder, keys):
    plain, secure = _documented("nginx")
    secure = secure.replace("/etc/kernelserve", str(keys))
    return _running("nginx", re.sub("listen .*", secure, plain), target, folder)


def tls_tunnel(target, folder, keys, name="server", alpn="alpn h2"):
    """Decrypts with that certificate, and passes the bytes on as they are."""
    (folder / "pem").write_text("".join((keys / f"{name}.{k}").read_text() for k in ("pem", "key")))
    lines = ["listen tunnel", f"bind 127.0.0.1:50050 ssl crt {folder}/pem {alpn}"]
    lines += ["server only 127.0.0.1:50051"]
    lines += [f"timeout {kind} 1h" for kind in ("connect", "client", "server")]
    return _running("haproxy", "\n  ".join(lines) + "\n", target, folder)
