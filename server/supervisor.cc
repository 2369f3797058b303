#include "server/supervisor.h"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "server/child.h"
#include "server/engine/limits.h"
#include "server/ready_file.h"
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
struct Slot {
  Assignment assignment;
  std::unique_ptr<Child> child = nullptr;
  Clock::time_point start_at = Clock::now();
  Clock::time_point serving_since = kNever;
  Clock::time_point hung_at = kNever;  // Set while the worker is stopped, as by SIGSTOP.
  bool has_served = false;
  int failures = 0;  // In a row.
};

class Supervisor {
 public:
  Supervisor(const ServeOptions& options, char** argv)
      : options_(options), argv_(argv), ready_file_(options) {}

  Result<int> Run() {
    KS_RETURN_IF_ERROR(Assign(options_.device));
    const auto is_active = [](const Slot& slot) { return slot.child || slot.start_at != kNever; };
    while (std::ranges::any_of(slots_, is_active)) {
      Sleep();
      // Before reaping: Ctrl-C reaches the workers too, and those are not to be started again.
      if (signals::StopRequested()) Stop(EXIT_SUCCESS);
      for (Slot& slot : slots_) Listen(slot);
      Reap();
      if (Clock::now() >= kill_at_) return Kill();
      if (gpus_ && !slots_[0].child && !stopping()) {
        KS_RETURN_IF_ERROR(Assign(*std::exchange(gpus_, std::nullopt)));
      }
      for (Slot& slot : slots_) {
        if (Clock::now() >= slot.hung_at) KillStopped(slot);
        if (Clock::now() >= slot.start_at) Start(slot);
      }
    }
    return exit_status_;
  }

 private:
  bool stopping() const { return kill_at_ != kNever; }

  Status Assign(const std::string& list) {
    KS_ASSIGN_OR_RETURN(const std::vector<Assignment> assignments, AssignDevices(list, options_));
    slots_.clear();
    for (const Assignment& assignment : assignments) slots_.push_back({assignment});
    return {};
  }

  // Until a signal comes, a child writes, or something is due.
  void Sleep() const {
    std::vector<pollfd> watched = {{.fd = signals::WakeDescriptor(), .events = POLLIN}};
    Clock::time_point due = std::min(kill_at_, Clock::now() + std::chrono::hours(1));
    for (const Slot& slot : slots_) {
      due = std::min({due, slot.start_at, slot.hung_at});
      if (!slot.child) continue;
      for (const int fd : slot.child->descriptors())
        watched.push_back({.fd = fd, .events = POLLIN});
    }
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now());
    poll(watched.data(), watched.size(), static_cast<int>(std::max<int64_t>(wait.count(), 0)));
    if (watched[0].revents != 0) signals::Wait();
  }

  void Start(Slot& slot) {
    slot.start_at = kNever;
    Result<std::unique_ptr<Child>> child = Child::Start(argv_, slot.assignment);
    if (child.ok()) {
      slot.child = *std::move(child);
      return;
    }
    Log(LogLevel::kError, "failed", child.status().ToString());
    Ended(slot, W_EXITCODE(EXIT_FAILURE, 0));
  }

  void Listen(Slot& slot) {
    const std::optional<std::string> report = slot.child ? slot.child->Read() : std::nullopt;
    if (!report) return;
    if (slot.assignment.device == kAllDevices) {
      gpus_ = report;
      return;
    }
    // Where port 0 was asked for, later workers take the ports that the first one found.
    std::string device;
    std::istringstream(*report) >> slot.assignment.ports.rpc >> slot.assignment.ports.metrics >>
        device;
    // And its device: after a fault that takes the card away, "auto" would find the CPU.
    if (slot.assignment.device == "auto") slot.assignment.device = device;
    slot.serving_since = Clock::now();
    slot.has_served = true;
    const Status written = ready_file_.Update(slot.assignment, slot.child->pid());
    if (written.ok()) return;
    Log(LogLevel::kError, "failed", written.ToString());
    if (!ready_file_.exists()) Stop(EXIT_FAILURE);
  }

  // Any child, not just a worker: as process 1 of a container, this one inherits every orphan.
  void Reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      for (Slot& slot : slots_) {
        if (!slot.child || slot.child->pid() != pid) continue;
        slot.hung_at = WIFSTOPPED(status) && options_.watchdog_seconds > 0
                           ? Clock::now() + engine::FromSeconds(options_.watchdog_seconds)
                           : kNever;
        if (WIFSTOPPED(status) || WIFCONTINUED(status)) continue;
        Listen(slot);
        slot.child.reset();
        Ended(slot, status);
      }
    }
  }

  // A stopped worker's watchdog is stopped with it, so the supervisor stands in.
  void KillStopped(Slot& slot) const {
    slot.hung_at = kNever;
    Log(LogLevel::kError, "fault",
        StrCat("the worker for ", slot.assignment.device, " has been stopped for ",
               options_.watchdog_seconds, " seconds; killing it"));
    kill(slot.child->pid(), SIGKILL);
  }

  void Ended(Slot& slot, int status) {
    // One that is signalled while it loads has no handler yet.
    const bool signalled =
        WIFSIGNALED(status) && (WTERMSIG(status) == SIGTERM || WTERMSIG(status) == SIGINT);
    const bool clean = status == 0 || signalled;
    if (clean && (stopping() || gpus_)) return;
    const std::string news =
        StrCat("the worker for ", slot.assignment.device, " ", DescribeEnd(status));
    if (slot.has_served && !stopping()) return Restart(slot, news);
    // One that exits with an error has logged the reason itself.
    const bool explained = WIFEXITED(status) && status != 0;
    if (!explained) Log(LogLevel::kError, "failed", news);
    Stop(explained ? WEXITSTATUS(status) : EXIT_FAILURE);
  }

  void Restart(Slot& slot, const std::string& news) {
    const Clock::time_point now = Clock::now();
    if (std::exchange(slot.serving_since, kNever) <= now - kSettledTime) slot.failures = 0;
    if (slot.failures >= options_.max_restarts) {
      Log(LogLevel::kError, "crash_loop",
          StrCat(news, "; giving up on this device after ", slot.failures, " restarts in a row"));
      exit_status_ = EXIT_FAILURE;
      return;
    }
    slot.start_at = now + std::min(slot.failures++, kMostPauseSteps) * kPauseStep;
    Log(LogLevel::kError, "restart", news + "; starting another",
        {{"restarts", int64_t{++slot.assignment.restarts}}});
  }

  void Stop(int exit_status) {
    if (exit_status_ == EXIT_SUCCESS) exit_status_ = exit_status;
    if (stopping()) return;
    kill_at_ = Clock::now() + engine::FromSeconds(ExitSeconds(options_) + kKillMarginSeconds);
    ready_file_.Withdraw();
    for (Slot& slot : slots_) {
      slot.start_at = kNever;
      if (slot.child) kill(slot.child->pid(), SIGTERM);
    }
  }

  // Without waiting, as a process that is stuck in a driver may outlast even this.
  int Kill() const {
    for (const Slot& slot : slots_) {
      if (!slot.child) continue;
      Log(LogLevel::kError, "failed",
          StrCat("the worker for ", slot.assignment.device, " does not stop; killing it"));
      kill(slot.child->pid(), SIGKILL);
    }
    return EXIT_FAILURE;
  }

  const ServeOptions& options_;
  char** const argv_;
  ReadyFile ready_file_;
  std::vector<Slot> slots_;
  std::optional<std::string> gpus_;  // What "all" stands for, until that is assigned.
  Clock::time_point kill_at_ = kNever;
  int exit_status_ = EXIT_SUCCESS;
};

}  // namespace

Result<int> Supervise(const ServeOptions& options, char** argv) {
  return Supervisor(options, argv).Run();
}

}  // namespace kernelserve
