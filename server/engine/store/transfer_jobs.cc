#include "server/engine/store/transfer_jobs.h"

#include <utility>

#include "kernels/core/random.h"

namespace kernelserve::engine {
namespace {

class CreateJob final : public Job {
 public:
  CreateJob(const Context& context, Caller caller, std::shared_ptr<Tensor> tensor, bool zeros,
            Callback<TensorInfo> done)
      : Job(JobKind::kAllocate, std::move(caller)),
        context_(context),
        tensor_(std::move(tensor)),
        zeros_(zeros),
        done_(std::move(done)) {}

  double estimated_seconds() const override {
    return EstimateSeconds({.bytes = static_cast<double>(tensor_->spec().bytes())}, context_.device,
                           1);
  }

  Status Acquire() override { return AllocateTensors(context_.memory, {&tensor_, 1}); }

  Status Execute(StreamWorker& worker) override {
    if (zeros_) {
      KS_RETURN_IF_ERROR(worker.stream().FillBytes(tensor_->data(), 0, tensor_->spec().bytes()));
      KS_RETURN_IF_ERROR(worker.Synchronize());
    }
    KS_RETURN_IF_ERROR(caller().StillWaiting());
    return context_.store.Publish(*caller().session, {&tensor_, 1}, zeros_, caller().release_key);
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), tensor_->info()); }

 private:
  const Context& context_;
  const std::shared_ptr<Tensor> tensor_;
  const bool zeros_;
  Callback<TensorInfo> done_;
};

// Writes that may overlap take turns, and others run at once: each block that they touch counts as
// a tensor of its own. No real one has such an id, and blocks that share one are merely ordered.
std::vector<Access> BlocksOf(const Tensor& tensor, ByteRange range) {
  constexpr int64_t kBlockBytes = int64_t{1} << 20;
  constexpr uint64_t kNoTensor = uint64_t{1} << 63;
  std::vector<Access> blocks;
  for (int64_t block = range.begin / kBlockBytes; block * kBlockBytes < range.end; ++block) {
    blocks.push_back({kNoTensor | (MixBits(tensor.id()) + block), true});
  }
  return blocks;
}

// Between the store's BeginWrite and EndWrite, even if it never runs.
class WriteJob final : public Job {
 public:
  WriteJob(TensorStore& store, Caller caller, std::shared_ptr<Tensor> tensor, ByteRange range,
           HostBytes bytes, Reservation host, Callback<int64_t> done)
      : Job(JobKind::kCopy, std::move(caller), {BlocksOf(*tensor, range)}),
        store_(store),
        tensor_(std::move(tensor)),
        range_(range),
        host_(std::move(host)),
        bytes_(std::move(bytes)),
        done_(std::move(done)) {}

  ~WriteJob() override {
    if (tensor_) std::ignore = store_.EndWrite(*tensor_, {});
  }

  Status Execute(StreamWorker& worker) override {
    KS_RETURN_IF_ERROR(worker.Upload(tensor_->data() + range_.begin, bytes_.pieces));
    KS_RETURN_IF_ERROR(worker.Synchronize());
    return store_.EndWrite(*std::exchange(tensor_, nullptr), range_);
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), range_.end - range_.begin); }

 private:
  TensorStore& store_;
  std::shared_ptr<Tensor> tensor_;
  const ByteRange range_;
  const Reservation host_;
  const HostBytes bytes_;
  Callback<int64_t> done_;
};

// Waits for its turn at the tensor, and hands that turn to the caller.
class SnapshotJob final : public Job {
 public:
  SnapshotJob(Caller caller, Snapshot snapshot, std::optional<uint64_t> version,
              Callback<Snapshot> done)
      : Job(JobKind::kCopy, std::move(caller), {.own = {{snapshot.tensor->id(), false}}}),
        snapshot_(std::move(snapshot)),
        version_(version),
        done_(std::move(done)) {}

  Status Execute(StreamWorker& /*worker*/) override {
    const uint64_t version = snapshot_.tensor->version();
    if (version_ && *version_ != version) {
      return Aborted("the tensor is at version ", version, ", not ", *version_);
    }
    snapshot_.turn = turn();
    return {};
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), std::move(snapshot_)); }

 private:
  Snapshot snapshot_;
  const std::optional<uint64_t> version_;
  Callback<Snapshot> done_;
};

class ReadJob final : public Job {
 public:
  ReadJob(MemoryManager& memory, Caller caller, Snapshot snapshot, ByteRange range,
          Reservation host, Callback<PinnedBytes> done)
      : Job(JobKind::kCopy, std::move(caller)),
        memory_(memory),
        snapshot_(std::move(snapshot)),
        range_(range),
        host_(std::move(host)),
        done_(std::move(done)) {}

  Status Execute(StreamWorker& worker) override {
    const int64_t bytes = range_.end - range_.begin;
    KS_ASSIGN_OR_RETURN(Buffer buffer, memory_.AllocatePinned(host_, bytes));
    std::byte* const host = buffer.data();
    chunk_ = {BytePiece(host, bytes), std::make_shared<Buffer>(std::move(buffer))};
    KS_RETURN_IF_ERROR(
        worker.stream().CopyToHost(host, snapshot_.tensor->data() + range_.begin, bytes));
    return worker.Synchronize();
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), std::move(chunk_)); }

 private:
  MemoryManager& memory_;
  const Snapshot snapshot_;
  const ByteRange range_;
  Reservation host_;
  Callback<PinnedBytes> done_;
  PinnedBytes chunk_;
};

}  // namespace

Result<std::unique_ptr<Job>> MakeCreateJob(const Context& context, Caller caller,
                                           const TensorSpec& spec, bool zeros,
                                           Callback<TensorInfo> done) {
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor,
                      context.store.NewTensor(*caller.session, spec));
  return std::make_unique<CreateJob>(context, std::move(caller), std::move(tensor), zeros,
                                     std::move(done));
}

Result<std::unique_ptr<Job>> MakeWriteJob(const Context& context, Caller caller,
                                          std::string_view handle, uint64_t offset, HostBytes bytes,
                                          Callback<int64_t> done) {
  const int64_t size = bytes.size();
  KS_ASSIGN_OR_RETURN(Reservation host, context.memory.ReserveHost(size, caller.client));
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor,
                      context.store.BeginWrite(*caller.session, handle, offset, size));
  const auto begin = static_cast<int64_t>(offset);
  return std::make_unique<WriteJob>(context.store, std::move(caller), std::move(tensor),
                                    ByteRange{begin, begin + size}, std::move(bytes),
                                    std::move(host), std::move(done));
}

Result<std::unique_ptr<Job>> MakeSnapshotJob(const Context& context, Caller caller,
                                             const ReadRequest& request, Callback<Snapshot> done) {
  KS_ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor,
                      context.store.FindSealed(*caller.session, request.handle));
  const auto size = static_cast<uint64_t>(tensor->spec().bytes());
  if (request.offset > size || request.length.value_or(0) > size - request.offset) {
    return OutOfRange("a read of ", request.length.value_or(0), " bytes at offset ", request.offset,
                      " passes the end of ", tensor->spec(), ", which has ", size, " bytes");
  }
  const uint64_t end = request.length ? request.offset + *request.length : size;
  Snapshot snapshot = {.tensor = std::move(tensor),
                       .range = {static_cast<int64_t>(request.offset), static_cast<int64_t>(end)}};
  return std::make_unique<SnapshotJob>(std::move(caller), std::move(snapshot), request.version,
                                       std::move(done));
}

Result<std::unique_ptr<Job>> MakeReadJob(const Context& context, Caller caller, Snapshot snapshot,
                                         ByteRange range, Callback<PinnedBytes> done) {
  if (range.begin < snapshot.range.begin || range.begin > range.end ||
      range.end > snapshot.range.end) {
    return Internal("a chunk lies outside its snapshot");
  }
  KS_ASSIGN_OR_RETURN(Reservation host, context.memory.ReserveHost(
                                            BlockBytes(range.end - range.begin), caller.client));
  return std::make_unique<ReadJob>(context.memory, std::move(caller), std::move(snapshot), range,
                                   std::move(host), std::move(done));
}

}  // namespace kernelserve::engine
