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

    def prefill(self) -> dict[str, Step]:
        """Takes packed `tokens [T]`, and gives the `ids [B]` that follow the tokens at `last`."""
        lengths = Input("lengths")
        places = {"positions": Input("positions"), "sequence": Input("sequence")}
        extents = {"kv_lens": lengths, "cu_seqlens_q": Input("offsets")}
        return {"ids": self._choose(self._hidden(places, extents, Input("last")), lengths)}

    def decode(self) -> dict[str, Step]:
        """Takes `tokens` and `positions`, both [B,1], and gives those of the next round."""
        positions = Input("positions")
        # The next token's position is also the number of keys that this one sees.
        following = self._add("positions", "add", {"a": positions, "b": np.int32(1)})
        lengths = self._add("lengths", "reshape", {"x": following}, shape=(-1,))
        hidden = self._hidden({"positions": positions}, {"kv_lens": lengths}, None)
        return {"ids": self._choose(hidden, lengths), "positions": following}

    def _hidden(
        self, places: Mapping[str, object], extents: Mapping[str, object], last: Input | None
    ) -> Step:
        config = self._config
        width = config.q_heads * config.head_size
        shape = (-1, width) if last else (-1, 1, width)
        x = self._add("embedding", "embedding", {"ids": Input("tokens")})
        for index, window in enumerate(config.windows):
            layer = f"layers.{index}"
            heads = self._attention(layer, x, window, places, extents)
            heads = self._add(f"{layer}.heads", "reshape", {"x": heads}, shape=shape)
            if last and index == len(config.windows) - 1:
                # The cache is complete, so from here on only each sequence's last token matters.
                heads = self._add("last.heads", "embedding", {"weight": heads, "ids": last})
                x = self._add("last.residual", "embedding", {"weight": x, "ids": last})
            x = self._add(f"{layer}.o", "fused_linear", {"x": heads, "residual": x})
            x = self._mlp(layer, x)
        return x

    def _attention(
        self,
        layer: str,
        x: Step,
        window: int | None,
        places: Mapping[str, object],
        extents: Mapping[str, object],
    ) -> Step:
        config = self._config
        qkv = self._add(f"{layer}.qkv", "fused_linear", {"x": x}, eps=config.eps)
        q = self._add(
            f"{layer}.rope",
            "rope",
            {"qkv": qkv, "block_table": self._pages, **places},
            q_heads=config.q_heads,
            kv_heads=config.kv_heads,
            eps=config.eps,
            layout="bhsd",
        )
        if "sequence" not in places:  # Packed queries have one shape in both layouts.
            shape = (-1, config.q_heads, 1, config.head_size)
            q = self._add(f"{layer}.queries", "reshape", {"x": q}, shape=shape)
        return self._add(
            f"{layer}.attention",
            "attention",
            {"q": q, "block_table": self._pages, **extents},
            layout="bhsd",
            causal=True,
            window_left=window and window - 1,
        )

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
