#include "client/cpp/src/replica_set.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <tuple>
#include <utility>

namespace kernelserve::client::internal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxConnections = 64;
// Before a retry that no server gave a hint for.
constexpr Seconds kFirstWait(0.1);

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

// Never less than the server's hint. It doubles, and is spread so that refused clients do not all
// come back at once.
Seconds WaitAfter(const Status& refusal, int earlier_waits) {
  std::random_device random;
  const Seconds hint = std::chrono::milliseconds(refusal.retry_after_ms());
  return (hint > Seconds(0) ? hint : kFirstWait) * std::exp2(earlier_waits) *
         std::uniform_real_distribution(1.0, 1.5)(random);
}

}  // namespace

struct ReplicaSet::Replica {
  std::shared_ptr<Connection> connection;
  std::atomic<int> calls = 0;  // Under way.
  // Under the set's mutex. One that its name no longer lists takes only the calls that need it.
  bool listed = true;
  Clock::time_point last_serving = Clock::now();

  bool usable() const { return listed && connection->serving(); }
};

Result<std::shared_ptr<ReplicaSet>> ReplicaSet::Open(const std::string& addresses,
                                                     const ClientOptions& options) {
  KS_RETURN_IF_ERROR(CheckOptions(options));
  KS_ASSIGN_OR_RETURN(std::vector<Endpoint> endpoints, ParseAddresses(addresses, options));
  KS_ASSIGN_OR_RETURN(Credentials credentials, Credentials::Load(options));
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
  KS_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Load(options));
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
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  closing_.notify_all();
  if (refresher_.joinable()) refresher_.join();
  for (const auto& replica : replicas_) replica->connection->Close();
}

std::shared_ptr<Connection> ReplicaSet::Home() { return Pick(/*at_home=*/true, {})->connection; }

std::vector<ReplicaInfo> ReplicaSet::Describe() const {
  std::vector<ReplicaInfo> infos;
  const std::scoped_lock lock(mutex_);
  for (const auto& replica : replicas_) {
    if (replica->listed) infos.push_back({replica->connection->address(), replica->usable()});
  }
  return infos;
}

Status ReplicaSet::Route(Placement placement, const CallOptions& options, const Attempt& attempt) {
  KS_RETURN_IF_ERROR(CheckTraceparent(options.traceparent));
  const Scope scope = {DeadlineAfter(options.timeout ? options.timeout : options_.timeout),
                       options.traceparent};
  // A single server judges for itself whose tensors it has.
  if (!replicated_) placement.replica = placement.other = {};
  placement.Require(options.replica);
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<Replica> required, Find(placement));

  Replicas tried;
  const auto choose = [&] { return required ? required : Pick(placement.at_home, tried); };
  std::shared_ptr<Replica> replica = choose();
  Deadline patience = scope.deadline;
  for (int retries = 0, waits = 0;; ++retries) {
    Connection& connection = *replica->connection;
    const uint64_t renewals = connection.renewals();
    ++replica->calls;
    Status status = connection.Establish(scope.deadline);
    if (status.ok()) status = attempt(connection, scope);
    --replica->calls;
    if (status.ok() || retries == options_.retries) return status;

    const bool lost = status.code() == StatusCode::kNotFound && !placement.bound;
    const bool renewed = (lost || status.code() == StatusCode::kUnauthenticated) &&
                         connection.renewals() != renewals;
    const bool down = !required && !placement.bound &&
                      (status.code() == StatusCode::kUnavailable ||
                       (lost && replicated_ && !connection.serving()));
    const bool hinted = status.retry_after_ms() > 0;
    if (!renewed && !down && !hinted) return status;
    if (placement.MayChangeATensor(connection, scope)) return status;
    if (renewed) continue;

    tried.push_back(replica);
    replica = choose();
    if (std::ranges::count(tried, replica) == 0) continue;
    if (!replicated_ && !hinted) {
      // Only the connection may have been dead, and the server back already.
      if (tried.size() == 1) continue;
      return status;
    }
    if (waits == 0) patience = std::min(patience, DeadlineAfter(options_.retry_time));
    const Seconds wait = WaitAfter(status, waits++);
    if (!placement.may_wait || DeadlineAfter(wait) >= patience) return status;
    std::this_thread::sleep_for(wait);
    replica = choose();
  }
}

Result<std::shared_ptr<ReplicaSet::Replica>> ReplicaSet::Find(const Placement& placement) const {
  if (placement.replica.empty()) return nullptr;
  KS_RETURN_IF_ERROR(placement.CheckAgreement());
  const std::scoped_lock lock(mutex_);
  for (const auto& replica : replicas_) {
    if (replica->connection->address() == placement.replica) return replica;
  }
  return NotFound("this client has no replica at ", Quote(placement.replica));
}

// The one with the fewest calls under way, in turns where they tie. When none is serving, any may
// have come back since it was last checked.
std::shared_ptr<ReplicaSet::Replica> ReplicaSet::Pick(bool at_home, const Replicas& tried) {
  const std::scoped_lock lock(mutex_);
  if (replicas_.size() == 1) return replicas_.front();
  if (at_home && home_ && home_->usable()) return home_;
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
    const std::scoped_lock lock(mutex_);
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
    added[i]->StartKeeper(/*watch=*/replicated_);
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
    const std::scoped_lock lock(mutex_);
    if (home_ && !home_->listed) home_ = nullptr;
    const Clock::time_point now = Clock::now();
    std::erase_if(replicas_, [&](const std::shared_ptr<Replica>& replica) {
      if (replica->connection->serving()) replica->last_serving = now;
      const bool unused = replica.use_count() == 1 && replica->connection.use_count() == 1;
      const bool expired = now - replica->last_serving > options_.session_idle;
      if (replica->listed || !(unused || expired)) return false;
      gone.push_back(replica);
      return true;
    });
  }
  for (const auto& replica : gone) replica->connection->Close();
}

void ReplicaSet::KeepRefreshing() {
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, options_.refresh_period, [this] { return closed_; })) {
    lock.unlock();
    static_cast<void>(Refresh());  // A replica's own thread goes on trying to reach it.
    CloseUnlisted();
    lock.lock();
  }
}

}  // namespace kernelserve::client::internal
