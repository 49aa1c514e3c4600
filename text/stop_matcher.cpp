#include "text/stop_matcher.hpp"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <utility>

namespace dynamo {

/// Aho-Corasick. A state is the longest end of the text that begins a stop string. That is just the text to hold back,
/// so a matcher needs no buffer.
class stop_matcher::automaton {
public:
  explicit automaton(std::vector<std::string> stops) : stops_{std::move(stops)} {
    // The trie grows a level at a time, so each fallback, being shallower, is complete before it is needed.
    std::ranges::sort(stops_, std::ranges::greater{}, [](const std::string& stop) { return stop.size(); });
    std::vector<std::uint32_t> tips(stops_.size());
    for (std::uint32_t depth = 1; !stops_.empty() && depth <= stops_.front().size(); ++depth)
      for (std::uint32_t stop = 0; stop < stops_.size() && depth <= stops_[stop].size(); ++stop)
        tips[stop] = extend(tips[stop], stop, depth);
  }

  std::uint32_t next(std::uint32_t state, char byte) const {
    for (;; state = nodes_[state].fallback) {
      if (const auto edge = edges_.find(edge_key(state, byte)); edge != edges_.end())
        return edge->second;
      if (state == 0)
        return 0;
    }
  }

  std::string_view held(std::uint32_t state) const {
    return state == 0 ? "" : std::string_view{stops_[nodes_[state].stop]}.substr(0, nodes_[state].depth);
  }

  /// The longest stop string that ends here, or an empty one.
  std::string_view matched(std::uint32_t state) const { return held(nodes_[state].match); }

private:
  struct node {
    std::uint32_t stop = 0;  // The node spells the first `depth` bytes of this string.
    std::uint32_t depth = 0;
    std::uint32_t fallback = 0;  // Its longest proper suffix that is a node.
    std::uint32_t match = 0;     // Its longest suffix that is a whole stop string.
  };

  static std::uint64_t edge_key(std::uint32_t state, char byte) {
    return (std::uint64_t{state} << 8U) | static_cast<unsigned char>(byte);
  }

  std::uint32_t extend(std::uint32_t parent, std::uint32_t stop, std::uint32_t depth) {
    const char byte = stops_[stop][depth - 1];
    const auto [edge, added] = edges_.try_emplace(edge_key(parent, byte), static_cast<std::uint32_t>(nodes_.size()));
    const auto child = edge->second;
    if (added) {
      const auto fallback = parent == 0 ? 0 : next(nodes_[parent].fallback, byte);
      nodes_.push_back({stop, depth, fallback, nodes_[fallback].match});
    }
    if (depth == stops_[stop].size())
      nodes_[child].match = child;
    return child;
  }

  std::vector<std::string> stops_;
  std::vector<node> nodes_{node{}};
  absl::flat_hash_map<std::uint64_t, std::uint32_t> edges_;
};

stop_matcher::stop_matcher(std::vector<std::string> stops)
    : automaton_{std::make_shared<const automaton>(std::move(stops))} {}

std::string stop_matcher::push(std::string_view piece) {
  if (match())
    return {};
  const auto held = automaton_->held(state_);
  std::size_t read_bytes = 0;
  while (read_bytes < piece.size() && !match())
    state_ = automaton_->next(state_, piece[read_bytes++]);
  const auto released_bytes = held.size() + read_bytes - match().value_or(automaton_->held(state_)).size();
  std::string text{held.substr(0, released_bytes)};
  text += piece.substr(0, released_bytes - text.size());
  return text;
}

std::string stop_matcher::finish() {
  return match() ? std::string{} : std::string{automaton_->held(std::exchange(state_, 0))};
}

std::optional<std::string_view> stop_matcher::match() const {
  const auto stop = automaton_->matched(state_);
  return stop.empty() ? std::nullopt : std::optional{stop};
}

}  // namespace dynamo
