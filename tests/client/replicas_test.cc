// A client of several server processes, which die, drain, restart and come and go in DNS.
#include <mutex>
#include <set>

#include "tests/client/servers.h"

namespace kernelserve::test {
namespace {

using client::Weights;
using enum StatusCode;
using Addresses = std::set<std::string>;

bool IsServing(const Client& client, const std::string& address) {
  return std::ranges::any_of(client.replicas(), [&](const client::ReplicaInfo& replica) {
    return replica.address == address && replica.serving;
  });
}

class Replicas : public testing::Test {
 protected:
  Replicas() {
    for (int i = 0; i < 3; ++i) {
      std::unique_ptr<Server> server = StartServer();
      all.insert(server->address());
      list += (i == 0 ? "" : ",") + server->address();
      servers[server->address()] = std::move(server);
    }
  }

  void Restart(const std::string& address) {
    ASSERT_TRUE(IsOk(servers[address]->Kill()));
    servers[address] = StartServer({"--listen", address});
  }

  // The replicas that take a few checked calls.
  Addresses Spread(const Client& client) {
    Addresses used;
    for (int i = 0; i < 6; ++i) {
      const Result<RunResult> result = client.Run(Add(x, weights));
      EXPECT_TRUE(Gives(result, {11, 22}));
      if (result.ok()) used.insert(result->replica);
      if (result.ok() && result->transfer.upload_bytes > 0) ++uploads[result->replica];
    }
    return used;
  }

  std::map<std::string, std::unique_ptr<Server>> servers;
  Addresses all;
  std::string list;
  const Tensor x = Floats({2}, {1, 2});
  Weights weights{Floats({2}, {10, 20})};
  std::map<std::string, int> uploads;
};

TEST_F(Replicas, ShareTheCallsAndEachGetsTheWeightsOnce) {
  const Client client = Must(Client::Connect(list));
  EXPECT_EQ(Spread(client), all);
  for (const std::string& address : all) EXPECT_EQ(uploads[address], 1);
  EXPECT_TRUE(IsInvalid(client.Run(Step{"sgd_step", {{"param", weights}, {"grad", x}}}),
                        {"changes it in place"}));
  weights = Weights(Tensor());
  for (const std::string& address : all) EXPECT_EQ(UsageOf(*servers[address]).tensors, 0);
}

TEST_F(Replicas, AHandlesCallsStayOnItsReplica) {
  const Client client = Must(Client::Connect(list));
  const ResidentTensor first = Must(client.Put(x));
  Step kept = Add(x, weights);
  kept.keep = true;
  const ResidentTensor second = Must(client.Run(kept)).kept();
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(Gives(client.Run(Add(first, second)), {12, 24}));

  all.erase(first.replica());
  const ResidentTensor far = Must(client.Put(x, {.replica = *all.begin()}));
  EXPECT_EQ(Must(client.Run(Add(far, weights))).replica, *all.begin());
  EXPECT_TRUE(SameTensor(Must(client.Get(far)), x));
  EXPECT_TRUE(
      Fails(client.Run(Add(first, far)), kFailedPrecondition, {first.replica(), far.replica()}));
  client::RunStream stream = Must(client.OpenRunStream());
  EXPECT_TRUE(Fails(stream.Send(Add(far, far)), kFailedPrecondition));
  ASSERT_TRUE(IsOk(stream.Send(Add(first, weights))));
  EXPECT_TRUE(Gives(stream.Receive(), {11, 22}));
  EXPECT_TRUE(Fails(client.Put(x, {.replica = "elsewhere"}), kNotFound, {"no replica"}));
}

TEST_F(Replicas, ReadOnlyCallsOutliveAKillADrainAndARestart) {
  const Client client = Must(Client::Connect(list, {.refresh_period = Seconds(0.05)}));
  ASSERT_TRUE(Eventually([&] { return Spread(client) == all; }));
  const ResidentTensor lost = Must(client.Put(x));
  const std::string& killed = lost.replica();
  Addresses left = all;
  left.erase(killed);
  ASSERT_TRUE(IsOk(servers[killed]->Kill()));
  EXPECT_FALSE(Spread(client).contains(killed));
  EXPECT_TRUE(Fails(client.Run(Add(lost, weights)), kUnavailable, {killed}));
  EXPECT_NE(Must(client.Put(x)).replica(), killed);

  ASSERT_TRUE(IsOk(servers[left.extract(left.begin()).value()]->Drain()));
  EXPECT_EQ(Spread(client), left);
  EXPECT_TRUE(IsOk(client.CheckHealth()));

  Restart(killed);
  EXPECT_TRUE(Eventually([&] { return Spread(client).contains(killed); }));
  EXPECT_EQ(uploads[killed], 2);
  // Only weights come back: the client cannot know what a resident tensor last held.
  EXPECT_TRUE(Fails(client.Run(Add(lost, weights)), kNotFound, {"restart"}));
  EXPECT_EQ(UsageOf(*servers[killed]).tensors, 1);

  for (auto& [address, server] : servers) ASSERT_TRUE(IsOk(server->Kill()));
  EXPECT_TRUE(Fails(client.CheckHealth(), kUnavailable));
  EXPECT_TRUE(Fails(Client::Connect(list), kUnavailable));
}

TEST_F(Replicas, OneThatStopsAnsweringIsSkippedUntilItAnswers) {
  const std::string late = *all.begin();
  ASSERT_TRUE(IsOk(servers[late]->Kill()));
  const Client client = Must(Client::Connect(list, {.refresh_period = Seconds(0.05)}));
  Restart(late);
  ASSERT_TRUE(Eventually([&] { return Spread(client) == all; }));

  servers[late]->Freeze();
  EXPECT_TRUE(Eventually([&] { return !IsServing(client, late); }));
  EXPECT_FALSE(Spread(client).contains(late));
  servers[late]->Resume();
  EXPECT_TRUE(Eventually([&] { return Spread(client) == all; }));
  EXPECT_EQ(uploads[late], 1);
}

TEST_F(Replicas, WeightsKeepNothingOfAClientThatIsGone) {
  const std::string address = *all.begin();
  const auto come_and_go = [&] {
    EXPECT_EQ(Spread(Must(Client::Connect(address))).size(), 1);
    EXPECT_EQ(Spread(Must(Client::Connect(address, {.session = client::kDefaultSession}))).size(),
              1);
  };
  const auto sockets = [] {
    return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/fd"),
                                 [](const auto& entry) {
                                   std::error_code closed;
                                   return entry.is_socket(closed);
                                 });
  };
  come_and_go();
  const auto before = sockets();
  for (int i = 0; i < 10; ++i) come_and_go();
  EXPECT_TRUE(Eventually([&] { return sockets() <= before; }));
  EXPECT_EQ(UsageOf(*servers[address]).tensors, 0);
}

TEST_F(Replicas, ASingleServerGetsWeightsAgainInEitherKindOfSession) {
  const std::string address = *all.begin();
  const Client own = Must(Client::Connect(address));
  const Client joined = Must(Client::Connect(address, {.session = client::kDefaultSession}));
  for (int life = 1; life <= 2; ++life) {
    for (const Client* client : {&own, &joined}) EXPECT_EQ(Spread(*client).size(), 1);
    EXPECT_EQ(uploads[address], 2 * life);
    Restart(address);
  }
  Tensor memory = weights.tensor();
  static_cast<float*>(memory.data())[0] = 99;
  EXPECT_TRUE(Fails(own.Run(Add(x, weights)), kFailedPrecondition, {"has changed"}));
}

TEST_F(Replicas, FollowTheRecordsOfAName) {
  const std::vector<std::string> addresses(all.begin(), all.end());
  std::mutex mutex;
  Result<std::vector<std::string>> answer = std::vector{addresses[0], addresses[1]};
  std::atomic<int> lookups = 0;
  const auto resolver = [&](const std::string& name) {
    const std::scoped_lock lock(mutex);
    EXPECT_EQ(name, "headless.invalid:50051");
    ++lookups;
    return answer;
  };
  const auto publish = [&](Result<std::vector<std::string>> records) {
    std::unique_lock lock(mutex);
    answer = std::move(records);
    const int seen = lookups;
    lock.unlock();
    return Eventually([&] { return lookups >= seen + 2; });
  };
  const Client client = Must(Client::Connect(
      "dns:///headless.invalid:50051", {.refresh_period = Seconds(0.02), .resolver = resolver}));
  std::optional<ResidentTensor> held = Must(client.Put(x, {.replica = addresses[0]}));
  ASSERT_TRUE(publish(std::vector{addresses[1], addresses[2]}));
  const Addresses listed = {addresses[1], addresses[2]};
  EXPECT_TRUE(Eventually([&] { return Spread(client) == listed; }));
  EXPECT_TRUE(SameTensor(Must(client.Get(*held)), x));
  held.reset();
  EXPECT_TRUE(Eventually([&] { return UsageOf(*servers[addresses[0]]).sessions == 0; }));

  ASSERT_TRUE(publish(Unavailable("the name server is down")));
  EXPECT_EQ(client.replicas().size(), 2);
  EXPECT_TRUE(Eventually([&] { return Spread(client) == listed; }));

  const std::string port = addresses[0].substr(addresses[0].find(':'));
  EXPECT_EQ(Spread(Must(Client::Connect("dns:///localhost" + port))), Addresses{addresses[0]});
}

}  // namespace
}  // namespace kernelserve::test
