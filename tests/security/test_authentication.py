"""The server's side of TLS and tokens, through plain gRPC and tritonclient."""

import queue
import shutil

import grpc
import pytest
import tritonclient.grpc as triton
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from support import PACKAGE, Server, command, wait_until
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException

ALICE, BOB = "a" * 32, "b" * 32
NATIVE = "/kernelserve.v1.KernelServe/"
PROBES = {"/inference.GRPCInferenceService/" + name for name in ("ServerLive", "ServerReady")}
SERVE = ["serve", "--device=cpu", "--listen=127.0.0.1:0", "--metrics-listen=off"]
Code = grpc.StatusCode


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def call(channel, path, metadata=(), request=b""):
    """The status of a call with one request, whatever the method's shape, and its answers."""
    answers = channel.stream_stream(path)(iter([request]), metadata=metadata, timeout=60)
    try:
        body = b"".join(answers)
    except grpc.RpcError as error:
        return error.code(), error.details()
    return Code.OK, body


def secure(server, keys, ca="ca", client=None):
    own = [(keys / f"{client}.{kind}").read_bytes() for kind in ("key", "pem")] if client else []
    credentials = grpc.ssl_channel_credentials((keys / f"{ca}.pem").read_bytes(), *own)
    return grpc.secure_channel(server.address, credentials, [("grpc.use_local_subchannel_pool", 1)])


def all_methods():
    files = FileDescriptorSet.FromString((PACKAGE / "src/kernelserve/protocol.binpb").read_bytes())
    paths = [NATIVE + method.name for method in files.file[-1].service[0].method]
    stock = [name for name in vars(service_pb2_grpc.GRPCInferenceService) if name[0].isupper()]
    paths += ["/inference.GRPCInferenceService/" + name for name in stock]
    return [*paths, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"]


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_bytes(f"\ufeff# staff\r\n\r\n  alice\t{ALICE}\r\nbob {BOB}".encode())
    return path


def test_every_method_but_the_probes_needs_a_token(tmp_path, tokens):
    with Server(tmp_path, "--tokens", tokens) as server:
        channel = grpc.insecure_channel(server.address)
        checked = 0
        for path in all_methods():
            if call(channel, path, bearer(ALICE))[0] == Code.UNIMPLEMENTED:
                continue
            checked += 1
            for metadata in ([], bearer(ALICE[:-1]), [("authorization", ALICE)]):
                expected = Code.OK if path in PROBES else Code.UNAUTHENTICATED
                assert call(channel, path, metadata)[0] == expected, path
        assert checked > 30
        assert call(channel, "/grpc.health.v1.Health/Check")[0] == Code.OK
        assert (
            b"bob" in call(channel, NATIVE + "ServerInfo", [("authorization", "bEARER " + BOB)])[1]
        )


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
def test_a_tokens_file_may_have_any_line_ends(tmp_path, tokens, end):
    lines = ["# staff", f"alice {ALICE}", "", f"bob {BOB}", ""]
    tokens.write_bytes(end.join(lines).encode())
    with Server(tmp_path, "--tokens", tokens) as server:
        channel = grpc.insecure_channel(server.address)
        assert b"alice" in call(channel, NATIVE + "ServerInfo", bearer(ALICE))[1]
        assert b"bob" in call(channel, NATIVE + "ServerInfo", bearer(BOB))[1]
    tokens.write_bytes(end.join([*lines, "carol"]).encode())
    assert "line 6: expected NAME TOKEN" in command(*SERVE, "--tokens", tokens).stderr


def test_tokens_are_rotated_while_serving(tmp_path, tokens):
    fresh = "c" * 32
    with Server(tmp_path, "--tokens", tokens) as server:
        channel, idle = grpc.insecure_channel(server.address), queue.Queue()

        def accepts(token):
            return call(channel, NATIVE + "ServerInfo", bearer(token))[0] == Code.OK

        idle.put(b"")
        run_stream = channel.stream_stream(NATIVE + "RunStream")
        stream = run_stream(iter(idle.get, None), metadata=bearer(BOB), timeout=60)
        next(stream)
        tokens.write_text(f"alice {fresh}\nalice {ALICE}\n")
        wait_until(lambda: accepts(fresh))
        assert accepts(ALICE) and not accepts(BOB)
        assert stream.code() == Code.UNAUTHENTICATED
        idle.put(None)

        tokens.write_text("alice hunter2\n")
        assert "line 1" in server.logged("warning")
        assert accepts(fresh)
        assert "hunter2" not in server.log_file.read_text()


def test_calls_are_logged_with_their_identity_and_trace(tmp_path, tokens):
    trace, span = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    good = f"00-{trace}-{span}-01"
    headers = [good, f"07-{trace}-{span}-01-more", good + "-more", good.upper(), good[:-1]]
    headers += ["ff" + good[2:], good.replace(trace, "0" * 32), good.replace(span, "0" * 16)]
    with Server(tmp_path, "--tokens", tokens, "--log-calls=all") as server:
        channel = grpc.insecure_channel(server.address)
        for number, header in enumerate(headers):
            metadata = [*bearer(BOB), ("traceparent", header), ("x-request-id", f"n{number}")]
            call(channel, NATIVE + "ListTensors", metadata)
        call(channel, NATIVE + "RunStream", bearer(ALICE), b'\x12\x04"\n{}')  # Only an id.
        assert server.stop() == 0
    by_id = {line["request_id"]: line for line in server.log() if "request_id" in line}
    traced = [by_id[f"n{number}"].get("trace_id") for number in range(len(headers))]
    assert traced == [trace, trace] + [None] * 6
    assert (by_id["n0"]["identity"], by_id['"\n{}']["identity"]) == ("bob", "alice")
    assert ALICE not in server.log_file.read_text()


def test_a_certificate_gives_its_identity(tmp_path, keys):
    flags = ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    with Server(tmp_path, *flags, "--tls-client-ca", keys / "ca.pem", socket=True) as server:
        for client, name in [
            ("by-uri", b"spiffe://example/a"),
            ("by-dns", b"b.example"),
            ("by-common", b"common"),
        ]:
            assert name in call(secure(server, keys, client=client), NATIVE + "ServerInfo")[1]
        for client, code in [
            ("nameless", Code.UNAUTHENTICATED),
            ("next-server", Code.UNAVAILABLE),
            (None, Code.UNAVAILABLE),
        ]:
            assert call(secure(server, keys, client=client), NATIVE + "ServerInfo")[0] == code
        local = grpc.insecure_channel(server.local, [("grpc.default_authority", "localhost")])
        assert b"local socket" in call(local, NATIVE + "ServerInfo")[1]


def test_tritonclient_uses_tls_and_a_token_and_the_certificate_is_renewed(tmp_path, keys, tokens):
    def install(name):
        for kind in ("pem", "key"):
            shutil.copy(keys / f"{name}.{kind}", tmp_path / kind)

    install("server")
    flags = ["--tls-cert", tmp_path / "pem", "--tls-key", tmp_path / "key", "--tokens", tokens]
    with Server(tmp_path, *flags) as server:
        ca = str(keys / "ca.pem")
        with triton.InferenceServerClient(server.address, ssl=True, root_certificates=ca) as client:
            assert client.get_model_metadata("gemm", headers=dict(bearer(BOB))).name == "gemm"
            with pytest.raises(InferenceServerException, match="needs a token"):
                client.get_model_metadata("gemm")
        install("next-server")
        health = "/grpc.health.v1.Health/Check"
        wait_until(lambda: call(secure(server, keys, "next-ca"), health)[0] == Code.OK)


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("--tokens missing", "", "No such file"),
        ("--tokens .", "", "not a regular file"),
        ("--tokens file", "", "it is empty"),
        ("--tokens file", ALICE, "line 1: expected NAME TOKEN"),
        ("--tokens file", f"#\nal ice {ALICE}", "line 2: expected NAME TOKEN"),
        ("--tokens file", f"al\x1b {ALICE}", "a name is"),
        ("--tokens file", "alice short", "a token is 16 to"),
        ("--tokens file", f"alice {ALICE}\nbob {ALICE}", "the same token"),
        ("--tls-cert server.pem", "", "--tls-key"),
        ("--tls-client-ca ca.pem", "", "--tls-cert"),
        ("--tls-cert file --tls-key server.key", "junk", "does not hold the TLS certificate"),
        ("--tls-cert server.pem --tls-key server.pem", "", "does not hold the TLS key"),
        ("--tls-cert server.pem --tls-key ca.key", "", "is not that of the certificate"),
        ("--tls-cert server.pem --tls-key server.key --tls-client-ca file", "", "clients' CA"),
    ],
)
def test_a_bad_file_stops_the_server_and_names_its_cause(keys, flags, text, message):
    (keys / "file").write_text(text)
    done = command(*SERVE, *flags.split(), cwd=keys)
    assert done.returncode != 0
    assert message in done.stderr
    assert ALICE not in done.stderr
