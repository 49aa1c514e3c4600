#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "actors/gateway/dispatcher.hpp"
#include "actors/gateway/frontend/request_account.hpp"
#include "actors/gateway/frontend/text_request.hpp"

namespace dynamo {

class image_loader;
class prompt_cache;
class running_request;
class speculator;
class trace_recorder;
struct catalog_entry;
struct image_prompt;
struct model_catalog;
struct rendered_chat;
struct text_model;
namespace media {
class image_processor;
}

/// Gets a request's events one at a time, perhaps before `submit` has returned. It runs on the gateway actor or on
/// a thread that others need, so it must not block; it may use the request's handle. It can outlive the handle, so it
/// must own what it touches.
using event_sink = std::function<void(text_event)>;

/// Controls a submitted request from any thread, and cancels it when destroyed. Once the request has had its last event
/// or is cancelled, the handle no longer touches the dispatcher.
class request_handle {
public:
  request_handle() = default;
  explicit request_handle(std::weak_ptr<running_request> request) : request_{std::move(request)} {}
  request_handle(request_handle&& other) noexcept = default;
  request_handle& operator=(request_handle&& other) noexcept;
  ~request_handle();

  /// Frees the request's work everywhere. No last event follows, but one that is under way may still arrive.
  void cancel() const;

  /// A bounded number of events still arrives after a pause.
  void set_paused(bool paused) const;

private:
  std::weak_ptr<running_request> request_;  // The dispatcher's observers own it, so a sink may own its handle.
};

/// The text side of one model: turns requests into sequences for the dispatcher, and their tokens into events.
/// Thread-safe.
class frontend : public std::enable_shared_from_this<frontend> {
public:
  /// `graph` must outlive it, and every unfinished request.
  frontend(const model_catalog& catalog, const catalog_entry& entry, request_meters meters,
           std::shared_ptr<speculator> next_turns, std::weak_ptr<image_loader> images, dispatcher& graph);

  /// Checks, renders and tokenizes on the calling thread. A request that is wrong (kInvalidArgument) or too long
  /// (kOutOfRange) is refused here and has no events, like one that the dispatcher does not admit. A request
  /// with images goes on elsewhere once its fields and its text have passed, so any later refusal is its one event.
  absl::StatusOr<request_handle> submit(const text_request& what, event_sink sink) const;

  /// These three are not bound by the model's context. A chat gives the tokens that a request would have.
  absl::StatusOr<std::vector<token_id>> tokenize(const std::string& text, bool add_special_tokens) const;
  absl::StatusOr<std::vector<token_id>> tokenize(const chat_prompt& chat) const;
  absl::StatusOr<std::string> detokenize(const std::vector<std::int64_t>& ids) const;

  /// Why a request would not be served at once.
  absl::Status can_serve() const;

  /// The model's name in the API.
  const std::string& name() const { return name_; }
  /// 0 if it is unknown.
  std::uint32_t context_tokens() const;
  /// Null if the model takes only text.
  std::shared_ptr<const media::image_processor> image_processor() const;
  /// Why not, if the model has no chat template.
  absl::Status can_chat() const;

private:
  struct draft;
  struct encoded_prompt;

  absl::Status begin(const text_request& what, const std::shared_ptr<running_request>& running) const;
  absl::StatusOr<draft> draft_of(const text_request& what, const std::string& id) const;
  /// Leaves the hashes that it knows in `pattern`.
  absl::StatusOr<std::vector<token_id>> encode_chat(const rendered_chat& chat, pb::Sequence& pattern) const;
  absl::StatusOr<encoded_prompt> encode_raw(const raw_prompt& raw, bool echoes) const;
  absl::Status load_images(text_request what, draft common, rendered_chat chat,
                           const std::shared_ptr<running_request>& running) const;
  absl::Status start_with_images(const text_request& what, draft& common, image_prompt chat,
                                 running_request& running) const;
  absl::Status add_choices(const text_request& what, draft& common, const encoded_prompt& prompt,
                           running_request& running) const;
  absl::Status start(running_request& running, const std::vector<std::shared_ptr<const std::string>>& files = {}) const;
  absl::Status explain(const absl::Status& refusal) const;
  absl::StatusOr<const text_model*> with_tokenizer() const;

  std::string key_;
  std::string name_;
  std::vector<std::string> worker_nodes_;
  std::shared_ptr<const text_model> model_;
  reply_format format_;
  std::uint32_t max_choices_;
  std::uint64_t max_pin_ms_;
  pb::ImageSettings image_settings_;
  std::uint32_t block_size_ = 0;  // The least among its workers.
  bool has_stages_;
  bool passes_chats_ = false;  // Its engine renders them.
  bool splits_reasoning_;      // Of the chats that an engine renders.
  std::shared_ptr<prompt_cache> earlier_turns_;
  request_meters meters_;
  std::shared_ptr<speculator> speculator_;
  std::weak_ptr<image_loader> image_loader_;  // Its loads own this frontend.
  std::shared_ptr<trace_recorder> recorder_;
  dispatcher& graph_;
};

}  // namespace dynamo
