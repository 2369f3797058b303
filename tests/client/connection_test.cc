// What the client sends, and what it sends again, as a scripted server sees it. The retries
// that both clients share are in tests/conformance.
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <deque>
#include <mutex>

#include "kernelserve/client.h"
#include "kernelserve/v1/service.pb.h"
#include "proto/wire.h"
#include "proto/wire_channel.h"
#include "proto/wire_convert.h"
#include "tests/client/support.h"

namespace kernelserve::test {
namespace {

using client::Client;
using client::Seconds;
using client::Step;
using enum ErrorReason;
using enum StatusCode;
using Clock = std::chrono::steady_clock;

// Has one operator, which changes `state`. Refuses runs as its script says.
class ScriptedServer : public grpc::CallbackGenericService {
 public:
  struct Seen {
    v1::RunRequest request;
    std::map<std::string, std::string> metadata;
    Clock::time_point time = Clock::now();
  };

  explicit ScriptedServer(std::deque<Status> script = {}) : script_(std::move(script)) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.RegisterCallbackGenericService(this);
    server_ = builder.BuildAndStart();
  }

  std::string address() const { return StrCat("127.0.0.1:", port_); }
  Client Connect(const client::ClientOptions& options = {}) const {
    return Must(Client::Connect(address(), options));
  }
  std::vector<Seen> runs() const {
    const std::scoped_lock lock(mutex_);
    return runs_;
  }
  std::vector<std::string> released_keys() const {
    const std::scoped_lock lock(mutex_);
    return released_keys_;
  }

 private:
  struct Reactor : grpc::ServerGenericBidiReactor {
    Reactor(ScriptedServer& owner, grpc::GenericCallbackServerContext& call)
        : server(owner), context(call) {
      StartRead(&message);
    }
    void OnReadDone(bool /*ok*/) override {
      const Status status = server.Answer(context, message);
      if (status.ok()) return StartWriteAndFinish(&message, {}, {});
      context.AddTrailingMetadata(wire::kRetryAfterKey, StrCat(status.retry_after_ms()));
      context.AddTrailingMetadata(wire::kReasonKey, StrCat(ErrorReasonName(status.reason())));
      Finish(wire::ToGrpc(status));
    }
    void OnDone() override { delete this; }

    ScriptedServer& server;
    grpc::GenericCallbackServerContext& context;
    grpc::ByteBuffer message;
  };

  grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext* call) override {
    return new Reactor(*this, *call);
  }

  Status Answer(const grpc::GenericCallbackServerContext& context, grpc::ByteBuffer& message) {
    const grpc::ByteBuffer request = std::exchange(message, wire::Encode(v1::ListOpsResponse()));
    if (context.method() == wire::kListOpsPath) {
      v1::ListOpsResponse ops;
      v1::InputSchema& state = *ops.add_ops()->add_inputs();
      state.set_name("state");
      state.set_in_place(true);
      message = wire::Encode(ops);
    } else if (context.method() == wire::kReleaseTensorsPath) {
      v1::ReleaseTensorsRequest release;
      KS_RETURN_IF_ERROR(wire::Decode(request, release).status());
      const std::scoped_lock lock(mutex_);
      for (const std::string& key : release.release_keys()) released_keys_.push_back(key);
    } else if (context.method() == wire::kRunPath) {
      const std::scoped_lock lock(mutex_);
      Seen& seen = runs_.emplace_back();
      KS_RETURN_IF_ERROR(wire::Decode(request, seen.request).status());
      for (const auto& [key, value] : context.client_metadata()) {
        seen.metadata[{key.begin(), key.end()}] = {value.begin(), value.end()};
      }
      if (runs_.size() <= script_.size()) return script_[runs_.size() - 1];
      v1::RunResponse reply;
      v1::StepResult& step = *reply.add_steps();
      step.set_candidates_timed(3);
      step.add_launches()->set_name("only");
      message = wire::Encode(reply);
    }
    return {};
  }

  const std::deque<Status> script_;
  mutable std::mutex mutex_;
  std::vector<Seen> runs_;
  std::vector<std::string> released_keys_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

Status Busy(int32_t milliseconds) {
  return ResourceExhausted("busy").WithRetryAfterMs(milliseconds);
}

// With links, and without.
using EitherCarrier = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Connection, EitherCarrier, testing::Bool());

TEST_P(EitherCarrier, SendsTheCallsOptions) {
  const ScriptedServer server;
  const Client client =
      server.Connect({.links = GetParam(), .spin = Seconds(0.001), .token = "0123456789abcdef"});
  const std::string trace = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";
  const client::RunResult result =
      Must(client.Run(Step{.op = "op", .space = "full"}, {.priority = client::Priority::kHigh,
                                                          .profile = true,
                                                          .request_id = "r",
                                                          .traceparent = trace}));
  EXPECT_EQ(result.steps[0].candidates_timed, 3);
  EXPECT_EQ(result.steps[0].launches.at(0).name, "only");
  EXPECT_EQ(result.replica, server.address());
  ASSERT_TRUE(IsOk(client.Run(Step{"op"})));

  std::vector<ScriptedServer::Seen> runs = server.runs();
  EXPECT_NE(runs[0].metadata.contains("user-agent"), GetParam()) << "only channels send one";
  EXPECT_EQ(runs[0].metadata["authorization"], "Bearer 0123456789abcdef");
  EXPECT_EQ(runs[0].metadata["traceparent"], trace);
  EXPECT_EQ(runs[0].request.priority(), v1::PRIORITY_HIGH);
  EXPECT_TRUE(runs[0].request.profile());
  EXPECT_EQ(runs[0].request.id(), "r");
  EXPECT_EQ(runs[0].request.steps(0).space(), "full");
  EXPECT_FALSE(runs[1].metadata.contains("traceparent"));
  EXPECT_TRUE(IsInvalid(client.Run(Step{"op"}, {.traceparent = trace + "\n"}), {"traceparent"}));
  EXPECT_TRUE(IsInvalid(client.Run(Step{"op"}, {.traceparent = "00-12"}), {"traceparent"}));
}

TEST_P(EitherCarrier, WaitsOutHintedRefusals) {
  const ScriptedServer server({Busy(20), Busy(20)});
  const Client client = server.Connect({.links = GetParam(), .retry_time = Seconds(200)});
  EXPECT_TRUE(IsOk(client.Run(Step{"op"})));
  const std::vector<ScriptedServer::Seen> runs = server.runs();
  ASSERT_EQ(runs.size(), 3);
  EXPECT_GE(runs[1].time - runs[0].time, std::chrono::milliseconds(20));
  EXPECT_GE(runs[2].time - runs[1].time, std::chrono::milliseconds(40));
}

TEST_P(EitherCarrier, SaysNotRunOnlyIfNoAttemptMayHave) {
  const Status refusal = Unavailable("going").WithReason(kNotRun);
  const ScriptedServer server({refusal, refusal, Unavailable("reset"), refusal});
  const Client client = server.Connect({.links = GetParam()});
  EXPECT_EQ(client.Run(Step{"op"}).status().reason(), kNotRun);
  EXPECT_EQ(client.Run(Step{"op"}).status().reason(), kNone);
  EXPECT_EQ(server.runs().size(), 4);
  EXPECT_EQ(Client::Connect("unix:" + TempDir() / "none", {.links = GetParam()}).status().reason(),
            kNotRun);
}

TEST(Connection, ReleasesWhatARequestWithNoReplyMayHaveKept) {
  const ScriptedServer server({InvalidArgument("bad"), DeadlineExceeded("late")});
  {
    const Client client = server.Connect({.session = client::kDefaultSession});
    for (int i = 0; i < 2; ++i) EXPECT_FALSE(client.Run(Step{.op = "op", .keep = true}).ok());
  }
  EXPECT_THAT(server.released_keys(), ElementsAre(server.runs().at(1).request.release_key()));
}

TEST(Connection, NoWaitPassesTheRetryTime) {
  constexpr int32_t kHour = 3'600'000;
  const ScriptedServer server({Busy(kHour)});
  EXPECT_EQ(server.Connect().Run(Step{"op"}).status().retry_after_ms(), kHour);
  EXPECT_EQ(server.runs().size(), 1);
}

TEST(Connection, WeightsAreNotChangedInPlace) {
  const ScriptedServer server;
  const Step step = {"op", {{"state", client::Weights(Floats({}, {1}))}}};
  EXPECT_TRUE(IsInvalid(server.Connect().Run(step), {"changes it in place"}));
  EXPECT_THAT(server.runs(), IsEmpty());
}

TEST(Connection, ReadsTokenFilesAsEditorsSaveThem) {
  const ScriptedServer server;
  const TempDir dir;
  for (const char* content : {"token", "token\r", " token \r\n\r\n", "\xEF\xBB\xBFtoken\r\n"}) {
    ASSERT_TRUE(IsOk(server.Connect({.token_file = dir.Write("token", content)}).Run(Step{"op"})));
    EXPECT_EQ(server.runs().back().metadata["authorization"], "Bearer token");
  }
}

TEST(Connection, BadSettingsAreNamed) {
  const ScriptedServer server;
  const std::string good = server.address();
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

}  // namespace
}  // namespace kernelserve::test
