#pragma once

#include <cstdint>

namespace dynamo {

/// The version of all that nodes say to each other and keep in etcd. A change that an older node would misread raises
/// it.
inline constexpr std::uint32_t protocol_version = 7;

}  // namespace dynamo
