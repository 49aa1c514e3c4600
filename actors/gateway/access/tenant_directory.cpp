#include "actors/gateway/access/tenant_directory.hpp"

#include <cstdlib>

#include "base/file_watcher.hpp"
#include "base/files.hpp"
#include "base/log.hpp"

namespace dynamo {

absl::StatusOr<std::shared_ptr<tenant_directory>> tenant_directory::open(const pb::AccessSettings& settings) {
  const auto& variable = settings.api_keys_env();
  const char* listed = variable.empty() ? nullptr : std::getenv(variable.c_str());
  if (listed == nullptr && settings.api_keys().empty())
    return std::shared_ptr<tenant_directory>{};
  auto directory = std::make_shared<tenant_directory>();
  directory->file_ = settings.api_keys();
  DYNAMO_RETURN_IF_ERROR(
      parse_api_keys(listed == nullptr ? "" : listed, ",\n", variable, directory->from_environment_));
  // A secret that has failed to arrive must not open the server to all.
  if (directory->file_.empty() && directory->from_environment_.empty())
    return invalid("the environment variable {} is set but holds no API key; unset it to need none", variable);
  if (!directory->file_.empty())
    directory->watcher_ = watch_files({directory->file_}, [self = directory.get()] {
      if (const auto status = self->load(); status.ok())
        log_event(spdlog::level::info, "the API keys have been read again", {{"file", self->file_}});
      else
        log_event(spdlog::level::err, "the API keys stay as they were", {{"cause", message_of(status)}});
    });
  DYNAMO_RETURN_IF_ERROR(directory->load());
  return directory;
}

absl::Status tenant_directory::load() {
  constexpr std::size_t max_file_bytes = std::size_t{16} << 20U;
  auto keys = from_environment_;
  if (!file_.empty()) {
    DYNAMO_ASSIGN_OR_RETURN(const auto text, read_text_file(file_, max_file_bytes));
    DYNAMO_RETURN_IF_ERROR(parse_api_keys(text, "\n", file_, keys));
  }
  const std::scoped_lock lock{mutex_};
  auto known = std::exchange(by_name_, {});
  by_digest_.clear();
  for (const auto& [digest, terms] : keys) {
    auto& holder = known[terms.name];
    if (holder)
      holder->set_terms(terms);
    else
      holder = std::make_shared<tenant>(commons_, terms);
    by_digest_[digest] = by_name_[terms.name] = holder;
  }
  const std::scoped_lock shared{commons_->mutex};
  commons_->tenants = by_name_.size();
  return absl::OkStatus();
}

std::shared_ptr<tenant> tenant_directory::identify(std::string_view key) const {
  const auto digest = digest_of_key(key);
  const std::scoped_lock lock{mutex_};
  const auto found = by_digest_.find(digest);
  return key.empty() || found == by_digest_.end() ? nullptr : found->second;
}

void tenant_directory::expose(metrics::exposition& out) const {
  const std::scoped_lock lock{mutex_};
  for (const auto& [name, each] : by_name_)
    each->expose(out);
}

}  // namespace dynamo
