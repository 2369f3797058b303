"""Small Pairformers from Boltz's, Protenix's and OpenFold3's own classes, and inputs for them."""

import copy
import os
import warnings

from support import needs

torch = needs("torch")

os.environ["LAYERNORM_TYPE"] = "torch"  # Or Protenix compiles its own.
S, Z = 24, 16
BOLTZ = {"pairwise_head_width": 8, "pairwise_num_heads": 2}
PAIR = {"c_z": Z, "c_hidden_mul": 12, "c_hidden_pair_att": 8, "no_heads_pair": 2}
OPENFOLD = PAIR | {"transition_type": "swiglu", "transition_n": 2, "pair_dropout": 0.25, "inf": 1e9}


def library(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They warn of the GPU packages that they lack.
        return needs(name)


def randomised(module):
    """The libraries start several weights at zero, which would hide the others."""
    torch.manual_seed(0)
    for name, parameter in module.named_parameters():
        if parameter.ndim == 2:
            parameter.data.normal_(0, parameter.shape[1] ** -0.5)
        else:
            parameter.data.normal_(float(name.endswith("weight")), 0.2)
    return module.eval()


def boltz2(blocks=2, **options):
    module = library("boltz.model.layers.pairformer").PairformerModule
    return randomised(module(S, Z, blocks, 3, v2=True, **BOLTZ, **options))


def boltz1():
    return randomised(library("boltz.model.modules.trunk").PairformerModule(S, Z, 2, 3, **BOLTZ))


def boltz_pairs():
    return randomised(library("boltz.model.layers.pairformer").PairformerNoSeqModule(Z, 2, **BOLTZ))


def protenix(c_s=S):
    return randomised(library("protenix.model.modules.pairformer").PairformerStack(2, 3, Z, c_s))


def openfold3(fused=False):
    module = library("openfold3.core.model.latent.pairformer").PairFormerStack
    single = {"c_s": S, "c_hidden_pair_bias": 8, "no_heads_pair_bias": 3}
    stack = {"no_blocks": 2, "blocks_per_ckpt": None, "fuse_projection_weights": fused}
    return randomised(module(**single, **OPENFOLD, **stack))


def inputs(n=7, lengths=(7, 4), channels=(S, Z), device="cpu"):
    """s, z, mask and pair_mask. The pair mask has holes, and is not symmetric."""
    torch.manual_seed(1)
    mask = (torch.arange(n) < torch.tensor(lengths)[:, None]).float()
    pair_mask = mask[:, :, None] * mask[:, None] * (torch.rand(len(mask), n, n) > 0.1)
    s, z = torch.randn(len(mask), n, channels[0]), torch.randn(len(mask), n, n, channels[1])
    return [tensor.to(device) for tensor in (s, z, mask, pair_mask)]


@torch.no_grad()
def call(module, *args, **kwargs):
    """On copies, which a library may change in place."""
    return module(*copy.deepcopy(args), **kwargs)


def weights_of(layer):
    """A Boltz-2 block's, as cuEquivariance's `attention_pair_bias` names them."""
    modules = {"ln_a": layer.pre_norm_s, "ln_z": layer.attention.proj_z[0]}
    modules |= {f"proj_{name}": getattr(layer.attention, f"proj_{name}") for name in "qkvgo"}
    modules["proj_z"] = layer.attention.proj_z[1]
    return {
        f"{kind[0]}_{name}": value
        for name, module in modules.items()
        for kind, value in module.named_parameters()
    }
