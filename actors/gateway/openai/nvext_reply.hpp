#pragma once

#include <cstdint>
#include <string>

#include "transport/proto/sequence.pb.h"

namespace dynamo::openai {

/// The members of a reply's `nvext`. All but the last are asked for in `nvext.extra_fields`.
struct extra_fields {
  bool worker_id = false;
  bool timing = false;
  bool routing = false;
  bool cache = false;
  bool cache_control = false;
};

/// What the gateway has measured itself.
struct request_times {
  std::int64_t received_ms = 0;  ///< Since 1970.
  double first_token_ms = 0;
  double total_ms = 0;
};

/// As a JSON object.
std::string describe_routing(const pb::Routing& routing);

/// Appends `,"nvext":{...}`, unless nothing is wanted.
void append_nvext(std::string& out, const extra_fields& wanted, const pb::Prefill& prefill, const request_times& times);

}  // namespace dynamo::openai
