#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>
#include <xgrammar/tokenizer_info.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>

#include "text/grammar/grammar.hpp"
#include "text/utf8.hpp"

// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage): XGrammar calls these.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw std::runtime_error{message};
}

/// Its warnings quote schemas and output.
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& /*message*/) {}

}  // namespace xgrammar
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)

namespace dynamo {
namespace {

constexpr std::int64_t grammar_cache_bytes = std::int64_t{256} << 20;
constexpr int max_tag_depth = 256;

/// XGrammar sees a special token as its text between two of these. No JSON string or free text may hold one, so only
/// a literal that asks for the token allows it.
constexpr char special_token_fence = '\x01';

using token_mask = std::vector<std::uint32_t>;

bool mask_allows(const token_mask& mask, std::size_t token) {
  return (mask[token / 32] >> (token % 32) & 1U) != 0;
}

void set_in_mask(token_mask& mask, std::size_t token, bool is_allowed) {
  const auto bit = 1U << (token % 32);
  mask[token / 32] = is_allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

/// What a decoder of UTF-8 awaits: the range of the next byte, and the state after it. State 0 is between characters.
struct utf8_expectation {
  unsigned char low;
  unsigned char high;
  std::size_t next;
};

constexpr std::array<utf8_expectation, 8> utf8_expectations{{{0x00, 0x7F, 0},
                                                             {0x80, 0xBF, 0},
                                                             {0x80, 0xBF, 1},
                                                             {0x80, 0xBF, 2},
                                                             {0xA0, 0xBF, 1},
                                                             {0x80, 0x9F, 1},
                                                             {0x90, 0xBF, 2},
                                                             {0x80, 0x8F, 2}}};

std::optional<std::size_t> utf8_state_after(std::size_t state, std::string_view bytes) {
  for (const char raw : bytes) {
    const auto byte = static_cast<unsigned char>(raw);
    if (const auto& expected = utf8_expectations[state]; byte >= expected.low && byte <= expected.high)
      state = expected.next;
    else if (state != 0 || byte < 0xC2 || byte > 0xF4)
      return std::nullopt;
    else if (byte == 0xE0 || byte == 0xED)
      state = byte == 0xE0 ? 4 : 5;
    else if (byte == 0xF0 || byte == 0xF4)
      state = byte == 0xF0 ? 6 : 7;
    else
      state = utf8_length(raw) - 1;
  }
  return state;
}

struct indexed_vocabulary {
  indexed_vocabulary(const tokenizer& source, int size) : info{xgrammar::NullObj{}} {
    std::vector<std::string> spellings(std::min(source.vocab_size(), static_cast<std::size_t>(size)));
    well_formed.fill(token_mask((static_cast<std::size_t>(size) + 31) / 32));
    for (std::size_t i = 0; i < spellings.size(); ++i) {
      const auto id = static_cast<token_id>(i);
      const std::string bytes{source.token_bytes(id)};
      if (bytes.empty() || bytes.find(special_token_fence) != std::string::npos)
        continue;
      spellings[i] = source.is_special(id) ? special_token_fence + bytes + special_token_fence : bytes;
      if (source.is_special(id))
        special_spellings.emplace(bytes, spellings[i]);
      for (std::size_t state = 0; state < well_formed.size(); ++state)
        set_in_mask(well_formed[state], i, utf8_state_after(state, bytes).has_value());
    }
    info = xgrammar::TokenizerInfo{spellings, xgrammar::VocabType::RAW, size, std::vector<std::int32_t>{}};
  }

  /// Makes a tag's markers ask for special tokens where the model has them.
  void respell(json& tag) const {
    if (!tag.is_structured())
      return;
    const auto type = text_or_empty(member_of(tag, "type"));
    if (type == "const_string") {
      if (const auto found = special_spellings.find(text_or_empty(tag["value"])); found != special_spellings.end())
        tag["value"] = found->second;
    } else if (type == "any_text") {
      tag["excludes"].push_back(std::string{special_token_fence});
    } else if (type != "json_schema") {
      for (auto& part : tag)
        respell(part);
    }
  }

  xgrammar::TokenizerInfo info;
  std::map<std::string, std::string> special_spellings;
  /// For each state of UTF-8, the tokens that may follow. XGrammar lets ill-formed bytes through.
  std::array<token_mask, utf8_expectations.size()> well_formed;
};

class xgrammar_matcher final : public grammar_matcher {
public:
  xgrammar_matcher(const xgrammar::CompiledGrammar& grammar, std::shared_ptr<const indexed_vocabulary> vocabulary,
                   std::span<const token_id> stop_tokens)
      : matcher_{grammar}, vocabulary_{std::move(vocabulary)}, mask_(vocabulary_->well_formed[0].size()) {
    for (const auto token : stop_tokens)
      if (is_known(token))
        stop_tokens_.push_back(static_cast<std::size_t>(token));
  }

  bool accept(token_id token) override {
    if (!is_known(token))
      return false;
    const auto index = static_cast<std::size_t>(token);
    if (std::ranges::count(stop_tokens_, index) > 0) {
      if (is_complete()) {
        has_stopped_ = true;
        is_mask_current_ = false;
        return true;
      }
      if (!mask_allows(continuations(), index))
        return false;
    }
    if (has_stopped_ || !mask_allows(vocabulary_->well_formed[utf8_state_], index) ||
        !matcher_.AcceptToken(static_cast<std::int32_t>(token)))
      return false;
    utf8_state_ = utf8_state_after(utf8_state_, vocabulary_->info.GetDecodedVocab()[index]).value_or(0);
    is_mask_current_ = false;
    return true;
  }

  void fill_mask(std::span<std::uint32_t> words) override {
    DYNAMO_ASSERT(words.size() == mask_.size());
    std::ranges::copy(continuations(), words.begin());
    if (is_complete())
      for (const auto token : stop_tokens_)
        words[token / 32] |= 1U << (token % 32);
  }

  bool is_over() const override { return is_complete() && is_empty(continuations()); }

private:
  static bool is_empty(const token_mask& mask) {
    return std::ranges::all_of(mask, [](std::uint32_t word) { return word == 0; });
  }

  bool is_known(token_id token) const {
    return std::cmp_greater_equal(token, 0) && std::cmp_less(token, vocabulary_->info.GetVocabSize());
  }

  bool is_complete() const { return utf8_state_ == 0 && matcher_.IsCompleted(); }

  /// The tokens that go on with the text.
  const token_mask& continuations() const {
    if (std::exchange(is_mask_current_, true))
      return mask_;
    if (has_stopped_) {
      std::ranges::fill(mask_, 0);
      return mask_;
    }
    auto length = static_cast<std::int64_t>(mask_.size());
    DLTensor tensor{.data = mask_.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &length};
    matcher_.FillNextTokenBitmask(&tensor);
    std::ranges::transform(mask_, vocabulary_->well_formed[utf8_state_], mask_.begin(), std::bit_and{});
    std::vector<std::size_t> withheld;
    for (const auto token : stop_tokens_) {
      if (mask_allows(mask_, token))
        withheld.push_back(token);
      set_in_mask(mask_, token, false);
    }
    // A client may stop at a token that the grammar cannot do without.
    if (!withheld.empty() && !is_complete() && is_empty(mask_))
      for (const auto token : withheld)
        set_in_mask(mask_, token, true);
    return mask_;
  }

  mutable xgrammar::GrammarMatcher matcher_;
  std::shared_ptr<const indexed_vocabulary> vocabulary_;
  std::vector<std::size_t> stop_tokens_;
  std::size_t utf8_state_ = 0;
  bool has_stopped_ = false;
  mutable token_mask mask_;
  mutable bool is_mask_current_ = false;
};

}  // namespace

struct grammar_compiler::state {
  std::shared_ptr<const tokenizer> source;
  int vocab_size = 0;
  std::once_flag indexing;
  std::shared_ptr<const indexed_vocabulary> vocabulary;
  std::unique_ptr<xgrammar::GrammarCompiler> compiler;
};

grammar_compiler::grammar_compiler(std::shared_ptr<const tokenizer> vocabulary, int vocab_size)
    : state_{std::make_shared<state>()} {
  state_->source = std::move(vocabulary);
  state_->vocab_size = vocab_size;
}

absl::StatusOr<std::unique_ptr<grammar_matcher>> grammar_compiler::start(const std::string& grammar,
                                                                         std::span<const token_id> stop_tokens,
                                                                         std::span<const token_id> output_so_far) {
  auto tag = parse_json(grammar, max_tag_depth);
  if (!tag.ok())
    return invalid("the grammar is not JSON: {}", message_of(tag.status()));
  try {
    std::call_once(state_->indexing, [this] {
      state_->vocabulary = std::make_shared<indexed_vocabulary>(*state_->source, state_->vocab_size);
      // With one thread it compiles on the caller's, where its exceptions can be caught.
      state_->compiler =
          std::make_unique<xgrammar::GrammarCompiler>(state_->vocabulary->info, 1, true, grammar_cache_bytes);
    });
    state_->vocabulary->respell(*tag);
    std::unique_ptr<grammar_matcher> matcher = std::make_unique<xgrammar_matcher>(
        state_->compiler->CompileStructuralTag(dump_json(*tag)), state_->vocabulary, stop_tokens);
    for (const auto token : output_so_far)
      if (!matcher->accept(token))
        return invalid("the output so far does not follow the grammar");
    return matcher;
  } catch (const std::exception& problem) {
    return invalid("the grammar cannot be compiled: {}", repair_utf8(std::string_view{problem.what()}.substr(0, 200)));
  }
}

}  // namespace dynamo
