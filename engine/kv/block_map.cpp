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
  format.set_layout(fmt::format("{}, rank {} of {}", kv.arrangement, kv.rank, kv.ranks));
  for (auto layer = kv.layers.begin(); layer != kv.layers.end();) {
    const auto next = std::find_if(layer, kv.layers.end(), [&](const kv_layer& other) {
      return other.heads != layer->heads || other.head_size != layer->head_size;
    });
    *format.mutable_layout() += fmt::format(", {} layers of {}x{}", next - layer, layer->heads, layer->head_size);
    layer = next;
  }
  return format;
}

block_map::block_map(std::vector<kv_layer> layers, int device_blocks)
    : layers_{std::move(layers)}, device_blocks_{device_blocks} {
  for (const auto& layer : layers_) {
    block_bytes_ += layer.block_bytes;
    device_bytes_ = std::max(device_bytes_, offset_of(device_blocks - 1, layer, 0) + layer.block_bytes);
  }
}

std::size_t block_map::offset_of(block_id place, const kv_layer& layer, std::size_t bytes_before) const {
  return place < device_blocks_ ? layer.offset + place * layer.block_stride
                                : device_bytes_ + (place - device_blocks_) * block_bytes_ + bytes_before;
}

void block_map::add_copies(const block_map& source, block_id from, block_id to, std::vector<bulk_copy>& copies) const {
  std::size_t bytes_before = 0;
  for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
    const bulk_copy copy{.from = source.offset_of(from, source.layers_[layer], bytes_before),
                         .to = offset_of(to, layers_[layer], bytes_before),
                         .bytes = layers_[layer].block_bytes};
    bytes_before += copy.bytes;
    auto* last = copies.empty() ? nullptr : &copies.back();
    const bool enters_host_tier = copy.from == source.device_bytes_ || copy.to == device_bytes_;
    if (last != nullptr && !enters_host_tier && last->from + last->bytes == copy.from &&
        last->to + last->bytes == copy.to)
      last->bytes += copy.bytes;
    else
      copies.push_back(copy);
  }
}

}  // namespace dynamo
