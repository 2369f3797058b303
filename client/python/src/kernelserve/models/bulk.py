"""Makes thousands of small arrays resident in a few calls."""

from collections.abc import Iterator, Sequence

import numpy as np
from tqdm.auto import tqdm

from kernelserve._arrays import Source
from kernelserve._client import Client
from kernelserve._dtypes import Array
from kernelserve._steps import Step
from kernelserve._tensor import ResidentTensor

_BATCH_BYTES = 64 << 20  # The device holds a batch twice while it is cut up.


def _batches(sources: Sequence[Source]) -> Iterator[list[int]]:
    """The indices of arrays that have one dtype."""
    for dtype in {source.dtype for source in sources}:
        batch: list[int] = []
        size = 0
        for index, source in enumerate(sources):
            if source.dtype != dtype:
                continue
            if batch and size + source.nbytes > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(index)
            size += source.nbytes
        yield batch


def _put_batch(client: Client, sources: Sequence[Source]) -> list[ResidentTensor]:
    whole = client.put(np.concatenate([s.array for s in sources], axis=None), sources[0].dtype)
    steps, end = [], 0
    for source in sources:
        piece = Step("slice", {"x": whole}, start=end, end=(end := end + source.array.size))
        steps += [piece, Step("reshape", {"x": piece}, shape=source.shape, keep=True)]
    return [done["out"] for done in client.run_steps(steps).steps[1::2]]


def put_all(client: Client, arrays: Sequence[Array], progress: bool) -> list[ResidentTensor]:
    sources = [Source.of(array, "a weight") for array in arrays]
    tensors: dict[int, ResidentTensor] = {}
    total = sum(source.nbytes for source in sources)
    try:
        with tqdm(
            desc="Loading", total=total, unit="B", unit_scale=True, disable=not progress
        ) as bar:
            for batch in _batches(sources):
                chosen = [sources[index] for index in batch]
                tensors.update(zip(batch, _put_batch(client, chosen), strict=True))
                bar.update(sum(source.nbytes for source in chosen))
    except BaseException:
        tensors.clear()  # Or the traceback would hold them on the device.
        raise
    return [tensors[index] for index in range(len(sources))]
