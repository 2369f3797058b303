#include "client/cpp/src/replica_set.h"

#include <algorithm>
#include <random>
#include <tuple>
#include <utility>

#include "client/cpp/src/backoff.h"

namespace kernelserve::client::internal {
namespace {

constexpr int kMaxConnections = 64;

Status CheckOptions(const ClientOptions& options) {
  if (options.connections < 0 || options.connections > kMaxConnections) {
    return InvalidArgument("connections must be from 0 to ", kMaxConnections, ", but is ",
                           options.connections);
  }
  if (options.retries < 0) return InvalidArgument("retries is negative: ", options.retries);
  if (const double period = options.refresh_period.count(); !(period >= 1e-3 && period <= 1e6)) {
    return InvalidArgument("refresh_period must be from 0.001 to 1e6 seconds, but is ", period);
  }
  const std::string session = options.session.value_or("");
  if (session.size() > 256 || !IsPrintableWord(session)) {
    return InvalidArgument(Quote(session), " is not the name of a session");
  }
  return {};
}

// Versions after 00 may add fields at the end.
Status CheckTraceparent(std::string_view text) {
  constexpr std::string_view kForm = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
  const auto fits = [](char c, char form) {
    return form == '-' ? c == '-' : (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f');
  };
  if (text.empty() || (text.size() <= 512 && IsPrintableWord(text) &&
                       std::ranges::equal(text.substr(0, kForm.size()), kForm, fits))) {
    return {};
  }
  return InvalidArgument("the traceparent ", Quote(text), " is not of the form ", kForm,
                         ", in lower-case hexadecimal");
}

// Whether the error proves that the attempt had no effect.
bool DidNotRun(const Status& status) {
  return status.reason() == ErrorReason::kNotRun || status.reason() == ErrorReason::kSessionLost ||
         IsProgramLost(status);
}

}  // namespace

struct ReplicaSet::Replica {
  std::shared_ptr<Connection> connection;
  std::atomic<int> calls = 0;  // Under way.
  // Under the set's mutex. One that its name no longer lists takes only the calls that need it.
  bool listed = true;
  absl::Time last_serving = absl::Now();

  bool usable() const { return listed && connection->serving(); }
};

Result<std::shared_ptr<ReplicaSet>> ReplicaSet::Open(const std::string& addresses,
                                                     const ClientOptions& options) {
  KS_RETURN_IF_ERROR(CheckOptions(options));
  KS_ASSIGN_OR_RETURN(std::vector<Endpoint> endpoints, ParseAddresses(addresses, options));
  KS_ASSIGN_OR_RETURN(Credentials credentials, Credentials::Load(options, endpoints));
  const bool has_names = std::ranges::any_of(endpoints, &Endpoint::every_record);
  auto set = std::make_shared<ReplicaSet>(std::move(endpoints), options, std::move(credentials));
  if (set->replicated_ && !options.session.value_or("").empty()) {
    return InvalidArgument("a session is on one server, so a client of replicas cannot join one");
  }
  KS_RETURN_IF_ERROR(set->Refresh());
  if (has_names) set->refresher_ = std::thread(&ReplicaSet::KeepRefreshing, set.get());
  return set;
}

Status ReplicaSet::Probe(const std::string& addresses, const ClientOptions& options) {
  KS_RETURN_IF_ERROR(CheckOptions(options));
  KS_ASSIGN_OR_RETURN(const std::vector<Endpoint> endpoints, ParseAddresses(addresses, options));
  KS_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Load(options, endpoints));
  Status status;
  for (const Endpoint& endpoint : endpoints) {
    const Result<std::vector<Endpoint>> records = Resolve(endpoint, options);
    status = records.status();
    if (!records.ok()) continue;
    for (const Endpoint& record : *records) {
      Connection connection(record, options, credentials);
      status = connection.CheckHealth({DeadlineAfter(options.connect_timeout)});
      if (status.ok()) return {};
      if (status.code() == StatusCode::kDeadlineExceeded) status = connection.NoAnswer();
    }
  }
  return status;
}

ReplicaSet::ReplicaSet(std::vector<Endpoint> endpoints, ClientOptions options,
                       Credentials credentials)
    : endpoints_(std::move(endpoints)),
      options_(std::move(options)),
      credentials_(std::move(credentials)),
      replicated_(endpoints_.size() > 1 || endpoints_.front().every_record),
      records_(endpoints_.size()),
      turn_(std::random_device()()) {}  // So that clients differ in their homes.

ReplicaSet::~ReplicaSet() {
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  if (refresher_.joinable()) refresher_.join();
  for (const auto& replica : replicas_) replica->connection->Close();
}

std::shared_ptr<Connection> ReplicaSet::Home() { return Pick(/*at_home=*/true, {})->connection; }

std::vector<ReplicaInfo> ReplicaSet::Describe() const {
  std::vector<ReplicaInfo> infos;
  const absl::MutexLock lock(&mutex_);
  for (const auto& replica : replicas_) {
    if (replica->listed) infos.push_back({replica->connection->address(), replica->usable()});
  }
  return infos;
}

Status ReplicaSet::Route(Placement placement, const CallOptions& options, Attempt attempt) {
  KS_RETURN_IF_ERROR(CheckTraceparent(options.traceparent));
  const CallContext context = {DeadlineAfter(options.timeout ? options.timeout : options_.timeout),
                               options.traceparent};
  // A single server judges for itself whose tensors it has.
  if (!replicated_) placement.replica = placement.other = {};
  placement.Require(options.replica);
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Replica> required, Find(placement));

  Replicas tried;
  const auto choose = [&] { return required ? required : Pick(placement.at_home, tried); };
  std::shared_ptr<Replica> replica = choose();
  const bool can_move = replicated_ && !required;
  Backoff backoff(options_, context.deadline);
  bool may_have_run = false;
  bool has_reconnected = false;
  for (int retries = 0;; ++retries) {
    Connection& connection = *replica->connection;
    const uint64_t renewals = connection.renewals();
    ++replica->calls;
    Status status = MarkNotRun(connection.Establish(context.deadline));
    if (status.ok()) status = attempt(connection, context);
    --replica->calls;
    if (status.ok()) return status;

    const bool did_not_run = DidNotRun(status);
    // The error speaks for the whole call, so it may not deny an earlier attempt.
    if (may_have_run && status.reason() == ErrorReason::kNotRun) {
      status = status.WithReason(ErrorReason::kNone);
    }
    if (retries == options_.retries || status.reason() == ErrorReason::kOutputUnsafe) return status;

    const bool lost =
        IsProgramLost(status) || (status.code() == StatusCode::kNotFound && !placement.bound);
    const bool renewed = (lost || status.code() == StatusCode::kUnauthenticated) &&
                         connection.renewals() != renewals;
    const bool down =
        status.code() == StatusCode::kUnavailable || (lost && can_move && !connection.serving());
    const bool hinted = status.retry_after_ms() > 0;
    if (!renewed && !down && !hinted) return status;
    if (!did_not_run && placement.MayChangeATensor(connection, context)) return status;
    if (renewed) continue;
    may_have_run = may_have_run || !did_not_run;

    tried.push_back(replica);
    replica = choose();
    if (std::ranges::count(tried, replica) == 0) continue;
    if (!can_move && !hinted) {
      // Only the connection may have been dead, and the server back already.
      if (std::exchange(has_reconnected, true)) return status;
      continue;
    }
    if (!placement.may_wait || !backoff.Wait(status)) return status;
    replica = choose();
  }
}

Result<std::shared_ptr<ReplicaSet::Replica>> ReplicaSet::Find(const Placement& placement) const {
  if (placement.replica.empty()) return nullptr;
  KS_RETURN_IF_ERROR(placement.CheckAgreement());
  const absl::MutexLock lock(&mutex_);
  for (const auto& replica : replicas_) {
    if (replica->connection->address() == placement.replica) return replica;
  }
  return NotFound("this client has no replica at ", Quote(placement.replica));
}

// The one with the fewest calls under way, in turns where they tie. When none is serving, any may
// have come back since it was last checked.
std::shared_ptr<ReplicaSet::Replica> ReplicaSet::Pick(bool at_home, const Replicas& tried) {
  const absl::MutexLock lock(&mutex_);
  if (replicas_.size() == 1) return replicas_.front();
  // New tensors must be able to meet the old ones, even if that means waiting out a stall.
  if (at_home && home_ && (home_->usable() || home_->connection->has_user_data())) return home_;
  const auto rank = [&](const std::shared_ptr<Replica>& replica) {
    return std::tuple(!replica->usable(), !replica->listed, std::ranges::count(tried, replica),
                      replica->calls.load());
  };
  size_t best = ++turn_ % replicas_.size();
  for (size_t i = 1; i < replicas_.size(); ++i) {
    const size_t next = (turn_ + i) % replicas_.size();
    if (rank(replicas_[next]) < rank(replicas_[best])) best = next;
  }
  turn_ = best;
  if (at_home) home_ = replicas_[best];
  return replicas_[best];
}

Status ReplicaSet::Refresh() {
  Status first_error;
  std::vector<Endpoint> listed;
  for (size_t i = 0; i < endpoints_.size(); ++i) {
    // A name that fails to resolve keeps the records that it had.
    Result<std::vector<Endpoint>> records = Resolve(endpoints_[i], options_);
    if (first_error.ok()) first_error = records.status();
    if (records.ok()) records_[i] = *std::move(records);
    listed.insert(listed.end(), records_[i].begin(), records_[i].end());
  }

  std::vector<std::shared_ptr<Connection>> added;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& replica : replicas_) replica->listed = false;
    for (const Endpoint& endpoint : listed) {
      const auto known = std::ranges::find(replicas_, endpoint.address, [](const auto& replica) {
        return replica->connection->address();
      });
      if (known != replicas_.end()) {
        (*known)->listed = true;
        continue;
      }
      added.push_back(std::make_shared<Connection>(endpoint, options_, credentials_));
      replicas_.emplace_back(std::make_shared<Replica>())->connection = added.back();
    }
  }
  std::vector<Status> outcomes(added.size());
  const auto connect = [&](size_t i) {
    outcomes[i] = added[i]->Establish();
    added[i]->StartMaintenance(/*check_health=*/replicated_);
  };
  {
    std::vector<std::jthread> threads;
    for (size_t i = 1; i < added.size(); ++i) threads.emplace_back(connect, i);
    if (!added.empty()) connect(0);
  }
  if (std::ranges::any_of(outcomes, &Status::ok)) return {};
  return outcomes.empty() ? first_error : outcomes.front();
}

// An unlisted replica stays while anything on it may still be used.
void ReplicaSet::CloseUnlisted() {
  Replicas gone;
  {
    const absl::MutexLock lock(&mutex_);
    if (home_ && !home_->listed && !home_->connection->has_user_data()) home_ = nullptr;
    const absl::Time now = absl::Now();
    std::erase_if(replicas_, [&](const std::shared_ptr<Replica>& replica) {
      if (replica->connection->serving()) replica->last_serving = now;
      const bool unused = replica.use_count() == 1 && replica->connection.use_count() == 1;
      const bool expired = now - replica->last_serving > ToDuration(options_.session_idle);
      if (replica->listed || !(unused || expired)) return false;
      gone.push_back(replica);
      return true;
    });
  }
  for (const auto& replica : gone) replica->connection->Close();
}

bool ReplicaSet::AwaitNextRefresh() {
  const absl::MutexLock lock(&mutex_);
  return !mutex_.AwaitWithTimeout(absl::Condition(&closed_), ToDuration(options_.refresh_period));
}

void ReplicaSet::KeepRefreshing() {
  while (AwaitNextRefresh()) {
    static_cast<void>(Refresh());  // A replica's own thread goes on trying to reach it.
    CloseUnlisted();
  }
}

}  // namespace kernelserve::client::internal
