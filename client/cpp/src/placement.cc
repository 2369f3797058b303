#include "client/cpp/src/placement.h"

#include <algorithm>

#include "client/cpp/src/program_state.h"

namespace kernelserve::client::internal {
namespace {

// `work` is a Step or a ProgramCall.
void PlaceNearItsTensors(const auto& work, Placement& placement) {
  placement.at_home = placement.at_home || work.keep;
  for (const auto& [name, input] : work.inputs) {
    if (const auto* tensor = std::get_if<ResidentTensor>(&input)) {
      placement.Bind(tensor->replica());
    } else if (const auto* shared = std::get_if<RegionTensor>(&input)) {
      placement.Bind(shared->region.replica());
    }
  }
  for (const auto& [name, range] : work.into) placement.Bind(range.region.replica());
}

}  // namespace

Placement Placement::Of(std::span<const Step> steps) {
  Placement placement = {.steps = steps};
  for (const Step& step : steps) PlaceNearItsTensors(step, placement);
  return placement;
}

Placement Placement::Of(const ProgramCall& call) {
  Placement placement = ProgramState::Of(call.program).placement();
  placement.changes_a_tensor |=
      std::ranges::any_of(call.program.info().inputs, &ProgramInfo::Input::in_place);
  PlaceNearItsTensors(call, placement);
  return placement;
}

void Placement::Require(std::string_view address) {
  if (replica.empty()) replica = address;
  if (!address.empty() && address != replica) other = address;
}

void Placement::Bind(std::string_view address) {
  bound = true;
  Require(address);
}

Status Placement::CheckAgreement() const {
  if (other.empty()) return {};
  return FailedPrecondition("the call needs both the replica at ", Quote(replica),
                            " and the one at ", Quote(other),
                            "; its resident tensors and regions must be where it runs");
}

bool Placement::MayChangeATensor(Connection& connection, const CallContext& context) const {
  for (const Step& step : steps) {
    for (const auto& [name, input] : step.inputs) {
      if (!std::holds_alternative<ResidentTensor>(input)) continue;
      const Result<bool> changes = connection.ChangesInPlace(step.op, name, context);
      if (!changes.ok() || *changes) return true;
    }
  }
  return changes_a_tensor;
}

}  // namespace kernelserve::client::internal
