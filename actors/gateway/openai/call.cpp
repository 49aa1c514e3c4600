#include "actors/gateway/openai/call.hpp"

#include <absl/strings/str_replace.h>

#include <algorithm>

#include "actors/gateway/openai/chat_parts.hpp"
#include "actors/gateway/openai/nvext_request.hpp"

namespace dynamo::openai {
namespace {

void read_sampling(const field_reader& body, text_request& request) {
  body.read("n", request.n);
  body.read("temperature", request.temperature);
  body.read("top_p", request.top_p);
  body.read("top_k", request.top_k);
  body.read("min_p", request.min_p);
  body.read("frequency_penalty", request.frequency_penalty);
  body.read("presence_penalty", request.presence_penalty);
  body.read("repetition_penalty", request.repetition_penalty);
  body.read("logit_bias", request.logit_bias);
  body.read("seed", request.seed);
  body.read("cache_salt", request.cache_salt);
  if (body.get<std::int64_t>("best_of", 1) > std::max<std::int64_t>(request.n, 1))
    body.fail("best_of", "greater than `n` is not supported");
  body.refuse_if_used({"guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs",
                       "bad_words", "allowed_token_ids", "use_beam_search", "prompt_logprobs",
                       "truncate_prompt_tokens"});
}

void read_stopping(const field_reader& body, call& parsed) {
  auto& request = parsed.request;
  body.read("max_tokens", request.max_tokens);
  if (body.read("max_completion_tokens", request.max_tokens))
    parsed.names.usual_and_spelled.emplace_back("max_tokens", "max_completion_tokens");
  body.read("min_tokens", request.min_tokens);
  body.read("stop", request.stop);
  body.read("stop_token_ids", request.stop_token_ids);
  body.read("ignore_eos", request.ignore_eos);
  body.read("skip_special_tokens", request.skip_special_tokens);
  body.refuse_if_used({"include_stop_str_in_output"});
}

void read_tools(const field_reader& body, call& parsed) {
  if (body.in_use("functions") && body.get<std::string>("function_call") != "none")
    body.fail("functions", "is not supported; send `tools`");
  const auto choice = read_tool_choice(body, "function", parsed.request.rules);
  auto tools = json::array();
  if (choice != "none" && body.in_use("tools"))
    body.for_each("tools", [&](const field_reader& tool) {
      if (tool.get<std::string>("type", "function") != "function")
        tool.fail("type", "other than function is not supported");
      tools.push_back(tool_from(tool.nested("function"), "parameters"));
    });
  offer_tools(std::move(tools), choice, parsed);
}

void read_common(const field_reader& body, call& parsed) {
  read_sampling(body, parsed.request);
  read_stopping(body, parsed);
  const auto format = body.nested("response_format");
  read_format(format, format.nested("json_schema"), parsed.request.rules);
  body.nested("stream_options").read("include_usage", parsed.reply.include_usage);
}

}  // namespace

void read_chat(const field_reader& body, const std::shared_ptr<const json>& document, call& parsed) {
  parsed.request.input = chat_prompt{.messages = {document, body.find("messages")},
                                     .variables = template_variables(body, body.get<std::string>("reasoning_effort"))};
  const auto alternatives = body.get<std::int64_t>("top_logprobs");
  if (body.get<bool>("logprobs"))
    parsed.request.top_logprobs = alternatives;
  else if (alternatives != 0)
    body.fail("top_logprobs", "needs `logprobs` to be true");

  read_tools(body, parsed);
  body.refuse_if_used({"audio", "echo", "continue_final_message", "chat_template"});
  if (!body.get<bool>("add_generation_prompt", true))
    body.fail("add_generation_prompt", "must be true");
  if (std::ranges::any_of(body.get<std::vector<std::string>>("modalities"), [](auto& kind) { return kind != "text"; }))
    body.fail("modalities", "other than text are not supported");
  read_common(body, parsed);
}

void read_completion(const field_reader& body, const std::shared_ptr<const json>& /*document*/, call& parsed) {
  if (!body.read("prompt", parsed.request.input.emplace<std::vector<raw_prompt>>()))
    body.fail("prompt", "is required");
  parsed.names.usual_and_spelled.emplace_back("top_logprobs", "logprobs");
  if (body.in_use("logprobs"))
    body.read("logprobs", parsed.request.top_logprobs);
  body.read("echo", parsed.request.echo);
  if (parsed.request.echo && parsed.request.top_logprobs)
    body.fail("echo", "together with `logprobs` is not supported");
  body.refuse_if_used({"suffix"});
  read_common(body, parsed);
}

absl::Status field_names::respell(const absl::Status& error) const {
  const auto field = field_of(error);
  for (const auto& [usual, spelled] : usual_and_spelled)
    if (field == usual)
      return blame(spelled, {error.code(), absl::StrReplaceAll(error.message(), {{fmt::format("`{}`", usual),
                                                                                  fmt::format("`{}`", spelled)}})});
  return error;
}

absl::StatusOr<call> parse_call(endpoint route, call_reader read, const http::request& message, int max_depth) {
  DYNAMO_ASSIGN_OR_RETURN(const auto document, parse_body(message.body, max_depth));
  call parsed{.reply = {.route = route}};
  const field_reader fields{document.get(), "", parsed.complaint};
  fields.read("model", parsed.model);
  read(fields, document, parsed);
  read_nvext(fields.nested("nvext"), message, parsed);
  fields.read("stream", parsed.reply.stream);
  parsed.request.rules.is_parsed = true;
  parsed.reply.logprobs = parsed.request.top_logprobs.has_value();
  parsed.reply.choices_per_prompt = static_cast<std::size_t>(std::max<std::int64_t>(parsed.request.n, 1));
  return parsed;
}

}  // namespace dynamo::openai
