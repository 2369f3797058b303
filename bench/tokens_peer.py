"""The peer of tokens.py: a Llama in PyTorch, with compiled layers, replayed as a CUDA graph.

It has fused q, k and v weights, fused gate and up weights, and a dense cache, and attention sees
exactly the keys that it needs, so it takes no mask.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

WARMUPS = 2


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    o: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-5)


def rotate(x: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    (low, high), (cos, sin) = x.float().chunk(2, -1), cos_sin.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def run_layer(
    x: torch.Tensor,
    layer: Layer,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
) -> torch.Tensor:
    """`x` is [B,S,H], and the caches are [B,Hk,keys,D]. S is 1, or all the keys."""
    _, kv_heads, _, size = k_cache.shape
    qkv = functional.linear(norm(x, layer.attention_norm), layer.qkv)
    heads = qkv.unflatten(-1, (-1, size)).transpose(1, 2)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    k_cache[:, :, positions], v_cache[:, :, positions] = rotate(k, cos_sin), v
    attended = functional.scaled_dot_product_attention(
        rotate(q, cos_sin), k_cache, v_cache, is_causal=x.shape[1] > 1, enable_gqa=True
    )
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), layer.o)
    gate, up = functional.linear(norm(x, layer.mlp_norm), layer.gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, layer.down)


class Peer:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        self._kv_heads = config["num_key_value_heads"]
        self._size = hidden // config["num_attention_heads"]
        self._norm = torch.ones(hidden, dtype=torch.bfloat16, device=self._device)
        self._embedding = self._random(config["vocab_size"], hidden)
        self._head = self._embedding if config["tie_word_embeddings"] else self._embedding.clone()
        self._layers = [
            Layer(
                self._norm.clone(),
                self._random(hidden + 2 * self._kv_heads * self._size, hidden),
                self._random(hidden, hidden),
                self._norm.clone(),
                self._random(2 * inner, hidden),
                self._random(hidden, inner),
            )
            for _ in range(config["num_hidden_layers"])
        ]

    def step(self, batch: int, new: int, keys: int) -> Callable[[], object]:
        """Gives a call that runs the last `new` of `keys` tokens, and fetches the next ids."""
        shape = (batch, self._kv_heads, keys, self._size)
        caches = [(self._random(*shape), self._random(*shape)) for _ in self._layers]
        positions = torch.arange(keys - new, keys, device=self._device)
        angles = torch.rand(keys, self._size // 2, device=self._device)
        table = torch.cat([angles.cos(), angles.sin()], -1)
        tokens = torch.randint(len(self._embedding), (batch, new), device=self._device)
        ids = torch.empty(batch, 1, dtype=torch.int64, device=self._device) if new > 1 else tokens
        torch.compiler.reset()
        # The weights are arguments, so every layer runs the one compiled function.
        compiled = torch.compile(run_layer, fullgraph=True, dynamic=False)

        @torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
        def run() -> None:
            x, cos_sin = self._embedding[tokens], table[positions]
            for layer, cache in zip(self._layers, caches, strict=True):
                x = compiled(x, layer, *cache, positions, cos_sin)
            logits = functional.linear(norm(x[:, -1], self._norm), self._head)
            torch.argmax(logits, -1, keepdim=True, out=ids)

        for _ in range(WARMUPS):
            run()
        graph = None
        if self._device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                run()

        def call() -> object:
            # Naming `run` here also keeps alive the tensors whose addresses the graph holds.
            (graph.replay if graph else run)()
            return ids.tolist()

        return call

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self._device).normal_(0, 0.02)
