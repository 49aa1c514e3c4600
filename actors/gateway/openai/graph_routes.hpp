#pragma once

#include "actors/gateway/openai/visit.hpp"
#include "actors/gateway/scaler.hpp"

namespace dynamo::openai {

/// The routes under /v1/graph, which are for operators.
class graph_routes {
public:
  graph_routes(bool loopback, scaler scale, count_reader wanted)
      : loopback_{loopback}, scale_{std::move(scale)}, wanted_{std::move(wanted)} {}

  http::response show(const visit& current) const;
  http::response scale(const visit& current) const;

private:
  const bool loopback_;
  const scaler scale_;
  const count_reader wanted_;
};

}  // namespace dynamo::openai
