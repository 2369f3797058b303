#include "server/engine/store/region_jobs.h"

#include <algorithm>
#include <utility>

namespace kernelserve::engine {
namespace {

constexpr size_t kMaxNameBytes = 256;
// For the watchdog, which a false size must not be able to put off for long.
constexpr double kPinnedBytesPerSecond = 20e9;

class RegisterJob final : public Job {
 public:
  RegisterJob(const Context& context, Caller caller, RegionRequest request,
              Callback<RegionInfo> done)
      : Job(JobKind::kCopy, std::move(caller)),
        context_(context),
        request_(std::move(request)),
        done_(std::move(done)) {}

  double estimated_seconds() const override {
    return static_cast<double>(std::min<uint64_t>(request_.bytes, context_.limits.shared_bytes)) /
           kPinnedBytesPerSecond;
  }

  Status Execute(StreamWorker& /*worker*/) override {
    return Register().WithContext(StrCat("region ", Quote(request_.name)));
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), std::move(info_)); }

 private:
  Status Register() {
    KS_ASSIGN_OR_RETURN(const std::shared_ptr<Region> region,
                        context_.regions.Open(context_.store.NewId(), request_));
    KS_RETURN_IF_ERROR(caller().StillWaiting());
    info_ = region->info();
    return context_.store.AddRegion(*caller().session, region);
  }

  const Context& context_;
  const RegionRequest request_;
  Callback<RegionInfo> done_;
  RegionInfo info_;
};

// Takes its turn after the regions' earlier users, so that its reply means that the server has let
// go of the memory, and the client may free it.
class UnregisterJob final : public Job {
 public:
  using Regions = std::vector<std::shared_ptr<Region>>;

  UnregisterJob(const Context& context, Caller caller, Regions regions, Status lookup,
                Callback<int64_t> done)
      : Job(JobKind::kCopy, std::move(caller), {Changes(regions)}),
        context_(context),
        regions_(std::move(regions)),
        lookup_(std::move(lookup)),
        done_(std::move(done)) {}

  Status Execute(StreamWorker& /*worker*/) override {
    for (const auto& region : regions_) context_.store.RemoveRegion(*caller().session, *region);
    regions_.clear();
    context_.regions.CloseRetired();
    return lookup_;
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), std::ssize(accesses().own)); }

 private:
  static std::vector<Access> Changes(const Regions& regions) {
    std::vector<Access> accesses;
    for (const auto& region : regions) accesses.push_back({region->id(), true});
    return accesses;
  }

  const Context& context_;
  Regions regions_;
  const Status lookup_;
  Callback<int64_t> done_;
};

}  // namespace

Result<std::unique_ptr<Job>> MakeRegisterJob(const Context& context, Caller caller,
                                             RegionRequest request, Callback<RegionInfo> done) {
  KS_RETURN_IF_ERROR(caller.CheckMayShare());
  if (!std::holds_alternative<FileDescriptor>(request.memory) && caller.sharing != Sharing::kAny) {
    return PermissionDenied(
        "a key or an IPC handle is refused on a socket that other users can reach, since it could "
        "name another user's memory; hand over a memfd instead");
  }
  if (request.name.empty() || request.name.size() > kMaxNameBytes) {
    return InvalidArgument("a region's name has ", request.name.size(), " bytes; expected 1 to ",
                           kMaxNameBytes);
  }
  return std::make_unique<RegisterJob>(context, std::move(caller), std::move(request),
                                       std::move(done));
}

Result<std::unique_ptr<Job>> MakeUnregisterJob(const Context& context, Caller caller,
                                               std::span<const std::string> names,
                                               Callback<int64_t> done) {
  if (!names.empty()) KS_RETURN_IF_ERROR(caller.CheckMayShare());
  UnregisterJob::Regions regions;
  Status lookup;
  for (const std::string& name : names) {
    const Result<std::shared_ptr<Region>> region = context.store.FindRegion(*caller.session, name);
    if (region.ok()) regions.push_back(*region);
    if (lookup.ok()) lookup = region.status();
  }
  return std::make_unique<UnregisterJob>(context, std::move(caller), std::move(regions),
                                         std::move(lookup), std::move(done));
}

}  // namespace kernelserve::engine
