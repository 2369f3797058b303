// What limits a call's choice of server, and its retries.
#pragma once

#include <span>
#include <string_view>

#include "client/cpp/src/connection.h"
#include "kernelserve/client/program.h"

namespace kernelserve::client::internal {

// It refers to the call's arguments.
struct Placement {
  // It makes tensors or regions, or asks about them. One replica gets all such calls while it
  // serves, so that what they make can be used together.
  bool at_home = false;
  bool may_wait = true;  // Before a retry.
  bool bound = false;    // It names tensors or regions, which a lost session takes with it.
  std::string_view replica = {};  // Where it must run, if not empty.
  std::string_view other = {};    // A second such place, which is an error among replicas.
  std::span<const Step> steps = {};
  bool changes_a_tensor = false;  // For a program's call, which has no steps to ask about.

  static Placement Of(std::span<const Step> steps);
  static Placement Of(const ProgramCall& call);
  void Require(std::string_view address);
  void Bind(std::string_view address);
  Status CheckAgreement() const;
  // An operator whose schema cannot be had may change anything.
  bool MayChangeATensor(Connection& connection, const CallContext& context) const;
};

}  // namespace kernelserve::client::internal
