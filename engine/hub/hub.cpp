#include "engine/hub/hub.hpp"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/files.hpp"
#include "base/json.hpp"
#include "engine/hub/cache.hpp"
#include "engine/hub/client.hpp"
#include "engine/hub/download.hpp"
#include "engine/hub/settings.hpp"

namespace dynamo {
namespace hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

constexpr auto config_file = "config.json";
constexpr auto tokenizer_file = "tokenizer.json";
constexpr auto weights_file = "model.safetensors";
constexpr auto index_file = "model.safetensors.index.json";
constexpr std::array optional_files{"generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
                                    "chat_template.jinja", "chat_template.json"};
constexpr std::array image_files{"preprocessor_config.json", "processor_config.json"};
constexpr auto modules_file = "modules.json";
constexpr std::array text_encoder_files{modules_file, "sentence_bert_config.json"};
constexpr std::size_t max_modules_file_bytes = std::size_t{1} << 20;

struct model_name {
  std::string repository;
  std::string revision;
};

bool is_plain_path(const std::string& text) {
  const std::vector<std::string> parts = absl::StrSplit(text, '/');
  return std::ranges::all_of(parts, is_plain_name);
}

bool looks_like_path(const std::string& text) {
  if (absl::StrContains(text, "://"))
    return false;
  return text.find_first_of("/.~") == 0 || text.ends_with('/') || std::ranges::count(text, '/') > 1 ||
         text.ends_with(".gguf") || text.ends_with(".safetensors");
}

absl::StatusOr<model_name> parse_name(const std::string& text) {
  const auto at = text.find('@');
  model_name name{text.substr(0, at), at == std::string::npos ? "main" : text.substr(at + 1)};
  if (looks_like_path(name.repository))
    return make_error(StatusCode::kNotFound, "the model folder {} does not exist", text);
  // "--" stands for the slash in the cache, so a name that held it could pass for another.
  if (!is_plain_path(name.repository) || absl::StrContains(name.repository, "--") || !is_plain_path(name.revision))
    return invalid("the model '{}' is neither a folder nor a hub name such as owner/model or owner/model@revision",
                   text);
  return name;
}

/// The first file that the cache lacks and the model cannot do without.
std::optional<std::string> first_missing(const model_cache& cache, const std::string& commit, model_parts parts) {
  std::vector<std::string> files{config_file};
  if (parts != model_parts::config_only)
    files.emplace_back(tokenizer_file);
  if (parts == model_parts::everything && !cache.has(commit, weights_file)) {
    const auto shards = cache.shards(commit, index_file).value_or(std::vector<std::string>{weights_file});
    files.insert(files.end(), shards.begin(), shards.end());
  }
  for (const auto& file : files)
    if (!cache.has(commit, file))
      return file;
  return std::nullopt;
}

bool takes_images(const model_cache& cache, const std::string& commit) {
  const auto config = read_json_object(cache.snapshot(commit) / config_file);
  return config.ok() && config->contains("vision_config");
}

bool encodes_text(const model_cache& cache, const std::string& commit) {
  const auto config = read_json_object(cache.snapshot(commit) / config_file);
  const auto type = config.ok() ? text_or_empty(member_of(*config, "model_type")) : "";
  return type == "bert" || type == "distilbert" || type == "roberta";
}

/// The settings of the Pooling module that the cached modules.json lists.
std::optional<std::string> pooling_file(const model_cache& cache, const std::string& commit) {
  const auto modules =
      parse_json(read_text_file(cache.snapshot(commit) / modules_file, max_modules_file_bytes).value_or(""));
  if (!modules.ok())
    return std::nullopt;
  for (const auto& entry : *modules) {
    const auto folder = text_or_empty(member_of(entry, "path"));
    if (text_or_empty(member_of(entry, "type")).ends_with(".Pooling") && is_plain_name(folder))
      return folder + '/' + config_file;
  }
  return std::nullopt;
}

bool optional_files_settled(const model_cache& cache, const std::string& commit) {
  const auto is_settled = [&](const std::string& file) {
    return cache.has(commit, file) || cache.known_absent(commit, file);
  };
  const auto pooling = pooling_file(cache, commit);
  const bool has_encoder_files =
      std::ranges::all_of(text_encoder_files, is_settled) && (!pooling || is_settled(*pooling));
  return std::ranges::all_of(optional_files, is_settled) && (has_encoder_files || !encodes_text(cache, commit)) &&
         (std::ranges::all_of(image_files, is_settled) || !takes_images(cache, commit));
}

/// Completes one snapshot from the hub.
class snapshot_fetcher {
public:
  snapshot_fetcher(const settings& options, const model_name& name, const model_cache& cache)
      : hub_{options, name.repository}, name_{name}, cache_{cache} {}

  /// Returns the commit. The required files come after the optional ones, so that an interrupted snapshot never
  /// looks usable.
  absl::StatusOr<std::string> run(model_parts parts) {
    DYNAMO_RETURN_IF_ERROR(choose_commit());
    if (parts == model_parts::config_only) {
      DYNAMO_RETURN_IF_ERROR(fetch(config_file));
      return commit_;
    }
    for (const auto* file : optional_files)
      DYNAMO_RETURN_IF_ERROR(fetch_if_present(file).status());
    DYNAMO_RETURN_IF_ERROR(fetch(config_file));
    if (takes_images(cache_, commit_))
      for (const auto* file : image_files)
        DYNAMO_RETURN_IF_ERROR(fetch_if_present(file).status());
    if (encodes_text(cache_, commit_))
      DYNAMO_RETURN_IF_ERROR(fetch_text_encoder_files());
    DYNAMO_RETURN_IF_ERROR(fetch(tokenizer_file));
    if (parts == model_parts::everything)
      DYNAMO_RETURN_IF_ERROR(fetch_weights());
    return commit_;
  }

private:
  /// Stays with the commit that the cache has begun while the hub still has it, so that a tokenizer taken earlier and
  /// weights taken now belong together.
  absl::Status choose_commit() {
    const auto begun = cache_.commit_of(name_.revision);
    auto config = hub_.describe(begun.value_or(name_.revision), config_file);
    const bool gone = config.ok() ? !config->has_value() : absl::IsNotFound(config.status());
    if (gone && begun && *begun != name_.revision)
      config = hub_.describe(name_.revision, config_file);
    DYNAMO_RETURN_IF_ERROR(config.status());
    if (!config->has_value())
      return make_error(StatusCode::kNotFound,
                        "{} has no config.json for {}@{}; check the name, and that the model is in the "
                        "transformers format",
                        hub_.host(), name_.repository, name_.revision);
    commit_ = is_commit(name_.revision) ? name_.revision : (*config)->commit;
    return commit_ == begun ? absl::OkStatus() : cache_.set_commit(name_.revision, commit_);
  }

  absl::StatusOr<bool> fetch_if_present(const std::string& name) {
    if (cache_.has(commit_, name))
      return true;
    DYNAMO_ASSIGN_OR_RETURN(auto file, hub_.describe(commit_, name));
    if (!file) {
      DYNAMO_RETURN_IF_ERROR(cache_.mark_absent(commit_, name));
      return false;
    }
    file->commit = commit_;
    DYNAMO_RETURN_IF_ERROR(download(hub_, cache_, *file));
    return true;
  }

  absl::Status fetch(const std::string& name) {
    DYNAMO_ASSIGN_OR_RETURN(const bool present, fetch_if_present(name));
    if (!present)
      return make_error(StatusCode::kNotFound, "the model {} has no {}, which is needed", name_.repository, name);
    return absl::OkStatus();
  }

  absl::Status fetch_text_encoder_files() {
    for (const auto* file : text_encoder_files)
      DYNAMO_RETURN_IF_ERROR(fetch_if_present(file).status());
    const auto pooling = pooling_file(cache_, commit_);
    return pooling ? fetch_if_present(*pooling).status() : absl::OkStatus();
  }

  absl::Status fetch_weights() {
    if (!first_missing(cache_, commit_, model_parts::everything))
      return absl::OkStatus();
    DYNAMO_ASSIGN_OR_RETURN(const bool single, fetch_if_present(weights_file));
    if (single)
      return absl::OkStatus();
    DYNAMO_ASSIGN_OR_RETURN(const bool sharded, fetch_if_present(index_file));
    if (!sharded)
      return make_error(StatusCode::kNotFound, "the model {} has no safetensors weights, and no other format is read",
                        name_.repository);
    DYNAMO_ASSIGN_OR_RETURN(const auto shards, cache_.shards(commit_, index_file));
    for (const auto& shard : shards)
      DYNAMO_RETURN_IF_ERROR(fetch(shard));
    return absl::OkStatus();
  }

  client hub_;
  const model_name& name_;
  const model_cache& cache_;
  std::string commit_;
};

/// Returns the commit of a snapshot that holds `parts`.
absl::StatusOr<std::string> find_or_fetch(const model_name& name, model_parts parts, const model_cache& cache,
                                          settings options) {
  const auto cached = cache.commit_of(name.revision);
  const auto missing = cached ? first_missing(cache, *cached, parts) : config_file;
  if (missing && options.offline)
    return make_error(StatusCode::kNotFound, "HF_HUB_OFFLINE is set, and the cache in {} has no {} for {}@{}",
                      options.cache.string(), *missing, name.repository, name.revision);
  if (missing)
    return snapshot_fetcher{options, name, cache}.run(parts);
  if (options.offline || parts == model_parts::config_only || optional_files_settled(cache, *cached))
    return *cached;

  // Another tool left a snapshot that can run but may lack, say, its chat template. That is worth one brief try.
  options.attempts = 1;
  options.describe_timeout = std::min<std::chrono::milliseconds>(options.describe_timeout, std::chrono::seconds{5});
  auto completed = snapshot_fetcher{options, name, cache}.run(parts);
  if (completed.ok())
    return completed;
  spdlog::warn("using the cached files of {} as they are: {}", name.repository, message_of(completed.status()));
  return *cached;
}

fs::path absolute_path(const fs::path& path) {
  std::error_code error;
  auto result = fs::absolute(path, error);
  return error ? path : result;
}

}  // namespace
}  // namespace hub

absl::StatusOr<model_source> resolve_model(const std::string& name, model_parts parts) {
  return resolve_model(name, parts, hub::settings_from_environment());
}

absl::StatusOr<model_source> resolve_model(const std::string& name, model_parts parts, const hub::settings& options) {
  const auto path = hub::expand_home(name);
  std::error_code error;
  const auto found = std::filesystem::status(path, error);
  if (std::filesystem::is_directory(found))
    return model_source{hub::absolute_path(path), ""};
  if (std::filesystem::exists(found))
    return invalid("the model {} is a file; name a folder that holds config.json and safetensors weights{}", name,
                   name.ends_with(".gguf") ? " (GGUF is not supported)" : "");
  if (error == std::errc::permission_denied && hub::looks_like_path(name))
    return system_error("cannot open the model folder " + name, error.value());

  DYNAMO_ASSIGN_OR_RETURN(const auto parsed, hub::parse_name(name));
  const hub::model_cache cache{hub::absolute_path(options.cache), parsed.repository};
  DYNAMO_ASSIGN_OR_RETURN(const auto commit, hub::find_or_fetch(parsed, parts, cache, options));
  return model_source{cache.snapshot(commit), commit};
}

bool can_download(const std::string& name, const hub::settings& options) {
  std::error_code ignored;
  return !options.offline && !std::filesystem::exists(hub::expand_home(name), ignored) && hub::parse_name(name).ok();
}

}  // namespace dynamo
