#include "actors/gateway/openai/token_routes.hpp"

#include <fmt/format.h>

#include "actors/gateway/anthropic/messages.hpp"
#include "actors/gateway/openai/field_reader.hpp"

namespace dynamo::openai {
namespace {

/// `answer` gives the reply's body, from a reader of the request's and the model that it names.
template <class Answer>
void answer_with_tokenizer(visit& current, const Answer& answer) {
  const auto body = [&]() -> absl::StatusOr<std::string> {
    DYNAMO_RETURN_IF_ERROR(current.admit());
    DYNAMO_ASSIGN_OR_RETURN(const auto document, parse_body(current.message.body, current.max_json_depth()));
    call parsed;
    const field_reader fields{document.get(), "", parsed.complaint};
    DYNAMO_ASSIGN_OR_RETURN(const auto model, current.frontends->find(fields.get<std::string>("model")));
    return answer(fields, document, parsed, *model);
  }();
  current.reply(body.ok() ? json_response(*body) : error_response(body.status()));
}

absl::StatusOr<std::vector<token_id>> chat_tokens(const call& parsed, const frontend& model) {
  DYNAMO_RETURN_IF_ERROR(parsed.complaint);
  return model.tokenize(std::get<chat_prompt>(parsed.request.input));
}

absl::StatusOr<std::vector<token_id>> tokens_asked(const field_reader& fields,
                                                   const std::shared_ptr<const json>& document, call& parsed,
                                                   const frontend& model) {
  fields.refuse_if_used({"return_token_strs"});
  if (fields.find("messages") != nullptr) {
    read_chat(fields, document, parsed);
    return chat_tokens(parsed, model);
  }
  const auto text = fields.require<std::string>("prompt");
  const bool adds_special_tokens = fields.get<bool>("add_special_tokens", true);
  DYNAMO_RETURN_IF_ERROR(parsed.complaint);
  return model.tokenize(text, adds_special_tokens);
}

}  // namespace

void tokenize(visit& current) {
  answer_with_tokenizer(current,
                        [](const field_reader& fields, const auto& document, call& parsed,
                           const frontend& model) -> absl::StatusOr<std::string> {
                          DYNAMO_ASSIGN_OR_RETURN(const auto tokens, tokens_asked(fields, document, parsed, model));
                          return fmt::format(R"({{"count":{},"max_model_len":{},"tokens":[{}]}})", tokens.size(),
                                             model.context_tokens(), fmt::join(tokens, ","));
                        });
}

void detokenize(visit& current) {
  answer_with_tokenizer(current,
                        [](const field_reader& fields, const auto& /*document*/, call& parsed,
                           const frontend& model) -> absl::StatusOr<std::string> {
                          const auto ids = fields.require<std::vector<std::int64_t>>("tokens");
                          DYNAMO_RETURN_IF_ERROR(parsed.complaint);
                          DYNAMO_ASSIGN_OR_RETURN(const auto text, model.detokenize(ids));
                          return fmt::format(R"({{"prompt":{}}})", quote(text));
                        });
}

void count_message_tokens(visit& current) {
  answer_with_tokenizer(current,
                        [](const field_reader& fields, const auto& document, call& parsed,
                           const frontend& model) -> absl::StatusOr<std::string> {
                          anthropic::read_prompt(fields, document, parsed);
                          DYNAMO_ASSIGN_OR_RETURN(const auto tokens, chat_tokens(parsed, model));
                          return fmt::format(R"({{"input_tokens":{}}})", tokens.size());
                        });
}

}  // namespace dynamo::openai
