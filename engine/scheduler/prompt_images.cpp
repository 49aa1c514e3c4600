#include "engine/scheduler/prompt_images.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "base/scramble.hpp"

namespace dynamo {

prompt_images::prompt_images(const pb::Sequence& request)
    : images_(request.images_size()), runs_{find_image_runs(request)} {
  for (const auto& run : runs_) {
    const auto& described = request.images(run.image);
    images_[run.image] = {.tokens = run.row + run.count, .end = run.end()};
    if (described.grid_width() == 0)
      continue;
    const int position = grids_.empty() ? run.first : grids_.back().next_position + run.first - grids_.back().end;
    const auto longer_side = static_cast<int>(std::max(described.grid_height(), described.grid_width()));
    grids_.push_back(
        {run.first, run.end(), static_cast<int>(described.grid_width()), position, position + longer_side});
  }
  for (const auto& mark : mark_images(request))
    digest_ = scramble(digest_ + mark.identity.low);
}

int prompt_images::ready_tokens(int first, int most) const {
  for (const auto& run : runs_)
    if (run.end() > first && !images_[run.image].values)
      return std::min(std::max(run.first - first, 0), most);
  return most;
}

std::vector<int> prompt_images::missing(int first, int end) const {
  std::vector<int> found;
  for (const auto& run : runs_)
    if (std::max(run.first, first) < std::min(run.end(), end) && !images_[run.image].values &&
        (found.empty() || found.back() != run.image))
      found.push_back(run.image);
  return found;
}

void prompt_images::set_waiting(bool waiting, time_point now) {
  waited_ += now - waiting_since_.value_or(now);
  waiting_since_ = waiting ? std::optional{now} : std::nullopt;
}

void prompt_images::supply(int index, image_embeddings embeddings, time_point now) {
  set_waiting(false, now);
  auto& supplied = images_.at(index);
  supplied.values = std::move(embeddings.values);
  supplied.source = std::max(supplied.source, embeddings.was_cached ? origin::cached : origin::encoded);
  if (std::ranges::count(encoders_, embeddings.encoder) == 0)
    encoders_.push_back(embeddings.encoder);
}

void prompt_images::drop_before(int position) {
  for (auto& each : images_)
    if (each.end <= position)
      each.values.reset();
}

void prompt_images::drop_all() {
  drop_before(std::numeric_limits<int>::max());
  waiting_since_.reset();
}

void prompt_images::add_to(batch_plan& plan) const {
  auto& chunk = plan.sequences.back();
  chunk.images = digest_;
  for (const auto& run : runs_) {
    const int first = std::max(run.first, chunk.first_position);
    const int count = std::min(run.end(), chunk.first_position + chunk.token_count) - first;
    if (count <= 0)
      continue;
    const auto& source = images_[run.image];
    DYNAMO_ASSERT(source.values.has_value());
    const auto width = std::ssize(*source.values) / source.tokens;
    const auto rows = source.values->begin() + (run.row + first - run.first) * width;
    plan.embedding_runs.push_back({chunk.first_token + first - chunk.first_position, count});
    plan.embeddings.insert(plan.embeddings.end(), rows, rows + count * width);
  }
  if (!grids_.empty())
    place(plan, chunk);
}

void prompt_images::place(batch_plan& plan, const batch_sequence& chunk) const {
  plan.positions.resize(chunk.first_token);
  for (int token = chunk.first_position; token < chunk.first_position + chunk.token_count; ++token) {
    const auto after = std::ranges::upper_bound(grids_, token, {}, &grid::first);
    if (after == grids_.begin()) {
      plan.positions.push_back(token);
    } else if (const auto& last = *std::prev(after); token >= last.end) {
      plan.positions.push_back(last.next_position + token - last.end);
    } else {
      plan.positions.push_back(last.position);
      complete_axes(plan);
      plan.heights.back() += (token - last.first) / last.width;
      plan.widths.back() += (token - last.first) % last.width;
    }
  }
}

pb::Encoding prompt_images::record(const pb::Encoding& imported) const {
  auto result = imported;
  if (imported.encoders().empty()) {
    result.set_encoded_images(std::ranges::count(images_, origin::encoded, &image::source));
    result.set_cached_images(std::ranges::count(images_, origin::cached, &image::source));
    result.set_skipped_images(std::ranges::count(images_, origin::skipped, &image::source));
    for (const auto& each : images_)
      result.set_encoded_tokens(result.encoded_tokens() + (each.source == origin::encoded ? each.tokens : 0));
  }
  result.set_ms(imported.ms() + to_milliseconds(waited_));
  for (const auto encoder : encoders_)
    if (std::count(imported.encoders().begin(), imported.encoders().end(), encoder) == 0)
      result.add_encoders(encoder);
  return result;
}

void complete_axes(batch_plan& plan) {
  for (auto* axis : {&plan.heights, &plan.widths})
    axis->insert(axis->end(), plan.positions.begin() + std::ssize(*axis), plan.positions.end());
}

}  // namespace dynamo
