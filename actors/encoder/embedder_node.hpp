#pragma once

#include <memory>

#include "actors/node.hpp"

namespace dynamo {

class text_encoder;
class tokenizer;

/// A replica that embeds texts, for jobs that come straight from gateways. Adds to `record` what they need to know.
any_node make_embedder(std::shared_ptr<node_context> context, std::unique_ptr<text_encoder> model,
                       std::shared_ptr<const tokenizer> vocabulary, const pb::WorkerSettings& settings,
                       pb::Replica& record);

}  // namespace dynamo
