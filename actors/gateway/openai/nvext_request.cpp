#include "actors/gateway/openai/nvext_request.hpp"

#include <algorithm>
#include <charconv>
#include <limits>

namespace dynamo::openai {
namespace {

/// A number, and the header or field that gave it.
struct named_number {
  std::string name;
  std::int64_t value = 0;
};

using maybe_number = std::optional<named_number>;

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
    for (const auto* name : spellings) {
      const auto text = message_.header(name);
      if (text.empty())
        continue;
      named_number found{name};
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), found.value);
      if (error != std::errc{} || end != text.data() + text.size())
        outcome_.Update(bad_field(name, "must be an integer of at most 64 bits, but is " + excerpt(text)));
      return found;
    }
    return std::nullopt;
  }

  maybe_number first_of(const maybe_number& from_header, const char* key) const {
    if (from_header)
      return from_header;
    named_number found{fmt::format("nvext.{}", key)};
    return nvext_.read(key, found.value) ? maybe_number{found} : std::nullopt;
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

void read_nvext(const field_reader& nvext, const http::request& message, call& parsed) {
  nvext.read("cache_salt", parsed.request.cache_salt);
  nvext.read("ignore_eos", parsed.request.ignore_eos);
  if (nvext.get<bool>("greed_sampling"))
    parsed.request.temperature = 0;
  pin_reader{nvext, message, parsed.complaint}.read(parsed.request);

  const auto extras = nvext.get<std::vector<std::string>>("extra_fields");
  parsed.reply.extras = {.worker_id = std::ranges::count(extras, "worker_id") > 0,
                         .timing = std::ranges::count(extras, "timing") > 0,
                         .routing = std::ranges::count(extras, "routing") > 0};
  parsed.request.explain_routing = parsed.reply.extras.routing;

  // It asks for a routing decision instead of a reply, so generating would be the wrong answer.
  for (const auto& annotation : nvext.get<std::vector<std::string>>("annotations"))
    if (annotation.starts_with("query_instance_id"))
      nvext.fail("annotations", "with query_instance_id is not supported; `extra_fields` can show the routing");
  nvext.refuse_if_used({"token_data"});
  if (parsed.reply.route == endpoint::chat)
    nvext.refuse_if_used({"use_raw_prompt"});
}

}  // namespace dynamo::openai
