#include "bench/transport/baselines.h"

#include <arpa/inet.h>
#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <iostream>

#include "proto/wire_channel.h"

namespace kernelserve::bench {
namespace {

using google::protobuf::BytesValue;
using google::protobuf::UInt64Value;

constexpr const char* kEchoPath = "/peer/Echo";
constexpr const char* kUploadPath = "/peer/Upload";
constexpr const char* kDownloadPath = "/peer/Download";

// As a generated stub does it.
template <typename Message>
grpc::ByteBuffer Serialize(const Message& message) {
  grpc::ByteBuffer buffer;
  bool own = false;
  grpc::SerializationTraits<Message>::Serialize(message, &buffer, &own);
  return buffer;
}

template <typename Message>
Message Parse(grpc::ByteBuffer& buffer) {
  Message message;
  grpc::SerializationTraits<Message>::Deserialize(&buffer, &message);
  return message;
}

bool Transfer(int socket, void* data, size_t size, bool out) {
  for (auto* next = static_cast<char*>(data); size > 0;) {
    const size_t piece = std::min(size, wire::kChunkBytes);
    const ssize_t moved =
        out ? send(socket, next, piece, MSG_NOSIGNAL) : recv(socket, next, piece, 0);
    if (moved <= 0) return false;
    next += moved;
    size -= moved;
  }
  return true;
}

sockaddr_in Loopback(int port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}}; }

void SendAtOnce(int socket) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

// A transfer is a count, negative for a download, then the bytes, then the count sent back.
void ServeTcp(int socket) {
  SendAtOnce(socket);
  std::vector<char> buffer(wire::kChunkBytes, 1);
  for (int64_t count = 0; Transfer(socket, &count, sizeof(count), false);) {
    for (size_t left = std::abs(count); left > 0; left -= std::min(left, buffer.size())) {
      if (!Transfer(socket, buffer.data(), std::min(left, buffer.size()), count < 0)) return;
    }
    Transfer(socket, &count, sizeof(count), true);
  }
}

struct PeerCall {
  enum class Awaiting : uint8_t { kCall, kMessage, kEnd };

  PeerCall(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue) {
    service.RequestCall(&context, &stream, &queue, &queue, this);
  }

  void Answer() {
    if (context.method() == kUploadPath) {
      UInt64Value size;
      size.set_value(Parse<BytesValue>(message).value().size());
      message = Serialize(size);
    } else if (context.method() == kDownloadPath) {
      BytesValue field;
      field.mutable_value()->assign(Parse<UInt64Value>(message).value(), 1);
      message = Serialize(field);
    }
    stream.WriteAndFinish(message, {}, grpc::Status::OK, this);
  }

  Awaiting awaiting = Awaiting::kCall;
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
  grpc::ByteBuffer message;
};

// The queue owns each call, by its tag. The next is requested after the answer has left.
void ServeGrpc(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue) {
  constexpr int kWaitingCalls = 64;
  // NOLINTBEGIN(bugprone-unused-return-value)
  for (int i = 0; i < kWaitingCalls; ++i) new PeerCall(service, queue);
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
    auto* const call = static_cast<PeerCall*>(tag);
    if (!ok || call->awaiting == PeerCall::Awaiting::kEnd) {
      delete call;
      new PeerCall(service, queue);
    } else if (call->awaiting == PeerCall::Awaiting::kCall) {
      call->awaiting = PeerCall::Awaiting::kMessage;
      call->stream.Read(&call->message, call);
    } else {
      call->awaiting = PeerCall::Awaiting::kEnd;
      call->Answer();
    }
  }
  // NOLINTEND(bugprone-unused-return-value)
}

}  // namespace

Status Peer(const Options& options) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof(address);
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener, name, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, name, &size) != 0) {
    return Unavailable("cannot listen on loopback");
  }

  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1);
  builder.RegisterAsyncGenericService(&service);
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues(options.clients);
  for (auto& queue : queues) queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) return Unavailable("cannot start gRPC on loopback");
  for (auto& queue : queues) std::thread(ServeGrpc, std::ref(service), std::ref(*queue)).detach();

  std::cout << ntohs(address.sin_port) << " 127.0.0.1:" << port << '\n' << std::flush;
  while (true) {
    const int link = accept(listener, nullptr, nullptr);
    if (link < 0) _exit(1);
    std::thread(ServeTcp, link).detach();
  }
}

Result<std::vector<FileDescriptor>> ConnectTcp(int port, int connections) {
  std::vector<FileDescriptor> sockets;
  const sockaddr_in address = Loopback(port);
  for (int i = 0; i < connections; ++i) {
    const int link = sockets.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
    if (connect(link, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
      return Unavailable("cannot connect to the peer");
    }
    SendAtOnce(link);
  }
  return sockets;
}

Status MoveOverTcp(std::span<const FileDescriptor> sockets, std::span<std::byte> bytes,
                   bool upload) {
  return InThreads(std::ssize(sockets), [&](size_t i) {
    const size_t begin = bytes.size() * i / sockets.size();
    const auto size = static_cast<int64_t>((bytes.size() * (i + 1) / sockets.size()) - begin);
    int64_t count = upload ? size : -size;
    const bool moved = Transfer(sockets[i].get(), &count, sizeof(count), true) &&
                       Transfer(sockets[i].get(), bytes.data() + begin, size, upload) &&
                       Transfer(sockets[i].get(), &count, sizeof(count), false);
    return moved && std::abs(count) == size ? Status() : Internal("a TCP transfer broke off");
  });
}

struct PlainGrpc::State {
  Result<grpc::ByteBuffer> Call(const std::string& path, const grpc::ByteBuffer& request,
                                bool spin = false) {
    grpc::ClientContext context;
    const auto call = stub.PrepareUnaryCall(&context, path, request, &queue);
    call->StartCall();
    grpc::ByteBuffer reply;
    grpc::Status status;
    call->Finish(&reply, &status, this);
    const gpr_timespec until =
        spin ? gpr_inf_past(GPR_CLOCK_MONOTONIC) : gpr_inf_future(GPR_CLOCK_MONOTONIC);
    void* tag = nullptr;
    for (bool ok = false; queue.AsyncNext(&tag, &ok, until) == grpc::CompletionQueue::TIMEOUT;) {
    }
    if (status.ok()) return reply;
    return Status(static_cast<StatusCode>(status.error_code()), status.error_message());
  }

  grpc::GenericStub stub;
  grpc::CompletionQueue queue;
  grpc::ByteBuffer echoed;
};

PlainGrpc::PlainGrpc(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  const auto channel =
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
  state_.reset(new State{grpc::GenericStub(channel)});  // NOLINT(modernize-make-unique)
}

PlainGrpc::~PlainGrpc() = default;

Status PlainGrpc::Echo(size_t bytes, bool spin) {
  if (!state_->echoed.Valid() || state_->echoed.Length() != bytes) {
    const grpc::Slice slice(std::string(bytes, 'e'));
    state_->echoed = grpc::ByteBuffer(&slice, 1);
  }
  KS_ASSIGN_OR_RETURN(const grpc::ByteBuffer reply, state_->Call(kEchoPath, state_->echoed, spin));
  return reply.Length() == bytes ? Status() : Internal("the echo has ", reply.Length(), " bytes");
}

Status PlainGrpc::UploadField(std::span<const std::byte> bytes) {
  BytesValue field;
  field.mutable_value()->assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  KS_ASSIGN_OR_RETURN(grpc::ByteBuffer reply, state_->Call(kUploadPath, Serialize(field)));
  if (Parse<UInt64Value>(reply).value() == bytes.size()) return {};
  return Internal("the peer did not get the whole field");
}

Status PlainGrpc::DownloadField(std::span<std::byte> bytes) {
  UInt64Value size;
  size.set_value(bytes.size());
  KS_ASSIGN_OR_RETURN(grpc::ByteBuffer reply, state_->Call(kDownloadPath, Serialize(size)));
  const auto field = Parse<BytesValue>(reply);
  if (field.value().size() != bytes.size()) return Internal("the peer sent part of the field");
  std::memcpy(bytes.data(), field.value().data(), bytes.size());
  return {};
}

Status PlainGrpc::Send(const std::string& path, const std::string& bytes) {
  const grpc::Slice slice(bytes);
  return state_->Call(path, {&slice, 1}).status();
}

}  // namespace kernelserve::bench
