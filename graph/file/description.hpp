#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "graph/file/yaml.hpp"

namespace dynamo::graph_file {

/// One key as the user wrote it.
struct setting {
  std::string key;
  std::string text;
  std::string place;             ///< Starts its error messages: "file:line", a flag or a builder call.
  std::filesystem::path folder;  ///< Of the graph file that holds it, if one does.
  yaml_type type = yaml_type::scalar;
};

struct node_description {
  std::string name;
  std::string place;
  std::vector<setting> settings;

  const setting* find(std::string_view key) const;

  /// Adds the key or replaces it.
  void set(setting value);
};

/// "a -> b -> c".
struct chain_description {
  std::string text;
  std::string place;
};

/// A graph before validation. Files, flags and builder calls all edit this, so they share every rule and message.
struct description {
  std::string place = "graph";  ///< For errors that concern no single line.
  std::optional<setting> model;
  std::optional<setting> topology;
  std::vector<node_description> nodes;
  std::vector<chain_description> chains;

  /// Replaces the graph's model and those of its nodes. Beside text workers, one that takes jobs keeps its own.
  void set_model(std::string name, std::string named_at);

  /// Fails if there is no such node.
  absl::Status set(std::string_view node, setting value);

  /// The position in `nodes`, or an error with the nearest name.
  absl::StatusOr<std::size_t> index_of(std::string_view node) const;
};

/// Checks the YAML, the version and the top-level keys. `name` stands for the file in errors.
absl::StatusOr<description> parse_description(std::string_view yaml, std::string_view name,
                                              const std::filesystem::path& folder = {});

absl::StatusOr<description> load_description(const std::filesystem::path& file);

/// Replaces a leading "~/" with the home folder.
std::filesystem::path expand_home(const std::string& path);

/// What a setting names, beside its graph file or else in the working directory. Nothing if it is in neither.
std::optional<std::filesystem::path> find_path(const setting& path);

}  // namespace dynamo::graph_file
