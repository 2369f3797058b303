"""Notices any change of a module's parameters or structure."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from kernelserve.torch.libraries import has_dropout, hooks_of

_GROUP_BYTES = 16 << 20  # A group's checksum takes up to five times as much memory.


@lru_cache(maxsize=256)
def _factors(count: int, seed: int, device: torch.device) -> Tensor:
    """Odd, so that a product modulo 2^64 loses no bit."""
    generator = torch.Generator().manual_seed(seed)
    halves = torch.randint(-(2**62), 2**62, (count,), generator=generator, device="cpu")
    return (2 * halves + 1).to(device)


def checksum(group: list[Tensor]) -> Tensor:
    """A random linear function of the bits. It misses a change less than once in 2^30 times."""
    whole = torch.cat(group) if len(group) > 1 else torch.atleast_1d(group[0]).contiguous()
    values = whole.view(-1, whole.shape[-1])
    bits = values.view(torch.int16 if values.itemsize == 2 else torch.int32)
    rows = (bits * _factors(bits.shape[-1], 0, bits.device)).sum(-1)
    return (rows * _factors(len(rows), 1, bits.device)).sum()


def _by_checksums(parameters: list[Tensor]) -> Callable[[], bool]:
    """Gives a test that they are unchanged. On a GPU, memory is too scarce for copies."""
    alike = defaultdict(list)
    for parameter in parameters:
        alike[parameter.device, parameter.dtype, parameter.shape].append(parameter)
    groups = []
    for kind in alike.values():
        count = max(_GROUP_BYTES // max(kind[0].nbytes, 1), 1)
        groups += [kind[start : start + count] for start in range(0, len(kind), count)]

    def checksums() -> list[object]:
        with torch.no_grad():
            sums = list(map(checksum, groups))
            fetched = torch.stack([each.to(sums[0].device) for each in sums]).tolist()
        return [(s, g[0].shape, g[0].dtype) for s, g in zip(fetched, groups, strict=True)]

    first = checksums()
    return lambda: checksums() == first


def _by_copies(parameters: list[Tensor]) -> Callable[[], bool]:
    """The same test for a CPU, which compares several times as fast as it sums."""
    copies = [parameter.detach().clone() for parameter in parameters]
    return lambda: all(map(torch.equal, parameters, copies))


class Watch:
    """It holds what is inside the module, but not the module itself.

    Version counters would miss writes through `.data`, and inference tensors have none.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        inner = list(module.modules())[1:]
        self.parameters = list(module.parameters())
        self._with_dropout = list(filter(has_dropout, inner))
        self._tables: list[Any] = [module._modules, module._parameters]
        for each in inner:
            self._tables += each._modules, each._parameters, *hooks_of(each)
        self._empty = [table for table in self._tables if not table]
        self._tables = list(filter(None, self._tables))
        self._copies = list(map(dict, self._tables))

    def is_training(self) -> bool:
        return any(each.training for each in self._with_dropout)

    def sees_new_structure(self) -> bool:
        try:  # Dictionaries compare their members by identity first, which is all that runs.
            return any(self._empty) or self._tables != self._copies
        except RuntimeError:  # Two tensors were compared.
            return True

    def follow_values(self) -> Callable[[], bool]:
        """Gives a test that the parameters are as they are now. It reads every byte."""
        is_on_host = all(parameter.is_cpu for parameter in self.parameters)
        are_same = (_by_copies if is_on_host else _by_checksums)(self.parameters)

        def test() -> bool:
            try:
                return are_same()
            except RuntimeError:  # A parameter has another shape or device now.
                return False

        return test
