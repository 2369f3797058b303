// Messages to and from gRPC's byte buffers, with bulk bytes kept out of protobuf.
//
// Every message that carries bulk bytes has them in its top-level field 15 (`payloads` or `data`).
// The encoding is ordinary protobuf; only the copies are left out.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernelserve/status.h"

namespace kernelserve::wire {

// What Decode accepts besides the payloads' bytes. Parsed fields take many times their encoded
// size in memory, so they have a limit of their own.
inline constexpr size_t kMaxFieldBytes = size_t{4} << 20;
// For a message that has a part for each step: a RunRequest, its reply, or a CreateProgramRequest.
inline constexpr size_t kMaxStepFieldBytes = size_t{32} << 20;
// Even an empty step takes hundreds of bytes, so a message may have one field of its own, repeats
// included, for each so many bytes of that limit.
inline constexpr size_t kBytesPerField = 32;
inline constexpr size_t kMaxPayloads = size_t{1} << 16;

// Where bulk bytes are. Another protocol's messages may have them in another top-level field.
inline constexpr uint32_t kPayloadField = 15;

// Bytes to send. gRPC may read them until it drops its copy of `owner`, which it does on any
// thread, and possibly after the call has ended.
struct BorrowedBytes {
  const void* data = nullptr;
  size_t size = 0;
  std::shared_ptr<const void> owner;
};

// `message`, then each payload as one field 15. Leave the message's own field 15 empty.
grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message,
                        std::span<const BorrowedBytes> payloads = {},
                        uint32_t payload_field = kPayloadField);

// What Encode puts before the bytes of a message's only payload.
std::string EncodeChunkHead(const google::protobuf::MessageLite& message, size_t payload_bytes);

// The inverse, for a reader that has only the start of a message of `message_bytes`. Returns where
// the payload begins, which must be within `start`, and run to the message's end.
Result<size_t> DecodeChunkHead(std::string_view start, size_t message_bytes,
                               google::protobuf::MessageLite& message);

// Bytes received, in the pieces in which they arrived. Shares them with the buffer, and may
// outlive it.
class Payload {
 public:
  Payload() = default;
  explicit Payload(std::vector<grpc::Slice> slices);

  size_t size() const { return size_; }
  const std::vector<grpc::Slice>& slices() const { return slices_; }

  void CopyTo(void* destination) const { CopyTo(destination, 0, size_); }
  // Copies the part of [offset, offset + length) that lies inside the payload.
  void CopyTo(void* destination, size_t offset, size_t length) const;

 private:
  std::vector<grpc::Slice> slices_;
  size_t size_ = 0;
};

// Parses every field but 15 into `message`, and returns the fields 15 in order. Malformed bytes
// are INVALID_ARGUMENT; passing a limit above is RESOURCE_EXHAUSTED.
Result<std::vector<Payload>> Decode(const grpc::ByteBuffer& buffer,
                                    google::protobuf::MessageLite& message,
                                    size_t max_field_bytes = kMaxFieldBytes,
                                    uint32_t payload_field = kPayloadField);

// For messages whose field 15 is not repeated: as in protobuf, the last one counts, and none
// means empty.
Result<Payload> DecodeChunk(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message);

}  // namespace kernelserve::wire
