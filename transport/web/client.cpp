#include "transport/web/client.hpp"

#include "transport/web/event_loop.hpp"

namespace dynamo::web {

call::~call() {
  if (owner_ != nullptr && owner_->handlers_.erase(number_) > 0)
    owner_->loop_->cancel(number_);
}

void call::ignore() const {
  if (is_running())
    owner_->handlers_[number_] = nullptr;
}

bool call::is_running() const {
  return owner_ != nullptr && owner_->handlers_.contains(number_);
}

client::client(std::function<void(std::function<void()>)> post)
    : loop_{event_loop::shared()}, inbox_{std::make_shared<inbox>()} {
  inbox_->wake = [this, post = std::move(post)] { post([this] { handle_replies(); }); };
}

client::~client() = default;

void client::send(request what) {
  loop_->start(std::move(what), /*streams=*/false, inbox_);
}

call client::start(request what, bool streams, handler on_reply) {
  const auto number = loop_->start(std::move(what), streams, inbox_);
  handlers_[number] = std::make_shared<handler>(std::move(on_reply));
  return {*this, number};
}

void client::handle_replies() {
  std::unique_lock lock{inbox_->mutex};
  auto replies = std::exchange(inbox_->replies, {});
  inbox_->is_woken = false;
  lock.unlock();
  for (auto& [number, piece] : replies) {
    const auto found = handlers_.find(number);
    if (found == handlers_.end())
      continue;
    const auto on_reply = found->second;
    if (piece.is_last)
      handlers_.erase(found);
    if (on_reply)
      (*on_reply)(piece);
  }
}

}  // namespace dynamo::web
