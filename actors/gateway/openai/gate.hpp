/// Who may use a route.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "actors/gateway/frontend/model_catalog.hpp"
#include "actors/gateway/frontend/text_request.hpp"
#include "actors/gateway/http/message.hpp"

namespace dynamo::openai {

enum class audience : std::uint8_t {
  anyone,
  clients,    ///< They need an API key, if there are any.
  scrapers,   ///< They need the admin key, if there are API keys.
  operators,  ///< They need it beyond loopback too.
};

/// Sets `payer` for clients that need a key.
std::optional<http::refusal> check_access(audience wanted, bool is_loopback, const model_catalog& catalog,
                                          const http::request& message, std::shared_ptr<tenant>& payer);

/// The request's Origin, if `cors_origins` has it. Otherwise empty.
std::string allowed_origin(const model_catalog& catalog, const http::request& message);

/// The answer to a browser that asks whether a page of an allowed origin may send a request.
http::response preflight_reply(const http::request& message, const std::string& methods);

}  // namespace dynamo::openai
