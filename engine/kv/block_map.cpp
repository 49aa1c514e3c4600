#include "engine/kv/block_map.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {

pb::KvFormat format_of(const executor_info& device) {
  const auto& kv = device.kv;
  pb::KvFormat format;
  format.set_weights(device.weights_fingerprint);
  format.set_dtype(kv.dtype);
  format.set_block_size(kv.block_size);
  format.set_layout(kv.arrangement);
  for (auto layer = kv.layers.begin(); layer != kv.layers.end();) {
    const auto next = std::find_if(layer, kv.layers.end(), [&](const kv_layer& other) {
      return other.heads != layer->heads || other.head_size != layer->head_size;
    });
    *format.mutable_layout() += fmt::format(", {} layers of {}x{}", next - layer, layer->heads, layer->head_size);
    layer = next;
  }
  return format;
}

kv_spread spread_of(const pb::Replica& worker) {
  return {std::max<int>(static_cast<int>(worker.kv_spread().tensor()), 1),
          std::max<int>(static_cast<int>(worker.kv_spread().data()), 1)};
}

block_map::block_map(const kv_layout& layout)
    : layers_{layout.layers},
      device_blocks_{layout.blocks},
      spread_{layout.spread},
      heads_{std::max(layout.layers.front().heads, 1)} {
  const auto last = holder_of(device_blocks_ - 1, 0);
  for (const auto& layer : layers_) {
    block_bytes_ += layer.block_bytes;
    device_bytes_ = std::max(
        device_bytes_, offset_of(device_blocks_ - 1, last, layer, 0) + layer.block_bytes / heads_ * last.heads.count);
  }
}

block_map::holder block_map::holder_of(block_id place, int member) const {
  if (place >= device_blocks_)
    return {0, {0, heads_}};
  return {place / (device_blocks_ / spread_.data) * spread_.tensor + member, share_of(heads_, member, spread_.tensor)};
}

std::size_t block_map::offset_of(block_id place, const holder& who, const kv_layer& layer,
                                 std::size_t bytes_before) const {
  if (place >= device_blocks_)
    return device_bytes_ + (place - device_blocks_) * block_bytes_ + bytes_before;
  return (layer.offset + place % (device_blocks_ / spread_.data) * layer.block_stride) / heads_ * who.heads.count;
}

void block_map::add_copies(const block_map& source, block_id from, block_id to, rank_copies& copies) const {
  const int sources = source.holders(from);
  const int twins = std::max(sources / heads_, 1);
  for (int member = 0; member < holders(to); ++member) {
    const auto reader = holder_of(to, member);
    // Where several hold the same heads, the readers are spread over them.
    for (int other = member % twins; other < sources; other += twins) {
      const auto giver = source.holder_of(from, other);
      const auto heads = reader.heads.within(giver.heads);
      if (heads.count == 0)
        continue;
      auto& list = copies[{reader.rank, giver.rank}];
      std::size_t bytes_before = 0;
      for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
        const std::size_t head_bytes = layers_[layer].block_bytes / heads_;
        const bulk_copy copy{
            .from = source.offset_of(from, giver, source.layers_[layer], bytes_before) +
                    (heads.first - giver.heads.first) * head_bytes,
            .to = offset_of(to, reader, layers_[layer], bytes_before) + (heads.first - reader.heads.first) * head_bytes,
            .bytes = heads.count * head_bytes};
        bytes_before += layers_[layer].block_bytes;
        auto* last = list.empty() ? nullptr : &list.back();
        const bool enters_host_tier = copy.from == source.device_bytes_ || copy.to == device_bytes_;
        if (last != nullptr && !enters_host_tier && last->from + last->bytes == copy.from &&
            last->to + last->bytes == copy.to)
          last->bytes += copy.bytes;
        else
          list.push_back(copy);
      }
    }
  }
}

std::vector<rank_pair> block_map::pairs_with(const block_map& source, bool to_host_tier) const {
  // The first block of each group, and after them the first slot.
  rank_copies copies;
  for (int group = 0; group < spread_.data + (to_host_tier ? 1 : 0); ++group)
    for (int other = 0; other <= source.spread_.data; ++other)
      add_copies(source, other * (source.device_blocks_ / source.spread_.data), group * (device_blocks_ / spread_.data),
                 copies);
  std::vector<rank_pair> pairs;
  pairs.reserve(copies.size());
  for (const auto& entry : copies)
    pairs.push_back(entry.first);
  return pairs;
}

}  // namespace dynamo
