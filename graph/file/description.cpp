#include "graph/file/description.hpp"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cstdlib>

#include "base/files.hpp"
#include "base/shell.hpp"
#include "base/units.hpp"
#include "graph/file/keys.hpp"
#include "graph/file/timing.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::graph_file {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t max_file_bytes = std::size_t{1} << 20;
constexpr int file_version = 1;

/// Turns one file's YAML into a description.
class file_reader {
public:
  file_reader(std::string_view name, fs::path folder) : name_{name}, folder_{std::move(folder)} {}

  absl::StatusOr<description> read(const yaml_value& root) {
    result_.place = place_of(root);
    if (root.type == yaml_type::null)
      return invalid("{}: the file is empty; a graph needs version, nodes and edges", place_of(root));
    if (root.type != yaml_type::map)
      return invalid("{}: a graph file is a map with the keys version, model, nodes and edges", place_of(root));
    // The version goes first: a newer file's other keys are not mistakes.
    const auto version = std::ranges::find(root.children, "version", &yaml_value::key);
    if (version != root.children.end())
      DYNAMO_RETURN_IF_ERROR(located(place_of(*version), check_version(*version)));
    for (const auto& section : root.children)
      DYNAMO_RETURN_IF_ERROR(read_section(section));
    if (version == root.children.end())
      return invalid("{}: the version is missing; start the file with 'version: {}'", place_of(root), file_version);
    return std::move(result_);
  }

private:
  std::string place_of(const yaml_value& value) const { return fmt::format("{}:{}", name_, value.line); }

  setting setting_of(const yaml_value& value) const {
    if (value.key == "profile" && value.type == yaml_type::map)
      return {value.key, profile_as_json(value), place_of(value), folder_};
    const auto is_scalar = [](const yaml_value& item) { return item.type == yaml_type::scalar; };
    if (value.type == yaml_type::list && std::ranges::all_of(value.children, is_scalar)) {
      const bool is_command = value.key == "command";
      std::vector<std::string> items;
      items.reserve(value.children.size());
      for (const auto& item : value.children)
        items.push_back(is_command ? shell_word(item.text) : item.text);
      if (is_command || is_among(value.key, {"cors_origins", "image_hosts", "urls", "kv_events", "kv_replay"}))
        return {value.key, absl::StrJoin(items, is_command ? " " : ", "), place_of(value), folder_};
    }
    return {value.key, value.text, place_of(value), folder_, value.type};
  }

  static absl::Status check_version(const yaml_value& version) {
    int number = 0;
    if (!absl::SimpleAtoi(version.text, &number) || number < file_version)
      return invalid("version must be {}, not {}", file_version, quote(version.text));
    if (number > file_version)
      return invalid("version {} is newer than this program, which reads version {}", number, file_version);
    return absl::OkStatus();
  }

  absl::Status read_section(const yaml_value& section) {
    if (section.key == "nodes")
      return read_nodes(section);
    if (section.key == "edges")
      return read_edges(section);
    if (section.key == "model")
      result_.model = setting_of(section);
    else if (section.key == "topology")
      result_.topology = setting_of(section);
    else if (section.key != "version")
      return located(place_of(section), unknown_section(section.key));
    return absl::OkStatus();
  }

  static absl::Status unknown_section(const std::string& key) {
    DYNAMO_RETURN_IF_ERROR(refuse_reserved_key(key));
    if (is_node_key(key))
      return invalid("{} is a key of a node, so it belongs under one in 'nodes'", quote(key));
    if (role_of_kind(key).ok())
      return invalid("unknown key {}; if it is a node, indent it under 'nodes'", quote(key));
    return invalid("unknown key {}{}", quote(key), suggest(key, {"version", "model", "topology", "nodes", "edges"}));
  }

  absl::Status read_nodes(const yaml_value& nodes) {
    result_.place = place_of(nodes);
    if (nodes.type == yaml_type::scalar || nodes.type == yaml_type::list)
      return invalid("{}: nodes must be a map from names to nodes, such as 'router: {{ kind: router }}'",
                     result_.place);
    for (const auto& node : nodes.children) {
      if (node.type == yaml_type::scalar || node.type == yaml_type::list)
        return invalid("{}: the node {} must be a map of keys, such as {{ kind: decode }}", place_of(node),
                       quote(node.key));
      result_.nodes.push_back({node.key, place_of(node), {}});
      for (const auto& key : node.children)
        result_.nodes.back().settings.push_back(setting_of(key));
    }
    return absl::OkStatus();
  }

  absl::Status read_edges(const yaml_value& edges) {
    if (edges.type == yaml_type::scalar || edges.type == yaml_type::map)
      return invalid("{}: edges must be a list, with lines such as '- gateway -> router'", place_of(edges));
    for (const auto& chain : edges.children) {
      if (chain.type != yaml_type::scalar)
        return invalid("{}: an edge must be text, such as 'gateway -> router'", place_of(chain));
      result_.chains.push_back({chain.text, place_of(chain)});
    }
    return absl::OkStatus();
  }

  std::string_view name_;
  fs::path folder_;
  description result_;
};

}  // namespace

const setting* node_description::find(std::string_view key) const {
  const auto found = std::ranges::find(settings, key, &setting::key);
  return found == settings.end() ? nullptr : &*found;
}

void node_description::set(setting value) {
  std::erase_if(settings, [&](const setting& old) { return old.key == value.key; });
  settings.push_back(std::move(value));
}

void description::set_model(std::string name, std::string named_at) {
  model = {.key = "model", .text = std::move(name), .place = std::move(named_at)};
  const auto has_kind = [](const node_description& node, std::string_view kind) {
    return node.find("kind") != nullptr && node.find("kind")->text == kind;
  };
  const bool has_text = std::ranges::any_of(nodes, [&](const auto& node) { return has_kind(node, "decode"); });
  const auto leads_on = [this](const node_description& node) {
    return std::ranges::any_of(chains, [&](const chain_description& chain) {
      return absl::StrContains(absl::StrReplaceAll("->" + chain.text, {{" ", ""}}), "->" + node.name + "->");
    });
  };
  const auto serves_no_text = [&](const node_description& node) {
    return has_kind(node, "diffusion") || (has_kind(node, "encode") && !chains.empty() && !leads_on(node));
  };
  for (auto& node : nodes)
    if (!has_text || !serves_no_text(node))
      std::erase_if(node.settings, [](const setting& old) { return old.key == "model"; });
}

absl::Status description::set(std::string_view node, setting value) {
  const auto index = index_of(node);
  DYNAMO_RETURN_IF_ERROR(located(value.place, index.status()));
  nodes[*index].set(std::move(value));
  return absl::OkStatus();
}

absl::StatusOr<std::size_t> description::index_of(std::string_view node) const {
  if (const auto found = std::ranges::find(nodes, node, &node_description::name); found != nodes.end())
    return static_cast<std::size_t>(found - nodes.begin());
  names known;
  for (const auto& other : nodes) {
    if (check_name(other.name).ok())
      known.emplace_back(other.name);
  }
  return invalid("unknown node {}{}", quote(node), suggest(node, known));
}

absl::StatusOr<description> parse_description(std::string_view yaml, std::string_view name, const fs::path& folder) {
  if (yaml.size() > max_file_bytes)
    return invalid("{} is larger than the limit of {}", name, format_bytes(max_file_bytes));
  DYNAMO_ASSIGN_OR_RETURN(const auto root, parse_yaml(yaml, name));
  return file_reader{name, folder}.read(root);
}

absl::StatusOr<description> load_description(const fs::path& file) {
  const auto text = read_text_file(expand_home(file), max_file_bytes);
  if (!text.ok())
    return absl::Status{text.status().code(), printable(message_of(text.status()))};
  std::error_code ignored;
  return parse_description(*text, printable(file.string()), fs::absolute(expand_home(file), ignored).parent_path());
}

fs::path expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

std::optional<fs::path> find_path(const setting& path) {
  const auto written = expand_home(path.text);
  for (const auto& candidate : {path.folder / written, written}) {
    std::error_code missing;
    // A file keeps the name that the user knows it by, which in a hub cache is a link's.
    if (auto found = fs::canonical(candidate, missing); !missing)
      return fs::is_directory(found, missing) ? found : fs::absolute(candidate, missing).lexically_normal();
  }
  return std::nullopt;
}

}  // namespace dynamo::graph_file
