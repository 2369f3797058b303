"""The client that `kernelserve.ops` and `kernelserve.torch` use when they are given none."""

import threading
from typing import Any

from kernelserve._client import Client

_lock = threading.RLock()
_clients: list[Client] = []


def connect(address: str | None = None, **options: Any) -> Client:
    """Makes a `Client`, which is the default one until it is closed or another connects.

    The address defaults to $KERNELSERVE_SERVER, and then to 127.0.0.1:50051.
    """
    client = Client(address, **options)
    with _lock:
        _clients[:] = [*(other for other in _clients if not other.closed), client]
    return client


def default_client() -> Client:
    """The newest open client from `connect`, which is called if there is none."""
    with _lock:
        return (
            next((client for client in reversed(_clients) if not client.closed), None) or connect()
        )
