"""The steps of a decoder's two programs: a chunk of its prompts, and one token for each of them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from kernelserve._steps import Input, Step
from kernelserve.models.config import Config
from kernelserve.models.weights import Weights


class Recipe:
    """Builds one program's `steps`. Each takes the resident tensors listed under its label.

    `sampling` names the inputs of `sample` that the calls give. With none, decoding is greedy.
    """

    def __init__(self, config: Config, tensors: Weights, sampling: Collection[str]) -> None:
        self.steps: list[Step] = []
        self._config, self._tensors, self._sampling = config, tensors, sampling
        self._pages = Input("block_table")
        self._width = config.q_heads * config.head_size

    def prefill(self) -> dict[str, Step]:
        """Takes packed `tokens [T]`, and gives the `ids [B,1]` that follow the tokens at `last`."""
        lengths = Input("lengths")
        places = {"positions": Input("positions"), "sequence": Input("sequence")}
        return {"ids": self._choose(self._hidden(places, lengths, packed=True), lengths)}

    def decode(self) -> dict[str, Step]:
        """Takes `tokens` and `positions`, both [B,1], and gives those of the next round."""
        positions = Input("positions")
        # The next token's position is also the number of keys that this one sees.
        following = self._add("positions", "add", {"a": positions, "b": np.int32(1)})
        lengths = self._add("lengths", "reshape", {"x": following}, shape=(-1,))
        hidden = self._hidden({"positions": positions}, lengths, packed=False)
        return {"ids": self._choose(hidden, lengths), "positions": following}

    def _hidden(self, places: Mapping[str, object], lengths: object, packed: bool) -> Step:
        """The last token of each sequence, after every layer."""
        windows = self._config.windows
        x = self._add("embedding", "embedding", {"ids": Input("tokens")})
        for index, window in enumerate(windows):
            layer = f"layers.{index}"
            q = self._queries(layer, x, places)
            if packed and index == len(windows) - 1:
                # The cache is complete, so from here on only each sequence's last token matters.
                q = self._add("last.heads", "reshape", {"x": q}, shape=(-1, self._width))
                last = self._add("last.ids", "reshape", {"x": Input("last")}, shape=(-1, 1))
                q = self._add("last.queries", "embedding", {"weight": q, "ids": last})
                x = self._add("last.residual", "embedding", {"weight": x, "ids": last})
                packed = False
            heads = self._attention(layer, q, window, lengths, packed)
            x = self._add(f"{layer}.o", "fused_linear", {"x": heads, "residual": x})
            x = self._mlp(layer, x)
        return x

    def _queries(self, layer: str, x: Step, places: Mapping[str, object]) -> Step:
        config = self._config
        qkv = self._add(f"{layer}.qkv", "fused_linear", {"x": x}, eps=config.eps)
        return self._add(
            f"{layer}.rope",
            "rope",
            {"qkv": qkv, "block_table": self._pages, **places},
            q_heads=config.q_heads,
            kv_heads=config.kv_heads,
            eps=config.eps,
            layout="bhsd",
        )

    def _attention(
        self, layer: str, q: Step, window: int | None, lengths: object, packed: bool
    ) -> Step:
        inputs = {"q": q, "block_table": self._pages, "kv_lens": lengths}
        if packed:
            inputs["cu_seqlens_q"] = Input("offsets")
        else:
            heads_first = (-1, self._config.q_heads, 1, self._config.head_size)
            inputs["q"] = self._add(f"{layer}.queries", "reshape", {"x": q}, shape=heads_first)
        heads = self._add(
            f"{layer}.attention",
            "attention",
            inputs,
            layout="bhsd",
            causal=True,
            window_left=window and window - 1,
        )
        shape = (-1, self._width) if packed else (-1, 1, self._width)
        return self._add(f"{layer}.heads", "reshape", {"x": heads}, shape=shape)

    def _mlp(self, layer: str, x: Step) -> Step:
        eps, gate = self._config.eps, self._config.gate
        inner = self._add(f"{layer}.gate_up", "fused_linear", {"x": x}, eps=eps, gate=gate)
        return self._add(f"{layer}.down", "fused_linear", {"x": inner, "residual": x})

    def _choose(self, x: Step, lengths: object) -> Step:
        # Rounding the logits to bf16 would change a likely token's probability by several percent.
        logits = self._add("head", "fused_linear", {"x": x}, eps=self._config.eps, out_dtype="f32")
        if not self._sampling:
            return self._add("argmax", "argmax", {"x": logits}, out_dtype="i32")
        inputs = {"logits": logits, "offset": lengths} | {n: Input(n) for n in self._sampling}
        return self._add("sample", "sample", inputs, out_dtype="i32")

    def _add(self, label: str, op: str, inputs: Mapping[str, object], **attributes: Any) -> Step:
        inputs = {**inputs, **self._tensors.get(label, {})}
        self.steps.append(Step(op, inputs, label=label, **attributes))
        return self.steps[-1]
