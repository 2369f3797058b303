import os
from collections import Counter

import numpy as np
import pytest

import kernelserve
from kernelserve import _link
from kernelserve._arrays import Source
from kernelserve._connection import Connection
from support import MIB, assert_same, noise, normal


@pytest.fixture
def through_grpcio(monkeypatch):
    """The names of the methods that grpcio was asked for."""
    names, method = set(), Connection.method

    def spy(connection, name, *channel):
        names.add(name)
        return method(connection, name, *channel)

    monkeypatch.setattr(Connection, "method", spy)
    return names


@pytest.mark.parametrize("scheme", ["", "ipv4:"], ids=["direct", "grpcio"])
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
    monkeypatch.setattr(_link, "_RECEIVE_WINDOW", 100_003)
    data = noise(4 * MIB + 1)
    with kernelserve.connect() as ks:
        for _ in range(2):
            assert_same(ks.put(data).numpy(), data)
    assert "ReadTensor" not in through_grpcio


def test_grpcio_finishes_a_broken_direct_transfer(ks, through_grpcio, monkeypatch):
    uses = Counter()

    def breaking(method):
        def wrapper(link, *arguments, **keywords):
            uses[link, link._stream] += 1
            if uses[link, link._stream] == 3:
                link.cancel()
                link.close()
            return method(link, *arguments, **keywords)

        return wrapper

    for name in ("send", "next_message_size"):
        monkeypatch.setattr(_link.Link, name, breaking(getattr(_link.Link, name)))
    data = noise(20 * MIB)
    assert_same(ks.put(data).numpy(), data)
    assert through_grpcio >= {"WriteTensor", "ReadTensor"}


def test_a_refused_transfer_has_the_servers_message(ks):
    tensor = ks.zeros(4 * MIB, "u8")
    tensor.release()
    with pytest.raises(kernelserve.NotFound, match="released"):
        tensor.numpy()
    source, sealed = Source.of(noise(40 * MIB), "x"), ks.zeros(40 * MIB, "u8")
    with pytest.raises(kernelserve.Error, match="sealed") as caught:
        ks._call(lambda replica, scope: replica.mover.upload(source, sealed.handle, scope))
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


def test_an_interrupted_upload_leaves_nothing(no_cycle_collector):
    def interrupt(_):
        raise KeyboardInterrupt

    with kernelserve.connect(progress=interrupt) as ks:
        with pytest.raises(KeyboardInterrupt) as caught:
            ks.put(noise(32 * MIB))
        assert ks.tensors() == [], caught


@pytest.mark.parametrize("scheme", ["", "ipv4:"], ids=["direct", "grpcio"])
def test_a_stalled_or_late_transfer_fails(own_server, scheme):
    with kernelserve.connect(scheme + own_server.address, stall_timeout=0.5) as ks:
        tensor = ks.zeros(4 * MIB, "u8")
        with own_server.frozen():
            with pytest.raises(kernelserve.DeadlineExceeded, match="no progress"):
                tensor.numpy()
            with pytest.raises(kernelserve.DeadlineExceeded, match=r"timed out|Deadline"):
                tensor.numpy(timeout=0.05)


def test_the_default_report_is_for_long_transfers_on_terminals(capsys, monkeypatch):
    report = kernelserve._progress.print_progress
    report(kernelserve.Progress("upload", MIB, 8 * MIB, 2))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    report(kernelserve.Progress("upload", MIB, 8 * MIB, 0.5))
    assert capsys.readouterr().err == ""
    report(kernelserve.Progress("upload", MIB, 8 * MIB, 2))
    assert "upload 1 of 8 MiB" in capsys.readouterr().err


@pytest.mark.skipif(not os.environ.get("KERNELSERVE_TEST_LARGE"), reason="needs 10 GiB of memory")
def test_3_gib_round_trip():
    data = np.arange(3 << 27, dtype=np.int64)
    with kernelserve.connect() as ks:
        assert np.array_equal(ks.put(data).numpy(), data)
