#pragma once

#include <cstdint>
#include <span>

#include "base/types.hpp"

namespace dynamo {

/// Says which tokens a sequence may draw next.
class token_constraint {
public:
  virtual ~token_constraint() = default;

  /// As a mask of `step_inputs`.
  virtual void fill_mask(std::span<std::uint32_t> words) = 0;

  /// False if the token was not allowed.
  virtual bool accept(token_id token) = 0;

  /// Nothing more can follow.
  virtual bool is_over() const = 0;
};

}  // namespace dynamo
