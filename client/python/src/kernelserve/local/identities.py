"""Names the contents of PyTorch's tensors, so that their packed forms can be found again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

# The extension's `Identity`, and a version. Without one, the extension compares the bytes.
Contents = tuple[object, int | None]


@dataclass
class _Views:
    identities: dict[Hashable, object] = field(default_factory=dict)
    nbytes: int = 0


class Identities:
    """One for each view of a storage. It goes with the storage, and takes the packed form along."""

    def __init__(self, make: Callable[[], object], trusts_versions: bool) -> None:
        self._make, self._trusts_versions = make, trusts_versions
        self._views: WeakKeyDictionary[object, _Views] = WeakKeyDictionary()

    def contents_of(self, tensor: Any, may_compare: bool) -> Contents | None:
        """The version counter misses writes through `.data`, and inference tensors have none."""
        is_trusted = self._trusts_versions and not tensor.is_inference()
        if not (is_trusted or may_compare):
            return None
        storage, key = tensor.untyped_storage(), (tensor.data_ptr(), tensor.dtype, tensor.shape)
        views = self._views.get(storage)
        if views is None or (identity := views.identities.get((key, is_trusted))) is None:
            # Ever new slices of one storage must not fill memory.
            if views is None or views.nbytes > 2 * storage.nbytes():
                views = self._views[storage] = _Views()
            views.nbytes += tensor.nbytes
            identity = views.identities[key, is_trusted] = self._make()
        return identity, tensor._version if is_trusted else None
