"""The local client on PyTorch's tensors: on the CPU, on an emulated GPU, and on a real one."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import kernelserve
from blocks import make_block
from kernelserve import Input, InvalidArgument, Step
from kernelserve.local import places
from support import needs

torch = needs("torch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("extension")


class EmulatedPlace(places.GpuPlace):
    """The emulator's memory is the host's, so CPU tensors stand in for a GPU's. It logs its use."""

    def __init__(self, device, _ours, identities):
        super().__init__(device, identities)
        self.allocated, self.waits, self.capturing = [], 0, False
        self.alive = weakref.WeakValueDictionary()
        self.makers = (None, *(self._aligned(make.keywords["dtype"]) for make in self.makers[1:]))

    def _aligned(self, dtype):
        def make(shape):
            size = math.prod(shape) * dtype.itemsize
            self.allocated.append(size)
            block = torch.empty(size + 256, dtype=torch.uint8)
            tensor = block[-block.data_ptr() % 256 :][:size].view(dtype).view(shape)
            self.alive[id(tensor)] = tensor
            return tensor

        return make

    def selected(self):
        return nullcontext()

    def is_ordinary(self, requires_grad):
        return places.TorchPlace.is_ordinary(self, requires_grad)

    def stream(self):
        return 0

    def is_capturing(self):
        return self.capturing

    def synchronize(self):
        self.waits += 1


class Rig:
    def __init__(self, kind, **options):
        self.kind, self.device = kind, torch.device("cuda:0" if kind == "cuda" else "cpu")
        name = "emulator:wave32" if kind == "emulator" else str(self.device)
        self.ks = kernelserve.connect("local", device=name, **options)
        self.place = self.ks._device_for([]).lent(self.device).place

    def tensor(self, values):
        """Aligned, as a GPU's allocator gives them."""
        values = torch.as_tensor(values)
        return self.place.makers[self.place.dtypes[values.dtype]](values.shape).copy_(values)

    def randn(self, *shape):
        return self.tensor(torch.randn(shape))


@pytest.fixture
def make_rig(monkeypatch):
    rigs = []

    def make(kind, **options):
        if kind == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs CUDA")
        if kind == "emulator":
            monkeypatch.setattr(places, "torch_place", EmulatedPlace)
        try:
            rigs.append(Rig(kind, **options))
        except kernelserve.NotFound as missing:
            pytest.skip(str(missing))
        return rigs[-1]

    yield make
    for each in rigs:
        each.ks.close()


@pytest.fixture(params=["cpu", "emulator", "cuda"])
def rig(request, make_rig):
    return make_rig(request.param)


@pytest.fixture(params=["emulator", "cuda"])
def gpu_rig(request, make_rig):
    return make_rig(request.param)


def close(actual, expected, tolerance=2e-2):
    """A GPU multiplies f32 as TF32."""
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_tensors_of_every_layout_give_pytorchs_result(rig):
    wide, b = rig.randn(5, 24), rig.randn(8, 3)
    for a in (wide[:, :8], rig.randn(8, 5).T, wide.view(-1)[1:41].view(5, 8), rig.randn(5, 8)):
        for _ in range(2):
            result = rig.ks.run("gemm", {"a": a, "b": b})
            close(result["out"], a @ b)
    assert result.kernel.endswith(".cpu") == (rig.kind == "cpu")
    close(rig.ks.run("mul", {"a": b._neg_view(), "b": 2})["out"], -2 * b)
    close(rig.ks.run("gemm", {"a": a, "b": rig.ks.put(b)}, profile=True)["out"], a @ b)
    close(rig.ks.put(b).torch(rig.device), b)
    assert rig.ks.run("gemm", {"a": rig.randn(0, 8), "b": b})["out"].shape == (0, 3)


def test_transposed_heads_come_back_transposed(rig):
    q, k, v = (rig.randn(1, 6, 2, 16).transpose(1, 2) for _ in range(3))
    for out in (
        kernelserve.ops.flash_attn(q, k, v, causal=True),
        kernelserve.torch.scaled_dot_product_attention(q, k, v, is_causal=True),
    ):
        close(out, F.scaled_dot_product_attention(q, k, v, is_causal=True))
        assert out.stride()[1:] == q.stride()[1:]


def test_transposed_heads_train_without_a_copy(copied, make_rig, device):
    rig = make_rig(device)  # Under the emulator, saved results are not aligned as a GPU's are.
    q, k, v, d_out = (rig.randn(1, 6, 2, 16).transpose(1, 2).requires_grad_() for _ in range(4))
    ours, theirs = (
        torch.autograd.grad(function(q, k, v, is_causal=True), (q, k, v), d_out.detach())
        for function in (
            kernelserve.torch.scaled_dot_product_attention,
            F.scaled_dot_product_attention,
        )
    )
    close(ours, theirs)
    assert not copied and all(gradient.stride()[1:] == q.stride()[1:] for gradient in ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (5, 5), (70, 70)])
def test_slices_of_a_fused_projection_are_not_copied(copied, rig, dtype, queries, keys):
    fused = rig.tensor(torch.randn(2, keys, 8, 64, dtype=dtype))
    q, k, v = fused.transpose(1, 2).split([4, 2, 2], dim=1)
    q = q[:, :, :queries]
    expected = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    dense = {"q": rig.tensor(q), "k": rig.tensor(k), "v": rig.tensor(v)}
    kernel = rig.ks.run("attention", dense, layout="bhsd").kernel
    for _ in range(2):
        result = rig.ks.run("attention", {"q": q, "k": k, "v": v}, layout="bhsd")
        out = kernelserve.torch.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        close([result["out"], out], [expected] * 2)
        assert result.kernel == kernel and out.transpose(1, 2).is_contiguous()
    if rig.kind == "emulator":
        assert kernel.endswith(".portable") == (dtype == torch.float32)
    assert not copied


def test_a_view_that_a_gpus_kernel_cannot_read_is_copied(copied, gpu_rig):
    wide = gpu_rig.tensor(torch.randn(1, 2, 5, 68, dtype=torch.bfloat16))
    q = gpu_rig.tensor(wide[..., :64])
    for v in (
        wide[..., :64],
        wide[..., 4:],
    ):  # Its rows are not aligned, and then nor is its start.
        out = kernelserve.torch.scaled_dot_product_attention(q, q, v)
        close(out, F.scaled_dot_product_attention(q, q, v.contiguous()))
    assert copied == [q.shape] * 2


def test_a_build_for_the_cpu_says_that_it_copies_a_gpus_tensors(monkeypatch):
    with kernelserve.connect("local") as ks:
        if ks.info()["device"]["id"] != "cpu":
            pytest.skip("needs a machine without a GPU")
        monkeypatch.setattr("kernelserve.sharing.cuda.is_gpu", lambda device: device is not None)
        with pytest.warns(UserWarning, match="without kernels for this GPU"):
            close(ks.run("relu", {"x": torch.ones(2)})["out"], torch.ones(2))


def test_a_known_call_still_minds_autograd_and_special_tensors(rig):
    x, out = rig.randn(3, 3), rig.randn(3, 3)
    for _ in range(2):
        rig.ks.run("copy", {"x": x})
        version = out._version
        assert rig.ks.run("copy", {"x": x}, out=out)["out"] is out and out._version > version
    with pytest.raises(kernelserve.Unimplemented, match="no gradients"):
        rig.ks.run("copy", {"x": x.detach().requires_grad_()})["out"].sum().backward()
    with pytest.raises(InvalidArgument, match="requires a gradient"):
        rig.ks.run("copy", {"x": x}, out=out.detach().requires_grad_())
    with torch.autograd.forward_ad.dual_level():
        for special in (x.to_sparse(), x.to("meta"), torch.autograd.forward_ad.make_dual(x, out)):
            with pytest.raises(InvalidArgument, match="plain dense"):
                rig.ks.run("copy", {"x": special})


def test_the_drop_ins_train_on_the_default_client(rig):
    x, weight = rig.randn(4, 8).requires_grad_(), rig.randn(3, 8).requires_grad_()
    assert kernelserve.default_client() is rig.ks
    ours = torch.autograd.grad(kernelserve.torch.linear(x, weight).square().sum(), [x, weight])
    close(ours, torch.autograd.grad(F.linear(x, weight).square().sum(), [x, weight]), 0.2)


def test_a_drop_in_without_gradients_goes_straight_to_its_launch(rig, monkeypatch):
    x, weight, bias = rig.randn(2, 4, 8), rig.randn(3, 8).requires_grad_(), rig.randn(3)
    monkeypatch.setattr("kernelserve.torch.library.Call", None)
    with torch.no_grad():
        for _ in range(2):
            close(kernelserve.torch.linear(x, weight, bias), F.linear(x, weight, bias))
            monkeypatch.setattr("kernelserve.local.client.Opened", None)


def test_a_module_trains_without_waiting_for_the_gpu(make_rig):
    """Its weights lie wherever PyTorch put them, and its gradients are slices of one output."""
    module = kernelserve.torch.TriMul.from_state_dict(make_block("boltz"), direction="outgoing")
    x, gradients = torch.randn(1, 3, 3, 8, requires_grad=True), []
    for kind in ("cpu", "emulator"):
        rig = make_rig(kind)
        gradients.append(torch.autograd.grad(module(x).sin().sum(), [x, *module.parameters()]))
    close(*gradients, 1e-3)
    assert rig.place.allocated and rig.place.waits == 0


def transition_inputs(rig):
    shapes = {"x": (3, 16), "norm.weight": (16,), "gate_proj.weight": (32, 16)}
    shapes |= {"up_proj.weight": (32, 16), "down_proj.weight": (16, 32)}
    return {name: rig.randn(*shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("kind", ["cpu", "emulator", "cuda"])
@pytest.mark.parametrize("trust_versions", [False, True])
def test_packed_weights_follow_their_tensors(make_rig, kind, trust_versions):
    rig = make_rig(kind, trust_versions=trust_versions)
    inputs = transition_inputs(rig)

    def run():
        return rig.ks.run("transition", inputs)["out"]

    def packings():
        return rig.ks.info()["usage"]["packings_made"]

    first = run()
    assert torch.equal(run(), first)
    assert packings() == (1 if trust_versions or kind == "cpu" else 2)
    inputs["up_proj.weight"].mul_(2)
    close(run(), 2 * first, 0.3)
    inputs["up_proj.weight"].data = rig.tensor(inputs["up_proj.weight"] / 2)
    assert torch.equal(run(), first)
    # This alone leaves the version and the storage as they are.
    inputs["up_proj.weight"].data.zero_()
    assert torch.equal(run(), first if trust_versions else torch.zeros_like(first))


def test_ever_new_slices_of_one_storage_do_not_pile_up(make_rig):
    rig = make_rig("cpu")
    inputs, rows = transition_inputs(rig), rig.randn(40, 16)
    for start in (0, 1, 0, 2, 3, 0):  # The fourth slice passes twice the storage's size.
        rig.ks.run("transition", inputs | {"up_proj.weight": rows[start : start + 32]})
    assert rig.ks.info()["usage"]["packings_made"] == 5


def test_a_bad_index_raises_later_and_names_its_line(gpu_rig):
    weight, ids = gpu_rig.randn(4, 8), gpu_rig.tensor([1, 7])
    for later in (gpu_rig.ks.synchronize, lambda: gpu_rig.ks.run("copy", {"x": weight})):
        gpu_rig.ks.run("embedding", {"ids": ids, "weight": weight}, label="look-up")
        gpu_rig.place.synchronize()
        with pytest.raises(InvalidArgument, match=rf"call at {__file__}:\d+: step 0 'look-up'.* 7"):
            later()
        later()


def test_a_program_takes_the_callers_memory_and_never_waits(make_rig):
    rig = make_rig("emulator")
    x, weight = rig.randn(2, 8), rig.randn(3, 8)
    h = Step("gemm", {"a": Input("x"), "b": rig.ks.put(weight)}, trans_b=True)
    program = rig.ks.program([h, Step("mul", {"a": h, "b": 2})])
    rig.place.waits, rig.place.allocated = 0, []
    used = rig.ks.info()["usage"]["device_bytes"]
    for rig.place.capturing in (False, True):
        result = program(x=x)
        close(result["out"], 2 * x @ weight.T)
    assert rig.place.allocated == [2 * 3 * 4, result.cost.scratch_bytes] * 2
    assert rig.place.waits == 0 and rig.ks.info()["usage"]["device_bytes"] == used
    with pytest.raises(InvalidArgument, match="while a CUDA graph is being captured"):
        program(x=x, keep=True)
    with pytest.raises(InvalidArgument, match="input 'b' is on the host"):
        rig.ks.run("add", {"a": x, "b": x.numpy()})
    rig.place.capturing = False


@pytest.mark.parametrize("closes", [False, True])
def test_packed_weights_go_with_their_tensors_or_their_client(make_rig, closes):
    rig = make_rig("emulator", trust_versions=True)
    inputs = transition_inputs(rig)
    rig.ks.run("transition", inputs)
    assert len(rig.place.alive) == len(inputs) + 1
    if closes:
        rig.ks.close()
    else:
        inputs["up_proj.weight"] = rig.randn(1)
    gc.collect()
    assert len(rig.place.alive) == len(inputs)


def test_launches_follow_the_current_stream_without_waiting(make_rig):
    rig = make_rig("cuda")
    x, ids, side = rig.randn(64, 64), rig.tensor([3, 1]), torch.cuda.Stream()
    with torch.cuda.stream(side):  # Loading a kernel, or a stream's first allocation, may wait.
        side.wait_stream(torch.cuda.default_stream())
        rig.ks.run("embedding", {"ids": ids, "weight": x.fill_(1)})
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 30)
        x.fill_(2)
        before = torch.cuda.memory_allocated()
        out = rig.ks.run("embedding", {"ids": ids, "weight": x})["out"]
        assert not side.query() and torch.cuda.memory_allocated() > before
    rig.ks.synchronize()
    assert out.eq(2).all()


def test_a_graph_replays_on_new_values_and_reports_bad_ones(make_rig):
    rig = make_rig("cuda")
    inputs, table, ids = transition_inputs(rig), rig.randn(9, 16), rig.tensor([3, 1, 4])

    def run():
        x = rig.ks.run("embedding", {"ids": ids, "weight": table})["out"]
        return rig.ks.run("transition", inputs | {"x": x})["out"]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    ids.copy_(torch.tensor([8, 0, 2]))
    inputs["up_proj.weight"].mul_(3)
    graph.replay()
    assert torch.equal(out, run())
    ids[1] = 9
    graph.replay()
    with pytest.raises(InvalidArgument, match=f"captured at {__file__}"):
        rig.ks.synchronize()


def test_a_call_runs_on_its_tensors_gpu_and_leaves_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.ones(4, device="cuda:1")
    with kernelserve.connect("local") as ks:
        for _ in range(2):
            result = ks.run("add", {"a": x, "b": x})
            assert result.device == "cuda:1" and torch.equal(result["out"], x + x)
            assert torch.cuda.current_device() == 0
        ks.run("gemm", {"a": x.view(2, 2), "b": x.view(2, 2)}, keep=True)
        assert torch.cuda.current_device() == 0


def test_a_call_on_another_thread_does_not_spoil_a_capture(make_rig):
    rig = make_rig("cuda")
    inputs, side = {"ids": rig.tensor([3, 1]), "weight": rig.randn(4, 8)}, torch.cuda.Stream()
    out = rig.randn(2, 8)

    def look_up():
        with torch.cuda.stream(side):
            rig.ks.run("embedding", inputs, out=out)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as other:
        other.submit(look_up).result()  # The next call asks whether this one has ended.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            doubled = 2 * inputs["weight"]
            other.submit(look_up).result()
    graph.replay()
    rig.ks.synchronize()
    close([doubled, out], [2 * inputs["weight"], inputs["weight"][[3, 1]]])
