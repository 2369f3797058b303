"""The steps of a decoder's two programs: a chunk of its prompts, and one token for each of them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from kernelserve._steps import Input, Step
from kernelserve.models.config import Config, Experts, Latent
from kernelserve.models.weights import Weights

_LATENT_EPS = 1e-6  # Of the norms inside latent attention, whatever the model's own.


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
            if latent := self._config.latent:
                qkv = self._latent_projections(layer, latent, x, packed)
            else:
                qkv = self._linear(f"{layer}.qkv", x)
            q = self._rotate(layer, qkv, places)
            if packed and index == len(windows) - 1:
                # The cache is complete, so from here on only each sequence's last token matters.
                q = self._add("last.heads", "reshape", {"x": q}, shape=(-1, self._width))
                last = self._add("last.ids", "reshape", {"x": Input("last")}, shape=(-1, 1))
                q = self._add("last.queries", "embedding", {"weight": q, "ids": last})
                x = self._add("last.residual", "embedding", {"weight": x, "ids": last})
                packed = False
            heads = self._attention(layer, q, window, lengths, packed)
            x = self._linear(f"{layer}.o", heads, residual=x)
            if (experts := self._config.experts) and index in experts.layers:
                x = self._mixture(layer, experts, x, packed)
            else:
                inner = self._linear(f"{layer}.gate_up", x, gate=self._config.gate)
                x = self._linear(f"{layer}.down", inner, residual=x)
        return x

    def _latent_projections(self, layer: str, latent: Latent, x: Step, packed: bool) -> Step:
        """Each head's query in the space of the cache, and then the token's one key."""
        x = self._add(f"{layer}.norm", "rms_norm", {"x": x}, eps=self._config.eps)
        q = self._linear(f"{layer}.q_a", x) if latent.q_rank else x
        q = self._linear(f"{layer}.q", q, eps=_LATENT_EPS)
        q = self._by_head(f"{layer}.absorb", q, latent.plain + latent.rotary)
        q = self._tokens(f"{layer}.absorbed", q, self._width, packed)
        kv = {"x": self._linear(f"{layer}.kv", x)}
        compressed = self._add(f"{layer}.compressed", "slice", kv, axis=-1, end=latent.kv_rank)
        normed = self._add(f"{layer}.kv_norm", "rms_norm", {"x": compressed}, eps=_LATENT_EPS)
        rotary = self._add(f"{layer}.rotary", "slice", kv, axis=-1, start=latent.kv_rank)
        return self._add(f"{layer}.qk", "concat", {"x0": q, "x1": normed, "x2": rotary}, axis=-1)

    def _by_head(self, label: str, x: Step, size: int) -> Step:
        """Multiplies each head, of `size` values, by its own matrix."""
        swap = {"axis0": 0, "axis1": 1}
        x = self._add(f"{label}.split", "reshape", {"x": x}, shape=(-1, self._config.q_heads, size))
        x = self._add(f"{label}.heads_first", "transpose", {"x": x}, **swap)
        x = self._add(label, "gemm", {"a": x})
        return self._add(f"{label}.tokens_first", "transpose", {"x": x}, **swap)

    def _rotate(self, layer: str, qkv: Step, places: Mapping[str, object]) -> Step:
        config, latent = self._config, self._config.latent
        return self._add(
            f"{layer}.rope",
            "rope",
            {"qkv": qkv, "block_table": self._pages, **places},
            q_heads=config.q_heads,
            kv_heads=config.kv_heads,
            eps=config.eps,
            layout="bhsd",
            **{"latent": True, "interleaved": latent.interleaved} if latent else {},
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
        latent, width = self._config.latent, self._width
        heads = self._add(
            f"{layer}.attention",
            "attention",
            inputs,
            layout="bhsd",
            causal=True,
            window_left=window and window - 1,
            **{"value_dim": latent.kv_rank, "scale": latent.scale} if latent else {},
        )
        if latent:
            heads = self._by_head(f"{layer}.expand", heads, latent.kv_rank)
            width = self._config.q_heads * latent.value
        return self._tokens(f"{layer}.heads", heads, width, packed)

    def _mixture(self, layer: str, experts: Experts, x: Step, packed: bool) -> Step:
        hidden = self._config.hidden
        normed = self._add(f"{layer}.mlp_norm", "rms_norm", {"x": x}, eps=self._config.eps)
        rows = self._tokens(f"{layer}.rows", normed, hidden, packed=True)
        logits = self._linear(f"{layer}.router", rows, out_dtype="f32")
        route = self._add(f"{layer}.route", experts.router, {"logits": logits}, **experts.routing)
        inputs = {"x": rows, "ids": route["ids"], "weights": route["weights"]}
        mixed = self._add(f"{layer}.experts", "moe", inputs, **experts.activation)
        mixed = self._tokens(f"{layer}.mixed", mixed, hidden, packed)
        return self._add(f"{layer}.residual", "add", {"a": x, "b": mixed})

    def _tokens(self, label: str, x: Step, width: int, packed: bool) -> Step:
        return self._add(
            label, "reshape", {"x": x}, shape=(-1, width) if packed else (-1, 1, width)
        )

    def _linear(
        self,
        label: str,
        x: Step,
        *,
        residual: Step | None = None,
        gate: str | None = None,
        eps: float | None = None,
        out_dtype: str | None = None,
    ) -> Step:
        """One `fused_linear`, or its parts one by one if the weight is quantised."""
        tensors, eps = self._tensors[label], eps or self._config.eps
        if "weight_scale" not in tensors:
            inputs = {"x": x, "residual": residual}
            return self._add(label, "fused_linear", inputs, eps=eps, gate=gate, out_dtype=out_dtype)
        if "norm_weight" in tensors:
            x = self._add(
                f"{label}.norm", "rms_norm", {"x": x, "weight": tensors["norm_weight"]}, eps=eps
            )
        factors = {"a": x, "b": tensors["weight"], "b_scale": tensors["weight_scale"]}
        addend = {"c": tensors.get("bias", residual)}
        x = self._add(
            f"{label}.product", "gemm", factors | addend, trans_b=True, out_dtype=out_dtype
        )
        if gate:
            x = self._add(f"{label}.gate", "gated_product", {"x": x}, activation=gate)
        if residual and "bias" in tensors:
            x = self._add(f"{label}.residual", "add", {"a": x, "b": residual})
        return x

    def _choose(self, x: Step, lengths: object) -> Step:
        # Rounding the logits to bf16 would change a likely token's probability by several percent.
        logits = self._linear("head", x, out_dtype="f32")
        if not self._sampling:
            return self._add("argmax", "argmax", {"x": logits}, out_dtype="i32")
        inputs = {"logits": logits, "offset": lengths} | {n: Input(n) for n in self._sampling}
        return self._add("sample", "sample", inputs, out_dtype="i32")

    def _add(self, label: str, op: str, inputs: Mapping[str, object], **attributes: Any) -> Step:
        inputs = {**inputs, **self._tensors.get(label, {})}
        self.steps.append(Step(op, inputs, label=label, **attributes))
        return self.steps[-1]
