#pragma once

#include <vector>

#include "kernels/step.hpp"

namespace dynamo::reference {

/// kernels/sampling_rules.hpp, to the letter.
sample_result sample_row(std::vector<float> logits, const sample_request& request, const step_inputs& step);

}  // namespace dynamo::reference
