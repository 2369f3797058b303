#include "client/cpp/src/transfer.h"

#include <absl/base/call_once.h>
#include <absl/synchronization/mutex.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "kernels/core/arith.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {
namespace {

// Less does not repay a thread and a stream.
constexpr size_t kMinPartBytes = 4 * wire::kChunkBytes;
// Ample for a chunk's fields other than its bytes.
constexpr size_t kChunkHeadBytes = 1024;

// One stream's share of a transfer.
struct Part {
  Connection& connection;
  const CallContext& context;
  int channel = 0;
  size_t begin = 0;
  size_t end = 0;
  const std::atomic<bool>& abandoned;  // Another part has failed.

  absl::Duration stall_timeout() const { return ToDuration(connection.options().stall_timeout); }

  std::optional<Status> CallOnLink(const char* path,
                                   absl::FunctionRef<Status(Http2Connection&)> exchange) const {
    return connection.CallOnLink(connection.Headers(path, context),
                                 {context.deadline, stall_timeout(), &abandoned}, exchange);
  }

  StreamCall StartOnChannel(const char* path) const {
    if (channel > 1 && connection.options().tune_allocator) {
      static absl::once_flag tuned;
      absl::call_once(tuned, wire::TuneAllocator);
    }
    return StreamCall(connection.Target(path, context, channel), stall_timeout());
  }

  size_t ChunkBytesAt(size_t offset) const { return std::min(wire::kChunkBytes, end - offset); }
};

// Splits the bytes into at most `max_parts`, moves the parts at once, and returns the first
// failure.
Status MoveInParts(Connection& connection, const CallContext& context, size_t bytes, int max_parts,
                   absl::FunctionRef<Status(const Part&)> move) {
  const size_t parts = std::clamp<size_t>(bytes / kMinPartBytes, 1, max_parts);
  const size_t part_bytes = RoundUp(CeilDiv(bytes, parts), wire::kChunkBytes);
  std::atomic<bool> failed = false;
  Status first_error;
  const auto move_part = [&](size_t index) {
    const size_t begin = index * part_bytes;
    Status status = move({connection, context, static_cast<int>(index) + 1, begin,
                          std::min(bytes, begin + part_bytes), failed});
    if (!status.ok() && !failed.exchange(true)) first_error = std::move(status);
  };
  {
    std::vector<std::jthread> threads;
    for (size_t i = 1; i < parts && i * part_bytes < bytes; ++i) threads.emplace_back(move_part, i);
    move_part(0);
  }
  return connection.HandleError(first_error);
}

v1::WriteTensorRequest WriteRequest(const Part& part, const std::string& handle, size_t offset) {
  v1::WriteTensorRequest request;
  if (offset == part.begin) request.set_handle(handle);
  request.set_offset(offset);
  return request;
}

// Sealing checks that every byte arrived, so the reply to a write has nothing to add.
Status WriteOnLink(Http2Connection& link, const Part& part, const std::string& handle,
                   const char* source) {
  for (size_t offset = part.begin; offset < part.end; offset += wire::kChunkBytes) {
    const size_t size = part.ChunkBytesAt(offset);
    const std::string head = wire::EncodeChunkHead(WriteRequest(part, handle, offset), size);
    const std::array<std::string_view, 2> message = {head, {source + offset, size}};
    KS_RETURN_IF_ERROR(link.Send(message, /*last=*/offset + size == part.end));
  }
  return link.AwaitReply().status();
}

Status WriteOnChannel(const Part& part, const std::string& handle, const HostTensor& tensor) {
  StreamCall call = part.StartOnChannel(wire::kWriteTensorPath);
  bool open = true;
  for (size_t offset = part.begin; open && offset < part.end; offset += wire::kChunkBytes) {
    if (part.abandoned) return Cancelled("another part failed");
    const wire::BorrowedBytes chunk = tensor.Lend(offset, part.ChunkBytesAt(offset));
    open = call.Write(wire::Encode(WriteRequest(part, handle, offset), {&chunk, 1}));
  }
  if (open) call.WritesDone();
  for (grpc::ByteBuffer reply; call.Read(reply);) {
  }
  return call.Finish();
}

// Reads one part, whose chunks must come in order and fill it.
class PartReader {
 public:
  PartReader(const Part& part, const std::string& handle, char* destination)
      : part_(part), destination_(destination), next_(part.begin) {
    request_.set_handle(handle);
    request_.set_offset(part.begin);
    request_.set_length(part.end - part.begin);
  }

  // Returns the version of the tensor that was read.
  Result<uint64_t> Read() {
    const std::optional<Status> status = part_.CallOnLink(
        wire::kReadTensorPath, [this](Http2Connection& link) { return ReadOnLink(link); });
    KS_RETURN_IF_ERROR(status ? *status : ReadOnChannel());
    if (next_ != part_.end) return Internal("the server left out bytes ", next_, " to ", part_.end);
    return version_;
  }

 private:
  Status ReadOnLink(Http2Connection& link) {
    const std::string request = request_.SerializeAsString();
    KS_RETURN_IF_ERROR(link.Send(std::array{std::string_view(request)}, /*last=*/true));
    for (std::array<char, kChunkHeadBytes> buffer{};;) {
      KS_ASSIGN_OR_RETURN(const std::optional<size_t> size, link.NextMessage());
      if (!size) return {};
      const std::span start = std::span(buffer).first(std::min(*size, buffer.size()));
      KS_RETURN_IF_ERROR(link.Read(start));
      KS_ASSIGN_OR_RETURN(const size_t head_bytes,
                          wire::DecodeChunkHead({start.data(), start.size()}, *size, reply_));
      KS_ASSIGN_OR_RETURN(const std::span<char> place, Claim(*size - head_bytes));
      std::ranges::copy(start.subspan(head_bytes), place.begin());
      KS_RETURN_IF_ERROR(link.Read(place.subspan(start.size() - head_bytes)));
    }
  }

  Status ReadOnChannel() {
    StreamCall call = part_.StartOnChannel(wire::kReadTensorPath);
    if (call.Write(wire::Encode(request_))) call.WritesDone();
    for (grpc::ByteBuffer message; call.Read(message);) {
      if (part_.abandoned) return Cancelled("another part failed");
      KS_ASSIGN_OR_RETURN(const wire::Payload chunk, wire::DecodeChunk(message, reply_));
      KS_ASSIGN_OR_RETURN(const std::span<char> place, Claim(chunk.size()));
      chunk.CopyTo(place.data());
    }
    return call.Finish();
  }

  // Where the bytes of the chunk in `reply_` go.
  Result<std::span<char>> Claim(size_t size) {
    if (reply_.has_tensor()) version_ = reply_.tensor().version();
    if (size > 0 && (reply_.offset() != next_ || size > part_.end - next_)) {
      return Internal("the server sent ", size, " bytes at offset ", reply_.offset(),
                      ", but bytes ", next_, " to ", part_.end, " were due");
    }
    return std::span(destination_ + std::exchange(next_, next_ + size), size);
  }

  const Part& part_;
  char* const destination_;
  size_t next_;
  uint64_t version_ = 0;
  v1::ReadTensorRequest request_;
  v1::ReadTensorResponse reply_;
};

// ABORTED if the parts are of different versions of the tensor.
Status ReadInParts(Connection& connection, const std::string& handle, std::span<char> destination,
                   int max_parts, const CallContext& context) {
  absl::Mutex mutex;
  std::optional<uint64_t> seen;
  const auto read = [&](const Part& part) -> Status {
    KS_ASSIGN_OR_RETURN(const uint64_t version,
                        PartReader(part, handle, destination.data()).Read());
    const absl::MutexLock lock(&mutex);
    if (std::exchange(seen, version).value_or(version) == version) return {};
    return Aborted("the tensor was changed in place while it was being read");
  };
  return MoveInParts(connection, context, destination.size(), max_parts, read);
}

}  // namespace

Status WriteBytes(Connection& connection, const std::string& handle, const HostTensor& tensor,
                  const CallContext& context) {
  const auto write = [&](const Part& part) {
    const std::optional<Status> status =
        part.CallOnLink(wire::kWriteTensorPath, [&](Http2Connection& link) {
          return WriteOnLink(link, part, handle, static_cast<const char*>(tensor.view.data));
        });
    return status ? *status : WriteOnChannel(part, handle, tensor);
  };
  return MoveInParts(connection, context, tensor.view.spec.bytes(),
                     connection.options().connections, write);
}

Status ReadBytes(Connection& connection, const std::string& handle, std::span<char> destination,
                 const CallContext& context) {
  Status status =
      ReadInParts(connection, handle, destination, connection.options().connections, context);
  if (status.code() != StatusCode::kAborted) return status;
  // The server holds changes back while one stream reads.
  return ReadInParts(connection, handle, destination, /*max_parts=*/1, context);
}

}  // namespace kernelserve::client::internal
