#include "graph/api/kinds.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "graph/file/keys.hpp"

namespace dynamo {
namespace {

struct registry {
  std::mutex mutex;
  std::map<std::string, registered_kind> kinds;
};

registry& the_registry() {
  static registry instance;
  return instance;
}

absl::Status add_kind(const std::string& name, registered_kind kind) {
  DYNAMO_RETURN_IF_ERROR(graph_file::check_name(name));
  if (graph_file::is_reserved_kind(name))
    return invalid("the name belongs to a built-in kind");
  if (!kind.make)
    return invalid("the function that makes its stages is empty");
  for (const auto& key : kind.keys) {
    DYNAMO_RETURN_IF_ERROR(graph_file::check_name(key));
    if (graph_file::is_common_key(key))
      return invalid("every node has the key '{}' already", key);
    if (std::ranges::count(kind.keys, key) > 1)
      return invalid("the key '{}' is listed twice", key);
  }
  const std::scoped_lock lock{the_registry().mutex};
  if (!the_registry().kinds.emplace(name, std::move(kind)).second)
    return invalid("the kind is registered already");
  return absl::OkStatus();
}

}  // namespace

void register_kind(const std::string& kind, const std::vector<std::string>& keys,
                   std::function<stage(const settings&)> make) {
  if (const auto status = add_kind(kind, {keys, std::move(make)}); !status.ok())
    throw error{error_kind::bad_graph,
                fmt::format("register_kind({}): {}", graph_file::quote(kind), message_of(status))};
}

std::optional<registered_kind> find_kind(const std::string& kind) {
  const std::scoped_lock lock{the_registry().mutex};
  const auto found = the_registry().kinds.find(kind);
  return found == the_registry().kinds.end() ? std::nullopt : std::optional{found->second};
}

std::vector<std::string> registered_kinds() {
  const std::scoped_lock lock{the_registry().mutex};
  std::vector<std::string> names;
  for (const auto& [name, kind] : the_registry().kinds)
    names.push_back(name);
  return names;
}

}  // namespace dynamo
