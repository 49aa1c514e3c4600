#pragma once

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "actors/lifecycle.hpp"
#include "actors/node.hpp"

namespace dynamo {

class tokenizer;

/// Shows each sequence to an embedding program's code on its way to the router. That code may block, so it runs on a
/// thread of its own while the actor takes cancellations and answers heartbeats.
class stage_node final : public node<pb::ToRouter> {
public:
  /// May change `prompt` and `max_tokens`. An error ends the sequence.
  using inspector = std::function<absl::Status(const std::string& request_id, std::string& prompt, int& max_tokens)>;

  /// `model_folders` goes by the models' keys. An empty folder stands for an engine with no model.
  stage_node(std::shared_ptr<node_context> context, inspector inspect,
             std::map<std::string, std::filesystem::path> model_folders);
  ~stage_node() override;

  void on_topology() override;
  void receive(pb::ToRouter& message) override;

private:
  void start_next();
  void finish(pb::ToRouter message, const absl::Status& verdict);
  void run();
  absl::Status process(pb::Sequence& sequence);
  absl::StatusOr<const tokenizer*> tokenizer_of(const std::string& model);

  std::shared_ptr<node_context> context_;
  lifecycle life_;
  std::deque<pb::ToRouter> waiting_;
  sequence_id current_id_ = 0;  // 0 while the thread is idle.
  bool current_cancelled_ = false;

  // These three belong to the thread.
  inspector inspect_;
  std::map<std::string, std::filesystem::path> model_folders_;
  std::map<std::string, std::shared_ptr<const tokenizer>> tokenizers_;  // Loaded when a prompt is first rewritten.

  std::mutex mutex_;
  std::condition_variable wake_;
  std::optional<pb::ToRouter> handed_over_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace dynamo
