#include "transport/web/event_loop.hpp"

#include <curl/curl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/units.hpp"

namespace dynamo::web {
namespace {

using std::chrono::steady_clock;

constexpr long connect_timeout_ms = 10'000;

/// Below the five seconds after which most servers close an idle connection.
constexpr long idle_connection_seconds = 3;

int watch_socket(CURL* /*easy*/, curl_socket_t socket, int wish, void* epoll, void* /*own*/) {
  const int set = static_cast<unique_fd*>(epoll)->get();
  epoll_event event{
      .events = ((wish & CURL_POLL_IN) != 0 ? EPOLLIN : 0U) | ((wish & CURL_POLL_OUT) != 0 ? EPOLLOUT : 0U),
      .data = {.fd = socket}};
  if (wish == CURL_POLL_REMOVE)
    ::epoll_ctl(set, EPOLL_CTL_DEL, socket, nullptr);
  else if (::epoll_ctl(set, EPOLL_CTL_MOD, socket, &event) != 0)
    ::epoll_ctl(set, EPOLL_CTL_ADD, socket, &event);
  return 0;
}

int set_timer(CURLM* /*multi*/, long ms, void* timer) {
  *static_cast<time_point*>(timer) = ms < 0 ? time_point::max() : steady_clock::now() + std::chrono::milliseconds{ms};
  return 0;
}

}  // namespace

struct event_loop::transfer {
  transfer(event_loop& loop, request what, bool in_pieces, std::shared_ptr<inbox> reader)
      : owner{loop}, sent{std::move(what)}, streams{in_pieces}, to{std::move(reader)} {
    DYNAMO_ASSERT(curl != nullptr);
    curl_easy_setopt(curl, CURLOPT_URL, sent.url.c_str());
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    // Closing the connection is what cancels a request.
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // Else a cancellation waits for a name lookup.
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXAGE_CONN, idle_connection_seconds);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, connect_timeout_ms);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, static_cast<long>(sent.timeout.count()));
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &transfer::on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, this);
    curl_easy_setopt(curl, CURLOPT_PRIVATE, this);
    add_body();
    use_tls_files();
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, sent.method.c_str());
    sent.headers.emplace_back("Expect:");  // It would cost a round trip.
    for (const auto& line : sent.headers)
      headers = curl_slist_append(headers, line.c_str());
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  }
  transfer(const transfer&) = delete;
  transfer& operator=(const transfer&) = delete;
  ~transfer() {
    curl_multi_remove_handle(owner.multi_.get(), curl);
    curl_easy_cleanup(curl);
    curl_mime_free(form);
    curl_slist_free_all(headers);
  }

  void use_tls_files() const {
    const auto& files = sent.tls;
    if (!files.authority.empty()) {
      curl_easy_setopt(curl, CURLOPT_CAINFO, files.authority.c_str());
      curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);
    }
    if (!files.certificate.empty()) {
      curl_easy_setopt(curl, CURLOPT_SSLCERT, files.certificate.c_str());
      curl_easy_setopt(curl, CURLOPT_SSLKEY, files.key.c_str());
    }
    if (!files.checks_name)
      curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, 0L);
  }

  void add_body() {
    if (!sent.json_body.empty()) {
      sent.headers.push_back("Content-Type: " + sent.json_type);
      curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(sent.json_body.size()));
      curl_easy_setopt(curl, CURLOPT_POSTFIELDS, sent.json_body.data());
    }
    if (sent.form.empty())
      return;
    form = curl_mime_init(curl);
    for (const auto& each : std::exchange(sent.form, {})) {
      auto* part = curl_mime_addpart(form);
      curl_mime_name(part, each.name.c_str());
      curl_mime_data(part, each.content.data(), each.content.size());
      if (!each.file_name.empty()) {
        curl_mime_filename(part, each.file_name.c_str());
        curl_mime_type(part, each.type.c_str());
      }
    }
    curl_easy_setopt(curl, CURLOPT_MIMEPOST, form);
  }

  static std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, void* context) {
    auto& self = *static_cast<transfer*>(context);
    if (self.is_flooded || self.news.body.size() + size > self.sent.max_bytes)
      return CURL_WRITEFUNC_ERROR;
    if (self.streams && self.news.body.empty())
      self.owner.have_news_.push_back(self.number);
    self.news.body.append(data, size);
    return size;
  }

  absl::Status outcome_of(CURLcode result) const {
    if (result == CURLE_OK)
      return absl::OkStatus();
    if (result == CURLE_OPERATION_TIMEDOUT && sent.timeout.count() > 0)
      return make_error(absl::StatusCode::kDeadlineExceeded, "no answer within {}ms", sent.timeout.count());
    if (result == CURLE_WRITE_ERROR)
      return absl::UnavailableError("the answer is larger than " + format_bytes(sent.max_bytes));
    return absl::UnavailableError(detail.front() != '\0' ? detail.data() : curl_easy_strerror(result));
  }

  event_loop& owner;
  request sent;
  bool streams;
  std::shared_ptr<inbox> to;
  std::uint64_t number = 0;
  CURL* curl = curl_easy_init();
  curl_slist* headers = nullptr;
  curl_mime* form = nullptr;
  std::array<char, CURL_ERROR_SIZE> detail{};
  reply news;
  bool is_flooded = false;
};

std::shared_ptr<event_loop> event_loop::shared() {
  static std::mutex mutex;
  static std::weak_ptr<event_loop> living;
  const std::lock_guard lock{mutex};
  auto loop = living.lock();
  if (!loop)
    living = loop = std::make_shared<event_loop>();
  return loop;
}

event_loop::event_loop()
    : epoll_{::epoll_create1(EPOLL_CLOEXEC)},
      bell_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)},
      multi_{nullptr, [](void* multi) { curl_multi_cleanup(multi); }} {
  static const auto initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  multi_.reset(curl_multi_init());
  epoll_event event{.events = EPOLLIN, .data = {.fd = bell_.get()}};
  if (initialised != CURLE_OK || !multi_ || ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, bell_.get(), &event) != 0)
    throw std::system_error{errno, std::generic_category(), "cannot start an HTTP client"};
  curl_multi_setopt(multi_.get(), CURLMOPT_SOCKETFUNCTION, &watch_socket);
  curl_multi_setopt(multi_.get(), CURLMOPT_SOCKETDATA, &epoll_);
  curl_multi_setopt(multi_.get(), CURLMOPT_TIMERFUNCTION, &set_timer);
  curl_multi_setopt(multi_.get(), CURLMOPT_TIMERDATA, &timer_);
  // The default follows the number of exchanges, and would close the connections of many quiet engines.
  curl_multi_setopt(multi_.get(), CURLMOPT_MAXCONNECTS, 65536L);
  thread_ = std::thread{&event_loop::run, this};
}

event_loop::~event_loop() {
  {
    const std::lock_guard lock{mutex_};
    is_stopping_ = true;
  }
  ::eventfd_write(bell_.get(), 1);
  thread_.join();
}

std::uint64_t event_loop::start(request what, bool streams, std::shared_ptr<inbox> to) {
  auto next = std::make_unique<transfer>(*this, std::move(what), streams, std::move(to));
  std::unique_lock lock{mutex_};
  const auto number = next->number = ++numbers_;
  started_.push_back(std::move(next));
  lock.unlock();
  ::eventfd_write(bell_.get(), 1);
  return number;
}

void event_loop::cancel(std::uint64_t number) {
  std::unique_lock lock{mutex_};
  cancelled_.push_back(number);
  lock.unlock();
  ::eventfd_write(bell_.get(), 1);
}

void event_loop::run() {
  std::array<epoll_event, 256> events{};
  int active = 0;
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(timer_ - steady_clock::now()).count();
    const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(),
                                   static_cast<int>(std::clamp<std::int64_t>(left, 0, 60'000)));
    for (int i = 0; i < count; ++i) {
      if (events[i].data.fd != bell_.get())
        curl_multi_socket_action(multi_.get(), events[i].data.fd, 0, &active);
      else if (!take_orders())
        return;
    }
    if (timer_ <= steady_clock::now()) {
      timer_ = time_point::max();
      curl_multi_socket_action(multi_.get(), CURL_SOCKET_TIMEOUT, 0, &active);
    }
    collect_ended();
    deliver();
  }
}

bool event_loop::take_orders() {
  eventfd_t rings = 0;
  ::eventfd_read(bell_.get(), &rings);
  std::unique_lock lock{mutex_};
  auto started = std::exchange(started_, {});
  const auto cancelled = std::exchange(cancelled_, {});
  const bool goes_on = !is_stopping_;
  lock.unlock();
  for (auto& each : started) {
    curl_multi_add_handle(multi_.get(), each->curl);
    running_[each->number] = std::move(each);
  }
  for (const auto number : cancelled)
    running_.erase(number);
  return goes_on;
}

void event_loop::collect_ended() {
  int left = 0;
  while (const auto* message = curl_multi_info_read(multi_.get(), &left)) {
    void* own = nullptr;
    curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &own);
    auto& ended = *static_cast<transfer*>(own);
    ended.news.outcome = ended.outcome_of(message->data.result);
    ended.news.is_last = true;
    have_news_.push_back(ended.number);
  }
}

void event_loop::deliver() {
  std::vector<std::shared_ptr<inbox>> to_wake;
  for (const auto number : std::exchange(have_news_, {})) {
    const auto found = running_.find(number);
    if (found == running_.end())
      continue;
    auto& each = *found->second;
    long status = 0;
    curl_easy_getinfo(each.curl, CURLINFO_RESPONSE_CODE, &status);
    auto news = std::exchange(each.news, {});
    const bool is_last = news.is_last;
    news.status = static_cast<int>(status);
    {
      const std::lock_guard lock{each.to->mutex};
      auto& waiting = each.to->replies[number];
      if (!waiting.body.empty())
        news.body = std::move(waiting.body) + news.body;
      each.is_flooded = news.body.size() > each.sent.max_bytes;
      waiting = std::move(news);
      if (!std::exchange(each.to->is_woken, true))
        to_wake.push_back(each.to);
    }
    if (is_last)
      running_.erase(found);
  }
  for (const auto& reader : to_wake)
    reader->wake();
}

}  // namespace dynamo::web
