"""Decodes a batch against a paged KV cache that stays on the server: one request per token."""

import ml_dtypes
import numpy as np

import kernelserve
from kernelserve import Step

BATCH, TOKENS, HEADS, KV_HEADS, DIM, PAGE = 4, 48, 8, 2, 64, 16
PAGES = BATCH * TOKENS // PAGE

random = np.random.default_rng(0)
# A model would compute these from each step's output.
q, k, v = (
    random.standard_normal((BATCH, TOKENS, heads, DIM)).astype(ml_dtypes.bfloat16)
    for heads in (HEADS, KV_HEADS, KV_HEADS)
)
pages = random.permutation(PAGES).reshape(BATCH, -1)

with kernelserve.connect() as ks:
    k_cache, v_cache = (ks.zeros((PAGES, PAGE, KV_HEADS, DIM), "bf16") for _ in range(2))
    cache = {"k": k_cache, "v": v_cache, "block_table": ks.put(pages)}
    outputs = []
    for t in range(TOKENS):
        new = {"k": k[:, t], "v": v[:, t], "slots": pages[:, t // PAGE] * PAGE + t % PAGE}
        append = Step("kv_append", {**new, "k_cache": k_cache, "v_cache": v_cache})
        attend = Step("attention", {"q": q[:, t : t + 1], "kv_lens": [t + 1] * BATCH, **cache})
        result = ks.run_steps([append, attend])
        outputs.append(result["out"])
    print(f"The last token took {result.timing.total_us:.0f} µs on the server ({result.kernel})")

    at_once = kernelserve.ops.flash_attn(q, k, v, causal=True, layout="bshd")

decoded = np.concatenate(outputs, axis=1).astype(np.float32)
np.testing.assert_allclose(decoded, at_once.astype(np.float32), atol=2e-2, rtol=2e-2)
print("The result agrees with causal attention over whole sequences.")
