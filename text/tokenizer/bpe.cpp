#include "text/tokenizer/bpe.hpp"

#include <algorithm>
#include <atomic>
#include <functional>

#include "base/scramble.hpp"
#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/fragment.hpp"
#include "text/tokenizer/word_cache.hpp"
#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

constexpr unsigned seam_bits = 19;

/// Up to here, looking through all pairs for each merge is faster than keeping a heap.
constexpr std::size_t short_run = 24;

template <class T>
std::uint64_t pack(T high, T low) {
  return (static_cast<std::uint64_t>(high) << 32U) | static_cast<std::uint32_t>(low);
}

/// Fibonacci hashing. A collision only makes a run longer than it had to be.
std::size_t seam_index(char32_t left, char32_t right) {
  return (((std::uint64_t{left} << 21U) | right) * 0x9E3779B97F4A7C15U) >> (64 - seam_bits);
}

/// The word of a filter that holds a pair's bits, and those.
std::pair<std::size_t, std::uint32_t> filter_bits(std::uint64_t pair, std::size_t words) {
  const auto hash = pair * 0x9E3779B97F4A7C15U;
  return {((hash >> 32U) * words) >> 32U, (1U << (hash >> 27U & 31U)) | (1U << (hash >> 22U & 31U))};
}

}  // namespace

std::uint32_t bpe_model::next_serial() {
  static std::atomic<std::uint32_t> last;
  return ++last & 0xFFFFFFU;
}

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
  pair_filter_ = {(halves.size() / 6) + 1, 0};
  std::string joined;
  for (std::size_t rank = 0; rank < halves.size() / 2; ++rank) {
    const auto left = symbol_of(halves[2 * rank]);
    const auto right = symbol_of(halves[(2 * rank) + 1]);
    const auto result = tokens_.find(joined.assign(halves[2 * rank]).append(halves[(2 * rank) + 1]));
    if (left.id == no_token || right.id == no_token || !result)
      return invalid("model.merges[{}] needs a token that model.vocab lacks", rank);
    const auto pair = pack(left.id, right.id);
    merges_.set(slot_of(pair), {pair, {static_cast<std::uint32_t>(rank), *result}});
    const auto [word, bits] = filter_bits(pair, pair_filter_.size());
    pair_filter_.set(word, pair_filter_[word] | bits);
    const auto seam = seam_index(left.last, right.first);
    seams_.set(seam / 8, seams_[seam / 8] | (1U << (seam % 8)));
  }
  return absl::OkStatus();
}

/// The pair's slot, or the vacant one where it belongs.
inline std::size_t bpe_model::slot_of(std::uint64_t pair) const {
  auto slot = ((scramble(pair) >> 32U) * merges_.size()) >> 32U;
  while (merges_[slot].pair != pair && merges_[slot].pair != no_pair)
    slot = slot + 1 == merges_.size() ? 0 : slot + 1;
  return slot;
}

inline bpe_model::merge bpe_model::merge_of(token_id left, token_id right) const {
  const auto pair = pack(left, right);
  const auto [word, bits] = filter_bits(pair, pair_filter_.size());
  return (pair_filter_[word] & bits) == bits ? merges_[slot_of(pair)].outcome : merge_slot{}.outcome;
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

absl::Status bpe_encoder::add_raw_word(std::string_view bytes) {
  const auto id_of = [&](char byte) {
    return model_.short_characters_[byte_level_characters[static_cast<unsigned char>(byte)]];
  };
  if (model_.ignore_merges_ ||
      std::ranges::any_of(bytes, [&](char byte) { return id_of(byte) == bpe_model::no_token; })) {
    spelling_.clear();
    for (const char byte : bytes)
      append_utf8(byte_level_characters[static_cast<unsigned char>(byte)], spelling_);
    return add_word(spelling_);
  }
  for (const char byte : bytes)
    if (const auto code = byte_level_characters[static_cast<unsigned char>(byte)];
        !add_symbol({id_of(byte), code, code}))
      return too_many_tokens();
  return finish_run() ? absl::OkStatus() : too_many_tokens();
}

// A batch of words is looked up at once, so that their misses in the CPU's caches overlap.
absl::Status bpe_encoder::add_bytes(std::string_view text, word_scanner scanner) {
  constexpr std::size_t batch = 64;
  thread_local word_cache own_cache;
  auto& cache = own_cache;
  std::array<std::uint32_t, batch + 1> bounds{};
  std::array<word_cache::key, batch> keys;
  std::array<token_id, batch * word_cache::most_tokens> found;
  while (const auto words = scanner(text, bounds[0], std::span{bounds}.subspan(1))) {
    for (std::size_t i = 0; i < words; ++i) {
      keys[i] = word_cache::key_of(text.substr(bounds[i]),
                                   std::min<std::size_t>(bounds[i + 1] - bounds[i], word_cache::most_bytes));
      __builtin_prefetch(&cache.place_of(keys[i]));
    }
    auto* next = found.data();
    for (std::size_t i = 0; i < words; ++i) {
      const std::size_t length = bounds[i + 1] - bounds[i];
      auto& entry = cache.place_of(keys[i]);
      if (entry.word[0] == keys[i][0] && entry.word[1] == keys[i][1] && entry.model == model_.serial_ &&
          length <= word_cache::most_bytes) {
        entry.copy_tokens(next);
        next += entry.count();
        continue;
      }
      ids_.insert(ids_.end(), found.data(), std::exchange(next, found.data()));
      const auto first = ids_.size();
      DYNAMO_RETURN_IF_ERROR(add_raw_word(text.substr(bounds[i], length)));
      if (length <= word_cache::most_bytes && ids_.size() - first <= word_cache::most_tokens)
        entry.assign(keys[i], model_.serial_, std::span{ids_}.subspan(first));
    }
    ids_.insert(ids_.end(), found.data(), next);
    if (ids_.size() > max_tokens_)
      return too_many_tokens();
    bounds[0] = bounds[words];
  }
  return absl::OkStatus();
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
  if (run_.size() == 1)
    ids_.push_back(run_.front().id);
  else if (run_.size() > short_run)
    merge_long_run();
  else if (!run_.empty())
    merge_short_run();
  run_.clear();
  return ids_.size() <= max_tokens_;
}

void bpe_encoder::merge_short_run() {
  constexpr std::uint64_t no_merge = UINT64_MAX;
  std::array<std::uint64_t, short_run> merges;  // With the next symbol: the rank, and the position to break ties.
  const auto count = static_cast<std::uint32_t>(run_.size());
  const auto look_up = [&](std::uint32_t position) {
    auto& left = run_[position];
    left.with_next =
        left.next == count ? bpe_model::merge_slot{}.outcome : model_.merge_of(left.id, run_[left.next].id);
    merges[position] = pack(left.with_next.rank, position);
  };
  for (std::uint32_t position = 0; position < count; ++position)
    look_up(position);
  while (true) {
    auto best = no_merge;
    for (std::uint32_t position = 0; position < count; ++position)
      best = std::min(best, merges[position]);
    if (best >> 32U == none)
      break;
    const auto position = static_cast<std::uint32_t>(best);
    auto& left = run_[position];
    merges[left.next] = no_merge;
    left.id = left.with_next.result;
    left.next = run_[left.next].next;
    if (left.next != count)
      run_[left.next].previous = position;
    look_up(position);
    if (left.previous != none)
      look_up(left.previous);
  }
  for (std::uint32_t position = 0; position != count; position = run_[position].next)
    ids_.push_back(run_[position].id);
}

void bpe_encoder::merge_long_run() {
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
}

void bpe_encoder::consider_merge(std::uint32_t position) {
  auto& left = run_[position];
  left.with_next = model_.merge_of(left.id, run_[left.next].id);
  if (left.with_next.rank == none)
    return;
  candidates_.push_back(pack(left.with_next.rank, position));
  std::ranges::push_heap(candidates_, std::greater{});
}

absl::Status bpe_encoder::too_many_tokens() const {
  return make_error(absl::StatusCode::kOutOfRange, "the text is longer than the limit of {} tokens", max_tokens_);
}

}  // namespace dynamo::tokenizing
