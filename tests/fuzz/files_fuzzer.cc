// The readers of .npy, .npz and .safetensors files. An input is a file, and each reader gets it.
#include "cli/files/archives.h"
#include "cli/files/npy.h"
#include "tests/fuzz/fuzzer.h"

namespace kernelserve::fuzz {
namespace {

// On the heap and of the exact size: in a mapped file, a short overrun would go unseen.
cli::Bytes OnHeap(std::string_view content) {
  const auto owner = std::make_shared<std::vector<char>>(content.begin(), content.end());
  return {{owner, owner->data()}, owner->size()};
}

std::string_view BytesOf(const cli::Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), tensor.bytes()};
}

std::string AsSafetensors(const cli::Tensor& tensor) {
  const cli::SafetensorsImage image = cli::MakeSafetensors({{"x", tensor}});
  return StrCat(image.header, BytesOf(image.data[0]));
}

void CheckRead(const Result<cli::Tensor>& tensor) {
  RequirePlainAnswer(tensor.status());
  if (!tensor.ok()) return;
  Require(tensor->spec().Validate().ok(), "a reader made a tensor that is not valid");
  const Result<cli::Readers> readers = cli::OpenSafetensors(OnHeap(AsSafetensors(*tensor)));
  Require(readers.ok(), readers.status().message());
  cli::Notes notes;
  const Result<cli::Tensor> again = readers->begin()->second.read(notes);
  Require(again.ok() && again->spec() == tensor->spec() && BytesOf(*again) == BytesOf(*tensor),
          "a tensor does not survive writing and reading");
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.empty()) return;  // Refused before any reader.
  const cli::Bytes file = OnHeap(input);
  cli::Notes notes;
  CheckRead(cli::ParseNpy(file, notes));
  for (const Result<cli::Readers>& readers : {cli::OpenNpz(file), cli::OpenSafetensors(file)}) {
    RequirePlainAnswer(readers.status());
    if (!readers.ok()) continue;
    for (const auto& [name, reader] : *readers) {
      RequirePlainAnswer(reader.check_usable());
      CheckRead(reader.read(notes));
    }
  }
}

// The files that NumPy wrote for tests/client are seeds too.
std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kI64, DType::kBool}) {
    const cli::Tensor tensor = *cli::Tensor::FromFloats({dtype, {2, 1}}, std::vector{0.0F, 1.0F});
    cli::Notes notes;
    const cli::NpyImage npy = *cli::MakeNpy(tensor, notes);
    seeds.push_back(StrCat(npy.header, BytesOf(npy.data)));
    seeds.push_back(AsSafetensors(tensor));
  }
  return seeds;
}

}  // namespace kernelserve::fuzz
