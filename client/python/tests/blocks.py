"""TriMul blocks in each library's layout, and float64 models of how those libraries use them."""

import numpy as np

from support import normal

NAMES = {
    "boltz": "norm_in norm_out p_out g_out p_in g_in",
    "openfold": "layer_norm_in layer_norm_out linear_z linear_g"
    " linear_a_p linear_a_g linear_b_p linear_b_g",
    "openfold_fused": "layer_norm_in layer_norm_out linear_z linear_g linear_ab_p linear_ab_g",
    "alphafold3": "left_norm_input center_norm output_projection gating_linear projection gate",
}
HAIKU = {("weight", 1): "scale", ("bias", 1): "offset", ("weight", 2): "weights"}


def make_block(library, d=8, h=6):
    """With PyTorch's names and order."""
    names = NAMES[library].split()
    fused = 2 if len(names) == 6 else 1
    shapes = [(d,), (h,), (d, h), (d, d)] + [(fused * h, d)] * (len(names) - 4)
    block = {}
    for name, shape in zip(names, shapes, strict=True):
        block[f"{name}.weight"] = normal(*shape) / 2
        if len(shape) == 1 or library.startswith("openfold"):
            block[f"{name}.bias"] = normal(shape[0])
    return block


def as_haiku(block, scope):
    nested = {}
    for key, array in block.items():
        module, kind = key.split(".")
        nested.setdefault(f"{scope}/{module}", {})[HAIKU[kind, array.ndim]] = array.T
    return nested


def reference(library, block, x, mask, direction):
    def linear(name, z):
        return z @ block[f"{name}.weight"].T + block.get(f"{name}.bias", 0)

    def norm(name, z):
        z = (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)
        return z * block[f"{name}.weight"] + block.get(f"{name}.bias", 0)

    def gated(value, gate):
        return value / (1 + np.exp(-linear(gate, z)))

    norm_in, norm_out, out, out_gate, *rest = NAMES[library].split()
    z = norm(norm_in, x.astype(np.float64))
    parts = [gated(linear(rest[i], z), rest[i + 1]) for i in range(0, len(rest), 2)]
    both = np.concatenate(parts, -1) * mask[..., None]
    a, b = np.split(both, 2, -1)
    incoming = "...kic,...kjc->...ijc"
    if library == "alphafold3":
        a, b, incoming = both[..., 0::2], both[..., 1::2], "...kjc,...kic->...ijc"
    t = np.einsum("...ikc,...jkc->...ijc" if direction == "outgoing" else incoming, a, b)
    return gated(linear(out, norm(norm_out, t)), out_gate)
