#include "actors/gateway/http/responder.hpp"

namespace dynamo::http {

template <class Change>
void responder::queue(Change change) {
  {
    const std::scoped_lock lock{mutex_};
    if (closed_)
      return;
    change();
    if (std::exchange(woken_, true))
      return;
  }
  wake_();
}

void responder::reply(response whole) {
  queue([&] {
    if (!std::exchange(started_, true))
      queued_.head = std::move(whole);
    queued_.finished = true;
  });
}

void responder::open_stream(response head) {
  queue([&] {
    if (std::exchange(started_, true))
      return;
    queued_.stream_data = std::exchange(head.body, {});
    queued_.head = std::move(head);
    queued_.streams = true;
  });
}

void responder::write(std::string_view data) {
  queue([&] { queued_.stream_data += data; });
}

void responder::close_stream(std::string_view last_data) {
  queue([&] {
    queued_.stream_data += last_data;
    queued_.finished = true;
  });
}

void responder::follow(std::unique_ptr<producer> work) {
  queue([&] { queued_.work.swap(work); });
}

bool responder::closed() const {
  const std::scoped_lock lock{mutex_};
  return closed_;
}

responder::output responder::take() {
  const std::scoped_lock lock{mutex_};
  woken_ = false;
  closed_ = closed_ || queued_.finished;
  return std::exchange(queued_, {});
}

void responder::close() {
  output dropped;  // Outlives the lock, because a producer may write as it stops.
  const std::scoped_lock lock{mutex_};
  closed_ = true;
  dropped = std::exchange(queued_, {});
}

}  // namespace dynamo::http
