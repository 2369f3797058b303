// Launches on a caller's own stream, which the fake device can hold up and record.
#include "server/engine/launcher.h"

#include "kernels/core/host_memory.h"
#include "server/engine/plan/call.h"
#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

class LauncherTest : public ::testing::Test, public engine::Framework {
 protected:
  ~LauncherTest() override {
    rig_.ops.Open();
    std::ignore = stream_->Synchronize();
  }

  Stream& stream() override { return *stream_; }
  // Nothing is freed before the test ends, which is one way to order it by the stream.
  Memory Allocate(int64_t bytes) override {
    return {blocks_.emplace_back(AllocateHostMemory(bytes)).get(), [](void*) {}};
  }
  bool IsCapturing() override { return is_capturing_; }
  void Synchronize() override {
    ++synchronized_;
    ASSERT_TRUE(Ok(stream_->Synchronize()));
  }
  std::optional<engine::Contents> ContentsOf(int /*input*/) override { return contents_; }
  std::string NameCall() override { return StrCat("line ", ++named_); }
  Status Unlocked(absl::FunctionRef<Status()> work) override { return work(); }

  static engine::Binding Own(Ints& values) {
    return {.spec = IntsSpec(std::ssize(values)),
            .address = reinterpret_cast<std::byte*>(values.data())};
  }

  engine::Binding Resident(const std::string& handle) {
    return *engine::BindInput(context(), rig_.caller(), Handle(handle), {});
  }

  // The program's inputs are bound in the order of their first use.
  Status Launch(std::vector<engine::Step> steps, std::vector<engine::Binding> inputs, Ints* out) {
    KS_ASSIGN_OR_RETURN(const auto program,
                        BuildProgram(context(), rig_.caller(), {std::move(steps)}));
    engine::Bindings bindings = {std::move(inputs)};
    if (out != nullptr) bindings.outputs.push_back(Own(*out));
    const std::vector<int> outputs(bindings.outputs.size(), 0);
    KS_ASSIGN_OR_RETURN(engine::ProgramPlan plan,
                        PlanInPlace(context(), *program, bindings.inputs, outputs));
    if (!RunsWithoutHost(plan)) return Unimplemented("it needs the host");
    std::vector<double> micros;
    return launcher_->Launch(std::make_shared<const engine::ProgramPlan>(std::move(plan)), bindings,
                             *this, micros);
  }

  std::unique_ptr<Graph> Capture(const std::function<Status()>& enqueue) {
    is_capturing_ = true;
    Result<std::unique_ptr<Graph>> graph = stream_->Capture(enqueue);
    is_capturing_ = false;
    EXPECT_TRUE(Ok(graph.status()));
    return *std::move(graph);
  }

  Status Finish() {
    KS_RETURN_IF_ERROR(stream_->Synchronize());
    return launcher_->Check(*this);
  }

  const engine::Context& context() { return rig_.engine().context(); }

  // NOLINTBEGIN(cppcoreguidelines-non-private-member-variables-in-classes)
  Rig rig_;
  Ints x_ = {1, 2, 3};
  Ints w_ = {4, 5, 6};
  Ints out_ = {0, 0, 0};
  std::vector<Memory> blocks_;
  std::unique_ptr<Stream> stream_ = *rig_.device->CreateStream();
  std::unique_ptr<engine::Launcher> launcher_ = *engine::Launcher::Create(*rig_.device, false);
  std::optional<engine::Contents> contents_;
  bool is_capturing_ = false;
  int synchronized_ = 0;
  int named_ = 0;
  // NOLINTEND(cppcoreguidelines-non-private-member-variables-in-classes)
};

TEST_F(LauncherTest, ReturnsBeforeItsKernelsRunAndTakesOnlyTheCallersMemory) {
  const std::vector steps = {Unary("check", Named("x"), {{"hold", true}}),
                             Unary("copy", From(0), {{"workspace", int64_t{1000}}})};
  for (int call = 0; call < 3; ++call) ASSERT_TRUE(Ok(Launch(steps, {Own(x_)}, &out_)));
  EXPECT_EQ(out_, Ints({0, 0, 0}));
  EXPECT_EQ(rig_.device->launches, 6);
  EXPECT_EQ(rig_.device->waits + synchronized_, 0);
  EXPECT_EQ(rig_.device->allocated_bytes, 0);
  EXPECT_EQ(blocks_.size(), 3);
  rig_.ops.Open();
  EXPECT_TRUE(Ok(Finish()));
  EXPECT_EQ(out_, x_);
  EXPECT_EQ(rig_.ops.constant_inputs, 0);
}

TEST_F(LauncherTest, ABadValueFailsTheNextCallOnceAndNamesItsOwn) {
  Ints bad = {1, -7, 3};
  ASSERT_TRUE(Ok(Launch({Unary("check", Named("x"), {{"hold", true}})}, {Own(x_)}, &out_)));
  ASSERT_TRUE(Ok(Launch({Unary("check", Named("x"))}, {Own(bad)}, &out_)));
  ASSERT_TRUE(Ok(Launch({Unary("check", Named("x"))}, {Own(x_)}, &out_)));
  rig_.ops.Open();
  ASSERT_TRUE(Ok(stream_->Synchronize()));
  EXPECT_TRUE(Failed(Launch({Unary("copy", Named("x"))}, {Own(w_)}, &out_),
                     StatusCode::kInvalidArgument,
                     "the earlier call at line 2: check: x[1] is -7"));
  EXPECT_EQ(rig_.device->launches, 3);
  for (int call = 0; call < 3; ++call) {
    EXPECT_TRUE(Ok(Launch({Unary("check", Named("x"))}, {Own(x_)}, &out_)));
  }
  EXPECT_TRUE(Ok(Finish()));
}

TEST_F(LauncherTest, ChangesNothingAfterABadValue) {
  const std::string state = rig_.Put({1, 1, 1});
  const engine::Step append = {"append", {{"state", Named("state")}, {"digits", From(0)}}};
  const std::vector steps = {Unary("check", Named("x")), append};
  ASSERT_TRUE(Ok(Launch(steps, {Own(x_), Resident(state)}, nullptr)));
  EXPECT_TRUE(Ok(Finish()));
  x_[0] = -1;
  ASSERT_TRUE(Ok(Launch(steps, {Own(x_), Resident(state)}, nullptr)));
  EXPECT_TRUE(Failed(Finish(), StatusCode::kInvalidArgument, "step 0: check: x[0] is -1"));
  EXPECT_EQ(rig_.Get(state), Ints({11, 12, 13}));

  engine::Step plain = append;
  plain.attrs["plain"] = true;
  EXPECT_TRUE(Failed(Launch({steps[0], plain}, {Own(x_), Resident(state)}, nullptr),
                     StatusCode::kUnimplemented));
}

TEST_F(LauncherTest, KeepsAReleasedTensorUntilItsKernelHasRun) {
  const std::string handle = rig_.Put(w_);
  ASSERT_TRUE(Ok(Launch({Unary("copy", Named("x"), {{"hold", true}})}, {Resident(handle)}, &out_)));
  ASSERT_TRUE(Ok(rig_.Release(handle)));
  EXPECT_TRUE(Ok(launcher_->Check(*this)));
  EXPECT_GT(rig_.usage().memory.resident_bytes, 0);
  rig_.ops.Open();
  EXPECT_TRUE(Ok(Finish()));
  EXPECT_EQ(out_, w_);
  EXPECT_EQ(rig_.usage().memory.resident_bytes, 0);
}

TEST_F(LauncherTest, PacksAgainUnlessItKnowsTheContentsOnThisStream) {
  const auto packings_after = [&](const engine::Binding& weight) {
    EXPECT_TRUE(Ok(Launch({Multiply(Named("x"), Named("w"))}, {Own(x_), weight}, &out_)));
    EXPECT_TRUE(Ok(Finish()));
    return rig_.ops.packed.exchange(0);
  };
  EXPECT_EQ(packings_after(Own(w_)) + packings_after(Own(w_)), 2);
  const auto alive = std::make_shared<int>();
  contents_ = {.id = rig_.store().NewId(), .lifetime = alive};
  EXPECT_EQ(packings_after(Own(w_)) + packings_after(Own(w_)), 1);
  w_[0] = 10;
  contents_ = {.id = contents_->id, .version = 1, .lifetime = alive};
  EXPECT_EQ(packings_after(Own(w_)) + packings_after(Own(w_)), 1);
  EXPECT_EQ(out_, Ints({20, 20, 36}));

  const std::string handle = rig_.Put({1, 1, 1});
  EXPECT_EQ(packings_after(Resident(handle)) + packings_after(Resident(handle)), 1);
  ASSERT_TRUE(Ok(Launch({{"append", {{"state", Named("s")}}}}, {Resident(handle)}, nullptr)));
  EXPECT_EQ(packings_after(Resident(handle)), 1);
  EXPECT_EQ(out_, Ints({20, 40, 60}));
  const std::unique_ptr<Stream> first = std::exchange(stream_, *rig_.device->CreateStream());
  EXPECT_EQ(packings_after(Resident(handle)), 1);
}

TEST_F(LauncherTest, AReplayPacksForItselfAndReportsItsBadValues) {
  const auto alive = std::make_shared<int>();
  contents_ = {.id = rig_.store().NewId(), .lifetime = alive};
  const auto launch = [&] {
    return Launch({Unary("check", Named("x")), Multiply(From(0), Named("w"))}, {Own(x_), Own(w_)},
                  &out_);
  };
  ASSERT_TRUE(Ok(launch()));
  const int created = rig_.device->creations;
  const std::unique_ptr<Graph> graph = Capture(launch);
  EXPECT_EQ(rig_.device->creations, created);
  EXPECT_TRUE(Ok(Finish()));

  w_ = {1, 1, 1};
  ASSERT_TRUE(Ok(graph->Launch(*stream_)));
  EXPECT_TRUE(Ok(Finish()));
  EXPECT_EQ(out_, Ints({2, 4, 6}));
  x_[2] = -3;
  ASSERT_TRUE(Ok(graph->Launch(*stream_)));
  EXPECT_TRUE(Failed(Finish(), StatusCode::kInvalidArgument,
                     "captured at line 2: step 0: check: x[2] is -3"));
  EXPECT_TRUE(Ok(Finish()));
}

}  // namespace
}  // namespace kernelserve::testing
