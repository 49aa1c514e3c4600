#include "base/file_watcher.hpp"

#include <sys/stat.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <utility>

namespace dynamo {
namespace {

constexpr std::chrono::milliseconds watch_period{250};

std::vector<std::int64_t> stamps_of(const std::vector<std::filesystem::path>& paths) {
  std::vector<std::int64_t> stamps;
  for (const auto& path : paths) {
    struct stat facts{};
    ::stat(path.c_str(), &facts);
    stamps.insert(stamps.end(), {static_cast<std::int64_t>(facts.st_ino), facts.st_size, facts.st_ctim.tv_sec,
                                 facts.st_ctim.tv_nsec});
  }
  return stamps;
}

}  // namespace

std::jthread watch_files(std::vector<std::filesystem::path> paths, std::function<void()> on_change) {
  auto first = stamps_of(paths);
  return std::jthread{[files = std::move(paths), known = std::move(first),
                       tell = std::move(on_change)](const std::stop_token& stop) mutable {
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock{mutex};
    auto last = known;
    while (!never.wait_for(lock, stop, watch_period, [&] { return stop.stop_requested(); })) {
      const auto now = stamps_of(files);
      if (std::exchange(last, now) == now && std::exchange(known, now) != now)
        tell();
    }
  }};
}

}  // namespace dynamo
