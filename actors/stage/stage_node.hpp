#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "actors/node.hpp"

namespace dynamo {

class tokenizer;

/// Shows each sequence to an embedding program's code on its way to the router.
class stage_node final : public node<pb::ToRouter> {
public:
  /// May change `prompt` and `max_tokens`. An error ends the sequence.
  using inspector = std::function<absl::Status(const std::string& request_id, std::string& prompt, int& max_tokens)>;

  /// An empty `model_folder` stands for the echo engine with no model.
  stage_node(std::shared_ptr<node_context> context, inspector inspect, std::filesystem::path model_folder);

  void on_topology() override { context_->report_ready(); }
  void receive(pb::ToRouter& message) override;

private:
  absl::Status process(pb::Sequence& sequence);

  std::shared_ptr<node_context> context_;
  inspector inspect_;
  std::filesystem::path model_folder_;
  std::shared_ptr<const tokenizer> tokenizer_;  // Loaded when the first prompt is rewritten.
};

}  // namespace dynamo
