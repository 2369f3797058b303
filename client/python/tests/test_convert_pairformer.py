"""AlphaFold 3's parameters as a model, against a float64 account of its code, and bad files."""

import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest

import kernelserve
from blocks import as_haiku, make_block, reference
from kernelserve.models.convert_pairformer import main as convert
from support import Server, assert_close, needs, normal, python

SCOPE = "diffuser/evoformer/__layer_stack_no_per_layer_1/trunk_pairformer"
S, Z, N = 12, 8, 5
MATRICES = {
    **{
        f"pair_attention{node}/{name}": shape
        for node in (1, 2)
        for name, shape in {
            "q_projection": (2, 4, Z),
            "k_projection": (2, 4, Z),
            "v_projection": (Z, 2, 4),
            "gating_query": (8, Z),
            "output_projection": (8, Z),
            "pair_bias_projection": (Z, 2),
        }.items()
    },
    **{f"single_attention_{name}_projection": (S, 3, 4) for name in "qkv"},
    "single_attention_gating_query": (S, S),
    "single_attention_transition2": (S, S),
    "single_pair_logits_projection": (Z, 3),
    "pair_transition/transition1": (Z, 32),
    "pair_transition/transition2": (16, Z),
    "single_transition/transition1": (S, 48),
    "single_transition/transition2": (24, S),
}
NORMS = {"pair_attention1/act_norm": Z, "pair_attention2/act_norm": Z}
NORMS |= {"single_attention_layer_norm": S, "single_pair_logits_norm": Z}
NORMS |= {"pair_transition/input_layer_norm": Z, "single_transition/input_layer_norm": S}


class Block:
    def __init__(self):
        self.trimuls = {way: make_block("alphafold3", Z, Z) for way in ("outgoing", "incoming")}
        self.haiku = {
            name: {"weights": (normal(*shape) / 3).astype(ml_dtypes.bfloat16)}
            for name, shape in MATRICES.items()
        }
        self.haiku |= {name: {"scale": normal(c), "offset": normal(c)} for name, c in NORMS.items()}
        self.haiku["single_attention_q_projection"]["bias"] = normal(3, 4)
        for way, block in self.trimuls.items():
            self.haiku |= as_haiku(block, f"triangle_multiplication_{way}")

    def norm(self, name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * self.haiku[name]["scale"] + self.haiku[name]["offset"]

    def linear(self, name, x, is_out_first=False):
        weights = self.haiku[name]["weights"].astype(np.float64)
        product = np.tensordot(x, weights, (-1, -1 if is_out_first else 0))
        return product + self.haiku[name].get("bias", 0)

    def attention(self, prefix, x, bias, mask, is_pair):
        q, k = (self.linear(f"{prefix}{name}_projection", x, is_pair) for name in "qk")
        logits = np.einsum("...qhd,...khd->...hqk", q, k) / 2 + bias.transpose(2, 0, 1)
        weights = np.exp(np.where(mask[..., None, None, :], logits, -100))
        weights /= weights.sum(-1, keepdims=True)
        o = np.einsum("...hqk,...khd->...qhd", weights, self.linear(f"{prefix}v_projection", x))
        gate = self.linear(f"{prefix}gating_query", x, is_pair)
        last = "output_projection" if is_pair else "transition2"
        return self.linear(prefix + last, o.reshape(gate.shape) / (1 + np.exp(-gate)))

    def transition(self, name, x):
        both = self.linear(f"{name}/transition1", self.norm(f"{name}/input_layer_norm", x))
        a, b = np.split(both, 2, -1)
        return self.linear(f"{name}/transition2", a / (1 + np.exp(-a)) * b)

    def __call__(self, s, z, mask):
        pairs = np.outer(mask, mask)
        for way, block in self.trimuls.items():
            z = z + reference("alphafold3", block, z, pairs, way)
        for prefix, axis in (("pair_attention1/", 0), ("pair_attention2/", 1)):
            x = self.norm(f"{prefix}act_norm", z)
            bias = self.linear(f"{prefix}pair_bias_projection", x)
            z = z + self.attention(prefix, x.swapaxes(0, axis), bias, pairs, True).swapaxes(0, axis)
        z = z + self.transition("pair_transition", z)
        bias = self.linear("single_pair_logits_projection", self.norm("single_pair_logits_norm", z))
        x = self.norm("single_attention_layer_norm", s)
        s = s + self.attention("single_attention_", x, bias, mask, False)
        return s + self.transition("single_transition", s), z


def record(scope, name, array):
    texts = [text.encode() for text in (scope, name, array.dtype.name)]
    head = struct.pack("<5i", *map(len, texts), array.ndim, array.nbytes)
    return head + b"".join(texts) + struct.pack(f"<{array.ndim}i", *array.shape) + array.tobytes()


def records(blocks, without=""):
    return record("__meta__", "__identifier__", np.zeros(64, np.uint8)) + b"".join(
        record(f"{SCOPE}/{module}", leaf, np.stack([block.haiku[module][leaf] for block in blocks]))
        for module, leaves in blocks[0].haiku.items()
        for leaf in leaves
        if module != without
    )


def test_alphafold3s_file_becomes_a_model(tmp_path):
    blocks, file = [Block(), Block()], tmp_path / "af3.bin.zst"
    file.write_bytes(needs("zstandard").compress(records(blocks)))
    command = "-m", "kernelserve.models.convert_pairformer"
    assert "2 blocks of AlphaFold 3" in python(
        *command, file, tmp_path / "af3", "--precision=exact"
    )
    s, z, mask = normal(N, S), normal(N, N, Z), np.arange(N) < 4
    with (
        Server(tmp_path, "--models", tmp_path / "af3") as server,
        kernelserve.connect(server.address) as ks,
    ):
        result = ks.model("af3")(s=s, z=z, mask=mask, pair_mask=np.outer(mask, mask))
    for block in blocks:
        s, z = block(s, z, mask)
    assert_close(result["s"], s, 1e-3)
    assert_close(result["z"], z, 1e-3)


def zipped(file, pickled):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", pickled)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("none.pt", lambda file: None, "No such file"),
        ("text.pt", lambda file: file.write_text("<html>"), "expected a file from torch.save"),
        ("cut.pt", lambda file: file.write_bytes(b"PK\3\4"), "not a zip file"),
        ("cut.bin", lambda file: file.write_bytes(records([Block()])[:-1]), "cut short"),
        ("other.npz", lambda file: np.savez(file, w=normal(2)), "has no Pairformer"),
        (
            "partial.bin",
            lambda file: file.write_bytes(records([Block()], "single_pair_logits_norm")),
            "block 0: there is no single_pair_logits_norm",
        ),
        (
            "code.pt",
            lambda file: zipped(file, f"cos\nmkdir\n(V{file.parent}/model\ntR.".encode()),
            "has no Pairformer",
        ),
    ],
)
def test_a_bad_file_is_explained_and_its_code_is_not_run(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(SystemExit, match=message):
        convert([f"{tmp_path}/{name}", f"{tmp_path}/model"])
    assert not (tmp_path / "model").exists()
