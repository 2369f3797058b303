"""Triton's shared-memory calls, from unmodified tritonclient."""

import base64
import importlib
import secrets

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.utils.shared_memory as shm
from support import Server, assert_close, normal
from tritonclient.utils import InferenceServerException


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), socket=True) as started:
        yield started


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.local) as connected:
        yield connected
        connected.unregister_system_shared_memory()


@pytest.fixture
def memory():
    key = "/kernelserve-test-" + secrets.token_hex(8)
    handle = shm.create_shared_memory_region("r", key, 4096)
    yield key, handle
    shm.destroy_shared_memory_region(handle)


def gemm(client, b, room=48, a_bytes=128):
    """`a` is at offset 64 of the region, and the output at 1024."""
    inputs = [triton.InferInput("a", [4, 8], "FP32"), triton.InferInput("b", b.shape, "FP32")]
    inputs[0].set_shared_memory("r", a_bytes, 64)
    inputs[1].set_data_from_numpy(b)
    output = triton.InferRequestedOutput("out")
    output.set_shared_memory("r", room, 1024)
    return client.infer("gemm", inputs, outputs=[output])


def test_shared_and_raw_tensors_mix(client, memory):
    key, handle = memory
    a, b = normal(4, 8), normal(8, 3)
    shm.set_shared_memory_region(handle, [a], 64 + 100)
    client.register_system_shared_memory("r", key, 2048, offset=100)
    region = client.get_system_shared_memory_status().regions["r"]
    assert (region.key, region.offset, region.byte_size) == (key, 100, 2048)
    assert not client.get_cuda_shared_memory_status().regions
    assert list(gemm(client, b).get_output("out").shape) == [4, 3]
    assert_close(shm.get_contents_as_numpy(handle, np.float32, [4, 3], 1024 + 100), a @ b)

    for sizes, message in [({"room": 47}, "range has 47"), ({"a_bytes": 127}, "byte_size is 127")]:
        with pytest.raises(InferenceServerException, match=message):
            gemm(client, b, **sizes)
    client.unregister_system_shared_memory("r")
    with pytest.raises(InferenceServerException, match="region 'r' was not found"):
        gemm(client, b)


def test_an_unknown_region_can_be_unregistered_but_has_no_status(client):
    client.unregister_system_shared_memory("absent")
    client.unregister_cuda_shared_memory("absent")
    with pytest.raises(InferenceServerException, match="no system region 'absent'"):
        client.get_system_shared_memory_status("absent")


def test_the_network_neither_shares_nor_reaches_regions(server, client, memory):
    client.register_system_shared_memory("r", memory[0], 4096)
    with triton.InferenceServerClient(server.address) as remote:
        assert "system_shared_memory" in remote.get_server_metadata().extensions
        remote.unregister_system_shared_memory()
        assert not remote.get_system_shared_memory_status().regions
        for attempt in [
            lambda: remote.register_system_shared_memory("s", memory[0], 64),
            lambda: remote.register_cuda_shared_memory("s", base64.b64encode(bytes(64)), 0, 64),
            lambda: gemm(remote, normal(8, 3)),
        ]:
            with pytest.raises(InferenceServerException, match=r"PERMISSION_DENIED.*Unix socket"):
                attempt()
    assert list(client.get_system_shared_memory_status().regions) == ["r"]


def test_unregistering_all_reaches_only_the_callers_session(server, client, memory):
    client.register_system_shared_memory("r", memory[0], 4096)
    with grpc.insecure_channel(server.address) as channel:
        opened = channel.unary_unary("/kernelserve.v1.KernelServe/OpenSession")(b"", timeout=60)
    session = opened[2 : 2 + opened[1]].decode()  # The reply's first field.
    client.unregister_system_shared_memory(headers={"kernelserve-session": session})
    assert list(client.get_system_shared_memory_status().regions) == ["r"]


def test_cuda_shared_memory_on_a_card(client):
    pytest.importorskip("cuda.bindings.runtime", reason="needs cuda-bindings and a GPU")
    cuda_shm = importlib.import_module("tritonclient.utils.cuda_shared_memory")
    try:
        handle = cuda_shm.create_shared_memory_region("r", 4096, 0)
    except cuda_shm.CudaSharedMemoryException:
        pytest.skip("needs a GPU")
    a, b = normal(4, 8), normal(8, 3)
    cuda_shm.set_shared_memory_region(handle, [np.zeros(64, np.uint8), a])
    client.register_cuda_shared_memory("r", cuda_shm.get_raw_handle(handle), 0, 4096)
    assert client.get_cuda_shared_memory_status().regions["r"].byte_size == 4096
    gemm(client, b)
    out = cuda_shm.get_contents_as_numpy(handle, np.float32, [1024])[256:268]
    assert_close(out.reshape(4, 3), a @ b)
    client.unregister_cuda_shared_memory("r")
    assert not client.get_cuda_shared_memory_status().regions
    cuda_shm.destroy_shared_memory_region(handle)


def test_a_false_cuda_handle_is_refused(client):
    with pytest.raises(InferenceServerException, match=r"region 'g': .*(handle|cannot map)"):
        client.register_cuda_shared_memory("g", base64.b64encode(b"short"), 0, 64)
    assert client.is_server_ready()
