#include "engine/model/model_store.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "base/checksum.hpp"
#include "engine/hub/cache.hpp"
#include "engine/hub/hub.hpp"
#include "engine/hub/settings.hpp"
#include "engine/model/safetensors.hpp"
#include "engine/model/weight_loader.hpp"
#include "kernels/cpu/backend.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;

/// A replica that dies while it loads lets the next one go at once. This is for one that is frozen in another program.
constexpr std::chrono::minutes patience{10};

/// Lets the threads of this process share weights that are in no file.
class unsaved_weights {
public:
  static unsaved_weights& instance() {
    static auto* all = new unsaved_weights;  // Never destroyed: a thread that loads may outlive main.
    return *all;
  }

  std::shared_ptr<const packed_model> find(const snapshot_id& id) {
    const std::lock_guard lock{mutex_};
    std::erase_if(held_, [](const auto& entry) { return entry.second.expired(); });
    const auto found = held_.find({id.name, id.key});
    return found == held_.end() ? nullptr : found->second.lock();
  }

  void add(const snapshot_id& id, const std::shared_ptr<const packed_model>& model) {
    const std::lock_guard lock{mutex_};
    held_[{id.name, id.key}] = model;
  }

  /// Waits until no other thread has the turn for these weights, which lasts as long as the result. Null if stopped.
  std::shared_ptr<void> take_turn(const snapshot_id& id, const std::stop_token& stop) {
    const name wanted{id.name, id.key};
    std::unique_lock lock{mutex_};
    if (!turn_ended_.wait(lock, stop, [&] { return !busy_.contains(wanted); }))
      return nullptr;
    busy_.insert(wanted);
    return {this, [this, wanted](void*) {
              const std::lock_guard ending{mutex_};
              busy_.erase(wanted);
              turn_ended_.notify_all();
            }};
  }

private:
  using name = std::pair<std::string, std::string>;

  std::mutex mutex_;
  std::condition_variable_any turn_ended_;
  std::map<name, std::weak_ptr<const packed_model>> held_;
  std::set<name> busy_;
};

std::string digest_of(const std::string& text) {
  return fmt::format("{:016x}", checksum(std::as_bytes(std::span{text})));
}

/// Not so for a link to nothing, or a name in a folder that cannot be searched.
bool is_absent(const fs::path& file) {
  std::error_code ignored;
  return fs::symlink_status(file, ignored).type() == fs::file_type::not_found;
}

bool has_no_weights(const fs::path& folder) {
  return is_absent(folder / "model.safetensors") && is_absent(folder / "model.safetensors.index.json");
}

/// Fails unless all of them can be read. Hosts that mount one file system get the same.
absl::StatusOr<std::string> identify_files(const fs::path& folder) {
  DYNAMO_ASSIGN_OR_RETURN(const auto names, checkpoint_files(folder));
  std::string all;
  for (const auto& name : names) {
    const auto file = folder / name;
    if (::faccessat(AT_FDCWD, file.c_str(), R_OK, AT_EACCESS) != 0) {
      const int error = errno;
      return system_error("cannot open " + file.string(), error);
    }
    DYNAMO_ASSIGN_OR_RETURN(const auto identity, file_identity(file));
    all += fmt::format("{} {}\n", name, identity);
  }
  return digest_of(all);
}

std::string revision_of(const fs::path& folder) {
  const auto name = folder.filename().string();
  return folder.parent_path().filename() == "snapshots" && hub::is_commit(name) ? name : "";
}

}  // namespace

absl::StatusOr<model_store> model_store::open(settings where) {
  if (where.folder.empty()) {
    auto offline = hub::settings_from_environment();
    offline.offline = true;
    const auto found = resolve_model(where.source, model_parts::text_only, offline);
    if (!found.ok() && !absl::IsNotFound(found.status()))
      return found.status();
    where.folder = found.value_or(model_source{}).folder;
  }
  if (!where.packer) {
    DYNAMO_ASSIGN_OR_RETURN(where.packer, make_cpu_backend({}));
  }
  model_store store{std::move(where)};
  const auto& folder = store.where_.folder;
  if (folder.empty() || (is_absent(folder / "config.json") && has_no_weights(folder)))
    return store;
  auto status = store.inspect();
  // Broken weights must not pass for absent ones, which a peer's would replace. But a hub cache gets its files one by
  // one, and its commit says which weights they will be.
  const bool may_lack_files = store.config_ && (has_no_weights(folder) || !store.origin_.revision().empty());
  if (status.ok() || (absl::IsNotFound(status) && may_lack_files))
    return store;
  return status;
}

absl::Status model_store::inspect() {
  DYNAMO_ASSIGN_OR_RETURN(auto config, load_model_config(where_.folder));
  origin_.set_architecture(digest_of(architecture_bytes(config)));
  origin_.set_revision(revision_of(where_.folder));
  config_ = std::move(config);
  const auto files = identify_files(where_.folder);
  origin_.set_files(files.value_or(""));
  return files.status();
}

pb::WeightsKey model_store::wanted() const {
  pb::WeightsKey key;
  if (!origin_.files().empty())
    key.set_standing(pb::WeightsKey::LOADS);
  else if (can_download(where_.source, hub::settings_from_environment()))
    key.set_standing(pb::WeightsKey::DOWNLOADS);
  key.set_layout(packed_layout(*where_.packer));
  *key.mutable_origin() = origin_;
  key.set_since_us(std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds{1});
  return key;
}

std::optional<held_weights> model_store::restore() const {
  return identifies_weights(origin_) ? find(id_for(origin_)) : std::nullopt;
}

absl::StatusOr<held_weights> model_store::load(const std::stop_token& stop) {
  if (origin_.files().empty()) {
    auto options = hub::settings_from_environment();
    options.stop = stop;
    DYNAMO_ASSIGN_OR_RETURN(const auto found, resolve_model(where_.source, model_parts::everything, options));
    where_.folder = found.folder;
  }
  DYNAMO_RETURN_IF_ERROR(inspect());
  const auto pack = [&](snapshot_draft& draft) {
    return pack_checkpoint(where_.folder, config_.value(), *where_.packer, {where_.threads, stop, where_.shard}, draft);
  };
  return obtain(id_for(origin_), pb::Replica::FROM_STORAGE, pack, stop);
}

absl::StatusOr<held_weights> model_store::receive(const pb::WeightsKey& theirs, snapshot_store::builder fetch,
                                                  const std::stop_token& stop) {
  // Another replica may have downloaded the files meanwhile. Its snapshot would look stale, and be replaced.
  if (origin_.files().empty())
    if (auto fresh = open(where_); fresh.ok() && !fresh->origin_.files().empty())
      *this = *std::move(fresh);
  if (!origin_.files().empty()) {
    const auto id = id_for(origin_);
    return id.key == id_for(theirs.origin()).key ? obtain(id, pb::Replica::FROM_PEER, fetch, stop) : load(stop);
  }

  const bool knows_commit = identifies_weights(origin_);
  auto id = id_for(theirs.origin());
  auto held = find(id);  // The peer may be on this host, and have made its snapshot from files that are not here.
  if (!held || held->key.fingerprint() != theirs.fingerprint()) {
    // Peers with equal weights may have them from different files.
    id.key = knows_commit
                 ? id_for(origin_).key
                 : fmt::format("architecture {}, fingerprint {}", theirs.origin().architecture(), theirs.fingerprint());
    DYNAMO_ASSIGN_OR_RETURN(held, obtain(id, pb::Replica::FROM_PEER, fetch, stop));
  }
  if (!knows_commit) {
    held->key.set_standing(pb::WeightsKey::ON_TRUST);
    *held->key.mutable_origin() = theirs.origin();
  }
  return *std::move(held);
}

snapshot_id model_store::id_for(const pb::WeightsOrigin& origin) const {
  return {.kind = "weights",
          .version = packed_model::version,
          .name = fmt::format("{}\n{}{}", where_.source, where_.packer->matrix_layout(),
                              where_.shard.ranks() > 1 ? "\n" + describe(where_.shard) : ""),
          .key = fmt::format("architecture {}, revision {}, files {}", origin.architecture(), origin.revision(),
                             origin.files())};
}

std::optional<held_weights> model_store::find(const snapshot_id& id) const {
  if (auto shared = unsaved_weights::instance().find(id))
    return hold(std::move(shared), pb::Replica::FROM_PEER);
  auto image = where_.snapshots.open(id);
  auto model = image.ok() ? packed_model::open(*std::move(image), *where_.packer) : image.status();
  if (!model.ok())
    return std::nullopt;
  return hold(std::make_shared<packed_model>(*std::move(model)), pb::Replica::FROM_SNAPSHOT);
}

absl::StatusOr<held_weights> model_store::obtain(const snapshot_id& id, pb::Replica::Weights source,
                                                 snapshot_store::builder build, const std::stop_token& stop) const {
  auto& unsaved = unsaved_weights::instance();
  const auto turn = unsaved.take_turn(id, stop);
  if (!turn)
    return absl::CancelledError("the load was stopped");
  if (auto shared = unsaved.find(id))
    return hold(std::move(shared), pb::Replica::FROM_PEER);
  const auto gives_up = [&stop, deadline = std::chrono::steady_clock::now() + patience] {
    return stop.stop_requested() || std::chrono::steady_clock::now() > deadline;
  };
  DYNAMO_ASSIGN_OR_RETURN(const auto image, where_.snapshots.open_or_build(id, build, gives_up));
  auto opened = packed_model::open(image, *where_.packer);
  if (!opened.ok()) {
    std::error_code ignored;
    fs::remove(image.file, ignored);  // Its checksums hold, so it would never be rebuilt.
    return opened.status();
  }
  auto model = std::make_shared<const packed_model>(*std::move(opened));
  if (image.file.empty())
    unsaved.add(id, model);
  return hold(std::move(model), image.restored ? pb::Replica::FROM_SNAPSHOT : source);
}

held_weights model_store::hold(std::shared_ptr<const packed_model> model, pb::Replica::Weights source) const {
  held_weights held{std::move(model), source};
  held.key.set_standing(pb::WeightsKey::CHECKED);
  held.key.set_layout(packed_layout(*where_.packer));
  *held.key.mutable_origin() = origin_;
  held.key.set_fingerprint(held.model->fingerprint());
  return held;
}

}  // namespace dynamo
