"""Addresses as users write them, and the servers that they stand for."""

import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from kernelserve._errors import InvalidArgument


@dataclass(frozen=True)
class Address:
    """One entry of a list. With neither `path` nor `host`, only gRPC understands its target."""

    target: str
    tls: bool = False
    path: str = ""  # Of a Unix socket.
    host: str = ""
    port: int = 0
    is_group: bool = False  # Each of the host's records is a replica.
    name: str = ""  # NAME:PORT of the group that this replica came from.

    @property
    def server_name(self) -> str:
        """What the certificate must be for: a group's name, and not its record."""
        return _host_and_port(self.name)[0] or self.host

    def records(self) -> list["Address"]:
        """Of one family, so that a server with both kinds of address counts once."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        hosts = {str(entry[4][0]) for entry in found}
        hosts = {host for host in hosts if ":" not in host} or hosts
        return [
            Address(_join(host, self.port), self.tls, host=host, port=self.port, name=self.target)
            for host in sorted(hosts)
        ]


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _host_and_port(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    return "", 0


def _parse_entry(entry: str, tls: bool) -> Address:
    text = entry.removeprefix("tls://")
    if text.startswith("unix:"):
        path = text.removeprefix("unix:").removeprefix("//")
        if text != entry or not path:
            raise InvalidArgument(f"address {entry!r}: expected unix:PATH, which takes no TLS")
        return Address(text, path=path)
    tls = tls or text != entry
    is_group = text.startswith("dns:") and not text[4:].isdigit()  # A host may be called "dns".
    if is_group:
        text = text.removeprefix("dns:").removeprefix("///")
    host, port = _host_and_port(text)
    if not text or (is_group and not host):
        raise InvalidArgument(f"address {entry!r}: expected HOST:PORT, unix:PATH or dns:NAME:PORT")
    address = Address(text, tls, host=host, port=port, is_group=is_group)
    if host and not is_group:
        # A client's connections would otherwise reach different servers.
        with suppress(OSError, UnicodeError):
            return replace(address, is_group=len(address.records()) > 1)
    return address


def parse_addresses(text: str, tls: bool) -> list[Address]:
    """`tls` turns TLS on for every entry but a Unix socket."""
    return [_parse_entry(entry.strip(), tls) for entry in text.split(",")]
