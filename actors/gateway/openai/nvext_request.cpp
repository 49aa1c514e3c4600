#include "actors/gateway/openai/nvext_request.hpp"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <limits>

namespace dynamo::openai {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::milliseconds default_pin_ttl = 5min;

/// A number, and the header or field that gave it.
struct named_number {
  std::string name;
  std::int64_t value = 0;
};

using maybe_number = std::optional<named_number>;

maybe_number header_number(const http::request& message, std::initializer_list<const char*> spellings,
                           absl::Status& outcome) {
  for (const auto* name : spellings) {
    const auto text = message.header(name);
    if (text.empty())
      continue;
    named_number found{name};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), found.value);
    if (error != std::errc{} || end != text.data() + text.size())
      outcome.Update(bad_field(name, "must be an integer of at most 64 bits, but is " + excerpt(text)));
    return found;
  }
  return std::nullopt;
}

maybe_number field_number(const field_reader& fields, const char* key) {
  named_number found{fields.name_of(key)};
  return fields.read(key, found.value) ? maybe_number{found} : std::nullopt;
}

/// The first of `sources` that is there. All of them must fit.
template <class Integer>
std::optional<Integer> first_as(std::initializer_list<maybe_number> sources, absl::Status& outcome) {
  using limits = std::numeric_limits<Integer>;
  std::optional<Integer> first;
  for (const auto& source : sources) {
    if (source && !std::in_range<Integer>(source->value))
      outcome.Update(bad_field(source->name, fmt::format("must be between {} and {}, but is {}", limits::min(),
                                                         limits::max(), source->value)));
    else if (source && !first)
      first = static_cast<Integer>(source->value);
  }
  return first;
}

void read_agent_hints(const field_reader& fields, const http::request& message, call& parsed) {
  auto& outcome = parsed.complaint;
  const auto priority = first_as<std::int32_t>(
      {header_number(message, {"x-dynamo-request-priority"}, outcome), field_number(fields, "priority")}, outcome);
  const auto strict_priority = first_as<std::uint32_t>(
      {header_number(message, {"x-dynamo-request-strict-priority"}, outcome), field_number(fields, "strict_priority")},
      outcome);
  const auto sensitivity = fields.get<double>("latency_sensitivity");  // The parser admits only finite numbers.

  auto& hints = parsed.request.hints;
  hints.set_priority(priority ? *priority : sensitivity);
  hints.set_strict_priority(strict_priority.value_or(0));
  hints.set_expected_output(first_as<std::uint32_t>({field_number(fields, "osl")}, outcome).value_or(0));
  fields.read("speculative_prefill", parsed.request.speculative_prefill);
}

/// Empty unless `ttl` is a positive whole number of seconds, minutes or hours whose milliseconds fit in 63 bits.
std::optional<std::chrono::milliseconds> parse_ttl(const json& ttl) {
  auto count = field_type<std::int64_t>::from(ttl);
  std::chrono::milliseconds unit = 1s;
  if (const auto* text = ttl.get_ptr<const std::string*>()) {
    const auto* last = text->data() + text->size();
    const auto [end, error] = std::from_chars(text->data(), last, count.emplace());
    const std::string_view suffix{end, last};
    if (suffix == "m")
      unit = 1min;
    else if (suffix == "h")
      unit = 1h;
    else if (!suffix.empty() && suffix != "s")
      return std::nullopt;
    if (error != std::errc{})
      return std::nullopt;
  }
  if (!count || *count <= 0 || *count > std::chrono::milliseconds::max() / unit)
    return std::nullopt;
  return *count * unit;
}

/// Finds the workers that a request insists on. Errors go to `outcome`.
class pin_reader {
public:
  pin_reader(const field_reader& nvext, const http::request& message, absl::Status& outcome)
      : nvext_{nvext}, message_{message}, outcome_{outcome} {}

  void read(text_request& request) const {
    check_rank(first_of(header({"x-dynamo-dp-rank", "x-dp-rank", "x-data-parallel-rank"}), "dp_rank"));
    // Dynamo's own proxies send all ones for "any".
    const auto prefill_rank = first_of(header({"x-dynamo-prefill-dp-rank", "x-prefill-dp-rank"}), "prefill_dp_rank");
    if (prefill_rank && prefill_rank->value != std::numeric_limits<std::uint32_t>::max())
      check_rank(prefill_rank);

    const auto instance = header({"x-dynamo-worker-instance-id", "x-worker-instance-id"});
    const auto whole = id_in(first_of(instance, "backend_instance_id"));
    const auto decode = id_in(first_of(instance, "decode_worker_id"));
    const auto prefill =
        id_in(first_of(header({"x-dynamo-prefill-instance-id", "x-prefill-instance-id"}), "prefill_worker_id"));
    if (whole != 0 && decode != 0 && whole != decode)
      nvext_.fail("backend_instance_id", "and `nvext.decode_worker_id` name different workers");
    request.decode_worker = decode != 0 ? decode : whole;
    request.prefill_worker = prefill != 0 ? prefill : whole;
  }

private:
  maybe_number header(std::initializer_list<const char*> spellings) const {
    return header_number(message_, spellings, outcome_);
  }

  maybe_number first_of(const maybe_number& from_header, const char* key) const {
    return from_header ? from_header : field_number(nvext_, key);
  }

  void check_rank(const maybe_number& rank) const {
    if (rank && rank->value != 0)
      outcome_.Update(bad_field(rank->name, "must be 0, since a worker has one data-parallel rank"));
  }

  replica_id id_in(const maybe_number& id) const {
    if (id && id->value <= 0)
      outcome_.Update(bad_field(id->name, fmt::format("must be the id of a worker, but is {}", id->value)));
    return id ? static_cast<replica_id>(id->value) : 0;
  }

  const field_reader& nvext_;
  const http::request& message_;
  absl::Status& outcome_;
};

}  // namespace

void read_cache_control(const field_reader& fields, pb::Hints& hints) {
  const auto* written = fields.find("ttl");
  if (const auto ttl = written == nullptr ? default_pin_ttl : parse_ttl(*written))
    hints.set_pin_ms(std::max(hints.pin_ms(), static_cast<std::uint64_t>(ttl->count())));
  else
    fields.fail("ttl", R"(must be a time such as "30s", "5m" or "1h", or whole seconds: above 0 and below 2^63 ms)");
  if (fields.get<std::string>("type") != "ephemeral")
    fields.fail("type", R"(must be "ephemeral")");
}

void read_nvext(const field_reader& nvext, const http::request& message, call& parsed) {
  nvext.read("cache_salt", parsed.request.cache_salt);
  parsed.request.tenant = message.header("x-tenant-id");
  nvext.read("ignore_eos", parsed.request.ignore_eos);
  if (nvext.get<bool>("greed_sampling"))
    parsed.request.temperature = 0;
  pin_reader{nvext, message, parsed.complaint}.read(parsed.request);

  const auto extras = nvext.get<std::vector<std::string>>("extra_fields");
  parsed.reply.extras = {.worker_id = std::ranges::count(extras, "worker_id") > 0,
                         .timing = std::ranges::count(extras, "timing") > 0,
                         .routing = std::ranges::count(extras, "routing") > 0,
                         .cache = std::ranges::count(extras, "cache") > 0};
  parsed.request.explain_routing = parsed.reply.extras.routing;

  read_agent_hints(nvext.nested("agent_hints"), message, parsed);
  if (nvext.find_object("cache_control") != nullptr) {
    read_cache_control(nvext.nested("cache_control"), parsed.request.hints);
    parsed.request.pin_is_optional = false;
    parsed.reply.extras.cache_control = true;
  }

  // It asks for a routing decision instead of a reply, so generating would be the wrong answer.
  for (const auto& annotation : nvext.get<std::vector<std::string>>("annotations"))
    if (annotation.starts_with("query_instance_id"))
      nvext.fail("annotations", "with query_instance_id is not supported; `extra_fields` can show the routing");
  nvext.refuse_if_used({"token_data"});
  if (parsed.reply.route != endpoint::completions)
    nvext.refuse_if_used({"use_raw_prompt"});
}

}  // namespace dynamo::openai
