#pragma once

#include <vector>

#include "engine/model/weight_list.hpp"

namespace dynamo {

/// Appends the weights of a tower and its connector, whose outputs are `text_size` wide.
void list_vision_weights(const vision_config& config, int text_size, std::vector<weight_entry>& all);

}  // namespace dynamo
