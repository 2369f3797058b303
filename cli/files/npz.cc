// NumPy's .npz format: a zip archive of .npy files.
#include <zip.h>

#include <algorithm>
#include <array>
#include <list>

#include "cli/files/archives.h"
#include "cli/files/npy.h"
#include "cli/files/temp_file.h"

namespace kernelserve::cli {
namespace {

constexpr std::string_view kSuffix = ".npy";

struct ZipArchive {
  Bytes file;
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip{nullptr, zip_discard};
};

std::string ErrorText(int code) {
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  std::string text = zip_error_strerror(&error);
  zip_error_fini(&error);
  return text;
}

// Holds the size that an entry claims against what the file could possibly contain.
Status CheckEntry(const zip_stat_t& entry, size_t file_size) {
  constexpr uint64_t kBestDeflateRatio = 1032;
  if (entry.comp_method != ZIP_CM_STORE && entry.comp_method != ZIP_CM_DEFLATE) {
    return InvalidArgument("its compression method is ", entry.comp_method,
                           "; expected none or deflate, as NumPy writes");
  }
  const uint64_t ratio = entry.comp_method == ZIP_CM_STORE ? 1 : kBestDeflateRatio;
  if (entry.comp_size > file_size || entry.size > entry.comp_size * ratio) {
    return InvalidArgument("the archive claims ", entry.size,
                           " bytes for it, more than the file can hold");
  }
  return {};
}

// Reads no more than `limit` bytes.
Result<Bytes> ReadEntry(const ZipArchive& archive, zip_uint64_t index,
                        uint64_t limit = UINT64_MAX) {
  constexpr size_t kBlock = size_t{1} << 20;
  zip_stat_t entry;
  if (zip_stat_index(archive.zip.get(), index, 0, &entry) != 0) {
    return InvalidArgument(zip_strerror(archive.zip.get()));
  }
  KS_RETURN_IF_ERROR(CheckEntry(entry, archive.file.size));
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> in(
      zip_fopen_index(archive.zip.get(), index, 0), zip_fclose);
  if (!in) return InvalidArgument("it is damaged: ", zip_strerror(archive.zip.get()));

  // One byte more, as libzip compares the checksum only when a read reaches the end.
  const auto wanted = static_cast<int64_t>(std::min<uint64_t>(entry.size + 1, limit));
  KS_ASSIGN_OR_RETURN(Tensor buffer, Tensor::Allocate({DType::kU8, {wanted}}));
  size_t filled = 0;
  while (filled < buffer.bytes()) {
    const zip_int64_t count = zip_fread(in.get(), static_cast<char*>(buffer.data()) + filled,
                                        std::min(kBlock, buffer.bytes() - filled));
    if (count < 0) return InvalidArgument("it is damaged: ", zip_file_strerror(in.get()));
    if (count == 0) break;
    filled += count;
  }
  if (filled != std::min<uint64_t>(entry.size, limit)) {
    return InvalidArgument("it does not have the ", entry.size, " bytes that the archive claims");
  }
  return Bytes{buffer.memory(), filled};
}

Result<std::shared_ptr<ZipArchive>> OpenZip(const Bytes& file) {
  auto archive = std::make_shared<ZipArchive>();
  archive->file = file;
  zip_error_t error;
  zip_error_init(&error);
  zip_source_t* source = zip_source_buffer_create(file.memory.get(), file.size, 0, &error);
  if (source != nullptr) archive->zip.reset(zip_open_from_source(source, ZIP_RDONLY, &error));
  const int code = zip_error_code_zip(&error);
  zip_error_fini(&error);
  if (archive->zip) return archive;
  zip_source_free(source);
  return InvalidArgument("the .npz archive is truncated or damaged: ", ErrorText(code));
}

// `image` must outlive the archive.
bool AddEntry(zip_t* zip, const std::string& name, NpyImage& image) {
  const std::array<zip_buffer_fragment_t, 2> fragments = {{
      {reinterpret_cast<zip_uint8_t*>(image.header.data()), image.header.size()},
      {static_cast<zip_uint8_t*>(image.data.data()), image.data.bytes()},
  }};
  zip_source_t* source = zip_source_buffer_fragment(zip, fragments.data(), fragments.size(), 0);
  if (source == nullptr) return false;
  const zip_int64_t index =
      zip_file_add(zip, StrCat(name, kSuffix).c_str(), source, ZIP_FL_ENC_UTF_8);
  if (index < 0) zip_source_free(source);
  return index >= 0 && zip_set_file_compression(zip, index, ZIP_CM_STORE, 0) == 0;
}

}  // namespace

Result<Readers> OpenNpz(const Bytes& file) {
  KS_ASSIGN_OR_RETURN(const std::shared_ptr<ZipArchive> archive, OpenZip(file));
  Readers readers;
  const zip_int64_t entries = zip_get_num_entries(archive->zip.get(), 0);
  for (zip_int64_t index = 0; index < entries; ++index) {
    const char* entry = zip_get_name(archive->zip.get(), index, 0);
    std::string_view name = entry != nullptr ? entry : "";
    if (name.ends_with("/data.pkl")) {
      return InvalidArgument("it is a pickled PyTorch checkpoint; save it as .safetensors");
    }
    if (!name.ends_with(kSuffix)) continue;
    name.remove_suffix(kSuffix.size());
    Reader& reader = readers[std::string(name)];
    reader.read = [archive, index](Notes& notes) -> Result<Tensor> {
      KS_ASSIGN_OR_RETURN(const Bytes npy, ReadEntry(*archive, index));
      return ParseNpy(npy, notes);
    };
    reader.check_usable = [archive, index] {
      // A damaged archive is for `read` to report.
      const Result<Bytes> start = ReadEntry(*archive, index, kMaxNpyHeaderBytes);
      return start.ok() ? CheckNpyHeader(start->view()) : Status();
    };
  }
  return readers;
}

Status WriteNpz(const std::string& path, const NamedTensors& tensors, Notes& notes) {
  std::list<NpyImage> images;
  int code = 0;
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip(
      zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, &code), zip_discard);
  if (!zip) return FailedPrecondition(ErrorText(code));
  const auto is_interrupted = [](zip_t*, void*) { return TempFile::Interrupted() ? 1 : 0; };
  zip_register_cancel_callback_with_state(zip.get(), is_interrupted, nullptr, nullptr);
  for (const auto& [name, tensor] : tensors) {
    KS_ASSIGN_OR_RETURN(images.emplace_back(), MakeNpy(tensor, notes));
    if (!AddEntry(zip.get(), name, images.back())) return Internal(zip_strerror(zip.get()));
  }
  if (zip_close(zip.get()) != 0) return FailedPrecondition(zip_strerror(zip.get()));
  static_cast<void>(zip.release());  // NOLINT(bugprone-unused-return-value): closing freed it.
  return {};
}

}  // namespace kernelserve::cli
