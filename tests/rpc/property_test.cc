// Seeded property tests: whatever a caller sends, it gets a plain refusal or a result, and the
// next request works.
#include <google/protobuf/descriptor.pb.h>

#include <bit>
#include <limits>
#include <map>

#include "kernels/harness/rng.h"
#include "tests/rpc/test_server.h"

namespace kernelserve::testing {
namespace {

using google::protobuf::FieldDescriptor;

// Changes messages through reflection, so that a new field is covered without a change here.
class Mutator {
 public:
  Mutator(uint32_t seed, std::vector<std::string> words) : rng_(seed), words_(std::move(words)) {}

  std::string MutateFields(const Message& valid) {
    const std::unique_ptr<Message> message(valid.New());
    message->CopyFrom(valid);
    for (size_t i = 1 + Below(3); i > 0; --i) MutateField(*message);
    return message->SerializeAsString();
  }

  std::string MutateBytes(const Message& valid) {
    std::string bytes = valid.SerializeAsString();
    for (size_t i = 1 + Below(3); i > 0; --i) {
      const size_t at = Below(bytes.size() + 1);
      const auto byte = static_cast<char>(Below(256));
      const auto inserted = rng_.Pick<std::string>(
          {"", {byte}, {byte}, std::string(9, '\xff'), bytes.substr(Below(at + 1), 24)});
      bytes.replace(at, rng_.Pick<size_t>({0, 1, 1, 1, 4, std::string::npos}), inserted);
    }
    return bytes;
  }

 private:
  size_t Below(size_t bound) { return rng_.Between(0, static_cast<int64_t>(bound) - 1); }
  const std::string& Word() { return words_[Below(words_.size())]; }

  int64_t Integer() {
    using Range = std::numeric_limits<int64_t>;
    if (rng_.OneIn(2)) return rng_.Between(0, 4);
    return rng_.Pick<int64_t>({-1, 9, 255, 100'000, 1 << 26, int64_t{1} << 31,
                               (int64_t{1} << 32) - 1, int64_t{1} << 44, Range::max(),
                               Range::min()});
  }

  double Real() {
    using Range = std::numeric_limits<double>;
    return rng_.Pick<double>({0, 1, -1, 1e-300, 1e300, Range::infinity(), Range::quiet_NaN()});
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the schema, which has no cycles.
  void MutateField(Message& message) {
    const auto& type = *message.GetDescriptor();
    if (type.field_count() == 0) return;
    const auto& access = *message.GetReflection();
    std::vector<const FieldDescriptor*> present;
    access.ListFields(message, &present);
    const FieldDescriptor* field = present.empty() || Below(4) == 0
                                       ? type.field(static_cast<int>(Below(type.field_count())))
                                       : present[Below(present.size())];
    if (Below(12) == 0) {
      access.ClearField(&message, field);
    } else if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE) {
      SetScalar(message, field);
    } else if (!field->is_repeated()) {
      MutateField(*access.MutableMessage(&message, field));
    } else if (const int index =
                   static_cast<int>(Below((4 * access.FieldSize(message, field)) + 1));
               index == 0) {
      MutateField(*access.AddMessage(&message, field));
    } else {
      MutateField(*access.MutableRepeatedMessage(&message, field, (index - 1) / 4));
    }
  }

  // Merging an encoded field sets a single one and appends to a repeated one, whatever its type.
  void SetScalar(Message& message, const FieldDescriptor* field) {
    if (message.GetDescriptor()->options().map_entry()) {  // These do not take a merge.
      message.GetReflection()->SetString(&message, field, Word());
      return;
    }
    google::protobuf::UnknownFieldSet fields;
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
      fields.AddLengthDelimited(field->number(), Word());
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
      fields.AddFixed64(field->number(), std::bit_cast<uint64_t>(Real()));
    } else {
      fields.AddVarint(field->number(), Integer());
    }
    std::string bytes;
    EXPECT_TRUE(fields.SerializeToString(&bytes) && message.MergeFromString(bytes));
  }

  Rng rng_;
  std::vector<std::string> words_;
};

struct Sample {
  const char* path;
  std::shared_ptr<Message> request;
};

template <typename Request>
Sample Valid(const char* path, const std::string& text) {
  return {path, std::make_shared<Request>(FromText<Request>(text))};
}

std::vector<Sample> ValidRequests(const std::string& sealed, const std::string& unsealed) {
  const std::string handle = StrCat("handle: '", sealed, "'");
  const std::string inline_x =
      "inputs { key: 'x' value { tensor { spec { dtype: I32 shape: 2 } } } }";
  const std::string run = StrCat(
      "payloads: 'abcdefgh' id: 'i' max_inline_bytes: 8 steps { op: 'copy' ", inline_x,
      " attrs { key: 'workspace' value { int_value: 3 } } outputs { delivery: DELIVERY_AUTO } }"
      " steps { op: 'mul' inputs { key: 'x' value { from_step { output: 'negated' } } }"
      "   inputs { key: 'w' value { ",
      handle,
      " } } outputs { name: 'out' } kernel: 'fake' }"
      " steps { op: 'check' ",
      inline_x,
      " attrs { key: 'seconds' value { float_value: 1 } } }"
      " steps { op: 'append' inputs { key: 'state' value { ",
      handle,
      " } } }"
      " steps { op: 'iota' attrs { key: 'n' value { int_value: 4 } }"
      "   outputs { delivery: DELIVERY_RESIDENT } }");
  return {
      Valid<v1::RunRequest>(wire::kRunPath, run),
      Valid<v1::RunRequest>(wire::kRunPath, run),
      {wire::kRunPath, std::make_shared<v1::RunRequest>(IotaRequest(2))},
      Valid<v1::RunRequest>(wire::kRunStreamPath, run),
      Valid<v1::BenchmarkRequest>(
          wire::kBenchmarkPath,
          StrCat(
              "op: 'mul' samples: 2 warmups: 0 payloads: 'abcdefgh' ", inline_x,
              " inputs { key: 'w' value { random { spec { dtype: I32 shape: 2 } scale: 2 } } }")),
      Valid<v1::CreateTensorRequest>(wire::kCreateTensorPath,
                                     "spec { dtype: F16 shape: [2, 3] } zeros: true"),
      Valid<v1::WriteTensorRequest>(wire::kWriteTensorPath,
                                    StrCat("handle: '", unsealed, "' offset: 1 data: 'ab'")),
      Valid<v1::ReadTensorRequest>(wire::kReadTensorPath,
                                   handle + " offset: 1 length: 4 chunk_bytes: 3"),
      Valid<v1::SealTensorRequest>(wire::kSealTensorPath, handle),
      Valid<v1::ListTensorsRequest>(wire::kListTensorsPath, StrCat("handles: '", sealed, "'")),
      Valid<v1::OpenSessionRequest>(wire::kOpenSessionPath, "idle_seconds: 5"),
      Valid<v1::ListOpsRequest>(wire::kListOpsPath, "op: 'copy'"),
  };
}

class Fuzz : public ::testing::Test {
 protected:
  void SetUp() override {
    server_.rig.ops.Open();
    server_.rig.session = server_.rig.store().OpenSession(0)->name;
    sealed_ = server_.rig.Put({1, 2});
    unsealed_ = server_.rig.Create(IntsSpec(2))->handle;
    samples_ = ValidRequests(sealed_, unsealed_);
  }

  Status Send(const char* path, const std::string& bytes) {
    const auto call = server_.Open(path, {server_.rig.session});
    call->WriteBytes(bytes);
    call->CloseWrites();
    return call->Finish();
  }

  // Returns how often each status came.
  std::map<StatusCode, int> SendMutants(std::string (Mutator::*mutate)(const Message&)) {
    std::map<StatusCode, int> seen;
    for (uint32_t seed = 0; seed < 3000; ++seed) {
      Mutator mutator(seed, {"", "x", "w", "n", "out", "negated", "state", "digits", "workspace",
                             "copy", "iota", "check", "append", "fake:", "abcdefgh", "%s\n\"",
                             sealed_, unsealed_, std::string(5000, 'a')});
      const Sample& sample = samples_[seed % samples_.size()];
      const Status status = Send(sample.path, (mutator.*mutate)(*sample.request));
      EXPECT_TRUE(IsPlainAnswer(status)) << "seed " << seed << ": " << status;
      ++seen[status.code()];
      if (seed % 100 == 0) ExpectValidRequestsWork();
    }
    EXPECT_TRUE(Ok(server_.rig.store().CloseSession(server_.rig.session)));
    EXPECT_TRUE(Eventually([&] { return server_.rig.usage().memory.host_bytes == 0; }));
    EXPECT_EQ(server_.rig.usage().memory.device_bytes, 0);
    return seen;
  }

 private:
  static bool IsPlainAnswer(const Status& status) {
    using enum StatusCode;
    const std::array refusals = {kInvalidArgument,    kNotFound, kResourceExhausted,
                                 kFailedPrecondition, kAborted,  kOutOfRange};
    return status.ok() ||
           (std::ranges::count(refusals, status.code()) > 0 && !status.message().empty());
  }

  void ExpectValidRequestsWork() {
    for (const Sample& sample : samples_) {
      const Status status = Send(sample.path, sample.request->SerializeAsString());
      // A mutant may have filled and sealed the tensor that is written to.
      if (status.message().find("is sealed") != std::string::npos) continue;
      EXPECT_TRUE(Ok(status)) << sample.path;
    }
  }

  TestServer server_{{.limits = {.benchmark_runs = 300}}};
  std::string sealed_;
  std::string unsealed_;
  std::vector<Sample> samples_;
};

TEST_F(Fuzz, MutatedBytes) {
  std::map<StatusCode, int> seen = SendMutants(&Mutator::MutateBytes);
  EXPECT_GT(seen[StatusCode::kOk], 100);
  EXPECT_GT(seen[StatusCode::kInvalidArgument], 1000);
}

TEST_F(Fuzz, MutatedFields) {
  std::map<StatusCode, int> seen = SendMutants(&Mutator::MutateFields);
  // The mutants must get past the parser, and reach each kind of check.
  for (const StatusCode code :
       {StatusCode::kOk, StatusCode::kInvalidArgument, StatusCode::kNotFound,
        StatusCode::kResourceExhausted, StatusCode::kOutOfRange}) {
    EXPECT_GT(seen[code], 5) << StatusCodeName(code);
  }
}

}  // namespace
}  // namespace kernelserve::testing
