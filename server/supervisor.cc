#include "server/supervisor.h"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <map>
#include <sstream>
#include <utility>

#include "server/child.h"
#include "server/engine/common/limits.h"
#include "server/signals.h"
#include "server/worker.h"

namespace kernelserve {
namespace {

using engine::Clock;

// A worker that has served for this long was not part of a crash loop.
constexpr auto kSettledTime = std::chrono::seconds(60);
// Each failure in a row adds a step, which gives a driver time to take its memory back.
constexpr auto kPauseStep = std::chrono::milliseconds(250);
constexpr int kMostPauseSteps = 4;
// A worker bounds its own exit. This is for one that cannot even do that.
constexpr double kKillMarginSeconds = 2;
constexpr Clock::time_point kNever = Clock::time_point::max();

// One device, through the lives of its workers.
struct Replica {
  Assignment assignment;
  std::optional<Child> child = std::nullopt;
  Clock::time_point start_at = Clock::now();
  Clock::time_point serving_since = kNever;
  Clock::time_point hung_at = kNever;  // Set while the worker is stopped, as by SIGSTOP.
  bool has_served = false;
  int failures = 0;  // In a row.
};

// The file that says where the server listens: a line of JSON for each device.
class ReadyFile {
 public:
  explicit ReadyFile(const ServeOptions& options) : options_(options) {}
  ReadyFile(const ReadyFile&) = delete;
  ReadyFile& operator=(const ReadyFile&) = delete;
  ~ReadyFile() { Withdraw(); }

  // Notes that a worker serves, and writes the file if one has for every device.
  Status Update(const Assignment& worker, int pid) {
    const ServeOptions own = worker.Narrow(options_);
    const std::array<Field, 6> fields = {{{"listen", own.network.listen},
                                          {"metrics", own.metrics_listen},
                                          {"socket", own.network.socket},
                                          {"pid", int64_t{pid}},
                                          {"device", own.device},
                                          {"restarts", int64_t{worker.restarts}}}};
    lines_[worker.index] = JsonLine(fields);
    const std::string& path = options_.ready_file;
    if (path.empty() || withdrawn_ || std::ssize(lines_) < worker.count) return {};

    // Renamed into place, so that a reader never sees half of it.
    const std::string partial = path + ".partial";
    std::ofstream file(partial);
    for (const auto& [index, line] : lines_) file << line;
    file.close();
    if (file && std::rename(partial.c_str(), path.c_str()) == 0) {
      exists_ = true;
      return {};
    }
    std::ignore = std::remove(partial.c_str());
    return FailedPrecondition("cannot write the ready file ", Quote(path));
  }

  // Removes it, for good.
  void Withdraw() {
    withdrawn_ = true;
    if (std::exchange(exists_, false)) std::ignore = std::remove(options_.ready_file.c_str());
  }

  bool exists() const { return exists_; }

 private:
  const ServeOptions& options_;
  std::map<int, std::string> lines_;
  bool exists_ = false;
  bool withdrawn_ = false;
};

class Supervisor {
 public:
  Supervisor(const ServeOptions& options, char** argv)
      : options_(options), argv_(argv), ready_file_(options) {}

  Result<int> Run() {
    KS_RETURN_IF_ERROR(Assign(options_.device));
    const auto is_active = [](const Replica& replica) {
      return replica.child || replica.start_at != kNever;
    };
    while (std::ranges::any_of(replicas_, is_active)) {
      Sleep();
      // Before reaping: Ctrl-C reaches the workers too, and those are not to be started again.
      if (signals::StopRequested()) Stop(EXIT_SUCCESS);
      for (Replica& replica : replicas_) Listen(replica);
      Reap();
      if (Clock::now() >= kill_at_) return Kill();
      if (gpus_ && !replicas_[0].child && !stopping()) {
        KS_RETURN_IF_ERROR(Assign(*std::exchange(gpus_, std::nullopt)));
      }
      for (Replica& replica : replicas_) {
        if (Clock::now() >= replica.hung_at) KillStopped(replica);
        if (Clock::now() >= replica.start_at) Start(replica);
      }
    }
    return exit_status_;
  }

 private:
  bool stopping() const { return kill_at_ != kNever; }

  Status Assign(const std::string& list) {
    KS_ASSIGN_OR_RETURN(const std::vector<Assignment> assignments, AssignDevices(list, options_));
    replicas_.clear();
    for (const Assignment& assignment : assignments) replicas_.push_back({assignment});
    return {};
  }

  // Until a signal comes, a child writes, or something is due.
  void Sleep() const {
    std::vector<pollfd> watched = {{.fd = signals::WakeDescriptor(), .events = POLLIN}};
    Clock::time_point due = std::min(kill_at_, Clock::now() + std::chrono::hours(1));
    for (const Replica& replica : replicas_) {
      due = std::min({due, replica.start_at, replica.hung_at});
      if (!replica.child) continue;
      for (const int fd : replica.child->descriptors())
        watched.push_back({.fd = fd, .events = POLLIN});
    }
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now());
    poll(watched.data(), watched.size(), static_cast<int>(std::max<int64_t>(wait.count(), 0)));
    if (watched[0].revents != 0) signals::Wait();
  }

  void Start(Replica& replica) {
    replica.start_at = kNever;
    Result<Child> child = Child::Start(argv_, replica.assignment);
    if (child.ok()) {
      replica.child = *std::move(child);
      return;
    }
    Log(LogLevel::kError, "failed", child.status().WithContext("cannot start a worker").ToString());
    Ended(replica, W_EXITCODE(EXIT_FAILURE, 0));
  }

  void Listen(Replica& replica) {
    const std::optional<std::string> report = replica.child ? replica.child->Read() : std::nullopt;
    if (!report) return;
    if (replica.assignment.device == kAllDevices) {
      gpus_ = report;
      return;
    }
    // Where port 0 was asked for, later workers take the ports that the first one found.
    std::string device;
    std::istringstream(*report) >> replica.assignment.ports.rpc >>
        replica.assignment.ports.metrics >> device >> std::quoted(replica.assignment.left_out);
    // And its device: after a fault that takes the card away, "auto" would find the CPU.
    if (replica.assignment.device == "auto") replica.assignment.device = device;
    replica.serving_since = Clock::now();
    replica.has_served = true;
    const Status written = ready_file_.Update(replica.assignment, replica.child->pid());
    if (written.ok()) return;
    Log(LogLevel::kError, "failed", written.ToString());
    if (!ready_file_.exists()) Stop(EXIT_FAILURE);
  }

  // Any child, not just a worker: as process 1 of a container, this one inherits every orphan.
  void Reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      for (Replica& replica : replicas_) {
        if (!replica.child || replica.child->pid() != pid) continue;
        replica.hung_at = WIFSTOPPED(status) && options_.limits.watchdog_seconds > 0
                              ? Clock::now() + engine::FromSeconds(options_.limits.watchdog_seconds)
                              : kNever;
        if (WIFSTOPPED(status) || WIFCONTINUED(status)) continue;
        Listen(replica);
        replica.child.reset();
        Ended(replica, status);
      }
    }
  }

  // A stopped worker's watchdog is stopped with it, so the supervisor stands in.
  void KillStopped(Replica& replica) const {
    replica.hung_at = kNever;
    Log(LogLevel::kError, "fault",
        StrCat("the worker for ", replica.assignment.device, " has been stopped for ",
               options_.limits.watchdog_seconds, " seconds; killing it"));
    kill(replica.child->pid(), SIGKILL);
  }

  void Ended(Replica& replica, int status) {
    // One that is signalled while it loads has no handler yet.
    const bool signalled =
        WIFSIGNALED(status) && (WTERMSIG(status) == SIGTERM || WTERMSIG(status) == SIGINT);
    const bool clean = status == 0 || signalled;
    if (clean && (stopping() || gpus_)) return;
    const std::string news =
        StrCat("the worker for ", replica.assignment.device, " ", DescribeEnd(status));
    if (replica.has_served && !stopping()) return Restart(replica, news);
    // One that exits with an error has logged the reason itself.
    const bool explained = WIFEXITED(status) && status != 0;
    if (!explained) Log(LogLevel::kError, "failed", news);
    Stop(explained ? WEXITSTATUS(status) : EXIT_FAILURE);
  }

  void Restart(Replica& replica, const std::string& news) {
    const Clock::time_point now = Clock::now();
    if (std::exchange(replica.serving_since, kNever) <= now - kSettledTime) replica.failures = 0;
    if (replica.failures >= options_.max_restarts) {
      Log(LogLevel::kError, "crash_loop",
          StrCat(news, "; giving up on this device after ", replica.failures,
                 " restarts in a row"));
      exit_status_ = EXIT_FAILURE;
      return;
    }
    replica.start_at = now + std::min(replica.failures++, kMostPauseSteps) * kPauseStep;
    Log(LogLevel::kError, "restart", news + "; starting another",
        {{"restarts", int64_t{++replica.assignment.restarts}}});
  }

  void Stop(int exit_status) {
    if (exit_status_ == EXIT_SUCCESS) exit_status_ = exit_status;
    if (stopping()) return;
    kill_at_ = Clock::now() + engine::FromSeconds(ExitSeconds(options_) + kKillMarginSeconds);
    ready_file_.Withdraw();
    for (Replica& replica : replicas_) {
      replica.start_at = kNever;
      if (replica.child) kill(replica.child->pid(), SIGTERM);
    }
  }

  // Without waiting, as a process that is stuck in a driver may outlast even this.
  int Kill() const {
    for (const Replica& replica : replicas_) {
      if (!replica.child) continue;
      Log(LogLevel::kError, "failed",
          StrCat("the worker for ", replica.assignment.device, " does not stop; killing it"));
      kill(replica.child->pid(), SIGKILL);
    }
    return EXIT_FAILURE;
  }

  const ServeOptions& options_;
  char** const argv_;
  ReadyFile ready_file_;
  std::vector<Replica> replicas_;
  std::optional<std::string> gpus_;  // What "all" stands for, until that is assigned.
  Clock::time_point kill_at_ = kNever;
  int exit_status_ = EXIT_SUCCESS;
};

}  // namespace

Result<int> Supervise(const ServeOptions& options, char** argv) {
  return Supervisor(options, argv).Run();
}

}  // namespace kernelserve
