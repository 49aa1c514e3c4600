#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/json.hpp"
#include "base/status.hpp"

namespace dynamo {

/// A conversation to render. It borrows its values, which must outlive the call to `render`.
struct chat_input {
  /// A list of objects with a role and content. The template does not see their null members.
  const json* messages = nullptr;
  /// A list of function declarations. Without one, the template sees `none`.
  const json* tools = nullptr;
  /// An object of further variables, such as `enable_thinking`. They may replace special tokens, but not the other
  /// members of this struct.
  const json* variables = nullptr;
  bool add_generation_prompt = true;
  /// What `strftime_now` shows, in the local time zone.
  std::chrono::system_clock::time_point now;
};

/// Turns a conversation into a prompt, as `apply_chat_template` of transformers does. It is immutable: copies are cheap
/// and any number of threads may render at once.
class chat_template {
public:
  /// The text of each special token by its variable's name, such as "bos_token".
  using special_tokens = std::map<std::string, std::string, std::less<>>;

  /// Takes the first of: a non-empty `replacement`, which is Jinja source; chat_template.jinja; chat_template.json; the
  /// template in tokenizer_config.json. Special tokens come from the folder in every case. An empty `folder` stands for
  /// a model without files. A model without a template is kNotFound.
  static absl::StatusOr<chat_template> load(const std::filesystem::path& folder, std::string_view replacement = {});

  /// Syntax errors give the line.
  static absl::StatusOr<chat_template> parse(std::string_view source, special_tokens tokens = {});

  /// Every failure is kInvalidArgument: the message of the template's own `raise_exception`, an operation that does not
  /// suit the conversation, or a limit, which is named.
  absl::StatusOr<std::string> render(const chat_input& input) const;

  /// Empty if the model names none.
  std::string_view eos_token() const;

  /// Whether the template reads the content of a message from `role` as a list of parts. If not, it wants a string.
  /// Some templates take parts from the user, yet print a system message's list as Python would.
  bool takes_content_parts(std::string_view role = "user") const;

  /// Whether the Jinja source has this text, in either template if there are two.
  bool mentions(std::string_view text) const;

private:
  struct state;

  explicit chat_template(std::shared_ptr<const state> shared);

  std::shared_ptr<const state> state_;
};

}  // namespace dynamo
