// The ways into a server process: TLS, tokens, the Unix socket and shared memory.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <thread>

#include "tests/client/servers.h"

namespace kernelserve::test {
namespace {

using client::Region;
using client::RegionRange;
using client::RegionTensor;
using enum DType;
using enum StatusCode;

// NOLINTBEGIN(concurrency-mt-unsafe, bugprone-command-processor): on the main thread, with our
// text.
bool Shell(const std::string& command) { return std::system(command.c_str()) == 0; }

// Connects as a user who has set these variables.
Result<Client> ConnectWith(const std::map<std::string, std::string>& variables,
                           const std::string& address, const client::ClientOptions& options = {}) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  Result<Client> client = Client::Connect(address, options);
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return client;
}

bool OnCi() { return std::getenv("CI") != nullptr; }
// NOLINTEND(concurrency-mt-unsafe, bugprone-command-processor)

// Uses the connection for requests and one for chunks.
std::string IdentityOf(const Client& client) {
  const Tensor x = Floats({1}, {1});
  EXPECT_TRUE(Gives(client.Run(Add(Must(client.Put(x)), x)), {2}));
  return Must(client.GetServerInfo()).identity;
}

TEST(Access, TlsChecksTheServerAndMutualTlsNamesTheClient) {
  if (!OnCi() && !Shell("openssl version >/dev/null")) GTEST_SKIP() << "needs openssl";
  const TempDir dir;
  // Each is its own authority.
  for (const char* name : {"localhost", "alice"}) {
    ASSERT_TRUE(
        Shell(StrCat("cd '", dir / "", "' && openssl req -x509 -nodes -newkey ec -pkeyopt ",
                     "ec_paramgen_curve:P-256 -subj /CN=", name, " -keyout ", name, ".key -out ",
                     name, ".pem -addext subjectAltName=DNS:", name, " 2>/dev/null")));
  }
  const std::string ca = dir / "localhost.pem";
  bench::Arguments flags = {"--tls-cert", ca, "--tls-key", dir / "localhost.key"};
  auto server = StartServer(flags);
  const auto named = [&] { return "localhost" + server->address().substr(9); };
  EXPECT_EQ(IdentityOf(Must(Client::Connect(named(), {.tls_ca = ca}))), "");
  // A record's certificate is checked against the name that gave it.
  EXPECT_EQ(IdentityOf(Must(Client::Connect("tls://dns:///" + named(), {.tls_ca = ca}))), "");
  EXPECT_EQ(IdentityOf(Must(Client::Connect(server->socket_address(), {.tls_ca = ca}))), "");
  EXPECT_TRUE(Fails(Client::Connect(named()), kUnavailable));
  EXPECT_TRUE(Fails(Client::Connect("tls://" + named()), kUnavailable, {"TLS"}));
  EXPECT_TRUE(Fails(Client::Connect(server->address(), {.tls_ca = ca}), kUnavailable, {"TLS"}));
  EXPECT_TRUE(Fails(Client::Connect(named(), {.tls_ca = dir / "alice.pem"}), kUnavailable));

  flags.insert(flags.end(), {"--tls-client-ca", dir / "alice.pem"});
  server = StartServer(flags);
  EXPECT_EQ(IdentityOf(Must(ConnectWith({{"KERNELSERVE_TLS_CA", ca},
                                         {"KERNELSERVE_CLIENT_CERT", dir / "alice.pem"},
                                         {"KERNELSERVE_CLIENT_KEY", dir / "alice.key"}},
                                        named()))),
            "alice");
  EXPECT_TRUE(Fails(Client::Connect(named(), {.tls_ca = ca}), kUnavailable));
  const client::ClientOptions mismatched = {
      .tls_ca = ca, .client_cert = dir / "alice.pem", .client_key = dir / "localhost.key"};
  EXPECT_TRUE(IsInvalid(Client::Connect(named(), mismatched), {"not that of the client cert"}));
}

TEST(Access, TokensComeFromOptionsVariablesAndFiles) {
  const std::string alice(32, 'a');
  const std::string bob(32, 'b');
  const TempDir dir;
  const auto server =
      StartServer({"--tokens", dir.Write("tokens", StrCat("alice ", alice, "\nbob ", bob, "\n"))});
  const std::string& address = server->address();
  const std::map<std::string, std::string> as_bob = {{"KERNELSERVE_TOKEN", bob}};
  EXPECT_TRUE(Fails(Client::Connect(address), kUnauthenticated));
  EXPECT_TRUE(IsOk(Client::Probe(StrCat("unix:", dir / "none", ",", address))));
  EXPECT_TRUE(Fails(Client::Probe("unix:" + dir / "none"), kUnavailable, {"none"}));
  for (const std::string& saved :
       {bob, bob + "\r", " " + bob + " \r\n\r\n", "\xEF\xBB\xBF" + bob}) {
    EXPECT_EQ(IdentityOf(Connect(*server, {.token_file = dir.Write("token", saved)})), "bob");
  }
  EXPECT_TRUE(Fails(ConnectWith(as_bob, address, {.use_environment = false}), kUnauthenticated));
  EXPECT_EQ(IdentityOf(Must(ConnectWith(as_bob, address))), "bob");
  EXPECT_EQ(IdentityOf(Must(ConnectWith(as_bob, address, {.token = alice}))), "alice");

  const Client client =
      Must(ConnectWith({{"KERNELSERVE_TOKEN_FILE", dir.Write("token", alice + "\n")}}, address));
  const ResidentTensor tensor = Must(client.Put(Floats({1}, {2})));
  const std::string rotated(32, 'r');
  dir.Write("token", rotated);
  dir.Write("tokens", StrCat("alice ", rotated, "\n"));
  ASSERT_TRUE(Eventually([&] { return Client::Connect(address, {.token = rotated}).ok(); }));
  EXPECT_TRUE(Gives(client.Run(Add(tensor, tensor)), {4}));
}

TEST(Access, BadSettingsAreNamed) {
  const auto server = StartServer();
  const std::string good = server->address();
  // Links lack these roots, and must not fall back to plain text.
  EXPECT_TRUE(Fails(ConnectWith({{"GRPC_NOT_USE_SYSTEM_SSL_ROOTS", "1"}}, "tls://" + good),
                    kUnavailable, {"TLS"}));
  for (const std::string& address :
       {std::string(), good + ",", "tls://unix:" + good + "/s", std::string("unix:"),
        std::string("dns:///localhost"), std::string("localhost:99999")}) {
    EXPECT_TRUE(IsInvalid(Client::Connect(address), {"HOST:PORT"})) << address;
  }
  const TempDir dir;
  EXPECT_TRUE(IsInvalid(Client::Connect("unix:" + dir / std::string(200, 'x')), {"limit of 107"}));
  const auto connect = [&](const client::ClientOptions& options) {
    return Client::Connect(good, options).status();
  };
  EXPECT_TRUE(IsInvalid(connect({.token = "two words"}), {"one word"}));
  EXPECT_THAT(connect({.token = "two words"}).message(), testing::Not(HasSubstr("two")));
  EXPECT_TRUE(IsInvalid(connect({.token_file = dir / "none"}), {"none", "No such file"}));
  EXPECT_TRUE(IsInvalid(connect({.token_file = dir.Write("blank", "\n")}), {"is empty"}));
  EXPECT_TRUE(IsInvalid(connect({.token_file = dir.Write("utf16", std::string("\xff\xfet\0", 4))}),
                        {"saved as UTF-8"}));
  EXPECT_TRUE(IsInvalid(connect({.tls_ca = dir.Write("ca", "text")}), {"no PEM CERTIFICATE"}));
  EXPECT_TRUE(IsInvalid(connect({.client_cert = dir / "ca"}), {"key is not given"}));
  EXPECT_TRUE(IsInvalid(connect({.refresh_period = Seconds(0)}), {"refresh_period"}));
  EXPECT_TRUE(IsInvalid(Client::Connect(good + "," + good, {.session = "s"}), {"cannot join"}));
}

std::span<float> FloatsIn(const Region& region) {
  return {reinterpret_cast<float*>(region.memory().data()), region.memory().size() / sizeof(float)};
}

TEST(Access, ASocketAtAnyPathServesTunedAndProfiledRuns) {
  const auto server = StartServer();
  const TempDir dir;
  const std::string path = dir / "a %41?#b";
  std::filesystem::create_symlink(server->socket_address().substr(5), path);
  for (const bool links : {true, false}) {
    const client::ClientOptions options = {.links = links, .spin = Seconds(0.001)};
    EXPECT_EQ(Client::Connect("unix:" + dir / "none", options).status().reason(),
              ErrorReason::kNotRun);
    const Client client = Must(Client::Connect("unix://" + path, options));
    EXPECT_TRUE(Must(client.GetServerInfo()).may_share);
    Step step = Add(Floats({1}, {1}), Floats({1}, {2}));
    step.space = "full";
    const Result<RunResult> result = client.Run(step, {.profile = true});
    ASSERT_TRUE(Gives(result, {3}));
    EXPECT_FALSE(result->steps[0].launches.empty());
    EXPECT_TRUE(IsInvalid(client.Run(step, {.traceparent = StrCat("00-", std::string(32, 'a'), "-",
                                                                  std::string(16, 'b'), "-01\n")}),
                          {"traceparent"}));
  }
}

TEST(Access, ThreadsTakeTurnsOnTheConnectionsThatAServerAllows) {
  const auto server = StartServer({"--max-connections", "2"});
  const Client client = Must(Client::Connect(server->address(), {.retries = 0}));
  const ResidentTensor one = Must(client.Put(Floats({1}, {1})));
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&] {
      for (int call = 0; call < 25; ++call) EXPECT_TRUE(Gives(client.Run(Add(one, one)), {2}));
    });
  }
}

TEST(Access, AnAllocatedRegionHoldsInputsAndOutputs) {
  const auto server = StartServer();
  const Client client = Must(Client::Connect(server->socket_address()));
  std::optional<Region> region = Must(client.AllocateRegion(8 * sizeof(float)));
  const std::span<float> values = FloatsIn(*region);
  values[0] = 1;
  values[1] = 2;
  {
    const RegionTensor x = {*region, {kF32, {2}}};
    Step step = Add(x, Floats({2}, {10, 20}));
    EXPECT_TRUE(Gives(client.Run(step), {11, 22}));
    step.into = {{"out", {*region, 8}}};
    const RegionTensor sum = Must(client.Run(step)).shared();
    EXPECT_EQ(sum.spec, x.spec);
    const ResidentTensor resident = Must(client.Put(sum));
    ASSERT_TRUE(IsOk(client.GetInto(resident, RegionRange{*region, 20})));
    EXPECT_THAT(values, ElementsAre(1, 2, 11, 22, 0, 11, 22, 0));

    EXPECT_TRUE(IsInvalid(client.GetInto(resident, RegionRange{*region, 0, 4}), {}));
    EXPECT_FALSE(client.Put(RegionTensor{*region, x.spec, UINT64_MAX - 3}).ok());
    EXPECT_EQ(Must(client.ListRegions()).at(0).name, region->info().name);
  }
  region.reset();
  EXPECT_EQ(Must(client.GetServerInfo()).usage.regions, 0);

  const Region gone = Must(client.AllocateRegion(4));
  ASSERT_TRUE(IsOk(gone.Unregister()));
  FloatsIn(gone)[0] = 1;  // The memory is still this process's.
  EXPECT_TRUE(Fails(client.Put(RegionTensor{gone, {kF32, {1}}}), kNotFound));
  EXPECT_TRUE(IsInvalid(client.AllocateRegion(0), {"one byte"}));
  EXPECT_TRUE(Fails(client.AllocateRegion(UINT64_MAX), kResourceExhausted, {"cannot share"}));
}

Step FillWithThrees(const Client& client, const Region& region) {
  const std::vector<float> ones(FloatsIn(region).size(), 1);
  Step step = Add(Must(client.Put(Floats({std::ssize(ones)}, ones))), Floats({}, {2}));
  step.into = {{"out", {region}}};
  return step;
}

TEST(Access, NothingIsWrittenToARegionAfterItsCallHasFailed) {
  const auto server = StartServer();
  const Client client = Must(Client::Connect(server->socket_address()));
  const Region region = Must(client.AllocateRegion(8 << 20));
  const std::span<float> values = FloatsIn(region);
  const Step fill = FillWithThrees(client, region);
  const Seconds whole(Must(client.Run(fill)).transfer.total_us / 1e6);
  for (int part = 0; part < 20; ++part) {
    const Status status = client.Run(fill, {.timeout = whole * part / 20}).status();
    EXPECT_TRUE(status.ok() || Fails(status, kDeadlineExceeded));
    EXPECT_NE(status.reason(), ErrorReason::kOutputUnsafe);
    std::ranges::fill(values, 7);
    ASSERT_TRUE(Eventually([&] { return UsageOf(*server).running_requests == 0; }));
    EXPECT_EQ(std::ranges::count(values, 7), values.size());
    ASSERT_TRUE(IsOk(client.Run(fill))) << "the region must stay usable";
    EXPECT_EQ(std::ranges::count(values, 3), values.size());
  }
  const std::vector<client::RegionInfo> regions = Must(client.ListRegions());
  ASSERT_EQ(regions.size(), 1);
  EXPECT_EQ(regions[0].name, region.info().name);
}

TEST(Access, ARegionIsCalledUnsafeWhenTheServerCannotLetGo) {
  const auto server = StartServer();
  const Client client =
      Must(Client::Connect(server->socket_address(), {.connect_timeout = Seconds(3)}));
  const Region region = Must(client.AllocateRegion(4));
  const Step fill = FillWithThrees(client, region);
  server->Freeze();
  const Status status = client.Run(fill, {.timeout = Seconds(0.5)}).status();
  server->Resume();
  EXPECT_TRUE(Fails(status, kDeadlineExceeded, {"unsafe"}));
  EXPECT_EQ(status.reason(), ErrorReason::kOutputUnsafe);
  EXPECT_TRUE(IsOk(client.Run(fill)));
  EXPECT_TRUE(Eventually([&] { return Must(client.ListRegions()).size() == 1; }));
}

TEST(Access, AChangeInPlaceReadsNoRegionAfterItsCallHasFailed) {
  const auto server = StartServer();
  const Client client = Must(Client::Connect(server->socket_address()));
  const Region region = Must(client.AllocateRegion(8 << 20));
  const std::span<float> gradient = FloatsIn(region);
  const TensorSpec spec = {kF32, {std::ssize(gradient)}};
  const client::ResidentTensor weights = Must(client.Zeros(spec));
  const Step update = {.op = "sgd_step",
                       .inputs = {{"param", weights}, {"grad", RegionTensor{region, spec}}},
                       .attrs = {{"lr", 1.0}}};
  const Seconds whole(Must(client.Run(update)).transfer.total_us / 1e6);
  for (int part = 0; part < 20; ++part) {
    std::ranges::fill(gradient, 0);
    static_cast<void>(client.Run(update, {.timeout = whole * part / 40}));
    gradient.back() = 1;
    ASSERT_TRUE(Eventually([&] { return UsageOf(*server).running_requests == 0; }));
  }
  EXPECT_TRUE(SameTensor(Must(client.Get(weights)), Must(client.Get(Must(client.Zeros(spec))))));
}

TEST(Access, ARegionIsCalledUnsafeWhenItsJoinedSessionIsClosedUnderACall) {
  const auto server = StartServer();
  std::optional<Client> owner = Must(Client::Connect(server->socket_address()));
  const Client guest =
      Must(Client::Connect(server->socket_address(), {.session = owner->session()}));
  const auto is_running = [&] { return UsageOf(*server).running_requests > 0; };
  const client::ResidentTensor a = Must(guest.Zeros({kF32, {6000, 6000}}));
  Step gemm = {.op = "gemm", .inputs = {{"a", a}, {"b", a}}};
  gemm.into = {{"out", {Must(guest.AllocateRegion(4 * 6000 * 6000))}}};
  const std::jthread closer([&] {
    for (int tries = 0; tries < 1000 && !is_running(); ++tries) {
    }
    owner.reset();
  });
  const Status status = guest.Run(gemm, {.timeout = Seconds(0.5)}).status();
  EXPECT_TRUE(status.reason() == ErrorReason::kOutputUnsafe || !is_running()) << status;
}

TEST(Access, OtherRegionsAreRegisteredByKeyOrHandle) {
  const auto server = StartServer();
  const Client client = Must(Client::Connect(server->socket_address()));
  const Client remote = Must(Client::Connect(server->address()));
  const std::string key = StrCat("/kernelserve-test-", getpid());
  const int object = shm_open(key.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  std::array<float, 4> values = {9, 3, 4, 9};
  EXPECT_EQ(pwrite(object, values.data(), sizeof(values), 0), sizeof(values));
  const Result<Region> region = client.RegisterPosixRegion(key, 4, 12);
  EXPECT_TRUE(Fails(remote.RegisterPosixRegion(key, 4, 12), kPermissionDenied));
  shm_unlink(key.c_str());
  ASSERT_TRUE(IsOk(region));
  EXPECT_EQ(region->info().key, key);
  Step step = Add(RegionTensor{*region, {kF32, {1}}}, RegionTensor{*region, {kF32, {1}}, 4});
  step.into = {{"out", {*region, 8}}};
  EXPECT_TRUE(IsOk(client.Run(step)));
  EXPECT_EQ(pread(object, values.data(), sizeof(values), 0), sizeof(values));
  EXPECT_THAT(values, ElementsAre(9, 3, 4, 7));
  close(object);

  EXPECT_FALSE(Must(remote.GetServerInfo()).may_share);
  EXPECT_TRUE(Fails(remote.AllocateRegion(4), kFailedPrecondition, {"unix:PATH"}));
  const std::array<std::byte, 64> handle{};
  EXPECT_TRUE(Fails(client.RegisterIpcRegion(handle, 0, 4), kFailedPrecondition, {"cpu"}));
  EXPECT_TRUE(IsInvalid(client.RegisterIpcRegion(std::span(handle).first(8), 0, 4), {"64 bytes"}));
}

}  // namespace
}  // namespace kernelserve::test
