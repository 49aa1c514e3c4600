#pragma once

#include "actors/gateway/openai/call.hpp"
#include "actors/gateway/openai/field_reader.hpp"

namespace dynamo::openai {

/// Lengthens the pin of `hints` to the one that a `cache_control` object asks for.
void read_cache_control(const field_reader& fields, pb::Hints& hints);

/// Reads Dynamo's extensions: the `nvext` object, and the headers that win over it. After the other fields.
void read_nvext(const field_reader& nvext, const http::request& message, call& parsed);

}  // namespace dynamo::openai
