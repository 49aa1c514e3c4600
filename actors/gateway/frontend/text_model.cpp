#include "actors/gateway/frontend/text_model.hpp"

#include <algorithm>
#include <utility>

#include "engine/model/config.hpp"
#include "engine/model/model_outline.hpp"
#include "text/image_token.hpp"

namespace dynamo {
namespace {

constexpr std::uint32_t echo_context_tokens = 1U << 20U;
constexpr std::string_view echo_template = "{% for message in messages %}{{ message.content }}{% endfor %}";

absl::Status load_image_side(const std::filesystem::path& folder, text_model& model) {
  DYNAMO_ASSIGN_OR_RETURN(model.images, media::image_processor::load(folder));
  if (!model.images)
    return absl::OkStatus();
  const auto id = model.vocabulary->find(model.images->token());
  if (!id || std::cmp_greater_equal(*id, model.vocab_size))
    return invalid("{}: the model's vocabulary lacks the image token '{}'", folder.string(), model.images->token());
  model.image_token_id = *id;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const text_model>> text_model::load(const std::filesystem::path& folder,
                                                                   std::string_view own_template,
                                                                   const snapshot_store& snapshots, bool is_external,
                                                                   std::optional<tool_format> calls) {
  text_model model;
  model.is_external = is_external;
  model.has_files = !folder.empty();
  model.has_own_template = !own_template.empty();
  if (folder.empty()) {
    model.vocabulary = tokenizer::bytes();
    model.context_tokens = echo_context_tokens;
    model.vocab_size = static_cast<std::uint32_t>(model.vocabulary->vocab_size());
  } else if (is_external) {
    DYNAMO_ASSIGN_OR_RETURN(auto outline, load_model_outline(folder));
    DYNAMO_ASSIGN_OR_RETURN(model.vocabulary, tokenizer::load(folder, snapshots));
    // An engine may stretch the context beyond what the files say.
    model.listed_context_tokens = static_cast<std::uint32_t>(outline.context_length);
    model.context_tokens = std::max(model.listed_context_tokens, echo_context_tokens);
    model.vocab_size = static_cast<std::uint32_t>(
        outline.vocab_size > 0 ? outline.vocab_size : static_cast<std::int64_t>(model.vocabulary->vocab_size()));
    model.eos_tokens = std::move(outline.eos_tokens);
  } else {
    DYNAMO_ASSIGN_OR_RETURN(auto config, load_model_config(folder));
    DYNAMO_ASSIGN_OR_RETURN(model.vocabulary, tokenizer::load(folder, snapshots));
    model.context_tokens = static_cast<std::uint32_t>(config.context_length);
    model.vocab_size = static_cast<std::uint32_t>(config.vocab_size);
    model.eos_tokens = std::move(config.eos_tokens);
    DYNAMO_RETURN_IF_ERROR(load_image_side(folder, model));
  }
  if (!is_external)
    model.listed_context_tokens = model.context_tokens;

  auto chat = chat_template::load(folder, folder.empty() && own_template.empty() ? echo_template : own_template);
  if (absl::IsNotFound(chat.status())) {
    model.chat = blame("messages", invalid("{}", message_of(chat.status())));
    return std::make_shared<const text_model>(std::move(model));
  }
  DYNAMO_RETURN_IF_ERROR(chat.status());
  if (const auto eos = model.vocabulary->find(chat->eos_token()); eos && std::cmp_less(*eos, model.vocab_size))
    model.eos_tokens.push_back(*eos);
  model.chat.emplace(*std::move(chat), model.images, is_external, calls);
  return std::make_shared<const text_model>(std::move(model));
}

absl::StatusOr<std::vector<token_id>> text_model::encode_chat(std::string_view text, std::size_t max_tokens) const {
  // The template has put in the special tokens already.
  return images ? image_token{images->token()}.encode(*vocabulary, text, max_tokens)
                : vocabulary->encode(text, false, max_tokens);
}

}  // namespace dynamo
