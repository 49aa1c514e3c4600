#include "actors/worker/grammar_desk.hpp"

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <set>

#include "base/task_thread.hpp"
#include "text/grammar/grammar.hpp"

namespace dynamo {
namespace {

class grammar_constraint final : public token_constraint {
public:
  explicit grammar_constraint(std::unique_ptr<grammar_matcher> matcher) : matcher_{std::move(matcher)} {}

  void fill_mask(std::span<std::uint32_t> words) override { matcher_->fill_mask(words); }
  bool accept(token_id token) override { return matcher_->accept(token); }
  bool is_over() const override { return matcher_->is_over(); }

private:
  std::unique_ptr<grammar_matcher> matcher_;
};

}  // namespace

struct grammar_desk::state {
  /// False if it was not wanted.
  bool take(sequence_id id) {
    const std::scoped_lock lock{mutex};
    return wanted.erase(id) > 0;
  }

  absl::Status prepare(const vocabulary_source& source, int vocab_size) {
    const std::scoped_lock lock{preparing};
    if (compiler)
      return absl::OkStatus();
    const auto vocabulary = source();
    if (!vocabulary.ok())
      return absl::InternalError("the worker has no tokenizer to follow a grammar with: " +
                                 message_of(vocabulary.status()));
    compiler.emplace(*vocabulary, vocab_size);
    return absl::OkStatus();
  }

  /// A compilation cannot be cancelled and may take seconds. The last thread is kept for tenants that ask little.
  static constexpr std::size_t thread_count = 4;

  std::mutex mutex;
  std::set<sequence_id> wanted;
  std::array<std::size_t, thread_count> backlogs{};
  std::mutex preparing;
  std::optional<grammar_compiler> compiler;
  std::array<task_thread, thread_count> threads;
};

grammar_desk::grammar_desk(vocabulary_source vocabulary, int vocab_size)
    : vocabulary_{std::move(vocabulary)}, vocab_size_{vocab_size} {}

grammar_desk::~grammar_desk() = default;

void grammar_desk::compile(const pb::Sequence& sequence, completion done) {
  if (!state_)
    state_ = std::make_unique<state>();
  auto& shared = *state_;
  const auto& stops = sequence.stop().stop_tokens();
  auto start =
      [this, &shared, grammar = sequence.grammar(), stop_tokens = std::vector<token_id>{stops.begin(), stops.end()},
       output = std::vector<token_id>{sequence.output().begin(),
                                      sequence.output().end()}]() -> absl::StatusOr<std::shared_ptr<token_constraint>> {
    DYNAMO_RETURN_IF_ERROR(shared.prepare(vocabulary_, vocab_size_));
    DYNAMO_ASSIGN_OR_RETURN(auto matcher, shared.compiler->start(grammar, stop_tokens, output));
    return std::make_shared<grammar_constraint>(std::move(matcher));
  };
  const std::scoped_lock lock{shared.mutex};
  shared.wanted.insert(sequence.id());
  const auto open = std::span{shared.backlogs}.first(state::thread_count - (sequence.hints().is_light() ? 0 : 1));
  const auto index = static_cast<std::size_t>(std::ranges::min_element(open) - open.begin());
  ++open[index];
  shared.threads.at(index).post([&shared, index, id = sequence.id(), start = std::move(start), done = std::move(done)] {
    if (shared.take(id))
      done(start());
    const std::scoped_lock over{shared.mutex};
    --shared.backlogs.at(index);
  });
}

void grammar_desk::cancel(sequence_id id) {
  if (state_)
    state_->take(id);
}

}  // namespace dynamo
