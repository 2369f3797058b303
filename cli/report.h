// What the subcommands print: text for people, and one JSON document for programs.
#pragma once

#include <span>
#include <string>

#include "kernelserve/client/info.h"
#include "kernelserve/client/run.h"

namespace kernelserve::cli {

// `file` is where the outputs were saved, or empty.
std::string RunText(const client::RunResult& result, const std::string& file);
std::string RunJson(const client::RunResult& result, const std::string& file);

std::string OpsText(std::span<const client::OpSchema> ops);
std::string OpText(const client::OpSchema& op);
std::string OpsJson(std::span<const client::OpSchema> ops);

std::string ProgramsText(std::span<const client::ProgramInfo> programs);
// `key` names the list.
std::string ProgramsJson(const std::string& key, std::span<const client::ProgramInfo> programs);

std::string PreloadedText(std::span<const client::TensorInfo> tensors);
std::string PreloadedJson(std::span<const client::TensorInfo> tensors);

std::string FailureJson(const Status& error);

std::string StatusText(const std::string& server, const client::ServerInfo& info);
std::string StatusJson(const std::string& server, const client::ServerInfo& info);

}  // namespace kernelserve::cli
