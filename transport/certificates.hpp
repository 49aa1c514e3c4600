/// The folder of certificates by which the hosts of a graph know one another. Each host has a copy of the same one.
#pragma once

#include <filesystem>

#include "base/status.hpp"

namespace dynamo {

inline constexpr auto authority_file = "ca.pem";
inline constexpr auto certificate_file = "node.pem";
inline constexpr auto key_file = "node.key";

/// Makes a new authority and one certificate for both clients and servers. The authority's key is not kept, so nothing
/// else can ever be signed. It overwrites nothing, and a failure leaves no file behind.
absl::Status make_certificates(const std::filesystem::path& folder);

/// Finds what would make every handshake fail: a missing file, another's key, a foreign or expired certificate.
absl::Status check_certificates(const std::filesystem::path& folder);

}  // namespace dynamo
