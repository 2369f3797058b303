"""Tensors that mean more than their elements are refused, and the others work."""

import pytest

import kernelserve
from blocks import make_block
from support import needs

torch = needs("torch")
remote, ops = kernelserve.torch, kernelserve.ops
pytestmark = [pytest.mark.usefixtures("ks"), pytest.mark.filterwarnings("ignore")]


class Tagged(torch.Tensor):
    """It changes nothing of what PyTorch does with it."""


class Wrapper(torch.Tensor):
    """It holds no elements itself, like a DTensor or one of torchao's quantised tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    @staticmethod
    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape)

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("it was used")


SPECIAL = {
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "sparse_coo": lambda x: x.to_sparse(),
    "sparse_csr": lambda x: x.to_sparse_csr(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "meta": lambda x: x.to("meta"),
    "Wrapper": Wrapper,
    "MaskedTensor": lambda x: torch.masked.masked_tensor(x, x > 0),
    "dual": lambda x: torch.autograd.forward_ad.make_dual(x, x),
}
HARMLESS = {
    "parameter": torch.nn.Parameter,
    "subclass": lambda x: x.as_subclass(Tagged),
    "negative view": lambda x: torch.complex(x, -x).conj().imag,
}


def entry_points(ks, plain):
    """Each takes an 8×8 tensor."""
    block = {
        name.replace(".", "_"): torch.tensor(array)
        for name, array in make_block("boltz", h=8).items()
    }
    pair, weight = torch.randn(8, 8, 8), plain.clone().requires_grad_()
    state = {name: torch.tensor(array) for name, array in make_block("boltz", h=8).items()}
    return [
        lambda x: ks.put(x).torch(),
        lambda x: ks.put(x, replicate=True).torch(),
        lambda x: ks.run("relu", {"x": x})["out"],
        lambda x: ops.mm(x, plain),
        lambda x: ops.mm(x, weight),
        lambda x: remote.gemm(plain, x),
        lambda x: remote.gemm(plain, plain, x),
        lambda x: remote.linear(x, plain),
        lambda x: remote.grouped_gemm(plain, x, [8]),
        lambda x: remote.scaled_dot_product_attention(plain, x, plain),
        lambda x: remote.scaled_dot_product_attention(plain, plain, plain, x),
        lambda x: remote.triangle_multiplicative_update(pair, mask=x, **block),
        lambda x: remote.triangle_multiplicative_update(pair, **block | {"p_out_weight": x}),
        lambda x: remote.TriMul.from_state_dict(state | {"p_out.weight": x}, direction="outgoing")(
            pair
        ),
    ]


@pytest.mark.parametrize("kind", SPECIAL)
def test_every_entry_point_refuses(either, kind):
    plain = torch.randn(8, 8)
    with torch.autograd.forward_ad.dual_level():
        for call in [*entry_points(either, plain), lambda x: ops.mm(plain, plain, out=x)]:
            with pytest.raises(kernelserve.InvalidArgument, match=f"{kind}.*convert it to a plain"):
                call(SPECIAL[kind](plain.clone()))


@pytest.mark.parametrize("kind", SPECIAL)
def test_attention_refuses_operands_that_need_no_reshaping(either, kind):
    plain = torch.randn(2, 2, 3, 8)
    remote.scaled_dot_product_attention(plain, plain, plain)
    with torch.autograd.forward_ad.dual_level():
        special = SPECIAL[kind](plain.clone())
        with pytest.raises(kernelserve.InvalidArgument, match=f"{kind}.*convert it to a plain"):
            remote.scaled_dot_product_attention(plain, special, plain)


@pytest.mark.parametrize("kind", HARMLESS)
def test_every_entry_point_takes(either, kind):
    plain = torch.randn(8, 8)
    for call in entry_points(either, plain):
        assert torch.equal(call(HARMLESS[kind](plain)), call(plain))


def test_a_causal_bias_is_only_a_mask_of_the_drop_in(ks):
    q, bias = torch.randn(1, 4, 1, 8), needs("torch.nn.attention.bias").causal_upper_left(4, 4)
    with pytest.raises(kernelserve.InvalidArgument, match="'mask' is a CausalBias"):
        ks.run("attention", {"q": q, "k": q, "v": q, "mask": bias})


def test_a_conjugate_view_is_refused(ks):
    with pytest.raises(kernelserve.InvalidArgument, match=r"conjugate|complex64"):
        ks.put(torch.randn(2, dtype=torch.complex64).conj())
