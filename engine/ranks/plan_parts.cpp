#include "engine/ranks/plan_parts.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/index_range.hpp"

namespace dynamo {
namespace {

template <class T>
void append(std::vector<T>& to, const std::vector<T>& from, std::ptrdiff_t first, std::ptrdiff_t count) {
  to.insert(to.end(), from.begin() + first, from.begin() + first + count);
}

}  // namespace

std::string to_bytes(const batch_plan& plan) {
  std::string bytes;
  batch_plan::for_each_array(plan, [&](const auto& array) {
    const std::uint64_t size = std::span{array}.size_bytes();
    bytes.append(reinterpret_cast<const char*>(&size), sizeof size);
    bytes.append(reinterpret_cast<const char*>(array.data()), size);
  });
  return bytes;
}

bool from_bytes(std::string_view bytes, batch_plan& plan) {
  bool is_whole = true;
  batch_plan::for_each_array(plan, [&](auto& array) {
    std::uint64_t size = 0;
    is_whole = is_whole && bytes.copy(reinterpret_cast<char*>(&size), sizeof size) == sizeof size &&
               size <= bytes.size() - sizeof size && size % sizeof array[0] == 0;
    if (!is_whole)
      return;
    array.resize(size / sizeof array[0]);
    bytes.copy(reinterpret_cast<char*>(array.data()), size, sizeof size);
    bytes.remove_prefix(sizeof size + size);
  });
  return is_whole && bytes.empty();
}

std::vector<int> groups_of_samples(const batch_plan& plan, const kv_layout& kv) {
  std::vector<int> groups;
  auto sequence = plan.sequences.begin();
  for (const auto& sample : plan.samples) {
    while (sample.row >= sequence->first_token + sequence->token_count)
      ++sequence;
    groups.push_back(plan.block_tables[sequence->first_block] / (kv.blocks / kv.spread.data));
  }
  return groups;
}

void plan_splitter::split(const batch_plan& whole, group_step& own) {
  own.plan.clear();
  own.plan.edits = whole.edits;
  own.plan.masks = whole.masks;
  own.group_rows.assign(groups_, 0);
  own.group_samples.assign(groups_, 0);
  std::vector<int> places;
  auto sample = whole.samples.begin();
  for (std::size_t index = 0; index < whole.sequences.size(); ++index) {
    const auto& sequence = whole.sequences[index];
    const int group = whole.block_tables[sequence.first_block] / group_blocks_;
    if (group == group_)
      take_rows(whole, index, own.plan);
    for (; sample != whole.samples.end() && sample->row < sequence.first_token + sequence.token_count; ++sample) {
      places.push_back(own.group_samples[group]++);
      if (group == group_)
        own.plan.samples.emplace_back(*sample).row += own.group_rows[group] - sequence.first_token;
    }
    own.group_rows[group] += sequence.token_count;
  }
  for (auto& token : own.plan.tokens)
    token = token < 0 ? ~earlier_samples_.at(~token) : token;
  earlier_samples_ = std::move(places);
}

void plan_splitter::take_rows(const batch_plan& whole, std::size_t sequence, batch_plan& own) const {
  const auto& theirs = whole.sequences[sequence];
  const index_range rows{theirs.first_token, theirs.token_count};
  auto& ours = own.sequences.emplace_back(theirs);
  ours.first_token = static_cast<int>(own.tokens.size());
  ours.first_block = static_cast<int>(own.block_tables.size());
  append(own.tokens, whole.tokens, rows.first, rows.count);
  append(own.positions, whole.positions, rows.first, rows.count);
  if (!whole.heights.empty()) {
    append(own.heights, whole.heights, rows.first, rows.count);
    append(own.widths, whole.widths, rows.first, rows.count);
  }
  const auto end = sequence + 1 < whole.sequences.size() ? whole.sequences[sequence + 1].first_block
                                                         : std::ssize(whole.block_tables);
  for (auto block = theirs.first_block; block < end; ++block)
    own.block_tables.push_back(whole.block_tables[block] - group_ * group_blocks_);
  for (std::ptrdiff_t before = 0; const auto& run : whole.embedding_runs) {
    if (const auto part = rows.within({run.first_token, run.token_count}); part.count > 0) {
      own.embedding_runs.push_back({part.first - rows.first + ours.first_token, part.count});
      append(own.embeddings, whole.embeddings, (before + part.first - run.first_token) * embedding_width_,
             std::ptrdiff_t{part.count} * embedding_width_);
    }
    before += run.token_count;
  }
}

}  // namespace dynamo
