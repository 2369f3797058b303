#include "bench/transport/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "kernels/core/process.h"

namespace kernelserve::bench {
namespace {

// Whether each thread that is left is in this state, which is a letter as `ps` shows it.
bool AllThreadsAre(char state, pid_t pid) {
  std::error_code gone;
  for (std::filesystem::directory_iterator thread(StrCat("/proc/", pid, "/task"), gone);
       thread != std::filesystem::directory_iterator(); thread.increment(gone)) {
    const std::string stat = ReadFile(thread->path() / "stat");
    if (!stat.empty() && stat[stat.rfind(')') + 2] != state) return false;
  }
  return true;
}

}  // namespace

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

std::string ReadFile(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path).rdbuf();
  return std::move(content).str();
}

int64_t MemoryOf(pid_t pid, const std::string& field) {
  const std::string status = ReadFile(StrCat("/proc/", pid, "/status"));
  const size_t found = status.find("\n" + field + ":");
  return found == std::string::npos ? 0 : std::stoll(status.substr(found + field.size() + 2)) << 10;
}

Child::Child(const std::string& program, Arguments arguments)
    : program_(program), folder_(std::filesystem::temp_directory_path() / "kernelserve-XXXXXX") {
  if (mkdtemp(folder_.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot make " + folder_);
  }
  for (std::string& argument : arguments) {
    if (argument.starts_with("{}")) argument.replace(0, 2, folder_);
  }
  arguments.insert(arguments.begin(), ProgramBesideThis(program));
  Arguments environment;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (std::string_view(*variable).starts_with("KERNELSERVE_")) continue;
    environment.emplace_back(*variable);
  }
  const std::vector<char*> argv = ExecPointers(arguments);
  const std::vector<char*> envp = ExecPointers(environment);
  const std::string out = Path("out");
  const std::string err = Path("err");
  pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "cannot fork");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(open(out.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), STDOUT_FILENO);
  dup2(open(err.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), STDERR_FILENO);
  execve(argv[0], argv.data(), envp.data());
  _exit(127);
}

Child::~Child() {
  if (!HasEnded()) {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void Child::Signal(int signal) {
  if (!HasEnded()) kill(pid_, signal);
}

bool Child::HasEnded() {
  int status = 0;
  if (!status_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  return status_.has_value();
}

Status Child::Wait() {
  if (!Eventually([this] { return HasEnded(); })) return Failure("did not end");
  return status_ == 0 ? Status() : Failure("failed");
}

Result<std::string> Child::AwaitLine(const std::string& file) {
  Eventually([&] { return HasEnded() || Read(file).find('\n') != std::string::npos; });
  const std::string content = Read(file);
  const size_t end = content.find('\n');
  if (end == std::string::npos) return Failure("did not get ready");
  return content.substr(0, end);
}

std::string Child::Read(const std::string& file) const { return ReadFile(Path(file)); }

Status Child::Failure(std::string_view what) const {
  constexpr size_t kShown = 2000;
  const std::string err = Read("err");
  return Internal(program_, " ", what, status_ ? StrCat(", with status ", *status_) : "", ": ",
                  err.substr(err.size() - std::min(err.size(), kShown)));
}

Result<std::unique_ptr<Server>> Server::Start(const std::string& device, Arguments flags) {
  if (std::ranges::count(flags, "--listen") == 0) {
    flags.insert(flags.end(), {"--listen", "127.0.0.1:0"});
  }
  flags.insert(flags.begin(), {"serve", "--device", device, "--metrics-listen", "off", "--socket",
                               "{}/socket", "--ready-file", "{}/ready"});
  auto server = std::make_unique<Server>(std::move(flags));
  KS_ASSIGN_OR_RETURN(const std::string ready, server->child_.AwaitLine("ready"));
  server->address_ = nlohmann::json::parse(ready).at("listen");
  return server;
}

pid_t Server::worker() const { return nlohmann::json::parse(child_.Read("ready")).at("pid"); }

void Server::Freeze() const {
  kill(worker(), SIGSTOP);
  Eventually([this] { return AllThreadsAre('T', worker()); });
}

void Server::Resume() const { kill(worker(), SIGCONT); }

Status Server::Kill() {
  if (child_.HasEnded()) return {};
  const pid_t serving = worker();
  child_.Signal(SIGKILL);
  // The worker dies with its supervisor. Its files are closed once no thread of it runs.
  const auto gone = [&] { return child_.HasEnded() && AllThreadsAre('Z', serving); };
  return Eventually(gone) ? Status() : Internal("a killed server is still running");
}

Status Server::Drain() {
  child_.Signal(SIGTERM);
  return child_.Wait();
}

}  // namespace kernelserve::bench
