"""What a client trusts, and what it shows: certificates and a bearer token."""

import os
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import grpc

from kernelserve._errors import InvalidArgument

File = str | os.PathLike[str]

_REREAD_SECONDS = 1.0


def _setting(given: File | None, variable: str) -> str:
    """An empty argument overrides the variable too."""
    return os.environ.get(f"KERNELSERVE_{variable}", "") if given is None else os.fspath(given)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgument(f"cannot read {what}: {error.strerror or error}") from None


def _checked_token(token: str, origin: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", token):
        raise InvalidArgument(f"{origin} must be 1 to 1024 printable characters without spaces")
    return token


class Tls(NamedTuple):
    """The same files, for the package's own connections and for grpcio's channels."""

    context: ssl.SSLContext | None  # None where Python has no roots, and so grpcio's must serve.
    for_channels: grpc.ChannelCredentials


class Credentials:
    def __init__(
        self,
        token: str | None,
        token_file: File | None,
        tls_ca: File | None,
        client_cert: File | None,
        client_key: File | None,
    ) -> None:
        if token and token_file:
            raise InvalidArgument("'token' and 'token_file' exclude each other")
        if token is None and token_file is None:
            token, token_file = _setting(None, "TOKEN"), _setting(None, "TOKEN_FILE")
        self._token_file = "" if token else os.fspath(token_file or "")
        self._token = _checked_token(token, "the token") if token else ""
        if self._token_file:
            self._read_token()
        self._ca = _setting(tls_ca, "TLS_CA")
        self._cert = _setting(client_cert, "CLIENT_CERT")
        self._key = _setting(client_key, "CLIENT_KEY")
        if bool(self._cert) != bool(self._key):
            raise InvalidArgument("mutual TLS needs both a client certificate and its key")

    @property
    def wants_tls(self) -> bool:
        return bool(self._ca or self._cert)

    def token(self) -> str:
        """Follows its file, and stays as it was while that is unreadable."""
        if self._token_file and time.monotonic() - self._read_at > _REREAD_SECONDS:
            with suppress(InvalidArgument):
                self._read_token()
        return self._token

    def for_tls(self) -> Tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2"])
        context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")  # For TLS 1.2, as HTTP/2 demands.
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in gRPC, a CA need be no root.
        ca = self._ca or ssl.get_default_verify_paths().cafile
        roots = key = cert = None
        if ca:
            with _reading(f"the CA certificate {ca!r}"):
                context.load_verify_locations(ca)
                roots = Path(ca).read_bytes()
        if self._cert:
            with _reading(f"the client certificate {self._cert!r} with the key {self._key!r}"):
                context.load_cert_chain(self._cert, self._key, password="")
                key, cert = Path(self._key).read_bytes(), Path(self._cert).read_bytes()
        return Tls(context if ca else None, grpc.ssl_channel_credentials(roots, key, cert))

    def _read_token(self) -> None:
        self._read_at = time.monotonic()
        what = f"the token file {self._token_file!r}"
        with _reading(what):
            text = Path(self._token_file).read_text("utf-8-sig", "replace")
        self._token = _checked_token(text.strip(), f"the contents of {what}")
