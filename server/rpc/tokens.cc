#include "server/rpc/tokens.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/stat.h>

#include <algorithm>
#include <vector>

#include "kernels/core/file_descriptor.h"

namespace kernelserve::rpc {
namespace {

constexpr size_t kMaxFileBytes = size_t{4} << 20;
constexpr size_t kMaxNameBytes = 128;
constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 1024;

bool IsNameCharacter(char c) { return absl::ascii_isalnum(c) || absl::StrContains("._@:/-", c); }

Status CheckLine(const std::vector<std::string>& words) {
  if (words.size() != 2) return InvalidArgument("expected NAME TOKEN");
  const std::string& name = words[0];
  const std::string& token = words[1];
  if (name.size() > kMaxNameBytes || !std::ranges::all_of(name, IsNameCharacter)) {
    return InvalidArgument("a name is up to ", kMaxNameBytes, " letters, digits and ._@:/-");
  }
  if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return InvalidArgument("a token is ", kMinTokenBytes, " to ", kMaxTokenBytes,
                           " printable ASCII characters");
  }
  return {};
}

}  // namespace

Result<std::string> ReadSmallFile(std::string_view what, const std::string& path) {
  const auto failure = [&](const std::string& reason) {
    return InvalidArgument("cannot read ", what, " ", Quote(path), ": ", reason);
  };
  // It is read again while serving, which a pipe could not bear.
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat facts = {};
  if (!file.valid() || fstat(file.get(), &facts) != 0) return failure(LastError());
  if (!S_ISREG(facts.st_mode)) return failure("it is not a regular file");
  std::string text;
  std::array<char, 4096> block = {};
  while (text.size() <= kMaxFileBytes) {
    const ssize_t bytes = read(file.get(), block.data(), block.size());
    if (bytes < 0) return failure(LastError());
    if (bytes == 0) return text;
    text.append(block.data(), bytes);
  }
  return failure(StrCat("it has over ", kMaxFileBytes, " bytes"));
}

Result<std::unique_ptr<Tokens>> Tokens::Load(const std::string& path) {
  std::unique_ptr<Tokens> tokens(new Tokens(path));
  KS_RETURN_IF_ERROR(tokens->Reload());
  return tokens;
}

Result<std::string> Tokens::Identify(std::string_view header) const {
  constexpr std::string_view kScheme = "bearer ";
  if (header.size() <= kScheme.size() ||
      !absl::StartsWithIgnoreCase({header.data(), header.size()}, "bearer ")) {
    return Unauthenticated(
        "this server needs a token; send \"authorization: Bearer TOKEN\", or set "
        "KERNELSERVE_TOKEN");
  }
  const Digest digest = Hash(header.substr(kScheme.size()));
  const absl::MutexLock lock(&mutex_);
  const auto found = names_.find(digest);
  if (found != names_.end()) return found->second;
  return Unauthenticated("the bearer token is not one that this server accepts");
}

Status Tokens::Reload() {
  KS_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile("the tokens file", path_));
  const Digest digest = Hash(text);
  if (digest == loaded_text_) return {};
  Result<Names> names = Parse(text);
  if (!names.ok()) return names.status().WithContext("the tokens file " + Quote(path_));
  loaded_text_ = digest;
  const absl::MutexLock lock(&mutex_);
  names_ = *std::move(names);
  return {};
}

Tokens::Digest Tokens::Hash(std::string_view text) {
  Digest digest = {};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

Result<Tokens::Names> Tokens::Parse(const std::string& text) {
  const std::string lines =
      absl::StrReplaceAll(absl::StripPrefix(text, "\xEF\xBB\xBF"), {{"\r\n", "\n"}});
  Names names;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(lines, absl::ByAnyChar("\r\n"))) {
    ++number;
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\v\f"), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    KS_RETURN_IF_ERROR(CheckLine(words).WithContext(StrCat("line ", number)));
    if (names.try_emplace(Hash(words[1]), words[0]).first->second != words[0]) {
      return InvalidArgument("line ", number, ": another name has the same token");
    }
  }
  // A file that is being rewritten looks like this for a moment. A comment makes it deliberate.
  if (text.empty()) return InvalidArgument("it is empty; expected lines of NAME TOKEN");
  return names;
}

}  // namespace kernelserve::rpc
