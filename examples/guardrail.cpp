// dynamo-run with one more node kind, which refuses prompts that hold one phrase and hides another from the model.
//
//   build/examples/guardrail examples/guardrail.yaml
//   build/examples/guardrail examples/guardrail.yaml in=text

#include <dynamo/dynamo.hpp>

namespace {

std::string phrase(const dynamo::settings& keys, const std::string& key) {
  const auto found = keys.find(key);
  if (found == keys.end() || found->second.empty())
    throw std::invalid_argument{"a guardrail needs a phrase for '" + key + "'"};
  return found->second;
}

std::string redacted(std::string_view text, std::string_view secret) {
  std::string result;
  for (auto at = text.find(secret); at != std::string_view::npos; at = text.find(secret)) {
    result.append(text.substr(0, at)).append("[redacted]");
    text.remove_prefix(at + secret.size());
  }
  return result.append(text);
}

dynamo::stage make_guardrail(const dynamo::settings& keys) {
  return [refuse = phrase(keys, "refuse"),
          redact = phrase(keys, "redact")](dynamo::stage_request& request) -> std::optional<std::string> {
    if (request.prompt.find(refuse) != std::string::npos)
      return "the prompt holds a forbidden phrase";
    request.prompt = redacted(request.prompt, redact);
    return std::nullopt;
  };
}

}  // namespace

int main(int argc, char** argv) {
  dynamo::register_kind("guardrail", {"refuse", "redact"}, make_guardrail);
  return dynamo::run_command_line(argc, argv);
}
