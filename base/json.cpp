#include "base/json.hpp"

#include <absl/container/flat_hash_map.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "base/files.hpp"

namespace dynamo {
namespace {

/// Builds the document itself, because the library's builder has no depth limit and searches an ordered object for
/// every key that it adds.
class document_builder final : public json::json_sax_t {
public:
  explicit document_builder(int max_depth) : max_depth_{static_cast<std::size_t>(max_depth)} {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& value) override { return add(std::move(value)); }
  bool start_object(std::size_t /*size*/) override { return open(); }
  bool start_array(std::size_t /*size*/) override { return open(); }

  bool key(string_t& name) override {
    auto& top = open_.back();
    // The last of two equal keys wins, in the place of the first, as in Python.
    top.slot = top.slots.try_emplace(std::move(name), top.slots.size()).first->second;
    return true;
  }

  bool end_object() override {
    auto top = close();
    std::vector<const std::string*> names(top.slots.size());
    for (const auto& [name, slot] : top.slots)
      names[slot] = &name;
    json::object_t object;
    object.reserve(names.size());
    for (std::size_t slot = 0; slot < names.size(); ++slot)
      object.emplace_back(*names[slot], std::move(top.values[slot]));
    return add(std::move(object));
  }

  bool end_array() override { return add(close().values); }

  bool parse_error(std::size_t position, const std::string& /*token*/, const json::exception& error) override {
    // The library's message is "<place> - <cause>; <the text itself>".
    const std::string_view message = error.what();
    const auto dash = message.find(" - ");
    const auto cause = dash == std::string_view::npos ? "a number is out of range" : message.substr(dash + 3);
    result_ = invalid("not valid JSON (at byte {}: {})", position, cause.substr(0, cause.find(';')));
    return false;
  }

  absl::StatusOr<json> take() { return std::move(result_); }

private:
  struct container {
    json::array_t values;
    absl::flat_hash_map<std::string, std::size_t> slots;  // Empty in an array.
    std::size_t slot = 0;
  };

  bool open() {
    if (open_.size() == max_depth_) {
      result_ = invalid("JSON nested deeper than the limit of {} levels", max_depth_);
      return false;
    }
    open_.emplace_back();
    return true;
  }

  container close() {
    auto top = std::move(open_.back());
    open_.pop_back();
    return top;
  }

  bool add(json value) {
    if (open_.empty())
      result_.emplace(std::move(value));
    else if (auto& top = open_.back(); !top.slots.empty() && top.slot < top.values.size())
      top.values[top.slot] = std::move(value);
    else
      top.values.push_back(std::move(value));
    return true;
  }

  std::size_t max_depth_;
  std::vector<container> open_;
  absl::StatusOr<json> result_;
};

}  // namespace

absl::StatusOr<json> parse_json(std::string_view text, int max_depth) {
  document_builder builder{max_depth};
  json::sax_parse(text, &builder);
  return builder.take();
}

absl::StatusOr<json> parse_msgpack(std::string_view bytes) {
  document_builder builder{default_json_depth};
  if (!json::sax_parse(bytes, &builder, json::input_format_t::msgpack))
    return invalid("not valid MessagePack");
  return builder.take();
}

const json& member_of(const json& object, const char* name) {
  static const json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

const json& element_of(const json& array, std::size_t index) {
  static const json absent;
  return array.is_array() && index < array.size() ? array[index] : absent;
}

std::string text_or_empty(const json& value) {
  return value.is_string() ? value.get<std::string>() : std::string{};
}

std::optional<std::int64_t> integer_of(const json& value) {
  return value.is_number_integer() ? std::optional{value.get<std::int64_t>()} : std::nullopt;
}

absl::StatusOr<json> read_json_object(const std::filesystem::path& path) {
  DYNAMO_ASSIGN_OR_RETURN(const auto text, read_text_file(path, std::size_t{256} << 20));
  auto document = parse_json(text);
  if (!document.ok())
    return invalid("{} is {}", path.string(), message_of(document.status()));
  if (!document->is_object())
    return invalid("{} does not hold a JSON object", path.string());
  return document;
}

std::string dump_json(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace dynamo
