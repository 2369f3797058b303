// The C++ client behind the conformance suite's line protocol, which driver.py describes.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <optional>
#include <sstream>

#include "kernelserve/client.h"

namespace kernelserve::client {
namespace {

using Words = std::vector<std::string>;

// "NAME=VALUE" as its two parts.
std::pair<std::string, std::string> SplitAt(const std::string& word, char separator) {
  const size_t at = word.find(separator);
  return {word.substr(0, at), word.substr(at + 1)};
}

// From the words `COMMAND NAME ROWS COLS VALUE`.
Result<Tensor> Filled(const Words& words) {
  KS_ASSIGN_OR_RETURN(
      Tensor tensor,
      Tensor::Allocate({DType::kF32, {std::stol(words.at(2)), std::stol(words.at(3))}}));
  std::fill_n(static_cast<float*>(tensor.data()), tensor.spec().elements(), std::stof(words.at(4)));
  return tensor;
}

std::string Summary(const Tensor& tensor) {
  const std::span values(static_cast<const float*>(tensor.data()), tensor.spec().elements());
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  return StrCat(std::setprecision(9), ' ', values.size(), ' ', *least, ' ', *most);
}

// Each command returns what follows "ok" in its answer.
class Driver {
 public:
  explicit Driver(bool links) : links_(links) {}

  Result<std::string> Do(const Words& words) {
    const std::string& command = words.at(0);
    if (command == "connect") return Connect(words);
    if (command == "run") return Run(words);
    if (command == "session") return " " + client().session();
    if (command == "identity") {
      KS_ASSIGN_OR_RETURN(const ServerInfo info, client().GetServerInfo());
      return " " + info.identity;
    }
    if (command == "handle") return " " + resident(words.at(1)).handle();
    if (command == "get") {
      KS_ASSIGN_OR_RETURN(const Tensor tensor, client().Get(resident(words.at(1))));
      return Summary(tensor);
    }
    std::string answer;
    if (command == "array") {
      KS_ASSIGN_OR_RETURN(tensors_[words.at(1)], Filled(words));
    } else if (command == "put") {
      KS_ASSIGN_OR_RETURN(const Tensor tensor, Filled(words));
      KS_ASSIGN_OR_RETURN(tensors_[words.at(1)], client().Put(tensor));
    } else if (command == "attach") {
      KS_ASSIGN_OR_RETURN(tensors_[words.at(1)], client().Attach(words.at(2)));
    } else if (command == "serving") {
      for (const ReplicaInfo& replica : client().replicas()) {
        if (replica.serving) answer += " " + replica.address;
      }
    } else if (command == "close") {
      client_.reset();
      tensors_.clear();
    } else {
      return InvalidArgument("there is no command ", Quote(command));
    }
    return answer;
  }

 private:
  const Client& client() const { return client_.value(); }
  const ResidentTensor& resident(const std::string& name) const {
    return std::get<ResidentTensor>(tensors_.at(name));
  }

  Result<std::string> Connect(const Words& words) {
    ClientOptions options = {.links = links_};
    for (size_t i = 2; i < words.size(); ++i) {
      const auto [name, value] = SplitAt(words[i], '=');
      if (name == "retries") options.retries = std::stoi(value);
      if (name == "timeout") options.timeout = Seconds(std::stod(value));
      if (name == "tls_ca") options.tls_ca = value;
      if (name == "client_cert") options.client_cert = value;
      if (name == "client_key") options.client_key = value;
      if (name == "token") options.token = value;
      if (name == "session") options.session = value;
      if (name == "session_idle") options.session_idle = Seconds(std::stod(value));
    }
    KS_ASSIGN_OR_RETURN(client_, Client::Connect(words.at(1), options));
    // A joined session is first looked up by a call.
    if (options.session) KS_RETURN_IF_ERROR(client().ListTensors().status());
    return std::string();
  }

  Result<std::string> Run(const Words& words) const {
    Step step = {.op = words.at(1)};
    CallOptions options;
    for (size_t i = 2; i < words.size(); ++i) {
      const bool is_input = words[i].find('=') != std::string::npos;
      const auto [name, value] = SplitAt(words[i], is_input ? '=' : ':');
      if (name == "keep") {
        step.keep = true;
      } else if (name == "priority") {
        options.priority = value == "high" ? Priority::kHigh : Priority::kLow;
      } else if (name == "traceparent") {
        options.traceparent = value;
      } else if (is_input) {
        step.inputs.emplace(name, tensors_.at(value));
      } else {
        step.attrs.emplace(name, std::stod(value));
      }
    }
    KS_ASSIGN_OR_RETURN(const RunResult result, client().Run(step, options));
    const ByName<Tensor>& outputs = result.steps.back().outputs;
    return " " + result.replica + (outputs.empty() ? "" : Summary(outputs.begin()->second));
  }

  bool links_;
  ByName<Input> tensors_;
  // It is destroyed first, so that closing the session releases the tensors all at once.
  std::optional<Client> client_;
};

std::string ErrorLine(const Status& status) {
  std::string message = status.message();
  std::ranges::replace(message, '\n', ' ');
  const std::string_view reason = ErrorReasonName(status.reason());
  return StrCat("error ", StatusCodeName(status.code()), ' ', reason.empty() ? "-" : reason, ' ',
                message);
}

}  // namespace
}  // namespace kernelserve::client

// With the argument "cpp-channels", the gRPC library carries every call, as behind a proxy.
int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only for a bad command.
  namespace client = kernelserve::client;
  client::Driver driver(/*links=*/argc < 2 || std::string_view(argv[1]) != "cpp-channels");
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const auto answer = driver.Do({std::istream_iterator<std::string>(words), {}});
    std::cout << (answer.ok() ? "ok" + *answer : client::ErrorLine(answer.status())) << '\n'
              << std::flush;
  }
}
