// What the subcommands that talk to a server have in common.
#pragma once

#include <optional>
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

// A model or a program of that name, or nothing if it is an operator's.
Result<std::optional<client::Program>> FindProgram(const client::Client& client,
                                                   const Flags& flags);

// The program as if it were an operator, so that its inputs are given in the same ways.
client::OpSchema SchemaOf(const client::ProgramInfo& program);

// As RunOnce. The result's `program` has the program's name as its `op`.
Result<client::RunResult> CallOnce(const client::Client& client, client::ProgramCall call,
                                   const NamedTensors& tensors, const client::CallOptions& options);

}  // namespace kernelserve::cli
