#!/usr/bin/env python3
"""Times a Decoder's tokens and its prefill as the caller sees them, beside compiled PyTorch.

The weights are random bf16 values. The floor is the time to read the weights and the cache at
3 TB/s, or to do the products at 989 TFLOP/s if that is longer: an H100's figures.
"""

import argparse
import math
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import kernelserve
import ml_dtypes
import numpy as np
from kernelserve.models import Decoder

from python_timing import medians

BYTES_PER_SECOND, FLOPS = 3e12, 989e12
FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
MODELS = {
    "1b": (16, 2048, 8192, 32, 8, 128_256, True),  # Llama-3.2-1B
    "8b": (32, 4096, 14_336, 32, 8, 128_256, False),  # Llama-3-8B
    "30b": (48, 2048, 768, 32, 4, 151_936, False),  # Qwen3-30B-A3B
    "tiny": (2, 128, 256, 2, 1, 512, False),
}
# What sets a mixture of experts apart from a Llama. It has no peer.
MIXTURES = {
    "30b": {"model_type": "qwen3_moe", "head_dim": 128, "moe_intermediate_size": 768}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
}
Config = Mapping[str, Any]


def width(config: Config, heads: str) -> int:
    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return int(size * config[f"num_{heads}_heads"])


def layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    q, kv = width(config, "attention"), width(config, "key_value")
    shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "post_attention_layernorm": (hidden,),
    }
    if experts := config.get("num_experts"):
        return shapes | {
            "self_attn.q_norm": (config["head_dim"],),
            "self_attn.k_norm": (config["head_dim"],),
            "mlp.gate": (experts, hidden),
            "mlp.experts.gate_up_proj": (experts, 2 * inner, hidden),
            "mlp.experts.down_proj": (experts, hidden, inner),
        }
    return shapes | {
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def random_state(config: Config) -> dict[str, object]:
    """Every matrix is a view of one buffer here, and a tensor of its own on the server."""
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens": table, "model.norm": table[1:], "lm_head": table}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": s for name, s in layer_shapes(config).items()}
    # A prime period, so that no two rows are equal.
    period = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    values = np.resize(period, max(map(math.prod, shapes.values())))
    return {
        name if shape[2:] else f"{name}.weight": values[: math.prod(shape)].reshape(shape)
        if shape[1:]
        else np.ones(shape, values.dtype)
        for name, shape in shapes.items()
    }


@contextmanager
def uploading_once(ks: kernelserve.Client) -> Iterator[None]:
    """The server copies a view that it already has, which is far faster than another upload."""
    put, uploaded = ks.put, {}

    def put_or_copy(array: Any, dtype: object = None) -> Any:
        key = array.ctypes.data, array.shape, array.strides
        if key not in uploaded:
            uploaded[key] = array, put(array, dtype)  # The array keeps its address from reuse.
        return ks.run("copy", {"x": uploaded[key][1]}, keep=True)["out"]

    with mock.patch.object(ks, "put", put_or_copy):
        yield
    uploaded.clear()


def layer_values(config: Config, tokens: int) -> float:
    """How many of a layer's weights that many tokens read, if they choose experts at random."""
    skipped = (1 - config.get("num_experts_per_tok", 0) / config.get("num_experts", 1)) ** tokens
    shapes = layer_shapes(config).values()
    return sum(math.prod(shape) * (1 - skipped if shape[2:] else 1) for shape in shapes)


def floor_seconds(config: Config, batch: int, new: int, keys: int) -> float:
    layers, head = config["num_hidden_layers"], config["vocab_size"] * config["hidden_size"]
    cache = batch * keys * 2 * width(config, "key_value")
    values = layers * (layer_values(config, batch * new) + cache) + head
    attention = 2 * width(config, "attention") * (keys - new / 2)
    products = batch * (new * layers * (layer_values(config, 1) + attention) + head)
    return float(max(2 * values / BYTES_PER_SECOND, 2 * products / FLOPS))


def token_seconds(model: Decoder, prompts: Any, tokens: int, repeats: int) -> float:
    """From the first token, which is the prefill's, until the stream has ended."""

    def once() -> float:
        stream = model.stream(prompts, max_new_tokens=tokens + 1)
        next(stream)
        start = time.perf_counter()
        rounds = sum(1 for _ in stream)
        return (time.perf_counter() - start) / rounds

    once()  # The server plans and captures the programs.
    return statistics.median(once() for _ in range(repeats))


def print_profile(result: kernelserve.Result) -> None:
    times = defaultdict(list)
    for step in result.steps:
        name = re.sub(r"^layers\.\d+\.", "", step.label)
        times[name, f"{step.kernel} {step.config}"].append(step.kernel_us)
    for (name, kernel), us in times.items():
        print(
            f"    {name:14}{len(us):4} × {statistics.median(us):8.1f} ={sum(us):9.0f} µs  {kernel}"
        )


def measure(ks: kernelserve.Client, name: str, args: argparse.Namespace) -> None:
    config = dict(zip(FIELDS, MODELS[name], strict=True), model_type="llama", rms_norm_eps=1e-5)
    config |= MIXTURES.get(name, {})
    # Each row's batch, new tokens and keys. The cache grows, and holds `cached` tokens on average.
    rows = [(batch, 1, args.cached) for batch in args.batches]
    rows += [(1, args.prefill, args.prefill)] if args.prefill else []
    sizes = {"batch": max(row[0] for row in rows), "capacity": max(row[2] for row in rows)}
    sizes["capacity"] += args.tokens
    peer = None
    if args.peer and name not in MIXTURES:
        from tokens_peer import Peer

        peer = Peer(config)
    with uploading_once(ks):
        model = Decoder(config, random_state(config), client=ks, progress=False, **sizes)
    with model:
        for batch, new, keys in rows:
            phase, length = ("prefill", keys) if new > 1 else ("decode", keys - args.tokens // 2)
            prompts = np.random.default_rng(0).integers(MODELS[name][5], size=(batch, length))
            works = {"peer": peer.step(batch, new, keys)} if peer else {}
            if new > 1:
                # They take turns, because the card lowers its clock under long products.
                works["ours"] = partial(model.generate, prompts, max_new_tokens=1)
                times = medians(works, 5 * args.repeats)
            else:
                times = {"ours": token_seconds(model, prompts, args.tokens, args.repeats)}
                times |= medians(works, args.tokens)
            ours, floor = times["ours"], floor_seconds(config, batch, new, keys)
            line = f"{name:6}{phase:9}{batch:5}{keys:7}{ours * 1e3:10.3f}{floor * 1e3:10.3f}"
            if peer:
                line += f"{times['peer'] * 1e3:10.3f}{times['peer'] / ours:7.2f}"
            print(line, flush=True)
            if args.profile:
                model.profile(prompts)  # The first call of a shape includes its set-up.
                print_profile(model.profile(prompts)[phase])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="HOST:PORT; by default $KERNELSERVE_SERVER")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["1b", "8b"])
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 32])
    parser.add_argument("--cached", type=int, default=1024, help="tokens in the cache, on average")
    parser.add_argument("--tokens", type=int, default=128, help="tokens to time in each run")
    parser.add_argument("--prefill", type=int, default=2048, help="its tokens; 0 leaves it out")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", action="store_true", help="also print each step's time")
    args = parser.parse_args()

    with kernelserve.connect(args.server) as ks:
        print(f"{ks.info()['device']['name']}; ms for a token, or for the whole prefill")
        print(f"{'model':6}{'phase':9}batch   keys{'ours':>10}{'floor':>10}{'peer':>10}  ratio")
        for name in args.models:
            measure(ks, name, args)


if __name__ == "__main__":
    main()
