#pragma once

#include <functional>
#include <memory>

#include "base/status.hpp"
#include "engine/scheduler/token_constraint.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

class tokenizer;

/// Gets a model's tokenizer, which may take a download.
using vocabulary_source = std::function<absl::StatusOr<std::shared_ptr<const tokenizer>>()>;

/// Compiles the grammars of a worker's sequences on threads of its own, which start with the first.
class grammar_desk {
public:
  using completion = std::function<void(absl::StatusOr<std::shared_ptr<token_constraint>>)>;

  grammar_desk(vocabulary_source vocabulary, int vocab_size);
  ~grammar_desk();

  bool can_compile() const { return bool{vocabulary_}; }

  /// `done` is called on one of those, unless the sequence is cancelled first.
  void compile(const pb::Sequence& sequence, completion done);
  void cancel(sequence_id id);

private:
  struct state;

  vocabulary_source vocabulary_;
  int vocab_size_;
  std::unique_ptr<state> state_;
};

}  // namespace dynamo
