"""The client that `kernelserve.ops` and `kernelserve.torch` use when they are given none."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelserve._client import Client, address_or_default
from kernelserve.local import extension
from kernelserve.local.client import ADDRESS, LocalClient

# Whoever sets one of these means to reach a server, if only the one at the default address.
_SERVER_VARIABLES = [
    f"KERNELSERVE_{name}"
    for name in ("SERVER", "TOKEN", "TOKEN_FILE", "TLS_CA", "CLIENT_CERT", "CLIENT_KEY")
]

_lock = threading.RLock()
_default: Client | None = None
# The clients that nobody has closed, oldest first. Only the default one is kept alive, so each
# comes with a way to connect again, for the case that it was dropped and its turn comes back.
_unclosed: dict[weakref.ref[Client], Callable[[], Client]] = {}


class _ConnectedClient(Client):
    def close(self) -> None:
        _unclosed.pop(weakref.ref(self), None)
        super().close()


class _ConnectedLocalClient(_ConnectedClient, LocalClient):
    pass


def is_local(address: str | None) -> bool:
    return address_or_default(address) == ADDRESS


def connect(address: str | None = None, **options: Any) -> Client:
    """Makes a `Client`, which is the default one until it is closed or another connects.

    The address defaults to $KERNELSERVE_SERVER, and then to 127.0.0.1:50051. With "local" the
    kernels run in this process.
    """
    global _default
    client = (_ConnectedLocalClient if is_local(address) else _ConnectedClient)(
        address_or_default(address), **options
    )
    with _lock:
        _default = client
        _unclosed[weakref.ref(client)] = partial(connect, client.address, **options)
        # Nobody can close a dropped client, so the turn never passes from it to an older one.
        for dropped in [reference for reference in list(_unclosed) if reference() is None][:-1]:
            del _unclosed[dropped]
    return client


def default_client() -> Client:
    """The newest open client from `connect`, which is called if there is none.

    It is then a local one, if the kernels are installed and the environment speaks of no server.
    """
    global _default
    if (client := _default) is not None and not client.closed:
        return client
    with _lock:
        if _default is None or _default.closed:
            newest = list(_unclosed)[-1:]
            if not newest:
                wants_server = any(map(os.environ.get, _SERVER_VARIABLES))
                return connect(None if wants_server or not extension.is_installed() else ADDRESS)
            if (client := newest[0]()) is None:
                client = _unclosed[newest[0]]()
                _unclosed.pop(newest[0], None)
            _default = client
        return _default
