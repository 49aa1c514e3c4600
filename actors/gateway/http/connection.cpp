#include "actors/gateway/http/connection.hpp"

#include <fmt/core.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <iterator>

#include "base/units.hpp"

namespace dynamo::http {
namespace {

std::string_view reason_phrase(int status) {
  static constexpr auto phrases = std::to_array<std::pair<int, std::string_view>>({
      {200, "OK"},
      {400, "Bad Request"},
      {401, "Unauthorized"},
      {403, "Forbidden"},
      {404, "Not Found"},
      {405, "Method Not Allowed"},
      {408, "Request Timeout"},
      {409, "Conflict"},
      {413, "Content Too Large"},
      {414, "URI Too Long"},
      {415, "Unsupported Media Type"},
      {429, "Too Many Requests"},
      {431, "Request Header Fields Too Large"},
      {500, "Internal Server Error"},
      {503, "Service Unavailable"},
      {529, "Overloaded"},
  });
  for (const auto& [code, phrase] : phrases)
    if (code == status)
      return phrase;
  return {};
}

bool should_retry(int error_number) {
  return error_number == EAGAIN || error_number == EINTR;
}

}  // namespace

connection::connection(unique_fd socket, connection_context& context, std::function<void()> wake, time_point now)
    : socket_{std::move(socket)},
      context_{context},
      wake_{std::move(wake)},
      last_progress_{now},
      tls_{context.bounds.tls ? context.bounds.tls->begin_session() : nullptr},
      reader_{context.bounds.max_body_bytes},
      charge_{context.body_bytes} {}

connection::~connection() {
  if (reply_.source)
    reply_.source->close();
}

std::uint32_t connection::interest() const {
  // Pipelined requests wait in the kernel until this one is answered.
  const std::uint32_t input = phase_ == phase::answering ? EPOLLRDHUP : EPOLLIN;
  return unsent_bytes() > 0 ? input | EPOLLOUT : input;
}

void connection::on_events(std::uint32_t epoll_events, time_point now) {
  if ((epoll_events & (EPOLLERR | EPOLLRDHUP)) != 0 || (phase_ == phase::answering && (epoll_events & EPOLLHUP) != 0))
    phase_ = phase::closed;
  else if ((epoll_events & (EPOLLIN | EPOLLHUP)) != 0 && phase_ != phase::answering)
    receive();
  advance(now);
}

void connection::on_tick(time_point now) {
  const bool waits_for_service = phase_ == phase::answering && unsent_bytes() == 0;
  // A large body that keeps others out has one timeout for all of it.
  const bool is_in_the_way = phase_ == phase::reading && reader_.result().body.size() > small_body_bytes &&
                             context_.last_lacked_room >= large_since_;
  if (waits_for_service || now - (is_in_the_way ? large_since_ : last_progress_) < context_.bounds.idle_timeout)
    return;
  if (phase_ == phase::reading && reader_.started()) {
    refuse({408, fmt::format("the request did not arrive within {}ms (the gateway's idle_timeout)",
                             context_.bounds.idle_timeout.count())});
    advance(now);
  } else {
    phase_ = phase::closed;
  }
}

void connection::close_if_quiet_since(time_point cutoff) {
  if (phase_ != phase::answering && last_progress_ <= cutoff)
    phase_ = phase::closed;
}

void connection::wind_down() {
  winding_down_ = true;
  reply_.keep_alive = false;
  if (phase_ != phase::answering)
    phase_ = phase::closed;
}

void connection::receive() {
  std::array<char, std::size_t{64} << 10> buffer;
  const auto count = ::recv(fd(), buffer.data(), buffer.size(), 0);
  if (count == 0 || (count < 0 && !should_retry(errno)))
    phase_ = phase::closed;
  if (count <= 0 || phase_ != phase::reading)
    return;
  const std::string_view received{buffer.data(), static_cast<std::size_t>(count)};
  if (tls_)
    decrypt(received);
  else
    inbox_ += received;
}

void connection::decrypt(std::string_view received) {
  constexpr char handshake_record = 0x16;
  if (!std::exchange(has_received_, true) && received.front() != handshake_record) {
    tls_ = nullptr;
    return refuse({400, "this port speaks HTTPS"});
  }
  const bool goes_on = tls_->open(received, inbox_, outbox_);
  sealed_bytes_ = outbox_.size();
  if (goes_on)
    return;
  ::send(fd(), outbox_.data() + sent_bytes_, unsent_bytes(), MSG_NOSIGNAL);  // An alert, which says why.
  phase_ = phase::closed;
}

/// A head has one timeout from its first byte, and a body one from the head's last.
void connection::note_progress(time_point now) {
  const std::size_t mark = reader_.past_head() ? 2 + (reader_.result().body.size() / min_body_progress_bytes)
                                               : static_cast<std::size_t>(reader_.started());
  if (std::exchange(progress_mark_, mark) < mark)
    last_progress_ = now;
}

void connection::advance(time_point now) {
  while (phase_ == phase::reading || phase_ == phase::answering) {
    if (phase_ == phase::reading) {
      parse(now);
      note_progress(now);
    }
    if (phase_ == phase::answering)
      collect(now);
    send(now);
    if (phase_ != phase::answering)
      return;
    if (reply_.finished && unsent_bytes() == 0) {
      end_reply(now);
      continue;
    }
    const bool behind = unsent_bytes() > (reply_.paused ? 0 : max_unsent_bytes);
    if (reply_.work && behind != std::exchange(reply_.paused, behind))
      reply_.work->set_paused(behind);
    return;
  }
}

void connection::parse(time_point now) {
  const bool was_small = reader_.result().body.size() <= small_body_bytes;
  std::string_view input = inbox_;
  reader_.feed(input);
  std::string{input}.swap(inbox_);

  const auto body_bytes = reader_.result().body.size();
  const auto budget_bytes = max_full_bodies * context_.bounds.max_body_bytes;
  auto why = reader_.refused();
  if (!why && was_small && body_bytes > small_body_bytes) {
    why = context_.routes.screen(reader_.result());
    large_since_ = now;
  }
  if (why) {
    refuse(*why);
  } else if (body_bytes > small_body_bytes && charge_.grow_to(body_bytes) > budget_bytes) {
    context_.last_lacked_room = now;
    refuse({429, fmt::format("the large requests that are being read fill the limit of {}; try again shortly",
                             format_bytes(budget_bytes))});
  } else if (reader_.complete()) {
    begin_reply();
    auto message = std::move(reader_.result());
    reader_ = request_reader{context_.bounds.max_body_bytes};
    context_.dispatch({std::move(message), reply_.source, std::move(charge_)});
  } else if (reader_.take_continue()) {
    outbox_ += "HTTP/1.1 100 Continue\r\n\r\n";
  }
}

void connection::begin_reply() {
  phase_ = phase::answering;
  reply_ = {.source = std::make_shared<responder>(wake_),
            .keep_alive = reader_.keep_alive(),
            .chunked = reader_.understands_chunks(),
            .omits_body = reader_.result().method == "HEAD"};
}

void connection::refuse(const refusal& why) {
  begin_reply();
  reply_.keep_alive = false;  // Where the next request starts is unknown.
  reply_.source->reply(context_.routes.describe(why, reader_.result()));
  std::string{}.swap(reader_.result().body);
  charge_.grow_to(0);
}

void connection::collect(time_point now) {
  auto output = reply_.source->take();
  if (unsent_bytes() == 0)
    last_progress_ = now;  // The client has not been the one to keep us waiting.
  if (output.work)
    reply_.work = std::move(output.work);
  if (output.head)
    queue_head(*output.head, output.streams);
  const bool ends = output.finished && !std::exchange(reply_.finished, true);
  if (reply_.omits_body)
    return;

  if (output.head)
    outbox_ += output.head->body;
  if (!reply_.chunked) {
    outbox_ += output.stream_data;
    return;
  }
  if (!output.stream_data.empty())
    fmt::format_to(std::back_inserter(outbox_), "{:x}\r\n{}\r\n", output.stream_data.size(), output.stream_data);
  if (ends)
    outbox_ += "0\r\n\r\n";
}

void connection::queue_head(const response& head, bool streams) {
  // For an HTTP/1.0 client, a stream ends with its connection.
  reply_.keep_alive = reply_.keep_alive && (!streams || reply_.chunked);
  reply_.chunked = reply_.chunked && streams;

  const auto out = std::back_inserter(outbox_);
  fmt::format_to(out, "HTTP/1.1 {} {}\r\n", head.status, reason_phrase(head.status));
  for (const auto& [name, value] : head.headers)
    fmt::format_to(out, "{}: {}\r\n", name, value);
  if (!streams)
    fmt::format_to(out, "Content-Length: {}\r\n", head.body.size());
  if (reply_.chunked)
    outbox_ += "Transfer-Encoding: chunked\r\n";
  outbox_ += reply_.keep_alive ? "Connection: keep-alive\r\n\r\n" : "Connection: close\r\n\r\n";
}

void connection::encrypt() {
  const auto plain = outbox_.substr(sealed_bytes_);
  outbox_.resize(sealed_bytes_);
  if (!tls_->seal(plain, /*is_last=*/reply_.finished && !reply_.keep_alive, outbox_))
    phase_ = phase::closed;
  sealed_bytes_ = outbox_.size();
}

void connection::send(time_point now) {
  if (tls_ && (outbox_.size() > sealed_bytes_ || reply_.finished))
    encrypt();
  if (unsent_bytes() == 0)
    return;
  const auto count = ::send(fd(), outbox_.data() + sent_bytes_, unsent_bytes(), MSG_NOSIGNAL);
  if (count < 0) {
    if (!should_retry(errno))
      phase_ = phase::closed;
    return;
  }
  last_progress_ = now;
  sent_bytes_ += static_cast<std::size_t>(count);
  if (sent_bytes_ >= unsent_bytes())  // Keeps the moving of bytes linear in the length of the reply.
    outbox_.erase(0, std::exchange(sent_bytes_, 0));
  sealed_bytes_ = outbox_.size();
}

void connection::end_reply(time_point now) {
  const bool keep_alive = std::exchange(reply_, {}).keep_alive;
  outbox_.shrink_to_fit();
  last_progress_ = now;
  if (keep_alive) {
    phase_ = phase::reading;
  } else {
    ::shutdown(fd(), SHUT_WR);
    phase_ = winding_down_ ? phase::closed : phase::lingering;
  }
}

}  // namespace dynamo::http
