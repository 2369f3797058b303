"""The outgoing and incoming TriMul updates of one pair block, from a checkpoint, in one request.

python trimul_pair.py                     # on a made-up checkpoint
python trimul_pair.py model.safetensors --block pairformer_module.layers.0
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import kernelserve

MODULES = {"outgoing": "tri_mul_out", "incoming": "tri_mul_in"}
random = np.random.default_rng(0)


def made_up_checkpoint(block: str, width: int = 64) -> dict[str, Any]:
    """In Boltz's layout."""
    state: dict[str, Any] = {}
    for module in MODULES.values():
        for name in ("norm_in", "norm_out"):
            state[f"{block}.{module}.{name}.weight"] = np.ones(width, np.float32)
        for name, halves in {"p_in": 2, "g_in": 2, "p_out": 1, "g_out": 1}.items():
            matrix = random.standard_normal((halves * width, width), np.float32) / width**0.5
            state[f"{block}.{module}.{name}.weight"] = matrix
    return state


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", nargs="?", type=Path, help="a file, or a model's folder")
    parser.add_argument("--block", default="pairformer_module.layers.0")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--out", type=Path, help="a .npz file for the input and the result")
    args = parser.parse_args()
    state = args.checkpoint or made_up_checkpoint(args.block)

    with kernelserve.connect() as ks:
        weights = {}
        for direction, module in MODULES.items():
            prefix = f"{args.block}.{module}"
            found = kernelserve.checkpoints.trimul_weights(state, prefix, direction=direction)
            weights[direction] = {name: ks.put(array) for name, array in found.items()}

        width = weights["outgoing"]["norm.weight"].shape[0]
        pair = random.standard_normal((args.tokens, args.tokens, width), np.float32)
        # The second step reads the first one's result on the device.
        steps: list[kernelserve.Step] = []
        for direction in MODULES:
            inputs = {"x": steps[-1] if steps else pair, **weights[direction]}
            options = {"direction": direction, "gate": "after_projection", "residual": True}
            steps.append(kernelserve.Step("trimul", inputs, attrs=options))
        result = ks.run_steps(steps)

    for direction, step in zip(MODULES, result.steps, strict=True):
        print(f"{direction}: {step.kernel} took {step.kernel_us:.0f} µs on {result.device}")
    if args.out:
        np.savez(args.out, x=pair, out=result["out"])


if __name__ == "__main__":
    main()
