#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/json.hpp"
#include "base/status.hpp"
#include "text/reply/reply_parser.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo {

/// What a reply must look like. It borrows its values.
struct reply_constraint {
  enum class calls : std::uint8_t { none, automatic, required };

  /// The JSON Schema of the answer.
  const json* schema = nullptr;
  /// In the shape of OpenAI's chat API.
  const json* tools = nullptr;
  calls wanted = calls::none;
  /// If not empty, the one tool that may be called.
  std::string only_tool;
  bool allows_parallel = true;
};

/// The text of an XGrammar structural tag, or nothing if the reply is free. This is cheap. A schema that cannot be
/// enforced is kInvalidArgument, with the keyword or the limit and its place.
absl::StatusOr<std::string> make_grammar(const reply_constraint& constraint, const reply_format& format,
                                         std::string_view prompt);

/// Follows one sequence through its grammar.
class grammar_matcher {
public:
  virtual ~grammar_matcher() = default;

  /// False, with nothing changed, if the token is not allowed.
  virtual bool accept(token_id token) = 0;

  /// Takes (vocab_size + 31) / 32 words. Bit t % 32 of word t / 32 is set if token t is allowed. Stop tokens are
  /// allowed only where the reply is complete.
  virtual void fill_mask(std::span<std::uint32_t> words) = 0;

  /// The reply is complete, and nothing but a stop token can follow.
  virtual bool is_over() const = 0;
};

/// Compiles grammars for one model and keeps the latest. Any number of threads may use it at once.
class grammar_compiler {
public:
  /// The model's `vocab_size` may exceed the tokenizer's. The vocabulary is indexed at the first `start`.
  grammar_compiler(std::shared_ptr<const tokenizer> vocabulary, int vocab_size);

  /// Blocks while the grammar compiles. A bad grammar, or output that does not follow it, is kInvalidArgument.
  absl::StatusOr<std::unique_ptr<grammar_matcher>> start(const std::string& grammar,
                                                         std::span<const token_id> stop_tokens,
                                                         std::span<const token_id> output_so_far);

private:
  struct state;

  std::shared_ptr<state> state_;
};

}  // namespace dynamo
