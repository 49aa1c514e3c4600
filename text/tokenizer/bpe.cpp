#include "text/tokenizer/bpe.hpp"

#include <algorithm>
#include <functional>

#include "base/scramble.hpp"
#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/fragment.hpp"
#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

constexpr unsigned seam_bits = 19;

template <class T>
std::uint64_t pack(T high, T low) {
  return (static_cast<std::uint64_t>(high) << 32U) | static_cast<std::uint32_t>(low);
}

/// Fibonacci hashing. A collision only makes a run longer than it had to be.
std::size_t seam_index(char32_t left, char32_t right) {
  return (((std::uint64_t{left} << 21U) | right) * 0x9E3779B97F4A7C15U) >> (64 - seam_bits);
}

}  // namespace

bpe_model::bpe_model(vocabulary tokens)
    : tokens_{std::move(tokens)}, seams_((std::size_t{1} << seam_bits) / 8, 0), short_characters_(0x800, no_token) {
  for (std::size_t entry = 0; entry < tokens_.size(); ++entry) {
    const auto spelling = tokens_.spelling(entry);
    const auto characters =
        static_cast<std::size_t>(std::ranges::count_if(spelling, std::not_fn(is_utf8_continuation)));
    longest_token_characters_ = std::max(longest_token_characters_, characters);
    if (characters == 1 && spelling.size() <= 2)
      short_characters_.set(first_code_point(spelling), tokens_.id(entry));
  }
}

absl::StatusOr<bpe_model> bpe_model::read(const section& settings, vocabulary tokens,
                                          const string_table& merge_halves) {
  if (!settings.present())
    return invalid("{} is missing", settings.path());
  // Early files do not name the type.
  if (settings.type().empty() && !settings["merges"].present())
    return invalid("{} has no merges, and only BPE and WordPiece are supported", settings.path());
  if (!settings.type().empty() && settings.type() != "BPE")
    return settings.unsupported();
  if (tokens.size() == 0)
    return invalid("{}.vocab has no tokens", settings.path());
  DYNAMO_RETURN_IF_ERROR(settings["merges"].items().status());
  bpe_model model{std::move(tokens)};
  DYNAMO_RETURN_IF_ERROR(model.read_options(settings));
  DYNAMO_RETURN_IF_ERROR(model.read_merges(merge_halves));
  return model;
}

absl::Status bpe_model::read_options(const section& settings) {
  if (settings["dropout"].present() && !settings["dropout"].is_zero())
    return invalid("{}.dropout is not supported", settings.path());
  for (const auto* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    DYNAMO_ASSIGN_OR_RETURN(const auto affix, settings[key].text(""));
    if (!affix.empty())
      return invalid("{} is not supported", settings[key].path());
  }
  DYNAMO_ASSIGN_OR_RETURN(fuse_unknown_, settings["fuse_unk"].flag(false));
  DYNAMO_ASSIGN_OR_RETURN(ignore_merges_, settings["ignore_merges"].flag(false));
  DYNAMO_ASSIGN_OR_RETURN(const auto unknown, settings["unk_token"].text(""));
  unknown_ = symbol_of(unknown);
  DYNAMO_ASSIGN_OR_RETURN(const bool byte_fallback, settings["byte_fallback"].flag(false));
  if (byte_fallback)
    for (unsigned byte = 0; byte < fallback_bytes_.size(); ++byte)
      fallback_bytes_[byte] = symbol_of(fallback_token(byte));
  return absl::OkStatus();
}

absl::Status bpe_model::read_merges(const string_table& halves) {
  merges_ = {(3 * (halves.size() / 2)) + 1, merge_slot{}};
  std::string joined;
  for (std::size_t rank = 0; rank < halves.size() / 2; ++rank) {
    const auto left = symbol_of(halves[2 * rank]);
    const auto right = symbol_of(halves[(2 * rank) + 1]);
    const auto result = tokens_.find(joined.assign(halves[2 * rank]).append(halves[(2 * rank) + 1]));
    if (left.id == no_token || right.id == no_token || !result)
      return invalid("model.merges[{}] needs a token that model.vocab lacks", rank);
    const auto pair = pack(left.id, right.id);
    merges_.set(slot_of(pair), {pair, {static_cast<std::uint32_t>(rank), *result}});
    const auto seam = seam_index(left.last, right.first);
    seams_.set(seam / 8, seams_[seam / 8] | (1U << (seam % 8)));
  }
  return absl::OkStatus();
}

/// The pair's slot, or the vacant one where it belongs.
std::size_t bpe_model::slot_of(std::uint64_t pair) const {
  auto slot = ((scramble(pair) >> 32U) * merges_.size()) >> 32U;
  while (merges_[slot].pair != pair && merges_[slot].pair != no_pair)
    slot = slot + 1 == merges_.size() ? 0 : slot + 1;
  return slot;
}

bool bpe_model::may_join(char32_t left, char32_t right) const {
  const auto seam = seam_index(left, right);
  return ((seams_[seam / 8] >> (seam % 8)) & 1U) != 0;
}

bool bpe_model::keeps_characters(bool spelled_as_bytes) const {
  if (!spelled_as_bytes)
    return std::ranges::all_of(fallback_bytes_, [](const symbol& byte) { return byte.id != no_token; });
  // Lead bytes may be missing, since the rest of the character still gives a symbol.
  for (std::size_t byte = 0; byte < 0xC0; ++byte) {
    const bool needed = byte >= 0x80 || begins_counted_character(static_cast<char>(byte));
    if (needed && short_characters_[byte_level_characters[byte]] == no_token)
      return false;
  }
  return true;
}

bpe_model::symbol bpe_model::symbol_of(std::string_view spelling) const {
  const auto id = tokens_.find(spelling);
  if (!id || spelling.empty())
    return {};
  return {*id, first_code_point(spelling), first_code_point(last_character(spelling))};
}

absl::Status bpe_encoder::add_token(token_id id) {
  ids_.push_back(id);
  return ids_.size() <= max_tokens_ ? absl::OkStatus() : too_many_tokens();
}

absl::Status bpe_encoder::add_word(std::string_view word) {
  if (model_.ignore_merges_)
    if (const auto id = model_.tokens_.find(word))
      return add_token(*id);
  return add_characters(word) && finish_run() ? absl::OkStatus() : too_many_tokens();
}

// This and the next two return false once the limit is passed.
bool bpe_encoder::add_characters(std::string_view word) {
  const auto fallback = [&](char byte) { return model_.fallback_bytes_[static_cast<unsigned char>(byte)]; };
  // The unknown token waits, in case more unknown characters fuse with it.
  bool unknown_waits = false;
  const auto release_unknown = [&] { return !std::exchange(unknown_waits, false) || add_symbol(model_.unknown_); };
  while (!word.empty()) {
    const auto character = first_character(word);
    const auto code = take_code_point(word);
    const auto id = code < model_.short_characters_.size()
                        ? model_.short_characters_[code]
                        : model_.tokens_.find(character).value_or(bpe_model::no_token);
    if (id != bpe_model::no_token) {
      if (!release_unknown() || !add_symbol({id, code, code}))
        return false;
    } else if (std::ranges::all_of(character, [&](char byte) { return fallback(byte).id != bpe_model::no_token; })) {
      if (!std::ranges::all_of(character, [&](char byte) { return add_symbol(fallback(byte)); }))
        return false;
    } else {
      if (!model_.fuse_unknown_ && !release_unknown())
        return false;
      unknown_waits = model_.unknown_.id != bpe_model::no_token;  // Without one, the character is dropped.
    }
  }
  return release_unknown();
}

bool bpe_encoder::add_symbol(const bpe_model::symbol& symbol) {
  // A SentencePiece text is one long word. Cutting it where no merge can reach keeps the heap small.
  if (!run_.empty() && !model_.may_join(run_last_, symbol.first) && !finish_run())
    return false;
  const auto position = static_cast<std::uint32_t>(run_.size());
  run_.push_back({symbol.id, position == 0 ? none : position - 1, position + 1, {none, bpe_model::no_token}});
  run_last_ = symbol.last;
  constexpr std::uint32_t symbols_between_checks = 1024;
  return run_.size() % symbols_between_checks != 0 ||
         ids_.size() + (run_.size() / model_.longest_token_characters_) <= max_tokens_;
}

bool bpe_encoder::finish_run() {
  if (run_.empty())
    return true;
  run_.back().next = none;
  for (std::uint32_t position = 0; position + 1 < run_.size(); ++position)
    consider_merge(position);
  while (!candidates_.empty()) {
    std::ranges::pop_heap(candidates_, std::greater{});
    const auto rank = static_cast<std::uint32_t>(candidates_.back() >> 32U);
    const auto position = static_cast<std::uint32_t>(candidates_.back());
    candidates_.pop_back();
    auto& left = run_[position];
    if (left.with_next.rank != rank)  // One of the two has been merged since.
      continue;
    auto& right = run_[left.next];
    right.with_next.rank = none;
    left.id = left.with_next.result;
    left.next = right.next;
    left.with_next.rank = none;
    if (left.next != none) {
      run_[left.next].previous = position;
      consider_merge(position);
    }
    if (left.previous != none)
      consider_merge(left.previous);
  }
  for (std::uint32_t position = 0; position != none; position = run_[position].next)
    ids_.push_back(run_[position].id);
  run_.clear();
  return ids_.size() <= max_tokens_;
}

void bpe_encoder::consider_merge(std::uint32_t position) {
  auto& left = run_[position];
  left.with_next = model_.merges_[model_.slot_of(pack(left.id, run_[left.next].id))].outcome;
  if (left.with_next.rank == none)
    return;
  candidates_.push_back(pack(left.with_next.rank, position));
  std::ranges::push_heap(candidates_, std::greater{});
}

absl::Status bpe_encoder::too_many_tokens() const {
  return make_error(absl::StatusCode::kOutOfRange, "the text is longer than the limit of {} tokens", max_tokens_);
}

}  // namespace dynamo::tokenizing
