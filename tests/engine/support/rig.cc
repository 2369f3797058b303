#include "tests/engine/support/rig.h"

#include <cstring>
#include <thread>

namespace kernelserve::testing {
namespace {

Ints ToInts(engine::BytePiece bytes) {
  Ints values(bytes.size() / sizeof(int32_t));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// Ends the test on an error.
template <typename T>
const T& Must(const Result<T>& result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *result;
}

const engine::Output& OutputOf(const engine::RunResult& result, size_t index) {
  return (result.program ? result.outputs : result.steps.back().outputs).at(index);
}

}  // namespace

::testing::AssertionResult Failed(const Status& status, StatusCode code, std::string_view text) {
  const bool matches = status.code() == code && status.message().find(text) != std::string::npos;
  return ::testing::AssertionResult(matches)
         << "got " << status << "; expected " << StatusCodeName(code) << " with " << Quote(text);
}

::testing::AssertionResult Ok(const Status& status) { return Failed(status, StatusCode::kOk); }

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = engine::Clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (engine::Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

TensorSpec IntsSpec(int64_t size) { return {DType::kI32, {size}}; }

// In uneven pieces, as the network delivers them.
engine::HostBytes Bytes(const Ints& values) {
  const auto owner = std::make_shared<const Ints>(values);
  const engine::BytePiece all = std::as_bytes(std::span(*owner));
  return {{all.first(all.size() / 3), {}, all.subspan(all.size() / 3)}, owner};
}

engine::Input Handle(const std::string& handle) { return engine::ResidentInput{handle}; }

engine::Input From(uint32_t step, const std::string& output) {
  return engine::StepOutputInput{step, output};
}

engine::Input Named(const std::string& program_input) {
  return engine::ProgramInput{program_input};
}

engine::Step Iota(int64_t n, Attrs attrs) {
  attrs["n"] = n;
  return {"iota", {}, std::move(attrs)};
}

engine::Step Unary(const std::string& op, const engine::Input& x, Attrs attrs) {
  return {op, {{"x", x}}, std::move(attrs)};
}

engine::Step Append(const std::string& state, int64_t digit, Attrs attrs) {
  attrs["digit"] = digit;
  return {"append", {{"state", Handle(state)}}, std::move(attrs)};
}

engine::Step Multiply(const engine::Input& x, const engine::Input& w) {
  return {"mul", {{"x", x}, {"w", w}}};
}

engine::RunRequest CallOf(const std::string& program, const Ints& x) {
  const engine::InlineInput input = {IntsSpec(std::ssize(x)), 0};
  return {.payloads = {Bytes(x)}, .call = engine::ProgramCall{program, {{"x", input}}}};
}

engine::Step Delivering(engine::Step step, engine::Delivery delivery, const std::string& name) {
  step.outputs.push_back({name, delivery});
  return step;
}

Ints InlineInts(const Result<engine::RunResult>& result, size_t output) {
  const auto& value = OutputOf(Must(result), output).value;
  return ToInts(std::get<engine::InlineOutput>(value).data.bytes);
}

std::string ResidentHandle(const Result<engine::RunResult>& result, size_t output) {
  return std::get<engine::TensorInfo>(OutputOf(Must(result), output).value).handle;
}

Rig::Rig(engine::EngineOptions options) {
  if (options.limits.device_bytes == 0) options.limits.device_bytes = 64 * kMiB;
  options.now = [this] { return now_.load(); };
  engine_ = *engine::Engine::Create(device, ops.registry(), std::move(options));
}

Rig::~Rig() {
  ops.Open();
  engine_.reset();
}

engine::Caller Rig::caller() {
  return {.session = Must(store().FindSession(session, {identity})),
          .sharing = engine::Sharing::kAny};
}

engine::Caller Rig::cancellable() {
  engine::Caller who = caller();
  who.cancelled = std::make_shared<std::atomic<bool>>();
  return who;
}

Pending<engine::RunResult> Rig::Start(engine::RunRequest request, const engine::Caller& who) {
  return Pending<engine::RunResult>(
      [&](auto done) { return engine_->Run(who, std::move(request), std::move(done)); });
}

Pending<engine::RunResult> Rig::Start(std::vector<engine::Step> steps) {
  return Start({std::move(steps)}, caller());
}

Pending<engine::RunResult> Rig::StartHeld(engine::Step step) {
  step.attrs["hold"] = true;
  const int before = ops.started;
  Pending<engine::RunResult> pending = Start({std::move(step)});
  EXPECT_TRUE(Eventually([&] { return ops.started > before; }));
  return pending;
}

Result<engine::RunResult> Rig::Run(std::vector<engine::Step> steps,
                                   std::vector<engine::HostBytes> payloads) {
  return Start({std::move(steps), std::move(payloads)}, caller()).Get();
}

Result<engine::RunResult> Rig::Call(engine::RunRequest request) {
  return Start(std::move(request), caller()).Get();
}

Result<engine::ProgramInfo> Rig::CreateProgram(engine::ProgramRequest request) {
  const auto submit = [&](const auto& done) {
    return engine_->CreateProgram(caller(), std::move(request), done);
  };
  return Pending<engine::ProgramInfo>(submit).Get();
}

std::string Rig::Store(std::vector<engine::Step> steps,
                       std::vector<engine::ProgramOutput> outputs) {
  return Must(CreateProgram({std::move(steps), std::move(outputs)})).handle;
}

Pending<engine::BenchmarkResult> Rig::Benchmark(engine::BenchmarkRequest request) {
  return Pending<engine::BenchmarkResult>(
      [&](auto done) { return engine_->Benchmark(caller(), std::move(request), std::move(done)); });
}

Result<engine::TensorInfo> Rig::Create(const TensorSpec& spec, bool zeros) {
  const auto submit = [&](const auto& done) {
    return engine_->CreateTensor(caller(), spec, zeros, done);
  };
  return Pending<engine::TensorInfo>(submit).Get();
}

Status Rig::Write(const std::string& handle, uint64_t offset, const Ints& values) {
  const auto submit = [&](const auto& done) {
    return engine_->Write(caller(), handle, offset, Bytes(values), done);
  };
  return Pending<int64_t>(submit).status();
}

Status Rig::Seal(const std::string& handle) {
  return store().Seal(*caller().session, handle).status();
}

Status Rig::Release(const std::string& handle) {
  return store().Release(*caller().session, {&handle, 1});
}

std::string Rig::Put(const Ints& values) {
  std::string handle = Must(Create(IntsSpec(std::ssize(values)))).handle;
  EXPECT_TRUE(Ok(Write(handle, 0, values)));
  EXPECT_TRUE(Ok(Seal(handle)));
  return handle;
}

Pending<engine::Snapshot> Rig::TakeSnapshot(const engine::ReadRequest& request) {
  return Pending<engine::Snapshot>(
      [&](auto done) { return engine_->TakeSnapshot(caller(), request, std::move(done)); });
}

Ints Rig::Read(const engine::Snapshot& snapshot) {
  const auto submit = [&](const auto& done) {
    return engine_->Read(caller(), snapshot, snapshot.range, done);
  };
  return ToInts(Must(Pending<engine::PinnedBytes>(submit).Get()).bytes);
}

Ints Rig::Get(const std::string& handle) { return Read(Must(TakeSnapshot({handle}).Get())); }

void Rig::Advance(double seconds) {
  now_ = now_.load() + engine::FromSeconds(seconds);
  store().Expire();
}

}  // namespace kernelserve::testing
