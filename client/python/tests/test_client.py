import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelserve
from kernelserve import Step
from support import MIB, Server, assert_close, assert_same, normal, wait_until


def test_run_gives_the_result_and_how_it_was_computed(ks):
    x, weights = normal(5, 7), normal(3, 7)
    result = ks.run("gemm", {"a": x, "b": ks.put(weights), "c": None}, trans_b=True, alpha=2)
    assert_close(result["out"], 2 * x @ weights.T)
    assert list(result) == ["out"] and result["out"].flags.writeable
    assert result.kernel in [kernel["name"] for kernel in ks.ops()["gemm"]["kernels"]]
    assert result.device == ks.info()["device"]["id"]
    assert 0 < result.timing.kernel_us <= result.timing.total_us


def test_a_kernel_can_be_named(ks):
    x = normal(4, 4)
    name = ks.ops()["gemm"]["kernels"][-1]["name"]
    assert ks.run("gemm", {"a": x, "b": x}, kernel=name).kernel == name
    with pytest.raises(kernelserve.InvalidArgument, match="nonesuch"):
        ks.run("gemm", {"a": x, "b": x}, kernel="nonesuch")


def test_schemas_are_plain_values(ks):
    gemm = ks.ops()["gemm"]
    assert gemm["inputs"][0]["dtypes"] == ["f32", "f16", "bf16"]
    assert {attr["name"]: attr["default_value"] for attr in gemm["attrs"]}["alpha"] == 1


def test_steps_feed_each_other(ks):
    x, w = normal(6, 8), normal(8, 4)
    logits = Step("gemm", {"a": x, "b": w}, keep=True)
    route = Step("topk_softmax", {"logits": logits}, outputs=["ids"], attrs={"k": np.int64(1)})
    total = Step("add", {"a": route["weights"], "b": logits})
    result = ks.run_steps([logits, route, total])
    assert_close(result.steps[0]["out"].numpy(), x @ w)
    assert list(result.steps[1]) == ["ids"]
    assert result.steps[1]["ids"][:, 0].tolist() == (x @ w).argmax(1).tolist()
    assert_close(result["out"], x @ w + 1)
    with pytest.raises(kernelserve.InvalidArgument, match="'a' comes from a step that is not"):
        ks.run_steps([total, logits, route])


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("gem", {}, {}, "gem"),
        ("gemm", {"a": normal(2, 3), "b": normal(4, 5)}, {}, r"gemm: .*f32\[4,5\]"),
        ("add", {"a": normal(2), "b": normal(2)}, {"colour": 1}, "colour"),
        ("add", {"a": normal(2), "b": normal(2)}, {"out_dtype": [1.5]}, "'out_dtype' is a list"),
        ("add", {"a": "text", "b": normal(2)}, {}, "add: input 'a' has dtype <U4"),
        ("add", {"a": np.ones(2, complex), "b": normal(2)}, {}, "complex128"),
        ("add", {"a": [[1], [1, 2]], "b": normal(2)}, {}, "'a' cannot be read as an array"),
    ],
)
def test_bad_input_names_its_cause(ks, op, inputs, attrs, message):
    with pytest.raises(kernelserve.InvalidArgument, match=message) as caught:
        ks.run(op, inputs, **attrs)
    assert caught.value.code == "INVALID_ARGUMENT"
    assert ks.run("add", {"a": np.float32(1), "b": np.float32(2)})["out"] == 3


def test_server_limits_are_errors(ks):
    with pytest.raises(kernelserve.ResourceExhausted):
        ks.zeros((1 << 20, 1 << 20))
    with pytest.raises(kernelserve.InvalidArgument):
        ks.zeros(-1)
    with pytest.raises(kernelserve.InvalidArgument):
        ks.run_steps([])


def test_release_is_immediate_and_repeatable(ks):
    x = normal(3)
    y = ks.run("add", {"a": x, "b": x}, keep=True)["out"]
    assert (y.shape, y.dtype, y.nbytes) == ((3,), np.float32, 12)
    assert_same(y.numpy(), x + x)
    y.release()
    y.release()
    with pytest.raises(kernelserve.NotFound, match="released"):
        y.numpy()


def test_dropped_tensors_are_freed_before_the_next_call(own_server, no_cycle_collector):
    with kernelserve.connect(own_server.address) as ks:
        for _ in range(5):
            ks.zeros(200 * MIB, "u8")
        ks.run("add", {"a": ks.put(normal(2)), "b": normal(2)}, keep=True)
        assert ks.tensors() == []


def test_an_idle_client_frees_dropped_tensors_too(ks):
    tensor = ks.zeros(4)
    with kernelserve.Client(session=ks.session) as other:
        assert_same(other.attach(tensor.handle).numpy(), np.zeros(4, np.float32))
        assert len(other.tensors()) == 1
        del tensor
        wait_until(lambda: not other.tensors())


def test_preloaded_tensors_are_listed_and_attached_by_name(tmp_path):
    x, file = normal(3), tmp_path / "weights.npz"
    np.savez(file, **{"head.bias": x})
    with Server(tmp_path, "--preload", file) as server, kernelserve.Client(server.address) as ks:
        bias = ks.attach("head.bias")
        assert {name: tensor.shape for name, tensor in ks.preloaded().items()} == {
            "head.bias": (3,)
        }
        with pytest.raises(kernelserve.Error, match="preloaded"):
            bias.release()
        assert_same(ks.run("add", {"a": x, "b": bias})["out"], x + x)


def test_sessions_are_private(ks):
    tensor = ks.zeros(4)
    with kernelserve.Client() as other, pytest.raises(kernelserve.NotFound):
        other.run("add", {"a": tensor, "b": tensor})
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(tensor)


@pytest.mark.parametrize("pages", [1, 4096])
def test_an_array_cannot_be_changed_in_place(ks, pages):
    token, cache = normal(1, 1, 64), np.zeros((pages, 8, 1, 64), np.float32)
    inputs = {"k": token, "v": token, "slots": [0], "v_cache": ks.put(cache)}
    with pytest.raises(kernelserve.InvalidArgument, match=r"k_cache.*resident"):
        ks.run("kv_append", {**inputs, "k_cache": cache})
    assert len(ks.run("kv_append", {**inputs, "k_cache": ks.put(cache)})) == 0
    assert_same(inputs["v_cache"].numpy()[0, 0], token[0])


def test_threads_share_a_client(ks):
    def work(value):
        x = np.full(100, value, np.float32)
        return ks.run("add", {"a": ks.put(x), "b": x})["out"][-1]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(64))) == list(range(0, 128, 2))
