// What the two services' methods on regions have in common.
#pragma once

#include <string>
#include <vector>

#include "server/rpc/methods.h"

namespace kernelserve::rpc {

// Those of the call's session. A caller who may not share sees none.
Result<std::vector<engine::RegionInfo>> ListRegions(Call& call);

// A unary method that the engine answers later. `kStart` hands it a request and a callback, and
// `kRespond` gives the response for its `Outcome`.
template <typename Request, typename Outcome, auto kStart, auto kRespond>
class Deferred final : public Handler {
 public:
  using Handler::Handler;

  Status OnMessage(const grpc::ByteBuffer& message) override {
    Request request;
    KS_RETURN_IF_ERROR(wire::Decode(message, request).status());
    KS_ASSIGN_OR_RETURN(engine::Caller caller, call().MakeCaller());
    const auto answer = [this](const Result<Outcome>& outcome) {
      if (outcome.ok()) call().Reply({wire::Encode(kRespond(*outcome))});
      return outcome.status();
    };
    return kStart(call(), std::move(caller), request, call().template Bind<Outcome>(answer));
  }
};

template <typename Request, auto kRead>
Status StartRegistering(Call& call, engine::Caller caller, const Request& request,
                        engine::Callback<engine::RegionInfo> done) {
  KS_RETURN_IF_ERROR(caller.CheckMayShare());
  KS_ASSIGN_OR_RETURN(engine::RegionRequest region, kRead(call, request));
  return call.service().engine.RegisterRegion(std::move(caller), std::move(region),
                                              std::move(done));
}

template <typename Request, auto kRead>
Status StartUnregistering(Call& call, engine::Caller caller, const Request& request,
                          engine::Callback<int64_t> done) {
  KS_ASSIGN_OR_RETURN(const std::vector<std::string> names, kRead(call, request));
  return call.service().engine.UnregisterRegions(std::move(caller), names, std::move(done));
}

template <typename Response>
Response EmptyResponse(int64_t /*regions*/) {
  return {};
}

// `kRead` gives a request's engine::RegionRequest, and `kRespond` a RegionInfo's response.
template <typename Request, auto kRead, auto kRespond>
using RegisterHandler =
    Deferred<Request, engine::RegionInfo, StartRegistering<Request, kRead>, kRespond>;

// `kRead` gives the names that a request stands for.
template <typename Request, typename Response, auto kRead>
using UnregisterHandler =
    Deferred<Request, int64_t, StartUnregistering<Request, kRead>, EmptyResponse<Response>>;

}  // namespace kernelserve::rpc
