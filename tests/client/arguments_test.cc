#include "cli/arguments.h"

#include "cli/inputs.h"
#include "tests/client/support.h"

namespace kernelserve::test {
namespace {

using cli::InputArguments;
using cli::Inputs;

TEST(Arguments, TakesSizesAsPeopleWriteThem) {
  for (const char* text : {"8GiB", "8g", "8G", "8Gi", "8 gib", "8192m", "8589934592"}) {
    EXPECT_EQ(Must(cli::ParseSize(text)), int64_t{8} << 30) << text;
  }
  EXPECT_EQ(Must(cli::ParseSize("1.5k")), 1536);
  EXPECT_EQ(Must(cli::ParseSize("2GB")), 2'000'000'000);
  for (const char* text : {"", "g", "-1", "8q", "8gibs", "1.2.3", "nan", "99999999t"}) {
    EXPECT_TRUE(IsInvalid(cli::ParseSize(text), {Quote(text)}));
  }
  EXPECT_EQ(cli::FormatSize(1536), "1.5 KiB");
  EXPECT_EQ(cli::FormatSize(1023), "1023 B");
}

TEST(Arguments, TakesSeconds) {
  EXPECT_EQ(Must(cli::ParseSeconds("0.5")), 0.5);
  EXPECT_EQ(Must(cli::ParseSeconds("30s")), 30);
  for (const char* text : {"", "s", "-1", "nan", "inf", "5m"}) {
    EXPECT_TRUE(IsInvalid(cli::ParseSeconds(text), {Quote(text)}));
  }
}

TEST(Arguments, TakesSpecsInEveryDTypeSpelling) {
  const std::map<std::string, DType> spellings = {{"bfloat16", DType::kBF16},
                                                  {"BF16", DType::kBF16},
                                                  {"torch.float16", DType::kF16},
                                                  {"half", DType::kF16}};
  for (const auto& [name, dtype] : spellings) {
    EXPECT_EQ(Must(cli::ParseRandomTensor(name + "[2, 3]")).spec, (TensorSpec{dtype, {2, 3}}));
  }
  const client::RandomTensor tensor = Must(cli::ParseRandomTensor("f32[]:uniform:2:-1"));
  EXPECT_THAT(tensor.spec.shape, IsEmpty());
  EXPECT_EQ(tensor.distribution, client::Distribution::kUniform);
  EXPECT_EQ(tensor.scale, 2);
  EXPECT_EQ(tensor.offset, -1);

  const std::map<std::string, std::string> bad = {
      {"f33[2]", "unknown dtype"}, {"f32[2", "not a spec"},   {"f32[2]x", "not a spec"},
      {"f32[2x3]", "'2x3'"},       {"f32[-2]", "negative"},   {"f32[2]:gauss", "'gauss'"},
      {"f32[2]:normal:x", "'x'"},  {"f32[1,,2]", "'' is not"}};
  for (const auto& [text, cause] : bad)
    EXPECT_TRUE(IsInvalid(cli::ParseRandomTensor(text), {cause}));
}

TEST(Arguments, TakesAttributes) {
  const std::vector<std::string> arguments = {"causal", "scale=0.5", "note=a=b"};
  EXPECT_EQ(Must(cli::ParseAttrs(arguments)),
            (Attrs{{"causal", "true"}, {"scale", "0.5"}, {"note", "a=b"}}));
  EXPECT_TRUE(IsInvalid(cli::ParseAttrs(std::vector<std::string>{"a=1", "a=2"}), {"twice"}));
}

TEST(HostTensor, CastsToNearestEven) {
  // bf16 has steps of 2 from 256 up.
  const Tensor cast = Must(Floats({4}, {257, 259, 257.01F, -261}).Cast(DType::kBF16));
  EXPECT_THAT(cast.ToFloats(), ElementsAre(256, 260, 258, -260));
}

TEST(HostTensor, ChecksWhatItIsBuiltFrom) {
  const TensorSpec pair = {DType::kI32, {2}};
  EXPECT_TRUE(IsInvalid(Tensor::FromFloats(pair, std::vector<float>(3)), {"2 elements", "got 3"}));
  EXPECT_TRUE(IsInvalid(Tensor::FromBytes(pair, std::vector<std::byte>(7)), {"8 bytes", "got 7"}));
  EXPECT_TRUE(IsInvalid(Tensor::FromInts(pair, Shape{0, int64_t{1} << 31}), {"does not fit i32"}));
  EXPECT_TRUE(IsInvalid(Tensor::Share(pair, nullptr), {"null"}));
  EXPECT_TRUE(IsInvalid(Tensor::Allocate({DType::kF32, {-1}}), {"negative"}));
}

class InputsTest : public testing::Test {
 protected:
  InputsTest() {
    cli::NamedTensors checkpoint = {{"norm.weight", Floats({1}, {-1})},
                                    {"norm.bias", Floats({1}, {-2})}};
    for (int block = 0; block < 40; ++block) {
      const std::string prefix = StrCat("trunk.blocks.", block);
      checkpoint[prefix + ".tri.norm.weight"] = Floats({1}, {static_cast<float>(block)});
      checkpoint[prefix + ".mlp.weight"] = Floats({1}, {0});
    }
    Save("model.safetensors", checkpoint);
    Save("batch.npz", {{"x", Floats({1}, {7})}, {"sizez", Ints({1})}});
    Save("x.npy", {{"x", Floats({1}, {8})}});
  }

  std::string Path(const std::string& name) const { return dir_ / name; }
  const cli::Notes& notes() const { return notes_; }

  Result<Inputs> Load(const InputArguments& arguments) {
    const std::vector<DType> floats = {DType::kF32, DType::kBF16};
    const client::OpSchema op = {.name = "toy",
                                 .inputs = {{"x", "", floats},
                                            {"norm.weight", "", floats},
                                            {"norm.bias", "", floats, /*optional=*/true},
                                            {"sizes", "", {DType::kI64}, /*optional=*/true}}};
    return cli::LoadInputs(op, arguments, notes_,
                           [](const std::string& name) { return NotFound(name); });
  }

 private:
  void Save(const std::string& name, const cli::NamedTensors& tensors) {
    EXPECT_TRUE(IsOk(cli::WriteTensors(Path(name), tensors, notes_)));
  }

  TempDir dir_;
  cli::Notes notes_;
};

TEST_F(InputsTest, SelectsByPrefixAndIgnoresTheRestOfACheckpoint) {
  for (const char* prefix : {"trunk.blocks.3.tri", "trunk.blocks.3.tri."}) {
    const Inputs inputs =
        Must(Load({.archives = {Path("model.safetensors"), Path("batch.npz")}, .prefix = prefix}));
    EXPECT_EQ(inputs.tensors.size(), 2);
    EXPECT_THAT(inputs.tensors.at("norm.weight").ToFloats(), ElementsAre(3));
    EXPECT_THAT(inputs.tensors.at("x").ToFloats(), ElementsAre(7));
  }
  EXPECT_THAT(notes(), ElementsAre(HasSubstr("no use for 'sizez'")));
}

TEST_F(InputsTest, ListsNearNamesForAWrongPrefix) {
  for (const char* prefix : {"blocks.3.tri", "trunk.blocks.3", "trunk.block.3.tri"}) {
    EXPECT_TRUE(IsInvalid(
        Load({.named = {"x=1"}, .archives = {Path("model.safetensors")}, .prefix = prefix}),
        {"the nearest names: '", "try the prefix 'trunk.blocks.3.tri'"}))
        << prefix;
  }
}

TEST_F(InputsTest, TakesFilesKeysValuesAndSpecs) {
  const Inputs inputs = Must(Load({
      .named = {"x=" + Path("x.npy"), "sizes=3,0,5", "norm.bias=bf16[4]",
                "norm.weight=" + Path("model.safetensors") + ":trunk.blocks.9.tri.norm.weight"},
      .archives = {Path("batch.npz")},
      .dtype = "torch.bfloat16",
  }));
  EXPECT_TRUE(SameTensor(inputs.tensors.at("x"), Must(Floats({1}, {8}).Cast(DType::kBF16))));
  EXPECT_THAT(inputs.tensors.at("norm.weight").ToFloats(), ElementsAre(9));
  EXPECT_TRUE(SameTensor(inputs.tensors.at("sizes"), Must(Ints({3, 0, 5}).Cast(DType::kI64))));
  EXPECT_EQ(inputs.random.at("norm.bias").spec, (TensorSpec{DType::kBF16, {4}}));
}

TEST_F(InputsTest, ExplainsMistakes) {
  const std::string batch = Path("batch.npz");
  const std::vector<std::pair<InputArguments, std::string>> cases = {
      {{}, "toy needs the input 'x'"},
      {{.named = {"y=1"}}, "x, norm.weight, norm.bias, sizes"},
      {{.named = {batch}}, "is not INPUT=FILE"},
      {{.named = {"x=1", "x=2"}}, "twice"},
      {{.named = {"sizes=1.5"}}, "'1.5' is not a 64-bit integer"},
      {{.named = {"x=" + Path("model.safetensors")}}, "and 77 more; choose one with x=FILE:KEY"},
      {{.named = {"x=" + batch + ":y"}}, "no tensor 'y'"},
      {{.archives = {batch, batch}}, "is in both"},
      {{.archives = {Path("x.npy")}}, "one tensor with no name"},
      {{.named = {"x=1", "norm.weight=1"}, .archives = {batch}, .prefix = "p"}, "starts with 'p'"},
      {{.named = {"x=1", "norm.weight=1"}, .dtype = "int32"}, "expected f32, f16 or bf16"},
  };
  for (const auto& [arguments, cause] : cases)
    EXPECT_TRUE(IsInvalid(Load(arguments), {cause})) << cause;
}

}  // namespace
}  // namespace kernelserve::test
