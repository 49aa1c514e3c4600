#include "text/tokenizer/tokenizer.hpp"

#include <malloc.h>

#include <algorithm>
#include <chrono>

#include "base/files.hpp"
#include "text/tokenizer/added_tokens.hpp"
#include "text/tokenizer/bpe.hpp"
#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/decoder.hpp"
#include "text/tokenizer/normalizer.hpp"
#include "text/tokenizer/pre_tokenizer.hpp"
#include "text/tokenizer/tokenizer_file.hpp"
#include "text/tokenizer/wordpiece.hpp"
#include "text/utf8.hpp"

namespace dynamo {
namespace tokenizing {
namespace {

constexpr std::size_t max_file_bytes = std::size_t{256} << 20;
constexpr std::size_t max_template_tokens = 1024;

/// Goes up with any change to what the tables hold, or to how they are laid out or hashed.
constexpr std::uint32_t snapshot_version = 2;

/// Compiling takes well under this, so whoever takes longer is stuck.
constexpr std::chrono::seconds patience_with_other_compilers{3};

/// The special tokens that the "post_processor" puts around a text.
struct frame {
  std::vector<token_id> before;
  std::vector<token_id> after;
};

absl::Status append_special_token(const section& settings, std::size_t vocab_size, std::vector<token_id>& ids) {
  DYNAMO_ASSIGN_OR_RETURN(const auto entries, settings["ids"].items());
  for (const auto& entry : entries) {
    DYNAMO_ASSIGN_OR_RETURN(const auto id, entry.count());
    if (id >= vocab_size)
      return invalid("{} is {}, which is not in the vocabulary", entry.path(), id);
    if (ids.size() >= max_template_tokens)
      return invalid("post_processor adds more tokens than the limit of {}", max_template_tokens);
    ids.push_back(static_cast<token_id>(id));
  }
  return absl::OkStatus();
}

/// Puts one TemplateProcessing around what `inner` makes.
absl::StatusOr<frame> read_template(const section& settings, std::size_t vocab_size, const frame& inner) {
  DYNAMO_ASSIGN_OR_RETURN(const auto pieces, settings["single"].items());
  const auto is_text = [](const section& piece) { return piece["Sequence"].present(); };
  if (std::ranges::count_if(pieces, is_text) != 1)
    return invalid("{}.single must hold the text exactly once", settings.path());
  frame outer{.after = inner.after};
  auto* side = &outer.before;
  for (const auto& piece : pieces) {
    if (is_text(piece)) {
      side = &outer.after;
      continue;
    }
    DYNAMO_ASSIGN_OR_RETURN(const auto name, piece["SpecialToken"]["id"].text());
    DYNAMO_RETURN_IF_ERROR(append_special_token(settings["special_tokens"][name], vocab_size, *side));
  }
  outer.before.insert(outer.before.end(), inner.before.begin(), inner.before.end());
  return outer;
}

/// BertProcessing and RobertaProcessing, which give each of their two tokens as its spelling and its id.
absl::StatusOr<frame> read_cls_and_sep(const section& settings, std::size_t vocab_size, frame inner) {
  const auto id_of = [&](const section& token) -> absl::StatusOr<token_id> {
    DYNAMO_ASSIGN_OR_RETURN(const auto pair, token.items());
    const auto id = pair.size() == 2 ? pair.back().count().value_or(vocab_size) : vocab_size;
    if (id >= vocab_size)
      return invalid("{} must be a token and its id in the vocabulary", token.path());
    return static_cast<token_id>(id);
  };
  DYNAMO_ASSIGN_OR_RETURN(const auto first, id_of(settings["cls"]));
  DYNAMO_ASSIGN_OR_RETURN(const auto last, id_of(settings["sep"]));
  inner.before.insert(inner.before.begin(), first);
  inner.after.push_back(last);
  return inner;
}

absl::StatusOr<frame> read_post_processor(const section& settings, std::size_t vocab_size) {
  frame result;
  DYNAMO_ASSIGN_OR_RETURN(const auto steps, settings.steps("processors"));
  for (const auto& step : steps) {
    if (step.type() == "ByteLevel")  // It only adjusts offsets.
      continue;
    if (step.type() == "TemplateProcessing") {
      DYNAMO_ASSIGN_OR_RETURN(result, read_template(step, vocab_size, result));
    } else if (step.type() == "BertProcessing" || step.type() == "RobertaProcessing") {
      DYNAMO_ASSIGN_OR_RETURN(result, read_cls_and_sep(step, vocab_size, result));
    } else {
      return step.unsupported();
    }
  }
  return result;
}

std::vector<std::string_view> spellings_by_id(const vocabulary& tokens, std::span<const added_token> added) {
  std::vector<std::string_view> spellings;
  spellings.reserve(tokens.size() + added.size());
  const auto put = [&](token_id id, std::string_view spelling) {
    const auto index = static_cast<std::size_t>(id);
    spellings.resize(std::max(spellings.size(), index + 1));
    spellings[index] = spelling;
  };
  for (std::size_t entry = 0; entry < tokens.size(); ++entry)
    put(tokens.id(entry), tokens.spelling(entry));
  for (const auto& token : added)
    put(token.id, token.spelling);
  return spellings;
}

}  // namespace
}  // namespace tokenizing

/// The stages in the order that a text passes them.
struct tokenizer::pipeline {
  static absl::Status compile(std::string text, snapshot_draft& draft);
  static absl::StatusOr<std::shared_ptr<const tokenizer>> restore(snapshot compiled);

  /// What is slow to work out. The rest is read from the settings at each start.
  void each_member(auto& visit) {
    if (word_pieces)
      visit(*word_pieces, decoder);
    else
      visit(model, decoder);
  }

  const tokenizing::vocabulary& tokens() const { return word_pieces ? word_pieces->tokens() : model.tokens(); }

  absl::Status read_around_model(const tokenizing::section& root);
  void bound_token_length(std::span<const tokenizing::added_token> added);
  bool surely_exceeds(std::string_view text, std::size_t max_tokens) const;
  absl::Status encode(std::string_view text, tokenizing::bpe_encoder& encoder) const;

  snapshot tables;  // Holds those of the model and `decoder`.
  tokenizing::added_token_finder raw_tokens;
  tokenizing::normalizer normalizer;
  tokenizing::added_token_finder normalized_tokens;
  tokenizing::pre_tokenizer pre_tokenizer;
  tokenizing::bpe_model model;
  std::optional<tokenizing::wordpiece_model> word_pieces;  // Takes the place of `model`.
  tokenizing::frame frame;
  tokenizing::decoder decoder;

  absl::flat_hash_map<std::string, token_id> added_ids;
  std::vector<bool> special;  // By id.
  double max_characters_per_token = std::numeric_limits<double>::infinity();
};

absl::Status tokenizer::pipeline::compile(std::string text, snapshot_draft& draft) {
  DYNAMO_ASSIGN_OR_RETURN(auto file, tokenizing::tokenizer_file::parse(std::exchange(text, {})));
  tokenizing::vocabulary tokens{std::move(file.spellings), std::move(file.ids)};
  pipeline stages;
  if (const auto settings = file.root()["model"]; tokenizing::wordpiece_model::is_named_by(settings)) {
    DYNAMO_ASSIGN_OR_RETURN(stages.word_pieces, tokenizing::wordpiece_model::read(settings, std::move(tokens)));
  } else {
    DYNAMO_ASSIGN_OR_RETURN(stages.model, tokenizing::bpe_model::read(settings, std::move(tokens), file.merge_halves));
  }
  DYNAMO_RETURN_IF_ERROR(stages.read_around_model(file.root()));
  tokenizing::table_writer writer;
  stages.each_member(writer);
  DYNAMO_ASSIGN_OR_RETURN(const auto payload, draft.reserve(dump_json(*file.settings), writer.payload_bytes()));
  writer.write(payload);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const tokenizer>> tokenizer::pipeline::restore(snapshot compiled) {
  DYNAMO_ASSIGN_OR_RETURN(const auto file, tokenizing::tokenizer_file::parse(compiled.manifest));
  auto stages = std::make_unique<pipeline>();
  stages->tables = std::move(compiled);
  if (tokenizing::wordpiece_model::is_named_by(file.root()["model"]))
    stages->word_pieces = tokenizing::wordpiece_model{};
  tokenizing::table_reader reader{stages->tables.payload};
  stages->each_member(reader);
  DYNAMO_RETURN_IF_ERROR(stages->read_around_model(file.root()));
  return std::make_shared<const tokenizer>(std::move(stages));
}

// "truncation" and "padding" are left out. They record how the tokenizer was last called, and transformers resets them.
absl::Status tokenizer::pipeline::read_around_model(const tokenizing::section& root) {
  DYNAMO_ASSIGN_OR_RETURN(normalizer, tokenizing::normalizer::read(root["normalizer"]));
  DYNAMO_ASSIGN_OR_RETURN(pre_tokenizer, tokenizing::pre_tokenizer::read(root["pre_tokenizer"]));
  DYNAMO_ASSIGN_OR_RETURN(const auto added, read_added_tokens(root["added_tokens"], tokens(), normalizer));
  if (decoder.size() == 0) {  // A restored one has its tables.
    DYNAMO_ASSIGN_OR_RETURN(decoder,
                            tokenizing::decoder::read(root["decoder"], tokenizing::spellings_by_id(tokens(), added)));
  }
  DYNAMO_ASSIGN_OR_RETURN(frame, tokenizing::read_post_processor(root["post_processor"], decoder.size()));
  special.resize(decoder.size());
  for (const auto& token : added) {
    (token.normalized ? normalized_tokens : raw_tokens).add(token);
    added_ids[token.content] = token.id;
    special[static_cast<std::size_t>(token.id)] = token.special;
  }
  bound_token_length(added);
  return absl::OkStatus();
}

void tokenizer::pipeline::bound_token_length(std::span<const tokenizing::added_token> added) {
  if (word_pieces || !pre_tokenizer.keeps_characters() || !model.keeps_characters(pre_tokenizer.spells_bytes()))
    return;
  auto longest = model.longest_token_characters();
  for (const auto& token : added) {
    if (token.lstrip || token.rstrip)
      return;
    longest = std::max(longest, token.spelling.size());
  }
  max_characters_per_token = static_cast<double>(longest) * normalizer.max_shrinkage();
}

/// Spares a huge text the stages that must see all of it, or all of a huge word, before the first token comes out.
bool tokenizer::pipeline::surely_exceeds(std::string_view text, std::size_t max_tokens) const {
  const auto max_characters = max_characters_per_token * (static_cast<double>(max_tokens) + 1);
  if (static_cast<double>(text.size()) <= max_characters)
    return false;
  auto allowed = static_cast<std::size_t>(max_characters);
  return std::ranges::any_of(text,
                             [&](char byte) { return tokenizing::begins_counted_character(byte) && allowed-- == 0; });
}

absl::Status tokenizer::pipeline::encode(std::string_view text, tokenizing::bpe_encoder& encoder) const {
  using tokenizing::fragment;
  const auto add_token = [&](token_id id) { return encoder.add_token(id); };
  const auto add_word = [&](fragment word) {
    return word_pieces ? word_pieces->split(word.text, add_token) : encoder.add_word(word.text);
  };
  const auto add_normalized = [&](fragment part) {
    const auto scanner = word_pieces ? nullptr : pre_tokenizer.scanner();
    return scanner != nullptr && part.text.size() <= tokenizing::max_text_bytes ? encoder.add_bytes(part.text, scanner)
                                                                                : pre_tokenizer.split(part, add_word);
  };
  return raw_tokens.split({text, true}, add_token, [&](fragment part) -> absl::Status {
    std::string storage;
    DYNAMO_ASSIGN_OR_RETURN(const auto normal, normalizer.apply(part, storage));
    return normalized_tokens.split(normal, add_token, add_normalized);
  });
}

tokenizer::tokenizer(std::unique_ptr<const pipeline> stages) : stages_{std::move(stages)} {}

tokenizer::~tokenizer() = default;

absl::StatusOr<std::shared_ptr<const tokenizer>> tokenizer::load(const std::filesystem::path& folder,
                                                                 const snapshot_store& snapshots) {
  const auto path = folder / "tokenizer.json";
  std::error_code ignored;
  snapshot_id id{.kind = "tokenizer",
                 .version = tokenizing::snapshot_version,
                 .name = std::filesystem::absolute(path, ignored).lexically_normal()};
  DYNAMO_ASSIGN_OR_RETURN(id.key, file_identity(path));
  const auto compile = [&](snapshot_draft& draft) -> absl::Status {
    DYNAMO_ASSIGN_OR_RETURN(auto text, read_text_file(path, tokenizing::max_file_bytes));
    const auto status = pipeline::compile(std::move(text), draft);
#ifdef __GLIBC__
    ::malloc_trim(0);  // glibc would hold on to the memory that compiling took.
#endif
    return status.ok() ? status : invalid("{}: {}", path.string(), message_of(status));
  };
  const auto deadline = std::chrono::steady_clock::now() + tokenizing::patience_with_other_compilers;
  DYNAMO_ASSIGN_OR_RETURN(
      auto compiled, snapshots.open_or_build(id, compile, [&] { return std::chrono::steady_clock::now() > deadline; }));
  return pipeline::restore(std::move(compiled));
}

std::shared_ptr<const tokenizer> tokenizer::bytes() {
  std::string text =
      R"({"decoder": {"type": "ByteFallback"}, "model": {"byte_fallback": true, "merges": [], "vocab": )";
  for (unsigned byte = 0; byte < 256; ++byte)
    text += fmt::format(R"({}"{}": {})", byte == 0 ? '{' : ',', tokenizing::fallback_token(byte), byte);
  auto compiled =
      snapshot_store{}.open_or_build({}, [&](snapshot_draft& draft) { return pipeline::compile(text + "}}}", draft); });
  DYNAMO_ASSERT(compiled.ok());
  auto restored = pipeline::restore(*std::move(compiled));
  DYNAMO_ASSERT(restored.ok());
  return *std::move(restored);
}

absl::StatusOr<std::vector<token_id>> tokenizer::encode(std::string_view text, bool add_special_tokens,
                                                        std::size_t max_tokens) const {
  if (text.size() > tokenizing::max_text_bytes)
    return tokenizing::text_too_long();
  tokenizing::bpe_encoder encoder{stages_->model, max_tokens};
  if (stages_->surely_exceeds(text, max_tokens))
    return encoder.too_many_tokens();
  if (const auto valid_bytes = valid_utf8_prefix(text); valid_bytes < text.size())
    return invalid("the text is not valid UTF-8 (at byte {})", valid_bytes);
  const tokenizing::frame no_frame;
  const auto& frame = add_special_tokens ? stages_->frame : no_frame;
  for (const auto id : frame.before)
    DYNAMO_RETURN_IF_ERROR(encoder.add_token(id));
  DYNAMO_RETURN_IF_ERROR(stages_->encode(text, encoder));
  for (const auto id : frame.after)
    DYNAMO_RETURN_IF_ERROR(encoder.add_token(id));
  return encoder.take();
}

std::vector<std::size_t> tokenizer::find_cuts(std::string_view text, std::size_t min_bytes) const {
  return stages_->raw_tokens.find_cuts(text, min_bytes);
}

std::string tokenizer::decode(std::span<const token_id> ids, bool skip_special) const {
  std::string raw;
  decode_position position;
  for (const auto id : ids)
    if (!skip_special || !is_special(id))
      append_bytes(id, position, raw);
  return repair_utf8(raw);
}

std::string_view tokenizer::token_bytes(token_id id) const {
  return stages_->decoder.token_bytes(id);
}

void tokenizer::append_bytes(token_id id, decode_position& position, std::string& out) const {
  stages_->decoder.append_bytes(id, position, out);
}

bool tokenizer::is_special(token_id id) const {
  return id >= 0 && static_cast<std::size_t>(id) < vocab_size() && stages_->special[static_cast<std::size_t>(id)];
}

std::optional<token_id> tokenizer::find(std::string_view token) const {
  const auto added = stages_->added_ids.find(std::string{token});
  return added != stages_->added_ids.end() ? added->second : stages_->tokens().find(token);
}

std::size_t tokenizer::vocab_size() const {
  return stages_->decoder.size();
}

}  // namespace dynamo
