// Starting other programs.
#pragma once

#include <spawn.h>
#include <unistd.h>

#include <filesystem>
#include <initializer_list>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "kernelserve/status.h"

namespace kernelserve {

// The programs of one build, or of one installed tree, lie in one folder.
inline std::string ProgramBesideThis(const std::string& name) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename(name);
}

// As exec takes them, with a null pointer at the end.
inline std::vector<char*> ExecPointers(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Each pair is one of this process's descriptors, and the number that it has in the new one.
inline Result<pid_t> Spawn(const char* program, char* const* argv, char* const* environment,
                           std::initializer_list<std::pair<int, int>> descriptors) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const auto& [from, to] : descriptors) posix_spawn_file_actions_adddup2(&actions, from, to);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, program, &actions, nullptr, argv, environment);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return pid;
  return FailedPrecondition("cannot run ", program, ": ", std::generic_category().message(error));
}

}  // namespace kernelserve
