// Programs, their loops and stored models, against server processes.
#include <set>

#include "tests/client/servers.h"

namespace kernelserve::test {
namespace {

using client::FromStep;
using client::Program;
using client::ProgramCall;
using client::ProgramInput;
using enum StatusCode;

class Programs : public testing::Test {
 protected:
  // x + 2 * addend.
  static Program AddTwice(const Client& client, const client::Input& addend) {
    Step second = Add(FromStep{0}, addend);
    second.label = "again";
    return Must(client.CreateProgram({Add(ProgramInput{"x"}, addend), second}));
  }

  static std::vector<float> Values(const Result<RunResult>& result) {
    return Must(result).output().ToFloats();
  }

  client::Usage Usage() const { return Must(client.GetServerInfo()).usage; }

  void Restart() {
    const std::string address = server->address();
    ASSERT_TRUE(IsOk(server->Kill()));
    server = StartServer({"--listen", address});
  }

  std::unique_ptr<bench::Server> server = StartServer();
  const Client client = Must(Client::Connect(server->address()));
  const Tensor x = Floats({2}, {1, 2});
  const Tensor tens = Floats({2}, {10, 20});
};

TEST_F(Programs, AreCalledByTheirInputsNamesAndReportTheirSteps) {
  const Program program = AddTwice(client, tens);
  EXPECT_EQ(program.info().inputs.at(0).name, "x");
  EXPECT_THAT(program.info().outputs, ElementsAre("out"));
  EXPECT_EQ(Must(client.ListPrograms()).at(0).handle, program.info().handle);
  EXPECT_EQ(Usage().tensors, 1);

  const RunResult plain = Must(client.Run({program, {{"x", x}}}));
  EXPECT_THAT(plain.output().ToFloats(), ElementsAre(21, 42));
  EXPECT_THAT(plain.steps, IsEmpty());
  const RunResult listed = Must(client.Run({program, {{"x", Floats({}, {1})}}, true}));
  EXPECT_THAT(listed.output().ToFloats(), ElementsAre(21, 41));
  EXPECT_EQ(listed.steps.at(1).kernel, "add.cpu");
  EXPECT_EQ(listed.steps.at(1).label, "again");

  client::RunStream stream = Must(client.OpenRunStream());
  ASSERT_TRUE(IsOk(stream.Send({program, {{"x", tens}}})));
  EXPECT_THAT(Values(stream.Receive()), ElementsAre(30, 60));
}

TEST_F(Programs, DeliverNamedOutputsOfAnySizeAnywhere) {
  const Client local = Must(Client::Connect(server->socket_address(), {.inline_bytes = 4}));
  const Program program =
      Must(local.CreateProgram({Add(ProgramInput{"x"}, tens), Add(FromStep{0}, tens)},
                               {{"once", FromStep{0}}, {"twice", FromStep{1, "out"}}}));
  const RunResult chunked = Must(local.Run({program, {{"x", x}}}));
  EXPECT_THAT(chunked.output("once").ToFloats(), ElementsAre(11, 22));
  EXPECT_EQ(chunked.transfer.download_bytes, 16);

  const client::Region region = Must(local.AllocateRegion(8));
  const RunResult result = Must(local.Run(ProgramCall{.program = program,
                                                      .inputs = {{"x", x}},
                                                      .outputs = {"once"},
                                                      .keep = true,
                                                      .into = {{"twice", {region}}}}));
  EXPECT_THAT(Must(local.Get(result.kept("once"))).ToFloats(), ElementsAre(11, 22));
  EXPECT_THAT(Must(Tensor::FromBytes(result.shared("twice").spec, region.memory())).ToFloats(),
              ElementsAre(21, 42));
}

TEST_F(Programs, MayHaveABatchAxis) {
  const Program program =
      Must(client.DefineProgram({.steps = {Add(ProgramInput{"x"}, ProgramInput{"bias"})},
                                 .batch_axis = 0,
                                 .unbatched_inputs = {"bias"}}));
  EXPECT_EQ(program.info().batch_axis, 0);
  for (const auto& input : program.info().inputs) EXPECT_EQ(input.batched, input.name == "x");
  const RunResult result = Must(client.Run({program, {{"x", x}, {"bias", Floats({}, {1})}}}));
  EXPECT_THAT(result.output().ToFloats(), ElementsAre(2, 3));
  EXPECT_EQ(result.timing.batch_calls, 1);
  EXPECT_EQ(result.timing.batch_rows, 2);
  EXPECT_TRUE(IsInvalid(client.Run({program, {{"x", x}, {"bias", tens}}}), {"batch axis too"}));
}

TEST_F(Programs, NameTheCauseOfAMistake) {
  const Program program = AddTwice(client, tens);
  EXPECT_TRUE(IsInvalid(client.Run({program}), {"'x'"}));
  EXPECT_TRUE(IsInvalid(client.Run({program, {{"x", Floats({3}, {1, 2, 3})}}}), {"step 0", "add"}));
  EXPECT_TRUE(IsInvalid(client.Run(Add(ProgramInput{"x"}, x)), {"program"}));
  EXPECT_TRUE(IsInvalid(client.CreateProgram({{.op = "copy", .keep = true}}), {"step 0", "keep"}));

  const ProgramInput token = {"token"};
  Step append = {"kv_append", {{"k", token}, {"v", token}, {"slots", Ints({0})}}};
  append.inputs.insert({{"k_cache", ProgramInput{"cache"}}, {"v_cache", x}});
  EXPECT_TRUE(IsInvalid(client.CreateProgram({append}), {"'v_cache'", "in place"}));
  append.inputs.insert_or_assign("v_cache", Must(client.Zeros({DType::kF32, {1, 1, 1, 2}})));
  const Program changing = Must(client.CreateProgram({append, Add(token, token)}));
  EXPECT_TRUE(
      IsInvalid(client.Run({changing, {{"token", x}, {"cache", x}}}), {"'cache'", "in place"}));
}

TEST_F(Programs, KeepTheirTensorsUntilTheyAreReleased) {
  std::vector<float> lent = {10, 20};
  const Program program = AddTwice(client, TensorView{tens.spec(), lent.data()});
  lent = {0, 0};
  {
    const Program resident = AddTwice(client, Must(client.Put(tens)));
    EXPECT_THAT(Values(client.Run({resident, {{"x", x}}})), ElementsAre(21, 42));
    EXPECT_EQ(Usage().programs, 2);
  }
  EXPECT_THAT(Values(client.Run({program, {{"x", x}}})), ElementsAre(21, 42));
  EXPECT_TRUE(IsOk(program.Release()));
  EXPECT_TRUE(Fails(client.Run({program, {{"x", x}}}), kNotFound, {"released"}));
  EXPECT_EQ(Usage().programs + Usage().tensors, 0);

  // A session that a client only joined outlives it.
  std::optional joined = Must(Client::Connect(server->address(), {.session = client.session()}));
  const Program outliving = AddTwice(*joined, tens);
  joined.reset();
  EXPECT_EQ(Usage().programs + Usage().tensors, 0);
}

TEST_F(Programs, ComeBackAfterARestartWhereTheirWeightsDo) {
  const Client shared =
      Must(Client::Connect(server->address(), {.session = client::kDefaultSession}));
  const Program own = AddTwice(client, client::Weights(tens));
  const Program in_default_session = AddTwice(shared, tens);
  const Program resident = AddTwice(client, Must(client.Put(tens)));
  Restart();
  EXPECT_THAT(Values(client.Run({own, {{"x", x}}})), ElementsAre(21, 42));
  EXPECT_THAT(Values(shared.Run({in_default_session, {{"x", x}}})), ElementsAre(21, 42));
  EXPECT_TRUE(Fails(client.Run({resident, {{"x", x}}}), kNotFound, {"cannot store the program"}));
}

TEST_F(Programs, RunOnEveryReplicaUnlessTheyNameAResidentTensor) {
  const std::unique_ptr<bench::Server> second = StartServer();
  const Client both = Must(Client::Connect(server->address() + "," + second->address()));
  const auto replicas = [&](const Program& program) {
    std::set<std::string> used;
    for (int i = 0; i < 4; ++i) {
      const RunResult result = Must(both.Run({program, {{"x", x}}}));
      EXPECT_THAT(result.output().ToFloats(), ElementsAre(21, 42));
      used.insert(result.replica);
    }
    return used;
  };
  EXPECT_EQ(replicas(AddTwice(both, tens)).size(), 2);
  const ResidentTensor resident = Must(both.Put(tens));
  EXPECT_THAT(replicas(AddTwice(both, resident)), ElementsAre(resident.replica()));
}

TEST_F(Programs, LoopUntilTheirRoundsTheirStopOrTheCallerEndThem) {
  const Program program =
      Must(client.CreateProgram({Add(ProgramInput{"n"}, Floats({}, {1})),
                                 {"less", {{"a", Floats({}, {3.5})}, {"b", FromStep{0}}}}},
                                {{"out", FromStep{0}}, {"done", FromStep{1}}}));
  const ProgramCall call = {program, {{"n", Floats({}, {0})}}};
  std::vector<float> seen;
  const auto loop = [&](uint64_t rounds, const std::string& stop, size_t wanted) {
    seen.clear();
    return client.RunLoop(call, {rounds, {{"n", "out"}}, stop}, [&](const RunResult& round) {
      EXPECT_EQ(round.round, seen.size());
      seen.push_back(round.output().ToFloats()[0]);
      return seen.size() < wanted;
    });
  };
  EXPECT_EQ(Must(loop(3, "", 100)), 3);
  EXPECT_THAT(seen, ElementsAre(1, 2, 3));
  Restart();
  EXPECT_EQ(Must(loop(100, "done", 100)), 4);
  EXPECT_GE(Must(loop(uint64_t{1} << 40, "", 2)), 2);
  EXPECT_THAT(seen, ElementsAre(1, 2));
  EXPECT_TRUE(IsInvalid(loop(3, "absent", 100), {"'absent'"}));
}

TEST_F(Programs, ALoopThatFailsMidwayIsNotRunAgain) {
  const Program program = AddTwice(client, tens);
  int first_rounds = 0;
  const auto on_round = [&](const RunResult& round) {
    if (round.round == 0 && ++first_rounds == 1) Restart();
    return true;
  };
  EXPECT_TRUE(Fails(client.RunLoop({program, {{"x", x}}}, {uint64_t{1} << 40}, on_round),
                    kUnavailable, {"after ", " rounds"}));
  EXPECT_EQ(first_rounds, 1);
}

TEST(StoredModels, AreFoundByNameAndCannotBeReleased) {
  const auto server = StartServer({"--models", KERNELSERVE_FIXTURES "/../../e2e/models"});
  const Client client = Must(Client::Connect(server->address()));
  EXPECT_EQ(Must(client.ListModels()).at(0).handle, "version1");
  EXPECT_TRUE(Fails(client.GetModel("version0"), kNotFound, {"'version0'"}));
  const Program model = Must(client.GetModel("version1"));
  EXPECT_EQ(model.info().inputs.at(0).spec, (TensorSpec{DType::kI32, {-1}}));
  EXPECT_TRUE(Fails(model.Release(), kFailedPrecondition));
  const RunResult result =
      Must(client.Run({model, {{"ids", Ints({4, 0})}, {"scale", Floats({}, {0.5})}}}));
  EXPECT_EQ(result.output("logits").spec(), (TensorSpec{DType::kF32, {2, 6}}));
}

}  // namespace
}  // namespace kernelserve::test
