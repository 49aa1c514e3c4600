#pragma once

namespace dynamo {

/// An amount of work for an engine, in the terms that the time of a step depends on.
struct step_work {
  double streams = 0;         ///< Sequences that gain one token.
  double stream_context = 0;  ///< The sum of their lengths.
  double prompt_tokens = 0;
  double prompt_context = 0;  ///< The sum of their positions.

  void add_stream(double length) {
    streams += 1;
    stream_context += length;
  }

  /// The tokens of a prompt from position `first` up to `end`.
  void add_prompt(double first, double end) {
    prompt_tokens += end - first;
    prompt_context += (end - first) * (first + end) / 2;
  }
};

struct timed_step {
  step_work work;
  double seconds = 0;
};

/// Seconds for a step as such, and for each unit of its work.
struct step_costs {
  double step = 0;
  double stream = 0;
  double stream_context = 0;
  double prompt_token = 0;
  double prompt_context = 0;

  double of_streams(const step_work& work) const {
    return stream * work.streams + stream_context * work.stream_context;
  }
  double of_prompts(const step_work& work) const {
    return prompt_token * work.prompt_tokens + prompt_context * work.prompt_context;
  }
  double of(const step_work& work) const { return step + of_streams(work) + of_prompts(work); }
};

/// What a worker has on hand. Sequences that are paused do not count.
struct backlog {
  int sequences = 0;
  int blocks = 0;      ///< Held or waited for.
  step_work work;      ///< Its streams include those that have yet to begin.
  double leaving = 0;  ///< Over the streams with an expected output: the sum of the shares that they have reached.

  backlog& operator+=(const backlog& more) {
    sequences += more.sequences;
    blocks += more.blocks;
    leaving += more.leaving;
    work.streams += more.work.streams;
    work.stream_context += more.work.stream_context;
    work.prompt_tokens += more.work.prompt_tokens;
    work.prompt_context += more.work.prompt_context;
    return *this;
  }
};

}  // namespace dynamo
