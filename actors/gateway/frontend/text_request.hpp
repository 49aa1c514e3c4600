/// The one request that every dialect translates into, and the one stream of events that answers it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "actors/gateway/activity/trace_context.hpp"
#include "base/json.hpp"
#include "base/status.hpp"
#include "base/types.hpp"
#include "text/reply/reply_parser.hpp"
#include "text/utf8.hpp"
#include "transport/error.hpp"

namespace dynamo {

class tenant;

/// A conversation in OpenAI's shape. The frontend checks it and adapts it to the model's template.
struct chat_prompt {
  std::shared_ptr<const json> messages;
  std::shared_ptr<const json> tools;      ///< Null if there are none.
  std::shared_ptr<const json> variables;  ///< Null, or an object of further variables for the template.
};

/// Text to continue, or its token ids.
using raw_prompt = std::variant<std::string, std::vector<std::int64_t>>;

/// What a reply must look like.
struct reply_rules {
  bool is_parsed = false;  ///< A chat's reasoning and calls are told from its content.
  bool needs_call = false;
  std::string only_tool;  ///< If not empty, the one that may be called.
  bool allows_parallel = true;
  std::shared_ptr<const json> format;  ///< Null, or a `response_format` of OpenAI's that asks for JSON.
};

enum class endpoint : std::uint8_t { chat, completions, responses, messages, embeddings, embedded };

/// How a request came, for the log and the metrics.
struct request_origin {
  std::string id;  ///< Random if empty. Stages are shown it too.
  endpoint route = endpoint::embedded;
  bool streams = true;
  std::optional<time_point> received;  ///< If before its submission.
  std::shared_ptr<tenant> payer;       ///< Null if no API key is needed.
  std::optional<trace_context> trace;
};

/// Numbers are as wide as a client can spell them; the frontend checks their ranges.
struct text_request {
  request_origin origin;
  std::variant<chat_prompt, std::vector<raw_prompt>> input;
  std::int64_t n = 1;  ///< Choices for each prompt. Choice `i` of prompt `p` has the index `p * n + i`.
  bool echo = false;   ///< A choice's text starts with its raw prompt.
  reply_rules rules;

  double temperature = 1;
  double top_p = 1;
  std::int64_t top_k = 0;  ///< 0 and -1 are off.
  double min_p = 0;
  double frequency_penalty = 0;
  double presence_penalty = 0;
  double repetition_penalty = 1;
  std::map<std::int64_t, double> logit_bias;
  std::optional<std::uint64_t> seed;
  std::optional<std::int64_t> top_logprobs;  ///< Set if logprobs are wanted: the number of alternatives.

  std::optional<std::int64_t> max_tokens;  ///< Without it, up to a full context.
  bool max_tokens_is_ceiling = false;      ///< It need not fit the context.
  std::int64_t min_tokens = 0;
  std::vector<std::string> stop;
  std::vector<std::int64_t> stop_token_ids;
  bool ignore_eos = false;
  bool skip_special_tokens = true;
  std::string cache_salt;
  std::string tenant;  ///< Divides the cache before the salt does.

  /// These two are 0 if the router may choose. Equal ids ask for one worker to do it all, where the graph allows that.
  replica_id prefill_worker = 0;
  replica_id decode_worker = 0;
  bool explain_routing = false;

  pb::Hints hints;                   ///< The frontend lowers `pin_ms` to the gateway's limit.
  bool pin_is_optional = false;      ///< An engine that has no pins serves the request all the same.
  bool speculative_prefill = false;  ///< For a chat: have the start of its next turn computed afterwards.
};

struct scored_token {
  token_id id = 0;
  float logprob = 0;  ///< Only if logprobs were asked for, like `bytes`.
  std::string bytes;  ///< Not always whole UTF-8 characters.
};

struct generated_token : scored_token {
  std::size_t text_offset = 0;             ///< Characters of the choice's text before this token.
  std::vector<scored_token> alternatives;  ///< Most likely first.
};

enum class finish_cause { stop, length, tool_calls };

struct request_usage {
  std::uint64_t prompt_tokens = 0;  ///< Each prompt counts once, however many choices it has.
  std::uint64_t cached_tokens = 0;
  std::uint64_t completion_tokens = 0;
  std::uint64_t reasoning_tokens = 0;  ///< Among the `completion_tokens`.
};

/// The next piece of one choice, or the failure of the whole request.
struct text_event {
  absl::Status error;  ///< With one of the dispatcher's codes. If it is not OK, nothing else is set.
  std::uint32_t choice = 0;
  std::string text;  ///< Whole characters. Lags behind `tokens` while a character or a stop string may be incomplete.
  std::vector<reply_piece> pieces;  ///< Of a reply that is parsed, whose `text` is only the content among them.
  std::vector<generated_token> tokens;
  request_usage so_far;
  std::string stop_string;             ///< With `finish`, if one has ended the choice.
  std::optional<finish_cause> finish;  ///< Set in the choice's last event.
  std::optional<pb::Prefill> prefill;  ///< With `finish`: the first attempt's figures, the last one's workers and pin.
  std::optional<request_usage> usage;  ///< Set once every choice has finished.

  bool is_last() const { return usage || !error.ok(); }

  /// Calls `take` with the kind and the text of each piece, whether the reply is parsed or not.
  template <class Take>
  void for_each_piece(const Take& take) const {
    if (pieces.empty() && !text.empty())
      take(reply_piece::kind::content, text);
    for (const auto& piece : pieces)
      take(piece.what, piece.text);
  }
};

}  // namespace dynamo
