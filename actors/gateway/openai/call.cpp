#include "actors/gateway/openai/call.hpp"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

namespace dynamo::openai {
namespace {

/// A parsed value takes up to 50 times the bytes of its text. This many leave room for a million token ids twice over.
constexpr std::size_t max_json_values = std::size_t{1} << 21U;

/// Counts the commas and the opening brackets outside strings. Every value but the outermost follows one of them.
std::size_t count_values(std::string_view text) {
  std::size_t count = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"')
      in_string = !in_string;
    else if (in_string)
      i += text[i] == '\\' ? 1 : 0;
    else if (text[i] == ',' || text[i] == '[' || text[i] == '{')
      ++count;
  }
  return count;
}

/// Converts a JSON value to `T`. `expected` completes "must be ...".
template <class T>
struct field_type;

template <>
struct field_type<bool> {
  static constexpr std::string_view expected = "true or false";
  static std::optional<bool> from(const json& value) {
    return value.is_boolean() ? std::optional{value.get<bool>()} : std::nullopt;
  }
};

template <>
struct field_type<double> {
  static constexpr std::string_view expected = "a number";
  static std::optional<double> from(const json& value) {
    return value.is_number() ? std::optional{value.get<double>()} : std::nullopt;
  }
};

template <>
struct field_type<std::string> {
  static constexpr std::string_view expected = "a string";
  static std::optional<std::string> from(const json& value) {
    return value.is_string() ? std::optional{value.get<std::string>()} : std::nullopt;
  }
};

/// Some languages write 16 as 16.0.
template <>
struct field_type<std::int64_t> {
  static constexpr std::string_view expected = "an integer of at most 64 bits";
  static std::optional<std::int64_t> from(const json& value) {
    if (value.is_number_float()) {
      const auto number = value.get<double>();
      const bool fits = std::trunc(number) == number && std::abs(number) < 0x1p63;
      return fits ? std::optional{static_cast<std::int64_t>(number)} : std::nullopt;
    }
    if (value.is_number_unsigned() && !std::in_range<std::int64_t>(value.get<std::uint64_t>()))
      return std::nullopt;
    return value.is_number() ? std::optional{value.get<std::int64_t>()} : std::nullopt;
  }
};

/// A seed is any 64 bits, spelled with a sign or without.
template <>
struct field_type<std::uint64_t> {
  static constexpr std::string_view expected = field_type<std::int64_t>::expected;
  static std::optional<std::uint64_t> from(const json& value) {
    if (value.is_number_unsigned())
      return value.get<std::uint64_t>();
    return field_type<std::int64_t>::from(value);
  }
};

template <class T>
struct field_type<std::optional<T>> : field_type<T> {};

template <class T>
std::optional<std::vector<T>> list_from(const json& value) {
  if (!value.is_array())
    return std::nullopt;
  std::vector<T> list;
  for (const auto& element : value) {
    auto converted = field_type<T>::from(element);
    if (!converted)
      return std::nullopt;
    list.push_back(*std::move(converted));
  }
  return list;
}

template <>
struct field_type<std::vector<std::int64_t>> {
  static constexpr std::string_view expected = "a list of token ids";
  static auto from(const json& value) { return list_from<std::int64_t>(value); }
};

template <>
struct field_type<std::vector<std::string>> {
  static constexpr std::string_view expected = "a string or a list of strings";
  static std::optional<std::vector<std::string>> from(const json& value) {
    if (value.is_string())
      return std::vector{value.get<std::string>()};
    return list_from<std::string>(value);
  }
};

template <>
struct field_type<raw_prompt> {
  static std::optional<raw_prompt> from(const json& value) {
    if (value.is_string())
      return value.get<std::string>();
    return list_from<std::int64_t>(value);
  }
};

template <>
struct field_type<std::vector<raw_prompt>> {
  static constexpr std::string_view expected = "a string, a list of token ids, or a list of either";
  static std::optional<std::vector<raw_prompt>> from(const json& value) {
    if (auto single = field_type<raw_prompt>::from(value))
      return std::vector{*std::move(single)};
    return list_from<raw_prompt>(value);
  }
};

template <>
struct field_type<std::map<std::int64_t, double>> {
  static constexpr std::string_view expected = "an object that maps token ids to numbers";
  static std::optional<std::map<std::int64_t, double>> from(const json& value) {
    if (!value.is_object())
      return std::nullopt;
    std::map<std::int64_t, double> biases;
    for (const auto& [key, bias] : value.get_ref<const json::object_t&>()) {
      std::int64_t id = 0;
      const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
      if (error != std::errc{} || end != key.data() + key.size() || !bias.is_number())
        return std::nullopt;
      biases[id] = bias.get<double>();
    }
    return biases;
  }
};

/// Reads the members of one object, where null means absent. The first error is kept in `outcome`.
class field_reader {
public:
  field_reader(const json* object, std::string prefix, absl::Status& outcome)
      : object_{object}, prefix_{std::move(prefix)}, outcome_{outcome} {}

  const json* find(const char* key) const {
    if (object_ == nullptr)
      return nullptr;
    const auto found = object_->find(key);
    return found == object_->end() || found->is_null() ? nullptr : &*found;
  }

  /// Leaves `target` alone, and returns false, if the field is absent.
  template <class T>
  bool read(const char* key, T& target) const {
    const auto* value = find(key);
    if (value == nullptr)
      return false;
    if (auto converted = field_type<T>::from(*value))
      target = *std::move(converted);  // NOLINT(bugprone-optional-value-conversion): only some targets are optional.
    else
      fail(key, fmt::format("must be {}", field_type<T>::expected));
    return true;
  }

  template <class T>
  T get(const char* key, T fallback = {}) const {
    read(key, fallback);
    return fallback;
  }

  const json* find_object(const char* key) const {
    const auto* value = find(key);
    if (value == nullptr || value->is_object())
      return value;
    fail(key, "must be an object");
    return nullptr;
  }

  field_reader nested(const char* key) const { return {find_object(key), prefix_ + key + ".", outcome_}; }

  /// Whether the field asks for anything. Clients send "", [], {} and false for what they do not use.
  bool in_use(const char* key) const {
    const auto* value = find(key);
    return value != nullptr && !value->empty() && *value != false && *value != "";
  }

  void refuse_if_used(std::initializer_list<const char*> keys) const {
    for (const auto* key : keys)
      if (in_use(key))
        fail(key, "is not supported");
  }

  void fail(const char* key, std::string_view complaint) const { outcome_.Update(bad_field(prefix_ + key, complaint)); }

private:
  const json* object_;
  std::string prefix_;
  absl::Status& outcome_;
};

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
  if (body.nested("response_format").get<std::string>("type", "text") != "text")
    body.fail("response_format", "of a type other than text is not supported");
  body.refuse_if_used({"guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs",
                       "bad_words", "allowed_token_ids", "use_beam_search", "prompt_logprobs",
                       "truncate_prompt_tokens"});
}

void read_stopping(const field_reader& body, call& parsed) {
  auto& request = parsed.request;
  body.read("max_tokens", request.max_tokens);
  if (body.read("max_completion_tokens", request.max_tokens))
    parsed.names.max_tokens = "max_completion_tokens";
  body.read("min_tokens", request.min_tokens);
  body.read("stop", request.stop);
  body.read("stop_token_ids", request.stop_token_ids);
  body.read("ignore_eos", request.ignore_eos);
  body.read("skip_special_tokens", request.skip_special_tokens);
  body.refuse_if_used({"include_stop_str_in_output"});
}

void read_nvext(const field_reader& nvext, call& parsed) {
  nvext.read("cache_salt", parsed.request.cache_salt);
  nvext.read("ignore_eos", parsed.request.ignore_eos);
  if (nvext.get<bool>("greed_sampling"))
    parsed.request.temperature = 0;
  const auto extras = nvext.get<std::vector<std::string>>("extra_fields");
  parsed.reply.worker_id = std::ranges::count(extras, "worker_id") > 0;
  parsed.reply.timing = std::ranges::count(extras, "timing") > 0;
  nvext.refuse_if_used({"backend_instance_id", "prefill_worker_id", "decode_worker_id", "token_data"});
  if (parsed.reply.route == endpoint::chat)
    nvext.refuse_if_used({"use_raw_prompt"});
}

void refuse_tools(const field_reader& body, const char* tools, const char* choice) {
  const auto* chosen = body.find(choice);
  if (chosen != nullptr && *chosen == "none")
    return;
  if (body.in_use(tools))
    body.fail(tools, fmt::format("is not supported unless `{}` is \"none\"", choice));
  if (chosen != nullptr && *chosen != "auto")
    body.fail(choice, R"(other than "none" and "auto" is not supported)");
}

void read_chat(const field_reader& body, const std::shared_ptr<const json>& document, call& parsed) {
  const auto borrow = [&](const json* part) {
    return part == nullptr ? nullptr : std::shared_ptr<const json>{document, part};
  };
  parsed.request.input = chat_prompt{.messages = borrow(body.find("messages")),
                                     .variables = borrow(body.find_object("chat_template_kwargs"))};
  const auto alternatives = body.get<std::int64_t>("top_logprobs");
  if (body.get<bool>("logprobs"))
    parsed.request.top_logprobs = alternatives;
  else if (alternatives != 0)
    body.fail("top_logprobs", "needs `logprobs` to be true");

  refuse_tools(body, "tools", "tool_choice");
  refuse_tools(body, "functions", "function_call");
  body.refuse_if_used({"audio", "echo", "continue_final_message", "chat_template"});
  if (!body.get<bool>("add_generation_prompt", true))
    body.fail("add_generation_prompt", "must be true");
  if (std::ranges::any_of(body.get<std::vector<std::string>>("modalities"), [](auto& kind) { return kind != "text"; }))
    body.fail("modalities", "other than text are not supported");
}

void read_completion(const field_reader& body, call& parsed) {
  if (!body.read("prompt", parsed.request.input.emplace<std::vector<raw_prompt>>()))
    body.fail("prompt", "is required");
  parsed.names.top_logprobs = "logprobs";
  if (body.in_use("logprobs"))
    body.read("logprobs", parsed.request.top_logprobs);
  body.read("echo", parsed.request.echo);
  if (parsed.request.echo && parsed.request.top_logprobs)
    body.fail("echo", "together with `logprobs` is not supported");
  body.refuse_if_used({"suffix"});
}

}  // namespace

absl::Status field_names::respell(const absl::Status& error) const {
  const auto field = field_of(error);
  const auto spelled = field == "max_tokens" ? max_tokens : field == "top_logprobs" ? top_logprobs : field;
  if (spelled == field)
    return error;
  const auto message = absl::StrReplaceAll(error.message(), {{field, std::string{spelled}}});
  return blame(spelled, {error.code(), message});
}

absl::StatusOr<call> parse_call(endpoint route, std::string_view body, int max_depth) {
  if (body.size() > max_json_values && count_values(body) > max_json_values)
    return invalid("the request body has more than the limit of {} JSON values", max_json_values);
  auto parsed_body = parse_json(body, max_depth);
  if (!parsed_body.ok())
    return invalid("the request body is {}", message_of(parsed_body.status()));
  if (!parsed_body->is_object())
    return invalid("the request body must be a JSON object");
  const auto document = std::make_shared<const json>(*std::move(parsed_body));

  absl::Status outcome;
  const field_reader fields{document.get(), "", outcome};
  call parsed{.model = fields.get<std::string>("model"), .reply = {.route = route}};
  if (route == endpoint::chat)
    read_chat(fields, document, parsed);
  else
    read_completion(fields, parsed);
  read_sampling(fields, parsed.request);
  read_stopping(fields, parsed);
  read_nvext(fields.nested("nvext"), parsed);
  fields.read("stream", parsed.reply.stream);
  fields.nested("stream_options").read("include_usage", parsed.reply.include_usage);
  parsed.reply.logprobs = parsed.request.top_logprobs.has_value();
  DYNAMO_RETURN_IF_ERROR(outcome);
  return parsed;
}

}  // namespace dynamo::openai
