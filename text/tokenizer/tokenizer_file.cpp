#include "text/tokenizer/tokenizer_file.hpp"

#include <nlohmann/json.hpp>

#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

/// Each step of a pre-tokenizer takes a few stack frames.
constexpr std::size_t max_steps = 64;

/// Sends model.vocab and model.merges to flat tables, and builds a tree of the rest.
class file_reader final : public json::json_sax_t {
public:
  file_reader(json& root, tokenizer_file& file) : root_{root}, file_{file} {}

  const absl::Status& status() const { return status_; }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool number_unsigned(number_unsigned_t value) override {
    if (place_ != place::vocab || value >= max_vocab_size)
      return add(value);
    file_.spellings.push_back(key_);
    file_.ids.push_back(static_cast<token_id>(value));
    return true;
  }

  bool string(string_t& value) override {
    if (place_ == place::merges)
      return add_merge(value);
    if (place_ != place::merge_pair)
      return add(value);
    file_.merge_halves.push_back(value);
    ++halves_in_pair_;
    return true;
  }

  bool key(string_t& name) override {
    key_ = name;
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    return at_model_key("vocab") ? enter(place::vocab, json::object()) : open(json::object());
  }

  bool start_array(std::size_t /*size*/) override {
    if (place_ != place::merges)
      return at_model_key("merges") ? enter(place::merges, json::array()) : open(json::array());
    place_ = place::merge_pair;
    halves_in_pair_ = 0;
    return true;
  }

  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool parse_error(std::size_t position, const std::string& /*token*/, const json::exception& /*error*/) override {
    return fail(invalid("not valid JSON (at byte {})", position));
  }

private:
  enum class place : std::uint8_t { tree, vocab, merges, merge_pair };

  bool at_model_key(std::string_view name) const {
    return place_ == place::tree && open_.size() == 2 && in_model_ && key_ == name;
  }

  /// The tree gets an empty table, to show that there was one.
  bool enter(place table, json placeholder) {
    insert(std::move(placeholder));
    place_ = table;
    return true;
  }

  bool open(json container) {
    if (place_ != place::tree)
      return bad_table();
    if (open_.size() == default_json_depth)
      return fail(invalid("JSON nested deeper than the limit of {} levels", default_json_depth));
    if (open_.size() == 1)
      in_model_ = key_ == "model" && container.is_object();
    open_.push_back(&insert(std::move(container)));
    return true;
  }

  bool close() {
    if (place_ == place::merge_pair && halves_in_pair_ != 2)
      return bad_table();
    if (place_ == place::tree)
      open_.pop_back();
    place_ = place_ == place::merge_pair ? place::merges : place::tree;
    return true;
  }

  bool add(json value) {
    if (place_ != place::tree)
      return bad_table();
    insert(std::move(value));
    return true;
  }

  json& insert(json value) {
    if (open_.empty())
      return root_ = std::move(value);
    if (open_.back()->is_array())
      return open_.back()->emplace_back(std::move(value));
    // Appending spares the search for an equal key, which is linear.
    auto& object = open_.back()->get_ref<json::object_t&>();
    return object.emplace_back(key_, std::move(value)).second;
  }

  bool add_merge(std::string_view line) {
    if (line.starts_with("#version"))
      return true;
    const auto space = line.find(' ');
    if (space == std::string_view::npos || space != line.rfind(' '))
      return bad_table();
    file_.merge_halves.push_back(line.substr(0, space));
    file_.merge_halves.push_back(line.substr(space + 1));
    return true;
  }

  bool bad_table() {
    return fail(place_ == place::vocab ? invalid("model.vocab must map each token to an id below {}", max_vocab_size)
                                       : invalid("model.merges must be a list of pairs of tokens"));
  }

  bool fail(absl::Status status) {
    status_ = std::move(status);
    return false;
  }

  json& root_;
  tokenizer_file& file_;
  absl::Status status_;
  std::vector<json*> open_;
  std::string key_;
  place place_ = place::tree;
  bool in_model_ = false;
  std::size_t halves_in_pair_ = 0;
};

}  // namespace

absl::StatusOr<tokenizer_file> tokenizer_file::parse(std::string_view text) {
  tokenizer_file file;
  auto root = std::make_shared<json>();
  file_reader reader{*root, file};
  json::sax_parse(text, &reader);
  DYNAMO_RETURN_IF_ERROR(reader.status());
  file.settings = std::move(root);
  return file;
}

section::section(const json* value, std::string path)
    : value_{value != nullptr && !value->is_null() ? value : nullptr}, path_{std::move(path)} {}

section section::operator[](std::string_view key) const {
  const std::string name{key};
  const json* child = present() && value_->contains(name) ? &value_->at(name) : nullptr;
  return {child, path_.empty() ? name : path_ + '.' + name};
}

absl::StatusOr<bool> section::flag(bool fallback) const {
  if (!present())
    return fallback;
  if (!value_->is_boolean())
    return expected("true or false");
  return value_->get<bool>();
}

absl::StatusOr<std::string> section::text(std::optional<std::string_view> fallback) const {
  if (!present() && fallback)
    return std::string{*fallback};
  if (!present() || !value_->is_string())
    return expected("a string");
  return value_->get<std::string>();
}

absl::StatusOr<std::string> section::character() const {
  auto value = text();
  if (!value.ok() || value->empty() || first_character(*value) != *value)
    return expected("one character");
  return value;
}

absl::StatusOr<std::size_t> section::count() const {
  if (!present() || !value_->is_number_unsigned())
    return expected("a whole number");
  return value_->get<std::size_t>();
}

absl::StatusOr<std::vector<section>> section::items() const {
  if (!present() || !value_->is_array())
    return expected("a list");
  std::vector<section> list;
  for (const auto& item : *value_)
    list.emplace_back(&item, fmt::format("{}[{}]", path_, list.size()));
  return list;
}

bool section::is_zero() const {
  return present() && value_->is_number() && value_->get<double>() == 0;
}

std::string section::type() const {
  return (*this)["type"].text().value_or("");
}

absl::StatusOr<std::vector<section>> section::steps(std::string_view list_key) const {
  std::vector<section> list;
  if (type() != "Sequence") {
    if (present())
      list.push_back(*this);
    return list;
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto members, (*this)[list_key].items());
  for (const auto& member : members) {
    DYNAMO_ASSIGN_OR_RETURN(const auto nested, member.steps(list_key));
    list.insert(list.end(), nested.begin(), nested.end());
    if (list.size() > max_steps)
      return invalid("{} has more steps than the limit of {}", path_, max_steps);
  }
  return list;
}

absl::Status section::unsupported() const {
  if (type().empty())
    return (*this)["type"].expected("the name of a component");
  return invalid("{} is of type {}, which is not supported", path_, type());
}

absl::Status section::expected(std::string_view what) const {
  return present() ? invalid("{} must be {}", path_, what) : invalid("{} is missing", path_);
}

}  // namespace dynamo::tokenizing
