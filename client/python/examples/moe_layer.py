"""A mixture-of-experts layer with resident weights: router, top-k and experts in one request."""

import numpy as np

import kernelserve
from kernelserve import Step

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 64, 128, 96, 8, 2

random = np.random.default_rng(0)
x = random.standard_normal((TOKENS, HIDDEN), np.float32)
router = random.standard_normal((EXPERTS, HIDDEN), np.float32) / HIDDEN**0.5
gate_up = random.standard_normal((EXPERTS, 2 * INNER, HIDDEN), np.float32) / HIDDEN**0.5
down = random.standard_normal((EXPERTS, HIDDEN, INNER), np.float32) / INNER**0.5

with kernelserve.connect() as ks:
    w_router = ks.put(router)
    experts = {"w_gate_up": ks.put(gate_up), "w_down": ks.put(down)}

    # Only x goes up, once, and only the last step's output comes back.
    logits = Step("gemm", {"a": x, "b": w_router}, trans_b=True)
    route = Step("topk_softmax", {"logits": logits}, k=TOP_K)
    layer = Step("moe", {"x": x, "ids": route["ids"], "weights": route["weights"], **experts})
    result = ks.run_steps([logits, route, layer])

for step in result.steps:
    print(f"{step.kernel} took {step.kernel_us:.0f} µs")

expected = np.zeros_like(x)
for token, scores in enumerate(np.exp(x @ router.T)):
    chosen = np.argsort(-scores)[:TOP_K]
    for expert in chosen:
        gate, up = np.split(gate_up[expert] @ x[token], 2)
        share = scores[expert] / scores[chosen].sum()
        expected[token] += share * down[expert] @ (gate / (1 + np.exp(-gate)) * up)
np.testing.assert_allclose(result["out"], expected, atol=1e-4)
print("The result agrees with NumPy.")
