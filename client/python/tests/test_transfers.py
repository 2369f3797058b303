import os

import numpy as np
import pytest

import kernelserve
from kernelserve._arrays import Source
from kernelserve.transport import http2
from kernelserve.transport.channels import Channels
from kernelserve.transport.progress import print_progress
from proxy import status
from support import MIB, assert_same, noise, normal


@pytest.fixture
def through_grpcio(monkeypatch):
    """The names of the methods that grpcio was asked for."""
    names, stub = set(), Channels.stub

    def spy(channels, name, key):
        names.add(name)
        return stub(channels, name, key)

    monkeypatch.setattr(Channels, "stub", spy)
    return names


def test_a_large_tensor_round_trips_with_progress(server, through_grpcio, scheme):
    reports = []
    data = noise(33 * MIB + 7)
    with kernelserve.connect(scheme + server.address, progress=reports.append, connections=3) as ks:
        assert_same(ks.put(data).numpy(), data)
    assert len(through_grpcio & {"WriteTensor", "ReadTensor"}) == (2 if scheme else 0)
    for direction in ("upload", "download"):
        done = [report.done for report in reports if report.direction == direction]
        assert done == sorted(done) and done[-1] == data.size and done.count(data.size) == 1
    assert {report.total for report in reports} == {data.size}


def test_a_download_renews_its_window(through_grpcio, monkeypatch):
    monkeypatch.setattr(http2, "_RECEIVE_WINDOW", 100_003)
    data = noise(4 * MIB + 1)
    with kernelserve.connect() as ks:
        for _ in range(2):
            assert_same(ks.put(data).numpy(), data)
    assert "ReadTensor" not in through_grpcio


def test_a_part_whose_stream_breaks_is_moved_again(proxy, scheme):
    for method in ("WriteTensor", "ReadTensor"):
        proxy.spoil(status("UNAVAILABLE"), method=method, after_running=True)
    data = noise(MIB // 2)
    with kernelserve.Client(scheme + proxy.address) as ks:
        assert_same(ks.put(data).numpy(), data)
    assert [len(proxy.calls[name]) for name in ("CreateTensor", "ReadTensor")] == [1, 2]


def test_a_refused_transfer_has_the_servers_message(ks):
    tensor = ks.zeros(4 * MIB, "u8")
    tensor.release()
    with pytest.raises(kernelserve.NotFound, match="released"):
        tensor.numpy()
    source, sealed = Source.of(noise(40 * MIB), "x"), ks.zeros(40 * MIB, "u8")
    with pytest.raises(kernelserve.Error, match="sealed") as caught:
        ks._call(lambda replica, call: replica.transfers.upload(source, sealed.handle, call))
    assert caught.value.code == "FAILED_PRECONDITION"


def test_run_takes_more_than_a_message_holds_and_leaves_nothing(ks):
    x = np.arange(17 * MIB, dtype=np.float32)
    assert x.nbytes > ks.info()["limits"]["message_bytes"]
    assert_same(ks.run("add", {"a": x, "b": x})["out"], x + x)
    assert ks.tensors() == []


def test_a_failed_run_leaves_nothing(ks, no_cycle_collector):
    with pytest.raises(kernelserve.InvalidArgument) as caught:
        ks.run("add", {"a": normal(2 * MIB), "b": normal(3)})
    assert ks.tensors() == [], caught


def test_a_stalled_or_late_transfer_fails(own_server, scheme):
    with kernelserve.connect(scheme + own_server.address, stall_timeout=0.5) as ks:
        tensor = ks.zeros(4 * MIB, "u8")
        with own_server.frozen():
            with pytest.raises(kernelserve.DeadlineExceeded, match="no progress"):
                tensor.numpy()
            with pytest.raises(kernelserve.DeadlineExceeded, match=r"timed out|Deadline"):
                tensor.numpy(timeout=0.05)


def test_the_default_report_is_for_long_transfers_on_terminals(capsys, monkeypatch):
    print_progress(kernelserve.Progress("upload", MIB, 8 * MIB, 2))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    print_progress(kernelserve.Progress("upload", MIB, 8 * MIB, 0.5))
    assert capsys.readouterr().err == ""
    print_progress(kernelserve.Progress("upload", MIB, 8 * MIB, 2))
    assert "upload 1 of 8 MiB" in capsys.readouterr().err


@pytest.mark.skipif(not os.environ.get("KERNELSERVE_TEST_LARGE"), reason="needs 10 GiB of memory")
def test_3_gib_round_trip():
    data = np.arange(3 << 27, dtype=np.int64)
    with kernelserve.connect() as ks:
        assert np.array_equal(ks.put(data).numpy(), data)
