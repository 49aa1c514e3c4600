#include "actors/gateway/openai/embeddings_route.hpp"

#include <absl/strings/escaping.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "actors/gateway/openai/field_reader.hpp"
#include "actors/gateway/openai/jobs.hpp"
#include "base/task_thread.hpp"
#include "base/units.hpp"

namespace dynamo::openai {
namespace {

constexpr std::size_t max_embedding_inputs = 2048;
constexpr std::size_t max_embedding_bytes = std::size_t{8} << 20U;

struct embedding_call {
  std::string model;
  pb::MediaOrder order;
  bool wants_base64 = false;
};

void read_embedding_inputs(const field_reader& fields, pb::EmbeddingOrder& order) {
  auto inputs = fields.require<std::vector<raw_prompt>>("input");
  if (inputs.size() > max_embedding_inputs)
    return fields.fail("input", fmt::format("has more than the limit of {} texts", max_embedding_inputs));
  for (auto& input : inputs) {
    auto& added = *order.add_inputs();
    if (auto* text = std::get_if<std::string>(&input))
      added.set_text(std::move(*text));
    else
      for (const auto id : std::get<std::vector<std::int64_t>>(input))
        added.add_tokens(std::in_range<token_id>(id) ? static_cast<token_id>(id) : -1);
    if (added.text().empty() && added.tokens().empty())
      fields.fail("input", "must not be empty, or have an empty text");
  }
  if (order.ByteSizeLong() > max_embedding_bytes)
    fields.fail("input", "is larger than the limit of " + format_bytes(max_embedding_bytes));
}

absl::StatusOr<embedding_call> parse_embedding_call(const visit& current) {
  constexpr std::int64_t most = std::numeric_limits<std::int32_t>::max();
  DYNAMO_RETURN_IF_ERROR(current.admit());
  DYNAMO_ASSIGN_OR_RETURN(const auto document, parse_body(current.message.body, current.max_json_depth()));
  absl::Status outcome;
  const field_reader fields{document.get(), "", outcome};
  embedding_call call{.model = fields.get<std::string>("model")};
  auto& order = *call.order.mutable_embedding();
  read_embedding_inputs(fields, order);
  const auto format = fields.get<std::string>("encoding_format", "float");
  call.wants_base64 = format == "base64";
  if (!call.wants_base64 && format != "float")
    fields.fail("encoding_format", "must be float or base64");
  if (std::int64_t width = 0; fields.read("dimensions", width))
    order.set_dimensions(static_cast<std::uint32_t>(width > 0 ? std::min(width, most) : most));
  if (std::int64_t keep = 0; fields.read("truncate_prompt_tokens", keep)) {
    if (keep < 2 && keep != -1)
      fields.fail("truncate_prompt_tokens", "must be at least 2, or -1 for the model's limit");
    order.set_keep_tokens(static_cast<std::uint32_t>(keep > 0 ? std::min(keep, most) : most));
  }
  DYNAMO_RETURN_IF_ERROR(outcome);
  return call;
}

/// What a tenant is charged until the worker has counted.
std::uint64_t guess_tokens(const pb::EmbeddingOrder& order) {
  constexpr std::size_t bytes_per_token = 4;
  std::uint64_t tokens = 0;
  for (const auto& input : order.inputs())
    tokens += input.tokens().size() + (input.text().size() / bytes_per_token);
  return tokens;
}

std::string describe_embeddings(const pb::MediaOutcome& outcome, std::string_view model, bool as_base64) {
  std::string body = R"({"object":"list","data":[)";
  for (int index = 0; const auto& bytes : outcome.files()) {
    body += fmt::format(R"({}{{"object":"embedding","index":{},"embedding":)", index > 0 ? "," : "", index);
    ++index;
    std::vector<float> numbers(bytes.size() / sizeof(float));
    std::memcpy(numbers.data(), bytes.data(), numbers.size() * sizeof(float));
    body += as_base64 ? fmt::format(R"("{}"}})", absl::Base64Escape(bytes))
                      : fmt::format("[{}]}}", fmt::join(numbers, ","));
  }
  return body += fmt::format(R"(],"model":{0},"usage":{{"prompt_tokens":{1},"total_tokens":{1}}}}})", quote(model),
                             outcome.prompt_tokens());
}

/// Ends as cancelled if it is dropped before the job has ended.
struct embedding_account {
  embedding_account(request_meters meters, request_origin origin)
      : account{std::move(meters), std::move(origin), std::chrono::steady_clock::now()} {}
  ~embedding_account() { account.finish(absl::CancelledError(), std::chrono::steady_clock::now()); }

  request_account account;
};

}  // namespace

void create_embeddings(visit& current) {
  const auto origin = current.origin(endpoint::embeddings);
  auto call = parse_embedding_call(current);
  const auto model = call.ok() ? current.frontends->find_media(call->model, pb::EMBEDDER) : call.status();
  auto seat = model.ok() ? seat_for_job(current, guess_tokens(call->order.embedding())) : model.status();
  if (!seat.ok()) {
    current.frontends->count_refusal(model.ok() ? model->name : "", origin, seat.status());
    return current.reply(error_response(seat.status()));
  }
  const auto books = std::make_shared<embedding_account>(current.frontends->meters_of(model->name), origin);
  books->account.keep(*std::move(seat));
  run_job(current, *model, std::move(call->order),
          [books, reply = later{current}, spare = current.spare_thread, name = model->name,
           as_base64 = call->wants_base64](absl::StatusOr<pb::MediaOutcome> outcome) {
            if (outcome.ok())
              books->account.on_prompt(outcome->prompt_tokens(), {});
            books->account.finish(outcome.status(), std::chrono::steady_clock::now());
            if (!outcome.ok())
              reply(error_response(outcome.status()));
            else if (const auto thread = spare.lock())
              thread->post([reply, name, as_base64, vectors = *std::move(outcome)] {
                reply(json_response(describe_embeddings(vectors, name, as_base64)));
              });
          });
}

}  // namespace dynamo::openai
