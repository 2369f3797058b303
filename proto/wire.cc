#include "proto/wire.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "kernels/core/bulk_copy.h"

namespace kernelserve::wire {
namespace {

enum WireType : uint8_t {
  kVarint = 0,
  kFixed64 = 1,
  kLengthDelimited = 2,
  kStartGroup = 3,
  kEndGroup = 4,
  kFixed32 = 5,
};

constexpr uint64_t PayloadTag(uint64_t field) { return (field << 3) | kLengthDelimited; }

// Below this, a copy costs less than a slice of its own.
constexpr size_t kMinBorrowedBytes = 1024;

void AppendVarint(uint64_t value, std::string& out) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

void AppendPayloadHead(uint32_t field, size_t payload_bytes, std::string& out) {
  AppendVarint(PayloadTag(field), out);
  AppendVarint(payload_bytes, out);
}

grpc::Slice Borrow(const BorrowedBytes& bytes) {
  using Owner = std::shared_ptr<const void>;
  // gRPC only reads the bytes, but its slices have no constant form.
  return {const_cast<void*>(bytes.data), bytes.size,
          [](void* owner) { delete static_cast<Owner*>(owner); }, new Owner(bytes.owner)};
}

// Reads a list of slices as one run of bytes.
class SliceReader {
 public:
  explicit SliceReader(std::span<const grpc::Slice> slices) : slices_(slices) {
    for (const grpc::Slice& slice : slices) remaining_ += slice.size();
  }

  size_t remaining() const { return remaining_; }

  // Calls visit(slice, begin, end) for each piece of the next `count` bytes, which must exist.
  template <typename Visit>
  void Consume(size_t count, Visit visit) {
    remaining_ -= count;
    while (count > 0) {
      const grpc::Slice& slice = slices_.front();
      const size_t taken = std::min(count, slice.size() - offset_);
      if (taken > 0) visit(slice, offset_, offset_ + taken);
      count -= taken;
      offset_ += taken;
      if (offset_ == slice.size()) {
        slices_ = slices_.subspan(1);
        offset_ = 0;
      }
    }
  }

  // Nothing when it is cut short or longer than ten bytes.
  std::optional<uint64_t> ReadVarint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && remaining_ > 0; shift += 7) {
      uint8_t byte = 0;
      Consume(1, [&](const grpc::Slice& slice, size_t at, size_t) { byte = slice.begin()[at]; });
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    return std::nullopt;
  }

 private:
  std::span<const grpc::Slice> slices_;
  size_t offset_ = 0;  // In the first slice.
  size_t remaining_ = 0;
};

// Parts a message into its payloads and the encoding of its other fields. It checks only what it
// needs to find where fields end; protobuf checks the rest.
class Splitter {
 public:
  Splitter(std::span<const grpc::Slice> slices, size_t max_field_bytes, uint32_t payload_field)
      : reader_(slices),
        max_field_bytes_(max_field_bytes),
        payload_tag_(PayloadTag(payload_field)) {}

  Status Run() {
    while (reader_.remaining() > 0) {
      KS_ASSIGN_OR_RETURN(const uint64_t tag, ReadVarint());
      KS_RETURN_IF_ERROR(tag == payload_tag_ && open_groups_ == 0 ? TakePayload() : CopyField(tag));
    }
    return {};
  }

  const std::string& fields() const { return fields_; }
  std::vector<Payload>& payloads() { return payloads_; }

 private:
  Result<uint64_t> ReadVarint() {
    if (const std::optional<uint64_t> value = reader_.ReadVarint()) return *value;
    return InvalidArgument("a number is cut short or longer than ten bytes");
  }

  Result<uint64_t> CopyVarint() {
    KS_ASSIGN_OR_RETURN(const uint64_t value, ReadVarint());
    AppendVarint(value, fields_);
    return value;
  }

  Status CheckRemaining(uint64_t size) const {
    if (size <= reader_.remaining()) return {};
    return InvalidArgument("a field claims ", size, " bytes, but ", reader_.remaining(), " remain");
  }

  Status TakePayload() {
    KS_ASSIGN_OR_RETURN(const uint64_t size, ReadVarint());
    KS_RETURN_IF_ERROR(CheckRemaining(size));
    if (payloads_.size() == kMaxPayloads) {
      return ResourceExhausted("it has more payloads than the limit of ", kMaxPayloads);
    }
    std::vector<grpc::Slice> pieces;
    reader_.Consume(size, [&](const grpc::Slice& slice, size_t begin, size_t end) {
      pieces.push_back(slice.sub(begin, end));
    });
    payloads_.emplace_back(std::move(pieces));
    return {};
  }

  // Copies the number that follows a tag, if any, and returns how many more bytes the field has.
  Result<uint64_t> CopyFieldHead(uint64_t tag) {
    switch (tag & 7) {
      case kVarint:
        KS_RETURN_IF_ERROR(CopyVarint().status());
        return 0;
      case kFixed64:
        return 8;
      case kLengthDelimited:
        return CopyVarint();
      case kStartGroup:
        ++open_groups_;
        return 0;
      case kEndGroup:
        if (open_groups_-- == 0) return InvalidArgument("a group ends that never began");
        return 0;
      case kFixed32:
        return 4;
      default:
        return InvalidArgument("wire type ", tag & 7, " does not exist");
    }
  }

  Status CopyField(uint64_t tag) {
    if (tag >> 3 == 0 || tag >> 32 != 0) {
      return InvalidArgument("field number ", tag >> 3, " is out of range");
    }
    if (++field_count_ > max_field_bytes_ / kBytesPerField) {
      return ResourceExhausted("it has more steps, handles or other fields than the limit of ",
                               max_field_bytes_ / kBytesPerField);
    }
    AppendVarint(tag, fields_);
    KS_ASSIGN_OR_RETURN(const uint64_t size, CopyFieldHead(tag));
    KS_RETURN_IF_ERROR(CheckRemaining(size));
    if (fields_.size() + size > max_field_bytes_) {
      return ResourceExhausted("its fields other than tensor bytes pass the limit of ",
                               max_field_bytes_, " bytes");
    }
    reader_.Consume(size, [&](const grpc::Slice& slice, size_t begin, size_t end) {
      fields_.append(slice.begin() + begin, slice.begin() + end);
    });
    return {};
  }

  SliceReader reader_;
  size_t max_field_bytes_;
  uint64_t payload_tag_;
  int64_t open_groups_ = 0;  // A field 15 inside an unknown group is not a payload.
  size_t field_count_ = 0;
  std::string fields_;
  std::vector<Payload> payloads_;
};

}  // namespace

grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message,
                        std::span<const BorrowedBytes> payloads, uint32_t payload_field) {
  std::vector<grpc::Slice> slices;
  std::string copied = message.SerializeAsString();
  for (const BorrowedBytes& payload : payloads) {
    AppendPayloadHead(payload_field, payload.size, copied);
    if (payload.size >= kMinBorrowedBytes) {
      slices.emplace_back(std::exchange(copied, {}));
      slices.push_back(Borrow(payload));
    } else if (payload.size > 0) {
      copied.append(static_cast<const char*>(payload.data), payload.size);
    }
  }
  if (slices.empty() || !copied.empty()) slices.emplace_back(copied);
  return {slices.data(), slices.size()};
}

std::string EncodeChunkHead(const google::protobuf::MessageLite& message, size_t payload_bytes) {
  std::string head = message.SerializeAsString();
  AppendPayloadHead(kPayloadField, payload_bytes, head);
  return head;
}

Result<size_t> DecodeChunkHead(std::string_view start, size_t message_bytes,
                               google::protobuf::MessageLite& message) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(start.data()),
                                               static_cast<int>(start.size()));
  const auto position = [&] { return static_cast<size_t>(input.CurrentPosition()); };
  size_t field_bytes = 0;
  uint64_t number = 0;
  for (; field_bytes < message_bytes; field_bytes = position()) {
    const uint32_t tag = input.ReadTag();
    if (!input.ReadVarint64(&number)) break;
    if (tag == PayloadTag(kPayloadField)) break;
    const bool skipped = (tag & 7) == kLengthDelimited && number <= start.size() &&
                         input.Skip(static_cast<int>(number));
    if (!skipped && (tag & 7) != kVarint) break;
  }
  const bool has_payload = field_bytes < start.size() &&
                           start[field_bytes] == static_cast<char>(PayloadTag(kPayloadField)) &&
                           number == message_bytes - position();
  if ((has_payload || field_bytes == message_bytes) &&
      message.ParseFromArray(start.data(), static_cast<int>(field_bytes))) {
    return position();
  }
  return InvalidArgument("cannot decode ", message.GetTypeName(),
                         ": it is not a few fields and then the tensor's bytes");
}

Payload::Payload(std::vector<grpc::Slice> slices) : slices_(std::move(slices)) {
  for (const grpc::Slice& slice : slices_) size_ += slice.size();
}

void Payload::CopyTo(void* destination, size_t offset, size_t length) const {
  auto* out = static_cast<char*>(destination);
  for (const grpc::Slice& slice : slices_) {
    if (length == 0) break;
    const size_t skipped = std::min(offset, slice.size());
    const size_t taken = std::min(length, slice.size() - skipped);
    if (taken > 0) BulkCopy(out, slice.begin() + skipped, taken);
    offset -= skipped;
    length -= taken;
    out += taken;
  }
}

Result<std::vector<Payload>> Decode(const grpc::ByteBuffer& buffer,
                                    google::protobuf::MessageLite& message, size_t max_field_bytes,
                                    uint32_t payload_field) {
  std::vector<grpc::Slice> slices;
  Status status;
  if (buffer.Valid() && !buffer.Dump(&slices).ok()) status = InvalidArgument("it is unreadable");
  Splitter splitter(slices, max_field_bytes, payload_field);
  if (status.ok()) status = splitter.Run();
  if (status.ok() && !message.ParseFromString(splitter.fields())) {
    status = InvalidArgument("a field is malformed, or holds text that is not UTF-8");
  }
  if (!status.ok()) return status.WithContext(StrCat("cannot decode ", message.GetTypeName()));
  return std::move(splitter.payloads());
}

Result<Payload> DecodeChunk(const grpc::ByteBuffer& buffer,
                            google::protobuf::MessageLite& message) {
  KS_ASSIGN_OR_RETURN(std::vector<Payload> payloads, Decode(buffer, message));
  if (payloads.empty()) return Payload();
  return std::move(payloads.back());
}

}  // namespace kernelserve::wire
