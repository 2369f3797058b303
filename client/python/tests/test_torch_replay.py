"""The drop-ins in a loop on shared CUDA tensors: on a fake driver, and on a card if any."""

import itertools

import numpy as np
import pytest

import kernelserve
from blocks import make_block, reference
from support import assert_close, needs

torch = needs("torch")
remote = kernelserve.torch


class Loop:
    """Every result lands at one address, as PyTorch's allocator arranges in a real loop."""

    def __init__(self, client, to_gpu, monkeypatch):
        self.client, self.to_gpu, self._monkeypatch = client, to_gpu, monkeypatch

    def expect_results(self, *shape):
        out = self.to_gpu(torch.zeros(shape))
        self._monkeypatch.setattr("kernelserve.torch.operands.new_output", lambda *_: out.detach())

    def allow_only_replays(self):
        self._monkeypatch.setattr("kernelserve._client.Attempt", None)


@pytest.fixture(params=["fake", "on_a_card"])
def loop(request, monkeypatch):
    fixture = request.getfixturevalue
    with torch.no_grad():
        if request.param == "on_a_card":
            yield Loop(fixture("card"), torch.Tensor.cuda, monkeypatch)
        else:
            near, block, offsets = (
                fixture("near"),
                fixture("gpu").allocate(),
                itertools.count(0, 2048),
            )
            yield Loop(near, lambda values: block.tensor(values, next(offsets)), monkeypatch)


def outgoing(weights, x):
    return reference("boltz", weights, x.cpu().numpy(), np.ones((1, 5, 5), np.float32), "outgoing")


def test_attention_sees_its_inputs_and_mask_change(loop, sent):
    inputs = [loop.to_gpu(torch.randn(shape)) for shape in [(1, 2, 5, 8)] * 3 + [(5, 5)]]
    loop.expect_results(1, 2, 5, 8)
    for _ in range(3):
        on_host = [tensor.normal_().cpu() for tensor in inputs]
        out = remote.scaled_dot_product_attention(*inputs, client=loop.client)
        assert_close(out.cpu(), torch.nn.functional.scaled_dot_product_attention(*on_host))
        loop.allow_only_replays()
    assert len(sent["Run"]) == 3


def test_a_module_sees_its_input_and_weights_change(loop, sent):
    weights = make_block("boltz", h=8)
    options = {"direction": "outgoing", "precision": "exact", "timeout": 60}
    module = remote.TriMul.from_state_dict(weights, client=loop.client, **options)
    for parameter in module.parameters():
        parameter.data = loop.to_gpu(parameter.data)
    x = loop.to_gpu(torch.zeros(1, 5, 5, 8))
    loop.expect_results(*x.shape)
    for _ in range(3):
        module.to_out.weight.mul_(2)
        weights["p_out.weight"] *= 2
        assert_close(module(x.normal_()).cpu(), outgoing(weights, x), 1e-3)
        loop.allow_only_replays()
    assert len(sent["Run"]) == 3


def test_missing_norms_are_shared_like_the_other_weights(loop, sent, monkeypatch):
    weights, ones = make_block("boltz", h=8), torch.ones
    given = {
        name.replace(".", "_"): loop.to_gpu(torch.tensor(array)) for name, array in weights.items()
    }
    for norm in ("norm_in", "norm_out"):
        weights[f"{norm}.weight"][:] = 1
        del given[f"{norm}_weight"]
    x = loop.to_gpu(torch.zeros(1, 5, 5, 8))
    loop.expect_results(*x.shape)
    if not x.is_cuda:  # The fake card is no device that PyTorch could allocate on.
        monkeypatch.setattr(torch, "ones", lambda shape, device: loop.to_gpu(ones(shape)))
    for _ in range(3):
        out = remote.triangle_multiplicative_update(
            x.normal_(), precision="ieee", client=loop.client, **given
        )
        assert_close(out.cpu(), outgoing(weights, x), 1e-3)
        loop.allow_only_replays()
    assert all(value.HasField("shared") for value in sent["Run"][0].steps[0].inputs.values())


def test_a_program_gives_tensors_for_tensors_and_no_gradient(ks):
    program = ks.program([kernelserve.Step("relu", {"x": kernelserve.Input("x")})])
    x = torch.randn(4, requires_grad=True)
    for result in (program(x=x), *program.loop(x=x, rounds=2)):
        assert torch.equal(result["out"], x.relu())
        with pytest.raises(kernelserve.Unimplemented, match="no gradients"):
            result["out"].sum().backward()
