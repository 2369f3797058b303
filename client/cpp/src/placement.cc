#include "client/cpp/src/placement.h"

namespace kernelserve::client::internal {

Placement Placement::Of(std::span<const Step> steps) {
  Placement placement = {.steps = steps};
  for (const Step& step : steps) {
    placement.at_home = placement.at_home || step.keep;
    for (const auto& [name, input] : step.inputs) {
      if (const auto* tensor = std::get_if<ResidentTensor>(&input)) {
        placement.Bind(tensor->replica());
      } else if (const auto* shared = std::get_if<RegionTensor>(&input)) {
        placement.Bind(shared->region.replica());
      }
    }
    for (const auto& [name, range] : step.into) placement.Bind(range.region.replica());
  }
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
  return false;
}

}  // namespace kernelserve::client::internal
