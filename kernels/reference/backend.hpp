#pragma once

#include <memory>

#include "kernels/backend.hpp"

namespace dynamo {

/// The slow, obvious twin of every other back end: plain loops on one thread, with sums in double precision. Unlike
/// them, it allocates as it goes.
std::unique_ptr<backend> make_reference_backend();

}  // namespace dynamo
