#include "actors/encoder/embedder_node.hpp"

#include <algorithm>
#include <list>

#include "actors/diffusion/backlog_teller.hpp"
#include "actors/lifecycle.hpp"
#include "actors/load_reporter.hpp"
#include "actors/watchdog.hpp"
#include "base/task_thread.hpp"
#include "engine/model/text_encoder.hpp"
#include "text/tokenizer/tokenizer.hpp"
#include "text/utf8.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

constexpr std::uint32_t embedder_jobs = 32;
/// A step ends once it has this many, so that a large job holds up no other for long.
constexpr std::size_t embedder_step_tokens = 1024;

class embedder_node final : public node<pb::ToWorker> {
public:
  embedder_node(std::shared_ptr<node_context> context, std::unique_ptr<text_encoder> model,
                std::shared_ptr<const tokenizer> vocabulary, const pb::WorkerSettings& settings)
      : context_{std::move(context)},
        model_{std::move(model)},
        vocabulary_{std::move(vocabulary)},
        life_{*context_},
        gateways_{*context_},
        watchdog_{*context_, std::chrono::milliseconds{settings.step_timeout_ms()}, "step_timeout"} {}

  void on_topology() override {
    jobs_.remove_if([this](const job& each) { return !context_->members().has(each.gateway); });
    gateways_.on_topology();
    life_.on_topology();
    advance();
  }

  void receive(pb::ToWorker& envelope) override {
    pb::MediaMessage message;
    if (envelope.has_cleared())
      life_.on_cleared(envelope.header().from());
    if (!message.ParseFromString(envelope.media()))
      return;
    if (message.has_order())
      take(envelope.header().from(), std::move(*message.mutable_order()));
    else if (message.has_cancel())
      jobs_.remove_if([&](const job& each) { return each.order.id() == message.cancel(); });
    advance();
  }

private:
  struct job {
    replica_id gateway = 0;
    pb::MediaOrder order;
    std::vector<std::vector<token_id>> inputs;
    std::size_t launched = 0;
    pb::MediaOutcome outcome;
  };

  absl::StatusOr<std::vector<token_id>> tokens_of(const pb::TextInput& input, std::size_t keep) const {
    const auto limit = static_cast<std::size_t>(model_->max_tokens());
    // No token is longer, but for a word that the vocabulary lacks.
    constexpr std::size_t max_bytes_per_token = 256;
    std::vector<token_id> ids{input.tokens().begin(), input.tokens().end()};
    if (ids.empty() && (keep > 0 || input.text().size() <= limit * max_bytes_per_token)) {
      DYNAMO_ASSIGN_OR_RETURN(
          ids, vocabulary_->encode(repair_utf8(std::string_view{input.text()}.substr(0, limit * max_bytes_per_token)),
                                   /*add_special_tokens=*/true));
    }
    if (keep > 0 && ids.size() > std::min(keep, limit))  // The last token closes a text.
      ids.erase(ids.begin() + static_cast<std::ptrdiff_t>(std::min(keep, limit)) - 1, ids.end() - 1);
    if (ids.empty() || ids.size() > limit)
      return make_error(absl::StatusCode::kOutOfRange,
                        "This model's maximum context length is {} tokens, but an input has more; "
                        "`truncate_prompt_tokens: -1` cuts it",
                        limit);
    if (std::ranges::any_of(ids, [this](token_id id) { return id < 0 || id >= model_->vocab_size(); }))
      return invalid("`input` has a token id outside the model's vocabulary of {}", model_->vocab_size());
    return ids;
  }

  absl::Status prepare(job& fresh) const {
    const auto& wanted = fresh.order.embedding();
    if (wanted.dimensions() != 0 && std::cmp_not_equal(wanted.dimensions(), model_->width()))
      return bad_field("dimensions", fmt::format("must be {} for this model", model_->width()));
    for (const auto& input : wanted.inputs()) {
      auto ids = tokens_of(input, wanted.keep_tokens());
      if (!ids.ok())
        return blame("input", ids.status());
      fresh.outcome.set_prompt_tokens(fresh.outcome.prompt_tokens() + ids->size());
      fresh.inputs.push_back(*std::move(ids));
    }
    return absl::OkStatus();
  }

  void take(replica_id gateway, pb::MediaOrder order) {
    auto& fresh = jobs_.emplace_back(job{.gateway = gateway, .order = std::move(order)});
    load_.set_requests(load_.requests() + 1);
    if (const auto status = prepare(fresh); !status.ok()) {
      *fresh.outcome.mutable_error() = to_proto(status);
      finish(std::prev(jobs_.end()));
    }
  }

  void finish(std::list<job>::iterator done) {
    done->outcome.set_id(done->order.id());
    tell_media<pb::ToGateway>(*context_, done->gateway,
                              [&](auto& message) { message.mutable_outcome()->Swap(&done->outcome); });
    jobs_.erase(done);
  }

  /// The jobs give an input each in turn.
  void launch() {
    std::vector<std::vector<token_id>> inputs;
    std::vector<std::uint64_t> owners;
    std::size_t tokens = 0;
    for (std::size_t idle = 0; idle < jobs_.size() && tokens < embedder_step_tokens;
         jobs_.splice(jobs_.end(), jobs_, jobs_.begin())) {
      auto& next = jobs_.front();
      idle = next.launched < next.inputs.size() ? 0 : idle + 1;
      if (idle > 0)
        continue;
      tokens += inputs.emplace_back(std::move(next.inputs[next.launched++])).size();
      owners.push_back(next.order.id());
    }
    if (inputs.empty())
      return;
    is_running_ = true;
    watchdog_.on_launch();
    device_.post([this, inputs = std::move(inputs), owners = std::move(owners)] {
      context_->post([this, owners, vectors = model_->embed(inputs)] { on_embedded(owners, vectors); });
    });
  }

  void on_embedded(const std::vector<std::uint64_t>& owners, const absl::StatusOr<std::vector<float>>& vectors) {
    watchdog_.on_completion();
    if (!vectors.ok())
      return context_->report_failure(vectors.status());
    is_running_ = false;
    const auto width = static_cast<std::size_t>(model_->width());
    for (std::size_t row = 0; row < owners.size(); ++row) {
      const auto owner = std::ranges::find(jobs_, owners[row], [](const job& each) { return each.order.id(); });
      if (owner == jobs_.end())
        continue;
      owner->outcome.add_files(&(*vectors)[row * width], width * sizeof(float));
      if (std::cmp_equal(owner->outcome.files_size(), owner->inputs.size()))
        finish(owner);
    }
    advance();
  }

  void advance() {
    if (!is_running_)
      launch();
    load_.set_active_requests(jobs_.size());
    gateways_.send(load_);
    backlogs_.tell_all(*context_, jobs_);
  }

  std::shared_ptr<node_context> context_;
  std::unique_ptr<text_encoder> model_;
  std::shared_ptr<const tokenizer> vocabulary_;
  lifecycle life_;
  load_reporter gateways_;
  watchdog watchdog_;
  backlog_teller backlogs_;
  pb::Load load_;
  std::list<job> jobs_;
  bool is_running_ = false;
  task_thread device_;  // Last, so that it ends first.
};

}  // namespace

any_node make_embedder(std::shared_ptr<node_context> context, std::unique_ptr<text_encoder> model,
                       std::shared_ptr<const tokenizer> vocabulary, const pb::WorkerSettings& settings,
                       pb::Replica& record) {
  record.set_max_batch(embedder_jobs);
  return std::make_shared<embedder_node>(std::move(context), std::move(model), std::move(vocabulary), settings);
}

}  // namespace dynamo
