#include "graph/kube/lease_discovery.hpp"

#include <absl/strings/escaping.h>
#include <fmt/chrono.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "graph/file/wording.hpp"

namespace dynamo::kube {
namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

constexpr auto lease_time = 15s;
constexpr auto renewal_period = 2500ms;
constexpr auto call_timeout = 5s;
constexpr auto session_pause = 500ms;
constexpr auto write_spacing = 50ms;
constexpr auto farewell_timeout = 1s;
constexpr auto record_annotation = "dynamo/host";

/// Kubernetes takes exactly six decimals.
std::string micro_time() {
  const auto now = std::chrono::system_clock::now();
  return fmt::format("{:%FT%T}.{:06}Z", fmt::gmtime(std::chrono::system_clock::to_time_t(now)),
                     now.time_since_epoch() / 1us % 1'000'000);
}

std::string metadata_of(const json& object, const char* field) {
  return text_or_empty(member_of(member_of(object, "metadata"), field));
}

/// Only a pod that runs workers is allowed to read its Node, and only that one is told its name.
host_labels keys_to_read(const pod& self, const cluster_options& options) {
  host_labels keys;
  for (const auto& [name, key] : node_label_keys)
    keys.emplace(name, key);
  for (const auto& [name, value] : options.labels)
    if (value.starts_with('@'))
      keys[name] = value.substr(1);
  return self.node.empty() ? host_labels{} : keys;
}

}  // namespace

lease_discovery::lease_discovery(pod self, const cluster_options& options, listener on_change)
    : self_{std::move(self)},
      on_change_{std::move(on_change)},
      leases_{fmt::format("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self_.name_space)},
      name_{fmt::format("{}-{:x}", self_.graph.name, random_id())},
      api_{self_, call_timeout},
      label_keys_{keys_to_read(self_, options)},
      table_{name_},
      thread_{&lease_discovery::run, this} {}

lease_discovery::~lease_discovery() {
  api_.connection().interrupt();
  thread_.join();
  if (may_have_lease_)  // If this fails, another pod deletes it in time.
    api_server{self_, farewell_timeout}.remove(leases_ + "/" + name_).IgnoreError();
}

void lease_discovery::announce(const pb::Host& record) {
  auto bytes = record.SerializeAsString();
  const std::scoped_lock lock{mutex_};
  if (record_ == bytes)
    return;
  record_ = std::move(bytes);
  is_record_new_ = true;
  api_.connection().wake();
}

host_labels lease_discovery::labels() const {
  const std::scoped_lock lock{mutex_};
  return labels_;
}

void lease_discovery::run() {
  bool is_away = false;
  bool has_joined = false;
  while (true) {
    auto status = begin();
    const bool has_begun = status.ok();
    if (has_begun) {
      if (std::exchange(is_away, false))
        spdlog::info("the Kubernetes API is back");
      auto others = table_.take_news();
      if (!std::exchange(has_joined, true))
        spdlog::info("joined {} in the namespace {}; other hosts there: {}", self_.graph.url(), self_.name_space,
                     others ? others->size() : 0);
      // The news first: a host that comes back must not act on what it knew before.
      if (others)
        on_change_(*std::move(others));
      status = follow();
    }
    api_.connection().close_stream();
    if (api_.connection().interrupted())
      return;
    if (has_begun)
      spdlog::info("the watch on Kubernetes starts again: {}", message_of(status));
    else if (!std::exchange(is_away, true))
      spdlog::warn("the Kubernetes API is away ({}: {}); serving goes on, but no new pod is found until it is back",
                   api_.address(), message_of(status));
    api_.connection().pause(steady_clock::now() + session_pause);
  }
}

absl::Status lease_discovery::begin() {
  DYNAMO_RETURN_IF_ERROR(write_record());
  unechoed_since_.reset();
  const auto selected = fmt::format("{}?labelSelector={}%3D{}", leases_, graph_label, self_.graph.name);
  DYNAMO_ASSIGN_OR_RETURN(const auto list, api_.get(selected));
  DYNAMO_RETURN_IF_ERROR(read_labels());
  // The others could not renew while we could not look, so each gets its whole time again.
  seen_.clear();
  record_listing listing;
  for (const auto& lease : member_of(list, "items"))
    listing.entries.push_back(note(lease));
  table_.replace(listing, std::nullopt);
  return api_.watch(fmt::format("{}&watch=1&resourceVersion={}", selected, metadata_of(list, "resourceVersion")));
}

/// After a listing, since an API server that is starting denies everything.
absl::Status lease_discovery::read_labels() {
  if (label_keys_.empty())
    return absl::OkStatus();
  const auto node = api_.get("/api/v1/nodes/" + self_.node);
  if (!node.ok() && !absl::IsNotFound(node.status()) && !absl::IsPermissionDenied(node.status()))
    return node.status();
  const auto keys = std::exchange(label_keys_, {});
  if (!node.ok()) {
    spdlog::warn("cannot read the labels of the Node, so routing does without them: {}", message_of(node.status()));
    return absl::OkStatus();
  }
  const std::scoped_lock lock{mutex_};
  for (const auto& [name, key] : keys)
    if (auto value = text_or_empty(member_of(member_of(member_of(*node, "metadata"), "labels"), key.c_str()));
        !value.empty())
      labels_[name] = std::move(value);
  return absl::OkStatus();
}

absl::Status lease_discovery::follow() {
  auto& connection = api_.connection();
  while (!connection.interrupted()) {
    const auto write_due = [this] { return renewed_ + (is_record_new() ? write_spacing : renewal_period); };
    if (may_have_lease_ && !unechoed_since_)
      listed_until_ = renewed_ + lease_time;
    connection.wait(write_due());
    DYNAMO_ASSIGN_OR_RETURN(const auto lines, connection.take_lines());
    for (const auto& line : lines)
      DYNAMO_RETURN_IF_ERROR(take_event(line));
    // A process that has been stopped for a while has yet to read what came meanwhile.
    const auto now = steady_clock::now();
    if (now - unechoed_since_.value_or(renewed_) > call_timeout)
      return absl::UnavailableError("it has been silent");
    drop_lapsed();
    if (auto hosts = table_.take_news())
      on_change_(*std::move(hosts));
    if (now >= write_due())
      DYNAMO_RETURN_IF_ERROR(write_record());
  }
  return absl::OkStatus();
}

absl::Status lease_discovery::take_event(const std::string& line) {
  DYNAMO_ASSIGN_OR_RETURN(const auto event, parse_json(line));
  const auto type = text_or_empty(member_of(event, "type"));
  const auto& object = member_of(event, "object");
  if (type != "ADDED" && type != "MODIFIED" && type != "DELETED") {
    const auto& failure = type.empty() ? event : object;
    return make_error(absl::StatusCode::kUnavailable, "{} {}", integer_of(member_of(failure, "code")).value_or(0),
                      graph_file::quote(text_or_empty(member_of(failure, "message"))));
  }
  auto change = note(object);
  if (change.key == name_)
    unechoed_since_.reset();
  if (type == "DELETED") {
    change.value.reset();
    seen_.erase(change.key);
  }
  table_.apply(change);
  return absl::OkStatus();
}

stored_record lease_discovery::note(const json& lease) {
  stored_record record{metadata_of(lease, "name"), ""};
  seen_[record.key] = {metadata_of(lease, "resourceVersion"), steady_clock::now()};
  const auto& annotations = member_of(member_of(lease, "metadata"), "annotations");
  if (!absl::Base64Unescape(text_or_empty(member_of(annotations, record_annotation)), &*record.value))
    record.value = "";
  return record;
}

void lease_discovery::drop_lapsed() {
  std::erase_if(seen_, [this](const auto& entry) {
    const auto& [name, last] = entry;
    if (name == name_ || steady_clock::now() - last.at < lease_time)
      return false;
    table_.apply({.key = name});
    api_.remove(leases_ + "/" + name, last.version).IgnoreError();  // Another pod may have been quicker.
    return true;
  });
}

bool lease_discovery::is_record_new() {
  const std::scoped_lock lock{mutex_};
  return is_record_new_;
}

absl::Status lease_discovery::write_record() {
  std::unique_lock lock{mutex_};
  const auto bytes = record_;
  is_record_new_ = false;
  lock.unlock();
  renewed_ = steady_clock::now();
  if (!bytes)
    return absl::OkStatus();
  json metadata{{"name", name_},
                {"labels", {{graph_label, self_.graph.name}}},
                {"annotations", {{record_annotation, absl::Base64Escape(*bytes)}}}};
  if (!self_.name.empty() && !self_.uid.empty())
    metadata["ownerReferences"].push_back(
        {{"apiVersion", "v1"}, {"kind", "Pod"}, {"name", self_.name}, {"uid", self_.uid}});
  const json spec{
      {"holderIdentity", self_.name}, {"leaseDurationSeconds", lease_time.count()}, {"renewTime", micro_time()}};
  may_have_lease_ = true;
  unechoed_since_ = unechoed_since_.value_or(renewed_);
  return api_
      .apply(leases_ + "/" + name_,
             {{"apiVersion", "coordination.k8s.io/v1"}, {"kind", "Lease"}, {"metadata", metadata}, {"spec", spec}})
      .status();
}

}  // namespace dynamo::kube
