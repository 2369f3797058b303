// What the subcommands that talk to a server have in common.
#pragma once

#include <string>
#include <vector>

#include "cli/commands.h"
#include "kernelserve/client.h"

namespace kernelserve::cli {

enum class Session : uint8_t { kOwn, kNone };

Result<client::Client> Connect(const Flags& flags, Session session);

// Prints those that are not in `noted` yet, and adds them.
void PrintNotes(const Notes& notes, Notes& noted);

Result<Inputs> LoadAndNote(const client::Client& client, const client::OpSchema& op,
                           const Flags& flags, Notes& noted);

Result<std::vector<std::string>> WantedOutputs(const client::OpSchema& op, const Flags& flags);

// Adds `tensors` to the step's inputs. Those that the operator changes in place come back among the
// outputs, under their own names.
Result<client::RunResult> RunOnce(const client::Client& client, const client::OpSchema& op,
                                  client::Step step, const NamedTensors& tensors,
                                  const client::CallOptions& options = {});

}  // namespace kernelserve::cli
