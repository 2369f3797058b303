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
#include <system_error>
#include <thread>

namespace kernelserve::bench {
namespace {

std::string ReadWhole(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path).rdbuf();
  return std::move(content).str();
}

// The number after `key` and a colon; 0 when there is none.
int64_t StatusField(pid_t pid, const std::string& key) {
  const std::string status = ReadWhole(StrCat("/proc/", pid, "/status"));
  const size_t found = status.find("\n" + key + ":");
  if (found == std::string::npos) return 0;
  return std::strtoll(status.c_str() + found + key.size() + 2, nullptr, 10);
}

std::vector<char*> Pointers(Arguments& strings) {
  std::vector<char*> pointers;
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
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

int64_t MemoryOf(pid_t pid, const std::string& field) { return StatusField(pid, field) << 10; }

Child::Child(const std::string& program, Arguments arguments, Arguments environment)
    : program_(program), folder_(std::filesystem::temp_directory_path() / "kernelserve-XXXXXX") {
  if (mkdtemp(folder_.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot make " + folder_);
  }
  for (std::string& argument : arguments) {
    if (argument.starts_with("{}")) argument.replace(0, 2, folder_);
  }
  arguments.insert(arguments.begin(),
                   std::filesystem::read_symlink("/proc/self/exe").replace_filename(program));
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (std::string_view(*variable).starts_with("KERNELSERVE_")) continue;
    environment.emplace_back(*variable);
  }
  const std::vector<char*> argv = Pointers(arguments);
  const std::vector<char*> envp = Pointers(environment);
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

std::string Child::Read(const std::string& file) const { return ReadWhole(Path(file)); }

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
  KS_RETURN_IF_ERROR(server->child_.AwaitLine("ready").status());
  server->address_ = server->ReadyField("listen");
  return server;
}

// The file is one flat object, and its addresses and numbers have no escapes.
std::string Server::ReadyField(const std::string& name) const {
  const std::string ready = child_.Read("ready");
  const std::string key = StrCat('"', name, "\":");
  const size_t found = ready.find(key);
  if (found == std::string::npos) return {};
  const size_t begin = ready.find_first_not_of(" \"", found + key.size());
  return ready.substr(begin, ready.find_first_of("\",}", begin) - begin);
}

pid_t Server::worker() const {
  return static_cast<pid_t>(std::strtol(ReadyField("pid").c_str(), nullptr, 10));
}

Status Server::Kill() {
  const pid_t serving = worker();
  child_.Signal(SIGKILL);
  // The worker dies with its supervisor. Its files are closed once no thread but the first is left.
  const auto gone = [&] {
    return child_.HasEnded() && StatusField(serving, "Threads") <= 1 &&
           StatusField(serving, "FDSize") == 0;
  };
  return Eventually(gone) ? Status() : Internal("a killed server is still running");
}

Status Server::Drain() {
  child_.Signal(SIGTERM);
  return child_.Wait();
}

}  // namespace kernelserve::bench
