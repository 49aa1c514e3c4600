#include "text/chat_template.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "base/files.hpp"
#include "text/jinja/evaluator.hpp"
#include "text/jinja/parser.hpp"

namespace dynamo {
namespace {

using std::filesystem::path;

struct template_source {
  /// The subject of a sentence about it.
  std::string origin;
  std::string text;
};

/// A model may have a second template for requests with tools.
struct template_sources {
  std::optional<template_source> standard;
  std::optional<template_source> tool_use;

  bool empty() const { return !standard && !tool_use; }
};

/// A missing file counts as an empty object.
absl::StatusOr<json> read_optional_json(const path& folder, std::string_view name) {
  if (folder.empty())
    return json::object();
  auto document = read_json_object(folder / name);
  if (absl::IsNotFound(document.status()))
    return json::object();
  return document;
}

absl::StatusOr<std::optional<template_source>> read_template_file(const path& file) {
  auto text = read_text_file(file, jinja::max_source_bytes);
  if (absl::IsNotFound(text.status()))
    return std::nullopt;
  DYNAMO_RETURN_IF_ERROR(text.status());
  if (text->find_first_not_of(" \t\r\n") == std::string::npos)
    return invalid("{} is empty; delete it or put a chat template in it", file.string());
  return template_source{file.string(), *std::move(text)};
}

/// Null if there is no such string.
const std::string* string_member(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : found->get_ptr<const std::string*>();
}

absl::StatusOr<template_sources> embedded_templates(const json& document, const path& file) {
  const auto origin = "the chat template in " + file.string();
  template_sources sources;
  const auto found = document.find("chat_template");
  if (found == document.end() || found->is_null())
    return sources;
  if (found->is_string())
    return template_sources{.standard = template_source{origin, found->get<std::string>()}};
  for (const auto& entry : *found) {
    const auto* name = string_member(entry, "name");
    const auto* text = string_member(entry, "template");
    if (!name || !text)
      return invalid("{} is neither a string nor a list of objects with a name and a template", origin);
    if (*name == "default" || *name == "tool_use")
      (*name == "default" ? sources.standard : sources.tool_use) = template_source{origin, *text};
  }
  return sources;
}

absl::StatusOr<template_sources> find_templates(const path& folder, const json& tokenizer_config) {
  template_sources files;
  if (folder.empty())
    return files;
  DYNAMO_ASSIGN_OR_RETURN(files.standard, read_template_file(folder / "chat_template.jinja"));
  DYNAMO_ASSIGN_OR_RETURN(files.tool_use, read_template_file(folder / "additional_chat_templates/tool_use.jinja"));
  if (!files.empty())
    return files;
  DYNAMO_ASSIGN_OR_RETURN(const auto document, read_optional_json(folder, "chat_template.json"));
  auto embedded = embedded_templates(document, folder / "chat_template.json");
  if (!embedded.ok() || !embedded->empty())
    return embedded;
  return embedded_templates(tokenizer_config, folder / "tokenizer_config.json");
}

/// A token is a string, or an object with one as its content.
void add_token(chat_template::special_tokens& tokens, const std::string& name, const json& token) {
  if (const auto* text = token.is_string() ? token.get_ptr<const std::string*>() : string_member(token, "content"))
    tokens[name] = *text;
}

void add_tokens(chat_template::special_tokens& tokens, const json& document) {
  for (const auto& [name, member] : document.get_ref<const json::object_t&>()) {
    if (name.ends_with("_token"))
      add_token(tokens, name, member);
    else if ((name == "extra_special_tokens" || name == "model_specific_special_tokens") && member.is_object())
      for (const auto& [extra_name, token] : member.get_ref<const json::object_t&>())
        add_token(tokens, extra_name, token);
  }
}

absl::StatusOr<chat_template::special_tokens> read_tokens(const path& folder, const json& tokenizer_config) {
  DYNAMO_ASSIGN_OR_RETURN(const auto legacy, read_optional_json(folder, "special_tokens_map.json"));
  // transformers lets the older file win, unless the configuration is new enough to list the added tokens.
  const bool config_wins = tokenizer_config.contains("added_tokens_decoder");
  chat_template::special_tokens tokens;
  add_tokens(tokens, config_wins ? legacy : tokenizer_config);
  add_tokens(tokens, config_wins ? tokenizer_config : legacy);
  return tokens;
}

absl::StatusOr<std::optional<jinja::program>> compile(const std::optional<template_source>& source) {
  if (!source)
    return std::nullopt;
  try {
    return jinja::parse(source->text);
  } catch (const jinja::error& problem) {
    return invalid("{} is not valid: {}", source->origin, problem.what());
  }
}

jinja::value to_value(const json& item) {
  const jinja::depth_guard level;
  switch (item.type()) {
    case json::value_t::boolean:
      return item.get<bool>();
    case json::value_t::number_integer:
      return item.get<std::int64_t>();
    case json::value_t::number_unsigned:
      return item.get<std::uint64_t>();
    case json::value_t::number_float:
      return item.get<double>();
    case json::value_t::string:
      return item.get_ref<const std::string&>();
    case json::value_t::array: {
      jinja::budget::check_memory(item.size() * sizeof(jinja::value));
      jinja::list items;
      items.reserve(item.size());
      for (const auto& element : item)
        items.push_back(to_value(element));
      return items;
    }
    case json::value_t::object: {
      jinja::dict entries;
      for (const auto& [key, element] : item.get_ref<const json::object_t&>())
        entries.set(key, to_value(element));
      return entries;
    }
    default:
      return jinja::value::none();
  }
}

/// transformers drops a message's null members, and offers its reasoning under both names that templates read.
jinja::value to_message(const json& message) {
  std::optional<jinja::value> reasoning;
  for (const auto* key : {"reasoning_content", "thinking", "reasoning"})
    if (const auto found = message.find(key); !reasoning && found != message.end() && !found->is_null())
      reasoning = to_value(*found);
  jinja::dict entries;
  if (reasoning)
    entries.set("thinking", *reasoning);
  for (const auto& [key, member] : message.get_ref<const json::object_t&>())
    if (!member.is_null())
      entries.set(key, to_value(member));
  if (reasoning)
    entries.set("reasoning_content", *reasoning);
  return entries;
}

jinja::dict variables_of(const chat_input& input, const chat_template::special_tokens& tokens) {
  jinja::dict variables;
  for (const auto& [name, text] : tokens)
    variables.set(name, text);
  variables.set("documents", jinja::value::none());
  if (input.variables && input.variables->is_object())
    for (const auto& [name, item] : input.variables->get_ref<const json::object_t&>())
      variables.set(name, to_value(item));
  jinja::list messages;
  for (const auto& message : *input.messages)
    messages.push_back(to_message(message));
  variables.set("messages", std::move(messages));
  variables.set("tools", input.tools ? to_value(*input.tools) : jinja::value::none());
  variables.set("add_generation_prompt", input.add_generation_prompt);
  return variables;
}

absl::Status check(const chat_input& input) {
  const auto* messages = input.messages;
  if (!messages || !messages->is_array() || messages->empty() ||
      !std::all_of(messages->begin(), messages->end(), [](const json& message) { return message.is_object(); }))
    return invalid("a conversation must be a list of one or more messages, each an object");
  if (input.variables && !input.variables->is_object() && !input.variables->is_null())
    return invalid("the variables for a chat template must be an object");
  return absl::OkStatus();
}

/// The shortest conversation that ends with `role` or starts with it, and that strict templates accept. That message
/// has a part with a member that shows only if the template prints the part as a whole.
json probe_for(std::string_view role) {
  auto messages = *parse_json(R"([
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b",
     "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}]},
    {"role": "tool", "tool_call_id": "call00001", "name": "f"}])");
  const auto parts = *parse_json(R"([{"type": "text", "text": "TextProbe", "extra": "WholeProbe"}])");
  if (role == "tool") {
    messages[2]["content"] = parts;
    return messages;
  }
  const json probed{{"role", role}, {"content", parts}};
  if (role == "user")
    return json::array({probed});
  return role == "assistant" ? json::array({messages[0], probed}) : json::array({probed, messages[0]});
}

}  // namespace

struct chat_template::state {
  static absl::StatusOr<chat_template> create(const template_sources& sources, special_tokens tokens) {
    auto made = std::make_shared<state>();
    DYNAMO_ASSIGN_OR_RETURN(made->standard, compile(sources.standard));
    DYNAMO_ASSIGN_OR_RETURN(made->tool_use, compile(sources.tool_use));
    for (const auto* source : {&sources.standard, &sources.tool_use})
      if (*source)
        made->source_text += (*source)->text;
    made->tokens = std::move(tokens);
    for (const auto* role : {"system", "developer", "user", "assistant", "tool"})
      if (made->reads_parts(role))
        made->roles_with_parts.insert(role);
    return chat_template{std::move(made)};
  }

  absl::StatusOr<std::string> render(const chat_input& input, const jinja::limits& limits) const {
    DYNAMO_RETURN_IF_ERROR(check(input));
    const auto& chosen = input.tools && !input.tools->is_null() && tool_use ? tool_use : standard;
    if (!chosen)
      return invalid("the model has a chat template only for requests with tools");
    const jinja::budget budget{limits};
    try {
      return jinja::render(*chosen, variables_of(input, tokens), input.now);
    } catch (const jinja::raised_error& refusal) {
      return invalid("{}", refusal.what());
    } catch (const jinja::error& problem) {
      return invalid("the chat template cannot render this conversation: {}", problem.what());
    }
  }

  bool reads_parts(std::string_view role) const {
    const auto messages = probe_for(role);
    const auto text = render({.messages = &messages, .add_generation_prompt = false}, {.steps = 1'000'000});
    const auto shows = [&](std::string_view marker) { return text->find(marker) != std::string::npos; };
    return text.ok() && shows("TextProbe") && !shows("WholeProbe");
  }

  std::optional<jinja::program> standard;
  std::optional<jinja::program> tool_use;
  std::string source_text;
  special_tokens tokens;
  std::set<std::string_view> roles_with_parts;
};

chat_template::chat_template(std::shared_ptr<const state> shared) : state_{std::move(shared)} {}

absl::StatusOr<chat_template> chat_template::load(const path& folder, std::string_view replacement) {
  DYNAMO_ASSIGN_OR_RETURN(const auto tokenizer_config, read_optional_json(folder, "tokenizer_config.json"));
  DYNAMO_ASSIGN_OR_RETURN(auto tokens, read_tokens(folder, tokenizer_config));
  if (!replacement.empty())
    return parse(replacement, std::move(tokens));
  DYNAMO_ASSIGN_OR_RETURN(const auto sources, find_templates(folder, tokenizer_config));
  if (sources.empty())
    return absl::NotFoundError("the model has no chat template; set `chat_template` on the gateway node");
  return state::create(sources, std::move(tokens));
}

absl::StatusOr<chat_template> chat_template::parse(std::string_view source, special_tokens tokens) {
  return state::create({.standard = template_source{"the chat template", std::string{source}}}, std::move(tokens));
}

absl::StatusOr<std::string> chat_template::render(const chat_input& input) const {
  return state_->render(input, {});
}

std::string_view chat_template::eos_token() const {
  const auto found = state_->tokens.find("eos_token");
  return found == state_->tokens.end() ? std::string_view{} : found->second;
}

bool chat_template::takes_content_parts(std::string_view role) const {
  return state_->roles_with_parts.contains(role);
}

bool chat_template::mentions(std::string_view text) const {
  return state_->source_text.find(text) != std::string::npos;
}

}  // namespace dynamo
