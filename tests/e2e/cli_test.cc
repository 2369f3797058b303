// The `kernelserve` command as its users type it.
#include <nlohmann/json.hpp>

#include "cli/files/tensor_file.h"
#include "tests/e2e/fixture.h"

namespace kernelserve::test {
namespace {

using enum DType;
using cli::NamedTensors;
using Json = nlohmann::json;

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

class Command : public EndToEnd {
 protected:
  static Outcome Call(const Arguments& arguments) {
    Process process(arguments, {"KERNELSERVE_SERVER=" + server().address()});
    const int status = process.Wait();
    return {status, process.out(), process.err()};
  }

  static Json CallForJson(Arguments arguments) {
    arguments.emplace_back("--json");
    const Outcome outcome = Call(arguments);
    if (outcome.status != 0) throw std::runtime_error(outcome.err);
    return Json::parse(outcome.out);
  }

  std::string Path(const std::string& name) const { return dir_ / name; }
  std::string Write(const std::string& name, const std::string& content) const {
    return dir_.Write(name, content);
  }

  std::string Save(const std::string& name, const NamedTensors& tensors) const {
    cli::Notes notes;
    EXPECT_TRUE(IsOk(cli::WriteTensors(Path(name), tensors, notes)));
    return Path(name);
  }

  NamedTensors Load(const std::string& name) const {
    cli::Notes notes;
    NamedTensors tensors;
    const cli::TensorFile file = Must(cli::TensorFile::Open(Path(name)));
    for (const std::string& key : file.names()) tensors[key] = Must(file.Read(key, notes));
    return tensors;
  }

 private:
  TempDir dir_;
};

TEST_F(Command, RunsGemmFromNpyFiles) {
  const Tensor a = Normal(kF32, {5, 7});
  const Tensor b = Normal(kF32, {3, 7});
  const Outcome outcome = Call({"run", "gemm", "--server", server().address(),
                                "a=" + Save("a.npy", {{"", a}}), "--attr", "trans_b=true",
                                "b=" + Save("b.npy", {{"", b}}), "--out", Path("result.npz")});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr(" on " + device()));
  EXPECT_THAT(outcome.out, HasSubstr("f32[5,3]"));
  EXPECT_TRUE(
      MatchesReference({"gemm", {{"a", a}, {"b", b}}, {{"trans_b", true}}}, Load("result.npz")));
}

TEST_F(Command, RunsTriMulFromACheckpoint) {
  const Step step = TriMul(kF32, 8, 32, 16);
  NamedTensors checkpoint = {{"trunk.1.attention.norm.weight", Normal(kF32, {32})}};
  for (const auto& [name, input] : step.inputs) {
    if (name != "x") checkpoint["trunk.1.tri." + name] = std::get<Tensor>(input);
  }
  Arguments arguments = {
      "run",      "trimul",
      "--inputs", Save("batch.npz", {{"x", std::get<Tensor>(step.inputs.at("x"))}}),
      "--inputs", Save("model.safetensors", checkpoint),
      "--out",    Path("result.safetensors")};
  const Outcome miss = Call(arguments);
  EXPECT_EQ(miss.status, 2);
  EXPECT_THAT(miss.err, HasSubstr("'trunk.1.tri.norm.weight'"));
  EXPECT_THAT(miss.err, HasSubstr("try the prefix 'trunk.1.tri'"));

  arguments.insert(arguments.end(), {"--prefix", "trunk.1.tri"});
  EXPECT_TRUE(IsKernelOf("trimul", device(), CallForJson(arguments).at("kernel")));
  EXPECT_TRUE(MatchesReference(step, Load("result.safetensors")));
}

TEST_F(Command, CastsInputsAndSavesExtraOutputs) {
  const Tensor x = Normal(kF32, {1, 9, 2, 64});
  const Json report = CallForJson(
      {"run", "attention", "--inputs", Save("qkv.npz", {{"q", x}, {"k", x}, {"v", x}}), "--dtype",
       "bfloat16", "--attr", "causal", "--extra-output", "lse", "--out", Path("o.safetensors")});
  EXPECT_EQ(report.at("outputs").at("out").at("dtype"), "bf16");
  const Tensor cast = Must(x.Cast(kBF16));
  EXPECT_TRUE(MatchesReference({.op = "attention",
                                .inputs = {{"q", cast}, {"k", cast}, {"v", cast}},
                                .attrs = {{"causal", true}},
                                .outputs = {"lse"}},
                               Load("o.safetensors")));
}

TEST_F(Command, SavesWhatAnOperatorChangesInPlace) {
  const Tensor token = Floats({1, 1, 1}, {9});
  const Tensor cache = Floats({1, 2, 1, 1}, {1, 2});
  const std::string inputs =
      Save("in.npz", {{"k", token}, {"v", token}, {"k_cache", cache}, {"v_cache", cache}});
  CallForJson({"run", "kv_append", "--inputs", inputs, "slots=1", "--out", Path("caches.npz")});
  EXPECT_THAT(Load("caches.npz").at("k_cache").ToFloats(), ElementsAre(1, 9));
}

TEST_F(Command, SaysOnceThatFloat64IsNarrowed) {
  std::string npy =
      ReadFile(Save("x.npy", {{"", Must(Tensor::FromInts({kI64, {2}}, Shape{0, 0}))}}));
  const std::string path = Write("x.npy", npy.replace(npy.find("<i8"), 3, "<f8"));
  const Outcome outcome = Call({"run", "add", "a=" + path, "b=" + path});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.err, "note: float64 inputs are computed as f32\n");
}

TEST_F(Command, ExplainsMistakesAndKeepsTheOldOutput) {
  const std::string good = Save("good.npy", {{"", Normal(kF32, {4, 4})}});
  const std::string cut = Write("cut.npy", ReadFile(good).substr(0, 150));
  const std::string old = Write("old.npy", "precious");
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"run", "gemm", "a=" + good, "b=" + cut, "--out", old}, "cut.npy"},
      {{"run", "gemm", "a=" + good, "b=1,2", "--out", old}, "f32[2]"},
      {{"run", "add", "a=1", "b=1", "--attr", "gain=2", "--out", old}, "'gain'"},
      {{"run", "add", "a=1", "b=1", "--kernel", "magic"}, "'magic'"},
      {{"run", "add", "a=1", "b=f32[2]"}, "only `bench`"},
      {{"run", "add", "a=1", "b=1", "--out", Path("absent/out.npy")}, "absent/out.npy"},
      {{"run", "attention", "--extra-output", "lse", "--out", old}, "holds one tensor"},
      {{"run", "add", "a=1", "b=" + good + ":key"}, "has no name"},
      {{"bench", "add", "a=1", "b=1", "--samples", "0"}, "samples is 0"},
      {{"run", "gemm", "--attr", "trans_b=true", "alpha=2"}, "put --attr before"},
      {{"run", "gemn"}, "'gemn'"},
      {{"ops", "gemn"}, "'gemn'"},
      {{"status", "--nonsense"}, "--nonsense"},
      {{"serve", "--host-bytes", "lots"}, "'lots' is not a size"},
      {{"frobnicate"}, "frobnicate"},
      {{}, "Subcommands"},
  };
  for (const auto& [arguments, cause] : cases) {
    const Outcome outcome = Call(arguments);
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
  EXPECT_EQ(ReadFile(old), "precious");
  EXPECT_EQ(Json::parse(Call({"run", "gemn", "--json"}).out).at("error").at("code"),
            "INVALID_ARGUMENT");
}

TEST_F(Command, Benchmarks) {
  const Arguments arguments = {"bench",
                               "grouped_gemm",
                               "x=bf16[48,64]",
                               "w=bf16[2,32,64]:uniform",
                               "split_sizes=40,8",
                               "--samples",
                               "4"};
  const Json report = CallForJson(arguments);
  EXPECT_TRUE(IsKernelOf("grouped_gemm", device(), report.at("kernel")));
  EXPECT_EQ(report.at("samples_us").size(), 4);
  EXPECT_THAT(Call(arguments).out, HasSubstr("TFLOP/s"));
}

TEST_F(Command, DescribesTheServer) {
  const Json status = CallForJson({"status"});
  EXPECT_EQ(status.at("device").at("id"), device());
  EXPECT_EQ(Call({"--version"}).out, "kernelserve " + status.value("version", "") + "\n");
  EXPECT_THAT(Call({"status"}).out, HasSubstr("serving"));
  EXPECT_THAT(Call({"ops"}).out, HasSubstr("grouped_gemm"));
  EXPECT_THAT(Call({"ops", "gemm"}).out, HasSubstr("trans_b"));
  EXPECT_EQ(CallForJson({"ops"}).at("ops").size(), Must(client().ListOps()).size());
}

TEST_F(Command, PrefersAFlagToItsVariable) {
  const Server other;
  for (Arguments arguments : std::vector<Arguments>{
           {"run", "add", "a=1", "b=1"}, {"bench", "add", "a=1", "b=1"}, {"ops"}, {"status"}}) {
    arguments.insert(arguments.end(), {"--server", server().address(), "--timeout", "60"});
    Process process(arguments, {"KERNELSERVE_SERVER=" + other.address(), "KERNELSERVE_TIMEOUT=soon",
                                "KERNELSERVE_HOST_BYTES=lots"});
    EXPECT_EQ(process.Wait(), 0) << process.err();
  }
  EXPECT_THAT(other.Metrics(), testing::Not(HasSubstr("rpc=\"ServerInfo\"")));
}

TEST_F(Command, RunsTheSelftest) {
  const Outcome outcome =
      Call({"selftest", "--device", device(), "--op", "add", "--tier", "small", "--json"});
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(Json::parse(outcome.out).dump(), HasSubstr("\"add."));
  EXPECT_EQ(Json::parse(Call({"selftest", "--op", "gemn", "--json"}).out).at("error").at("code"),
            "INVALID_ARGUMENT");
}

TEST_F(Command, RunsOnPreloadedTensors) {
  const Step step = TriMul(kF32, 5, 8, 4);
  NamedTensors weights;
  for (const auto& [name, input] : step.inputs) weights["tri." + name] = std::get<Tensor>(input);
  const std::string x = "x=" + Save("x.npy", {{"", weights.extract("tri.x").mapped()}});
  const Server own({"KERNELSERVE_PRELOAD=" + Save("model.safetensors", weights)});
  const auto run = [&](Arguments arguments) {
    arguments.insert(arguments.end(), {"--server", own.address()});
    return Call(arguments);
  };
  ASSERT_EQ(run({"run", "trimul", x, "--inputs", "@tri", "--out", Path("y.npz")}).err, "");
  EXPECT_TRUE(MatchesReference(step, Load("y.npz")));
  EXPECT_EQ(run({"bench", "add", "a=@tri.norm.weight", "b=1"}).status, 0);
  EXPECT_THAT(run({"run", "add", "a=@nothing", "b=1"}).err, HasSubstr("'nothing' was not found"));
  EXPECT_THAT(run({"run", "trimul", x, "--inputs", "@try"}).err, HasSubstr("named 'try.'"));

  const Client other = own.Connect();
  EXPECT_TRUE(SameTensor(Must(other.Get(Must(other.Attach("tri.to_out.weight")))),
                         weights.at("tri.to_out.weight")));
}

TEST_F(Command, DoesNotServeWithABadPreload) {
  const std::string good = Save("good.safetensors", {{"w", Noise(3 << 20)}});
  for (const auto& [second, cause] :
       {std::pair{good, "is in both"},
        {Save("plain.npy", {{"", Noise(4)}}), "no name"},
        {Write("cut.safetensors", ReadFile(good).substr(0, 999)), "cut.safetensors"},
        {Path("absent.safetensors"), "No such file"},
        {Save("more.npz", {{"more", Noise(3 << 20)}}), "cannot preload 'more'"}}) {
    const Outcome outcome =
        Call({"serve", "--device", "cpu", "--listen", "127.0.0.1:0", "--metrics-listen", "off",
              "--device-bytes", "4MiB", "--ready-file", Path("ready"), "--preload", good,
              "--preload", second});
    EXPECT_NE(outcome.status, 0);
    EXPECT_THAT(outcome.err, HasSubstr(cause));
    EXPECT_FALSE(std::filesystem::exists(Path("ready")));
  }
}

}  // namespace
}  // namespace kernelserve::test
