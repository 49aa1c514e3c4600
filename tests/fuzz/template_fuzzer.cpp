// The input is a template, and optionally a JSON object whose members are its variables.
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "support.hpp"
#include "text/jinja/evaluator.hpp"
#include "text/jinja/parser.hpp"

namespace dynamo {
namespace {

jinja::value variable_from(const json& given) {
  if (given.is_array()) {
    jinja::list items;
    for (const auto& item : given)
      items.push_back(variable_from(item));
    return items;
  }
  if (given.is_object()) {
    jinja::dict entries;
    for (const auto& [name, item] : given.get_ref<const json::object_t&>())
      entries.set(name, variable_from(item));
    return entries;
  }
  if (given.is_string())
    return given.get<std::string>();
  if (given.is_boolean())
    return given.get<bool>();
  if (given.is_number_float())
    return given.get<double>();
  return given.is_null() ? jinja::value::none() : jinja::value{given.get<std::int64_t>()};
}

/// A server's limits would let each endless loop run for minutes here, so this goes below `chat_template`.
void fuzz_template(std::string_view input) {
  const auto [source, written] = fuzz::parts_of(input);
  const auto given = parse_json(written);
  try {
    const auto program = jinja::parse(source);
    const jinja::budget budget{{.steps = 20'000, .text_bytes = 1U << 16U, .memory_bytes = 1U << 22U, .depth = 200}};
    jinja::dict variables;
    if (given.ok() && given->is_object())
      for (const auto& [name, item] : given->get_ref<const json::object_t&>())
        variables.set(name, variable_from(item));
    jinja::render(program, variables, {});
  } catch (const jinja::error& refusal) {
    DYNAMO_ASSERT(*refusal.what() != '\0' || dynamic_cast<const jinja::raised_error*>(&refusal) != nullptr);
  }
}

}  // namespace
}  // namespace dynamo

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  dynamo::fuzz_template(dynamo::fuzz::text_of(data, size));
  return 0;
}
