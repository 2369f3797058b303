"""A language model on a server: its weights, its paged cache, and the loop that generates."""

import math
import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from kernelserve import _dtypes, _errors
from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._dtypes import Array
from kernelserve._errors import InvalidArgument
from kernelserve._program import Program
from kernelserve._steps import Result
from kernelserve.models import pretrained, rotary, weights
from kernelserve.models import prompts as _prompts
from kernelserve.models.config import Config
from kernelserve.models.recipe import Recipe

_PAGE = 256  # Tokens. Attention's prefill kernel is faster on large pages.
_CHUNK = 4096  # The most tokens of one prefill call, which bounds its memory and its turn.

Prompts = Sequence[Sequence[int]] | Any


def _integer(value: object, name: str, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InvalidArgument(f"{name} is {value!r}; expected an integer of {least} or more")
    return int(value)


def _sampling(
    rows: int, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
) -> dict[str, Array]:
    """The inputs of `sample`, or none for greedy decoding."""
    if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
        raise InvalidArgument(f"temperature is {temperature!r}; expected a number of 0 or more")
    if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
        raise InvalidArgument(f"top_p is {top_p!r}; expected a number above 0, and at most 1")
    top_k = _integer(top_k or 0, "top_k", 0)
    seed = None if seed is None else _integer(seed, "seed", 0)
    if not temperature:
        return {}
    inputs = {
        "seed": np.random.default_rng(seed).integers(2**63, size=rows),
        "temperature": np.array(temperature, np.float32),
    }
    if top_k:
        inputs["top_k"] = np.array(min(top_k, 2**31 - 1), np.int32)
    if top_p not in (None, 1):
        inputs["top_p"] = np.array(top_p, np.float32)
    return inputs


class Decoder:
    """A language model, dense or a mixture of experts, which takes token ids and gives token ids.

    `config` is the content of a config.json, and `state` has the weights by transformers' names.
    The cache holds `batch` sequences of `capacity` tokens each. Calls take turns on it.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        state: Mapping[str, object],
        *,
        client: Client | None = None,
        dtype: object = None,
        batch: int = 8,
        capacity: int = 4096,
        progress: bool = True,
    ) -> None:
        self.batch, self.capacity = _integer(batch, "batch", 1), _integer(capacity, "capacity", 1)
        self._config = Config.of(config)
        self.eos_token_ids = self._ends(self._config.eos)
        wanted = None if dtype is None else _dtypes.parse(dtype)
        if wanted is not None and wanted not in _dtypes.FLOATING:
            raise InvalidArgument(f"dtype is {dtype!r}; expected f32, f16 or bf16")
        if not isinstance(client, Client | None):
            raise InvalidArgument("client must be a blocking one, from kernelserve.connect")
        rotated = latent.rotary if (latent := self._config.latent) else self._config.head_size
        angles = rotary.cos_sin(self._config.rope, rotated, self.capacity)
        self._client = client or default_client()
        self._pages = np.arange(batch * -(-capacity // _PAGE), dtype=np.int32).reshape(batch, -1)
        self._programs: dict[tuple[str, ...], Program] = {}
        self._lock = threading.Lock()
        self._user: int | None = None  # The thread that took the lock.
        self._tensors = weights.upload(self._client, self._config, state, wanted, progress)
        self.dtype = self._tensors["embedding"]["weight"].dtype
        try:
            cos_sin = self._client.put(angles)
            for index in range(len(self._config.windows)):
                self._tensors[f"layers.{index}.rope"]["cos_sin"] = cos_sin
            self._renew_cache()
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        revision: str | None = None,
        **options: Any,
    ) -> "Decoder":
        """Loads what transformers' `save_pretrained` wrote. The options are those of `Decoder`."""
        return cls(*pretrained.find(folder_or_hub_id, revision), **options)

    def generate(self, prompts: Prompts, **options: Any) -> list[list[int]]:
        """Each prompt's new ids, with the one that ended it. The options are those of `stream`."""
        prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
        rounds = list(self.stream(prompts, **options))
        return [[ids[row] for ids in rounds if ids[row] is not None] for row in range(len(prompts))]  # type: ignore[misc]

    def stream(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> Generator[list[int | None], None, None]:
        """Yields each prompt's next id, or None for one that has ended, until it is closed.

        `max_new_tokens` defaults to the room that the longest prompt leaves, and `eos_token_id`
        to the model's own. With `eos_token_id=()` no id ends a sequence.
        """
        rows, count = self._admit(prompts, max_new_tokens)
        sampling = _sampling(len(rows), temperature, top_k, top_p, seed)
        ends = self.eos_token_ids if eos_token_id is None else self._ends(eos_token_id)
        return self._until_ends(rows, count, sampling, ends)

    def profile(self, prompts: Prompts) -> dict[str, Result]:
        """Times each step of the prompts' last "prefill" chunk, and of one greedy "decode"."""
        rows, _ = self._admit(prompts, 1)
        with self._turn():
            ids, prefill = self._prefill(rows, {}, profile=True)
            inputs = self._decode_inputs(rows, ids, 1)
            return {"prefill": prefill, "decode": self._program("decode", {})(inputs, profile=True)}

    def close(self) -> None:
        """Frees the programs, the weights and the cache. A call under way then fails."""
        steps, self._tensors = self._tensors, {}
        with suppress(_errors.Unavailable):  # What is dropped goes before the client's next call.
            self._release(steps.values())

    def __enter__(self) -> "Decoder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _release(self, steps: Iterable[Mapping[str, Any]]) -> None:
        """Frees the programs and these steps' tensors, which a traceback may still refer to."""
        programs, self._programs = self._programs, {}
        tensors = {id(tensor): tensor for inputs in steps for tensor in inputs.values()}
        for each in (*programs.values(), *tensors.values()):
            each.release()

    def _renew_cache(self) -> None:
        layers = [f"layers.{index}" for index in range(len(self._config.windows))]
        readers = [self._tensors[f"{layer}.attention"] for layer in layers]
        names = "k" if self._config.latent else "kv"
        self._release({name: each[name] for name in names if name in each} for each in readers)
        shape = (self._pages.size, self._config.kv_heads, _PAGE, self._config.head_size)
        for layer, reader in zip(layers, readers, strict=True):
            for name in names:
                reader[name] = self._client.zeros(shape, self.dtype)
                self._tensors[f"{layer}.rope"][f"{name}_cache"] = reader[name]
        # Whether a loop was cut off, as by Ctrl-C, before the server had confirmed its end.
        self._may_be_written = False

    @staticmethod
    def _ends(given: Any) -> frozenset[int]:
        ids = () if given is None else given if np.iterable(given) else [given]
        return frozenset(_integer(each, "an eos_token_id", 0) for each in ids)

    def _admit(self, prompts: Prompts, max_new_tokens: int | None) -> tuple[list[Array], int]:
        """The prompts as arrays, and how many tokens to add to them."""
        rows = _prompts.checked(prompts, self._config.vocabulary)
        if len(rows) > self.batch:
            raise InvalidArgument(
                f"there are {len(rows)} prompts, and the model was loaded with batch={self.batch}"
            )
        longest = max(map(len, rows), default=0)
        room = self.capacity - longest
        count = max(room, 1) if max_new_tokens is None else max_new_tokens
        if _integer(count, "max_new_tokens", 0) > room:
            raise InvalidArgument(
                f"a prompt of {longest} tokens and {count} more need a capacity of"
                f" {longest + count}, and the model was loaded with capacity={self.capacity}"
            )
        return rows, int(count)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._user == threading.get_ident():
            raise InvalidArgument("an earlier stream of this model is unfinished; close it first")
        with self._lock:
            try:
                self._user = threading.get_ident()
                if self._may_be_written and self._tensors:
                    self._renew_cache()
                yield
            finally:
                self._user = None

    def _until_ends(
        self, rows: list[Array], count: int, sampling: dict[str, Array], ends: frozenset[int]
    ) -> Generator[list[int | None], None, None]:
        """The server goes on with sequences that have ended, since to track them costs launches."""
        if not (rows and count):
            return
        ended: set[int] = set()
        with self._turn(), closing(self._rounds(rows, count, sampling)) as rounds:
            for ids in rounds:
                for row in ended:
                    ids[row] = None
                if not ends.isdisjoint(ids):
                    ended.update(row for row, token in enumerate(ids) if token in ends)
                if len(ended) == len(rows) or not (count := count - 1):
                    break
                yield ids
        yield ids  # The model is free by now, so a caller who stops at the last id holds nothing.

    def _rounds(
        self, rows: list[Array], count: int, sampling: dict[str, Array]
    ) -> Generator[list[Any], None, None]:
        ids, _ = self._prefill(rows, sampling)
        yield ids.tolist()
        loop = self._program("decode", sampling).loop(
            self._decode_inputs(rows, ids, count - 1) | sampling,
            rounds=count - 1,
            carry={"tokens": "ids", "positions": "positions"},
            outputs=["ids"],
        )
        self._may_be_written = True
        with closing(loop), suppress(GeneratorExit):
            for result in loop:
                yield result["ids"].ravel().tolist()
        self._may_be_written = False

    def _prefill(
        self, rows: list[Array], sampling: dict[str, Array], profile: bool = False
    ) -> tuple[Array, Result]:
        """Fills the cache. Gives each prompt's first new id, and the last chunk's result."""
        program, ids = self._program("prefill", sampling), np.empty(len(rows), np.int32)
        for owners, inputs in _prompts.chunks(rows, _CHUNK):
            inputs["block_table"] = self._block_table(owners, max(inputs["lengths"].tolist()))
            if sampling:
                inputs |= sampling | {"seed": sampling["seed"][owners]}
            # A model of one layer has no packed attention, and so takes no offsets.
            result = program({name: inputs[name] for name in program.inputs}, profile=profile)
            ids[owners] = result["ids"][:, 0]  # A prompt that goes on is in the next chunk too.
        return ids, result

    def _decode_inputs(self, rows: list[Array], ids: Array, rounds: int) -> dict[str, Array]:
        lengths = np.array([len(row) for row in rows], np.int32)
        pages = self._block_table(slice(len(rows)), int(lengths.max()) + rounds)
        return {"tokens": ids[:, None], "positions": lengths[:, None], "block_table": pages}

    def _block_table(self, rows: slice, longest: int) -> Array:
        """Attention plans for the table's width. A power of two keeps the shapes few."""
        return self._pages[rows, : 1 << ((longest - 1) // _PAGE).bit_length()]

    def _program(self, phase: str, sampling: Mapping[str, Array]) -> Program:
        if not self._tensors:
            raise InvalidArgument("the model is closed")
        if (key := (phase, *sampling)) not in self._programs:
            recipe = Recipe(self._config, self._tensors, sampling)
            outputs = recipe.prefill() if phase == "prefill" else recipe.decode()
            self._programs[key] = self._client.program(recipe.steps, outputs=outputs)
        return self._programs[key]
