#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "actors/lifecycle.hpp"
#include "actors/node.hpp"
#include "actors/watchdog.hpp"
#include "base/snapshot.hpp"

namespace dynamo {

class tokenizer;

/// Shows each sequence to an embedding program's code on its way to the router. That code may block, so it runs on a
/// thread of its own while the actor takes cancellations and answers heartbeats.
class stage_node final : public node<pb::ToRouter> {
public:
  /// May change `prompt` and `max_tokens`. An error ends the sequence.
  using inspector = std::function<absl::Status(const std::string& request_id, std::string& prompt, int& max_tokens)>;

  /// Runs a task off the actor. Destroying it must wait for the one that runs.
  using runner = std::function<void(std::function<void()>)>;

  /// `model_folders` goes by the models' keys. An empty folder stands for an engine with no model.
  stage_node(std::shared_ptr<node_context> context, inspector inspect,
             std::map<std::string, std::filesystem::path> model_folders, std::chrono::milliseconds timeout, runner run,
             snapshot_store snapshots = {});

  void on_topology() override;
  void receive(pb::ToRouter& message) override;

private:
  void start_next();
  void finish(pb::ToRouter message, const absl::Status& verdict);
  absl::Status process(pb::Sequence& sequence);
  absl::StatusOr<const tokenizer*> tokenizer_of(const std::string& model);

  std::shared_ptr<node_context> context_;
  lifecycle life_;
  watchdog watchdog_;
  topology before_;
  std::deque<pb::ToRouter> waiting_;
  sequence_id current_id_ = 0;  // 0 while the runner is idle.
  bool current_cancelled_ = false;

  // These four belong to the runner.
  inspector inspect_;
  std::map<std::string, std::filesystem::path> model_folders_;
  snapshot_store snapshots_;
  std::map<std::string, std::shared_ptr<const tokenizer>> tokenizers_;  // Loaded when a prompt is first rewritten.

  runner run_;  // Last, so that it ends first.
};

}  // namespace dynamo
