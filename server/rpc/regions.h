// What the two services' methods on regions have in common.
#pragma once

#include <string>
#include <vector>

#include "server/rpc/methods.h"

namespace kernelserve::rpc {

// Those of the call's session. A caller who may not share sees none.
Result<std::vector<engine::RegionInfo>> ListRegions(Call& call);

// `kRead` gives a request's engine::RegionRequest, and `kRespond` a RegionInfo's response.
template <typename Request, auto kRead, auto kRespond>
class RegisterHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    Request request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    KS_RETURN_IF_ERROR(caller.CheckMayShare());
    KS_ASSIGN_OR_RETURN(engine::RegionRequest region, kRead(call(), request));
    const auto answer = [this](const Result<engine::RegionInfo>& info) {
      if (info.ok()) call().Reply({wire::Encode(kRespond(*info))});
      return info.status();
    };
    return engine().RegisterRegion(std::move(caller), std::move(region),
                                   call().template Bind<engine::RegionInfo>(answer));
  }
};

// `kRead` gives the names that a request stands for.
template <typename Request, typename Response, auto kRead>
class UnregisterHandler final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    Request request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    KS_ASSIGN_OR_RETURN(const std::vector<std::string> names, kRead(call(), request));
    const auto answer = [this](const Result<int64_t>& count) {
      if (count.ok()) call().Reply({wire::Encode(Response())});
      return count.status();
    };
    return engine().UnregisterRegions(std::move(caller), names,
                                      call().template Bind<int64_t>(answer));
  }
};

}  // namespace kernelserve::rpc
