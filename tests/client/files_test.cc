#include <sys/stat.h>

#include <numeric>
#include <random>

#include "cli/files/tensor_file.h"
#include "kernelserve/convert.h"
#include "tests/client/support.h"

namespace kernelserve::test {
namespace {

using cli::NamedTensors;
using cli::Notes;
using cli::TensorFile;
using std::string_literals::operator""s;

std::string Fixture(const std::string& name) { return KERNELSERVE_FIXTURES "/" + name; }

Result<Tensor> Read(const std::string& path, const std::string& name = "") {
  Notes notes;
  KS_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path));
  return file.Read(name, notes);
}

Status Write(const std::string& path, const NamedTensors& tensors) {
  Notes notes;
  return cli::WriteTensors(path, tensors, notes);
}

// As in make_fixtures.py.
Tensor Clean(DType dtype = DType::kF32) {
  std::vector<float> values(24);
  std::iota(values.begin(), values.end(), 0.0F);
  return Must(Tensor::FromFloats({dtype, {2, 3, 4}}, values));
}

std::string Npy(const std::string& shape, size_t data_bytes) {
  const std::string header = "{'descr':'<f4','fortran_order':False,'shape':" + shape + "}";
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header +
         std::string(data_bytes, '\0');
}

std::string Safetensors(const std::string& entry, size_t data_bytes) {
  const std::string header = R"({"x":)" + entry + "}";
  return static_cast<char>(header.size()) + std::string(7, '\0') + header +
         std::string(data_bytes, '\0');
}

TEST(Files, ReadsEveryLayoutAsTheCleanArray) {
  for (const char* name : {"version1", "version2", "version3", "fortran", "big_endian", "sliced",
                           "transposed", "float64", "fortran_big_endian_float64"}) {
    EXPECT_TRUE(SameTensor(Must(Read(Fixture(name) + ".npy")), Clean())) << name;
  }
  EXPECT_TRUE(SameTensor(Must(Read(Fixture("bfloat16.npy"))), Clean(DType::kBF16)));
}

TEST(Files, ReadsEveryNumpyDTypeFromACompressedArchive) {
  const std::map<std::string, DType> dtypes = {
      {"f2", DType::kF16}, {"f4", DType::kF32}, {"f8", DType::kF32}, {"i1", DType::kI32},
      {"i2", DType::kI32}, {"i4", DType::kI32}, {"i8", DType::kI64}, {"u1", DType::kU8},
      {"u2", DType::kI32}, {"u4", DType::kI64}, {"u8", DType::kI64}};
  const TensorFile file = Must(TensorFile::Open(Fixture("dtypes.npz")));
  Notes notes;
  for (const auto& [code, dtype] : dtypes) {
    EXPECT_TRUE(SameTensor(Must(file.Read(code, notes)), Clean(dtype))) << code;
    EXPECT_TRUE(SameTensor(Must(file.Read("big_" + code, notes)), Clean(dtype))) << code;
  }
  EXPECT_THAT(notes, ElementsAre("float64 inputs are computed as f32"));
}

TEST(Files, ReadsOddArraysAndRefusesOnlyTheUnsupportedOnes) {
  const std::string path = Fixture("oddities.npz");
  EXPECT_TRUE(SameTensor(Must(Read(path, "scalar")), Floats({}, {2.5})));
  EXPECT_TRUE(SameTensor(Must(Read(path, "empty")), Floats({0, 3}, {})));
  EXPECT_TRUE(SameTensor(Must(Read(path, "negative")), Ints({-128, 127})));
  EXPECT_TRUE(SameTensor(Must(Read(path, "flags")), Must(Ints({1, 0, 1}).Cast(DType::kBool))));
  EXPECT_TRUE(IsInvalid(Read(path, "huge"), {"oddities.npz", "'huge'", "does not fit i64"}));
  EXPECT_TRUE(IsInvalid(Read(path, "complex"), {"'<c8' is not supported"}));
  EXPECT_TRUE(IsInvalid(Read(path, "text"), {"'<U1' is not supported"}));
  EXPECT_TRUE(IsInvalid(Read(path, "structured"), {"structured array"}));
  EXPECT_TRUE(IsInvalid(Read(path, "clan"), {"no tensor 'clan'", "nearest names: 'clean'"}));
}

TEST(Files, ReadsSafetensors) {
  const std::string path = Fixture("dtypes.safetensors");
  const std::map<std::string, DType> dtypes = {{"f32", DType::kF32}, {"f64", DType::kF32},
                                               {"f16", DType::kF16}, {"bf16", DType::kBF16},
                                               {"i16", DType::kI32}, {"i64", DType::kI64}};
  for (const auto& [name, dtype] : dtypes) {
    EXPECT_TRUE(SameTensor(Must(Read(path, name)), Clean(dtype))) << name;
  }
  EXPECT_THAT(Must(Read(path, "e4m3")).ToFloats(), ElementsAre(0.5, -448));
  EXPECT_TRUE(IsInvalid(Read(path, "e5m2"), {"dtypes.safetensors", "F8_E5M2"}));
}

TEST(Files, NamesTheFileAndTheCause) {
  const std::string npz = ReadFile(Fixture("oddities.npz"));
  const std::string npy = ReadFile(Fixture("version1.npy"));
  const std::vector<std::array<std::string, 3>> cases = {
      {"a.npy", "", "empty"},
      {"a.npy", "1,2,3\n4,5,6\n", "does not start as a .npy"},
      {"a.csv", "1,2,3\n4,5,6\n", "not a .npy, .npz or .safetensors"},
      {"a.npy", ReadFile(Fixture("pickled.npy")), "pickled"},
      {"a.npy", npy.substr(0, npy.size() - 1), "96 bytes, but there are 95: truncated"},
      {"a.npy", npy.substr(0, 40), "truncated"},
      {"a.npy", "\x93NUMPY\4\0\0\0\0\0"s, "version 4"},
      {"a.npy", "\x93NUMPY\2\0\xff\xff\xff\xff{}"s, "claims 4294967295 bytes"},
      {"a.npy", Npy("(1,)", 8), "4 bytes, but there are 8"},
      {"a.npy", Npy("(1000000,1000000)", 8), "4000000000000 bytes, but there are 8"},
      {"a.npy", Npy("(4294967296,4294967296)", 0), "overflows"},
      {"a.npy", Npy("(99999999999999999999,)", 0), "below 2^63"},
      {"a.npy", Npy("(-1,)", 0), "negative"},
      {"a.npy", Npy("(1,1,1,1,1,1,1,1,1)", 4), "rank"},
      {"a.npz", npz.substr(0, npz.size() / 2), "truncated"},
      {"a.safetensors", std::string(8, '\xff') + "{}", "claims 18446744073709551615 bytes"},
      {"a.safetensors", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"a.safetensors", Safetensors("", 0), "not a JSON object"},
      {"a.safetensors", Safetensors("3", 0), "no dtype"},
      {"a.safetensors", Safetensors(R"({"dtype":"F32","shape":[2],"data_offsets":[0,8]})", 4),
       "truncated"},
      {"a.safetensors", Safetensors(R"({"dtype":"F32","shape":[9],"data_offsets":[0,8]})", 8),
       "36 bytes, but there are 8"},
      {"a.safetensors", Safetensors(R"({"dtype":"F32","shape":[1],"data_offsets":[8,4]})", 8),
       "data_offsets"},
      {"a.safetensors", Safetensors(R"({"dtype":"F32","shape":[-1],"data_offsets":[0,0]})", 0),
       "shape"},
  };
  const TempDir dir;
  for (const auto& [name, content, cause] : cases) {
    const std::string tensor = name.ends_with(".safetensors") ? "x" : "";
    EXPECT_TRUE(IsInvalid(Read(dir.Write(name, content), tensor), {name, cause})) << cause;
  }
  EXPECT_TRUE(IsInvalid(Read(dir / "absent.npy"), {"absent.npy", "No such file"}));
  ASSERT_EQ(mkfifo((dir / "pipe.npy").c_str(), 0600), 0);
  EXPECT_TRUE(IsInvalid(Read(dir / "pipe.npy"), {"pipe.npy", "not a regular file"}));
}

TEST(Files, FindsDamageInsideAnArchive) {
  const TempDir dir;
  const std::string npz = ReadFile(Fixture("oddities.npz"));
  std::string flipped = npz;
  flipped[flipped.find("\x93NUMPY") + 150] ^= 1;
  EXPECT_TRUE(IsInvalid(Read(dir.Write("a.npz", flipped), "clean"), {"a.npz", "'clean'", "CRC"}));
  std::string swollen = npz;
  swollen[swollen.find("PK\1\2") + 27] = 0x7f;  // The top byte of the first entry's size.
  EXPECT_TRUE(IsInvalid(Read(dir.Write("a.npz", swollen), "clean"), {"more than the file"}));
}

// Every tensor either fails with the file's name or has a size that the file can account for.
// Returns whether all of them were read.
bool ReadAllWithinReason(const std::string& path) {
  const Result<TensorFile> file = TensorFile::Open(path);
  if (!file.ok()) {
    EXPECT_TRUE(IsInvalid(file, {path}));
    return false;
  }
  bool whole = true;
  for (const std::string& name : file->names()) {
    Notes notes;
    const Result<Tensor> tensor = file->Read(name, notes);
    whole = whole && tensor.ok();
    EXPECT_TRUE(tensor.ok() ? IsOk(tensor) : IsInvalid(tensor, {path}));
    EXPECT_LE(tensor.ok() ? tensor->ToFloats().size() : 0, 1000);
  }
  return whole;
}

TEST(Files, SurvivesTruncationAndMutation) {
  const TempDir dir;
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the same cases every time.
  const std::string_view telling = "0199-,()[]{}'\"\xff\x7f";
  for (const char* name : {"version1.npy", "version3.npy", "fortran.npy", "dtypes.npz",
                           "oddities.npz", "dtypes.safetensors"}) {
    const std::string original = ReadFile(Fixture(name));
    for (int round = 0; round < 600 && !HasFailure(); ++round) {
      SCOPED_TRACE(StrCat(name, " round ", round));
      std::string bytes = original;
      if (round % 4 == 0) bytes.resize(random() % bytes.size());
      for (int edits = round % 4; edits > 0; --edits) {
        bytes[random() % bytes.size()] =
            random() % 2 == 0 ? static_cast<char>(random()) : telling[random() % telling.size()];
      }
      const bool whole = ReadAllWithinReason(dir.Write(name, bytes));
      EXPECT_FALSE(whole && bytes.size() < original.size());
    }
  }
}

TEST(Files, WritesWhatItReads) {
  NamedTensors tensors = {{"scalar", Floats({}, {1})}, {"empty", Floats({2, 0}, {})}};
  for (const DType dtype :
       {DType::kF32, DType::kF16, DType::kI32, DType::kI64, DType::kU8, DType::kBool}) {
    tensors[StrCat("layer.", dtype)] = Clean(dtype);
  }
  const TempDir dir;
  ASSERT_TRUE(IsOk(Write(dir / "a.npz", tensors)));
  ASSERT_TRUE(IsOk(Write(dir / "a.safetensors", tensors)));
  for (const auto& [name, tensor] : tensors) {
    ASSERT_TRUE(IsOk(Write(dir / "a.npy", {{name, tensor}})));
    EXPECT_TRUE(SameTensor(Must(Read(dir / "a.npy")), tensor)) << name;
    EXPECT_TRUE(SameTensor(Must(Read(dir / "a.npz", name)), tensor)) << name;
    EXPECT_TRUE(SameTensor(Must(Read(dir / "a.safetensors", name)), tensor)) << name;
  }
  EXPECT_THAT(dir.List(), testing::UnorderedElementsAre("a.npy", "a.npz", "a.safetensors"));
}

TEST(Files, LosesNoBitOfTypesThatNumpyLacks) {
  std::vector<uint16_t> patterns(65'536);
  std::iota(patterns.begin(), patterns.end(), 0);
  const auto bytes = std::as_bytes(std::span(patterns));
  const NamedTensors tensors = {
      {"bf16", Must(Tensor::FromBytes({DType::kBF16, {65'536}}, bytes))},
      {"e4m3", Must(Tensor::FromBytes({DType::kE4M3, {131'072}}, bytes))},
      {"e8m0", Must(Tensor::FromBytes({DType::kE8M0, {131'072}}, bytes))}};
  const TempDir dir;
  Notes notes;
  ASSERT_TRUE(IsOk(cli::WriteTensors(dir / "a.npz", tensors, notes)));
  ASSERT_TRUE(IsOk(Write(dir / "a.safetensors", tensors)));
  EXPECT_EQ(notes.size(), 3);
  for (const auto& [name, tensor] : tensors) {
    EXPECT_TRUE(SameTensor(Must(Read(dir / "a.safetensors", name)), tensor));
  }
  const Tensor widened = Must(Read(dir / "a.npz", "bf16"));
  EXPECT_EQ(widened.spec().dtype, DType::kF32);
  EXPECT_TRUE(SameTensor(Must(widened.Cast(DType::kBF16)), tensors.at("bf16")));
  const Tensor codes = Must(Tensor::FromBytes({DType::kU8, {131'072}}, bytes));
  EXPECT_TRUE(SameTensor(Must(Read(dir / "a.npz", "e4m3")), codes));
  EXPECT_TRUE(SameTensor(Must(Read(dir / "a.npz", "e8m0")), codes));
}

TEST(Files, ChecksAnOutputPathWithoutTouchingIt) {
  const TempDir dir;
  const std::string old = dir.Write("old.npy", "precious");
  std::filesystem::create_directory(dir / "folder.npz");
  EXPECT_TRUE(IsOk(cli::CheckOutputPath(old, 1)));
  EXPECT_TRUE(IsOk(cli::CheckOutputPath(dir / "new.npz", 2)));
  EXPECT_TRUE(IsInvalid(cli::CheckOutputPath(dir / "a.txt", 1), {"a.txt", "must end in"}));
  EXPECT_TRUE(IsInvalid(cli::CheckOutputPath(dir / "no/a.npy", 1), {"no/a.npy", "No such file"}));
  EXPECT_TRUE(IsInvalid(cli::CheckOutputPath(dir / "folder.npz", 1), {"not a regular file"}));
  EXPECT_TRUE(IsInvalid(Write(old, {{"a", Clean()}, {"b", Clean()}}), {"holds one tensor"}));
  EXPECT_EQ(ReadFile(old), "precious");
  EXPECT_THAT(dir.List(), testing::UnorderedElementsAre("old.npy", "folder.npz"));
}

TEST(Files, ReplacesAFileThatIsStillBeingRead) {
  const TempDir dir;
  ASSERT_TRUE(IsOk(Write(dir / "a.npy", {{"a", Clean()}})));
  std::filesystem::create_symlink("a.npy", dir / "link.npy");
  const Tensor before = Must(Read(dir / "a.npy"));
  ASSERT_TRUE(IsOk(Write(dir / "link.npy", {{"a", Ints({1})}})));
  EXPECT_TRUE(SameTensor(before, Clean()));
  EXPECT_TRUE(SameTensor(Must(Read(dir / "a.npy")), Ints({1})));
}

TEST(LargeFiles, RoundTripsAnArchiveOver4GiB) {
  if (!LargeTierIsOn()) GTEST_SKIP() << "set KERNELSERVE_TEST_LARGE=1";
  constexpr int64_t kBytes = (int64_t{1} << 32) + 4097;
  Tensor big = Must(Tensor::Allocate({DType::kU8, {kBytes}}));
  for (int64_t i = kBytes - 1; i >= 0; i -= 1 << 26) {
    StoreElement(big.data(), DType::kU8, i, static_cast<double>(i >> 26));
  }
  const TempDir dir;
  ASSERT_TRUE(IsOk(Write(dir / "a.npz", {{"big", big}, {"later", Clean()}})));
  EXPECT_TRUE(SameTensor(Must(Read(dir / "a.npz", "big")), big));
  EXPECT_TRUE(SameTensor(Must(Read(dir / "a.npz", "later")), Clean()));
}

}  // namespace
}  // namespace kernelserve::test
