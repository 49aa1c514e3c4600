#include "graph/file/values.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>

#include "base/files.hpp"
#include "engine/kv/stores/bucket_url.hpp"
#include "media/fetcher.hpp"
#include "text/chat_template.hpp"
#include "text/utf8.hpp"

namespace dynamo::graph_file {
namespace {

constexpr std::size_t max_template_bytes = std::size_t{1} << 20;
constexpr std::size_t max_region_bytes = 63;

struct unit {
  std::string_view name;
  double scale;
};

constexpr auto size_units = std::to_array<unit>({{"B", 1},
                                                 {"KiB", 0x1p10},
                                                 {"MiB", 0x1p20},
                                                 {"GiB", 0x1p30},
                                                 {"TiB", 0x1p40},
                                                 {"KB", 1e3},
                                                 {"MB", 1e6},
                                                 {"GB", 1e9},
                                                 {"TB", 1e12}});
constexpr auto duration_units = std::to_array<unit>({{"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"h", 3600e3}});

absl::Status must_be(const setting& written, std::string_view expected) {
  return invalid("{} must be {}, not {}", written.key, expected, quote(written.text));
}

template <class Number, class... Format>
std::optional<Number> parse_number(std::string_view text, Format... format) {
  Number number{};
  const auto [end, failure] = std::from_chars(text.begin(), text.end(), number, format...);
  return failure == std::errc{} && end == text.end() ? std::optional{number} : std::nullopt;
}

std::optional<value> parse_count(std::string_view text, std::uint32_t least, std::uint32_t most) {
  const auto number = parse_number<std::uint32_t>(text);
  if (!number || *number < least || *number > most)
    return std::nullopt;
  return value{std::to_string(*number), *number, value_type::number};
}

/// Reads "1.5GiB" or "10 s". Errors continue a sentence that starts with the key.
absl::StatusOr<double> parse_quantity(std::string_view text, std::span<const unit> units, std::string_view example) {
  const auto digits = text.substr(0, text.find_first_not_of("0123456789."));
  const auto suffix = text.substr(std::min(text.size(), text.find_first_not_of(' ', digits.size())));
  const auto number = parse_number<double>(digits, std::chars_format::fixed);
  if (!number || (!suffix.empty() && !absl::ascii_isalpha(static_cast<unsigned char>(suffix.front()))))
    return invalid("must be a number and a unit, such as {}, not {}", example, quote(text));
  names known;
  for (const auto& [name, scale] : units) {
    if (name == suffix)
      return std::round(*number * scale);
    known.push_back(name);
  }
  if (suffix.empty())
    return invalid("needs a unit after {}: {}", quote(text), one_of(known));
  return invalid("has the unknown unit {}{}", quote(suffix), suggest(suffix, known));
}

value_reader quantity(std::span<const unit> units, std::string_view example, std::string_view least,
                      std::string_view most) {
  value_form form;
  for (const auto& each : units)
    form.units.push_back(each.name);
  const auto read = [=](const setting& written) -> absl::StatusOr<value> {
    const auto amount = parse_quantity(written.text, units, example);
    if (!amount.ok())
      return invalid("{} {}", written.key, message_of(amount.status()));
    if (*amount < parse_quantity(least, units, example).value() ||
        *amount > parse_quantity(most, units, example).value())
      return must_be(written, fmt::format("from {} to {}", least, most));
    return value{written.text, static_cast<std::uint64_t>(*amount)};
  };
  return {read, std::move(form)};
}

value_form whole_numbers(std::uint32_t least, std::uint32_t most) {
  return {.numbers = value_form::range{static_cast<double>(least), static_cast<double>(most)}};
}

/// The word gives 0.
value_reader word_or(std::string_view word, const value_reader& other) {
  auto form = other.form();
  form.words.push_back(word);
  const auto read = [word, other](const setting& written) -> absl::StatusOr<value> {
    return written.text == word ? value{written.text} : other(written);
  };
  return {read, std::move(form)};
}

bool is_made_of(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) || punctuation.find(c) != std::string_view::npos;
  });
}

absl::StatusOr<std::string> template_text(const setting& written) {
  const auto& text = written.text;
  if (text.find("{{") != std::string::npos || text.find("{%") != std::string::npos)
    return text;
  if (!text.ends_with(".jinja"))
    return must_be(written, "a Jinja template or the path of a .jinja file");
  const auto file = find_path(written);
  if (!file)
    return invalid("the template file {} does not exist", quote(text));
  auto source = read_text_file(*file, max_template_bytes);
  if (!source.ok())
    return invalid("{}", printable(message_of(source.status())));
  if (source->empty() || !is_utf8(*source))
    return invalid("the template file {} is {}", quote(text), source->empty() ? "empty" : "not UTF-8");
  return source;
}

absl::StatusOr<value> read_scalar(const setting& written, const value_reader& reader) {
  if (written.type == yaml_type::null)
    return invalid("{} has no value", written.key);
  if (written.key == "command" && written.type != yaml_type::scalar)
    return invalid("command must be a line or a list of words; YAML needs quotes around one such as '{{port}}'");
  if (written.type != yaml_type::scalar)
    return invalid("{} takes a single value, not a {}", written.key, written.type == yaml_type::list ? "list" : "map");
  if (!is_utf8(written.text))
    return invalid("the value of {} is not UTF-8", written.key);
  return reader(written);
}

}  // namespace

absl::StatusOr<value> read_value(const setting& written, const value_reader& reader) {
  auto result = read_scalar(written, reader);
  DYNAMO_RETURN_IF_ERROR(located(written.place, result.status()));
  return result;
}

value_reader count(std::uint32_t least, std::uint32_t most) {
  const auto read = [=](const setting& written) -> absl::StatusOr<value> {
    if (const auto number = parse_count(written.text, least, most))
      return *number;
    return must_be(written, fmt::format("a whole number from {} to {}", least, most));
  };
  return {read, whole_numbers(least, most)};
}

value_reader count_or_auto(std::uint32_t least, std::uint32_t most) {
  const auto read = [=](const setting& written) -> absl::StatusOr<value> {
    if (written.text == "auto")
      return value{written.text};
    if (const auto number = parse_count(written.text, least, most))
      return *number;
    return must_be(written, fmt::format("auto or a whole number from {} to {}", least, most));
  };
  return {read, {.words = {"auto"}, .numbers = whole_numbers(least, most).numbers}};
}

value_reader power_of_two(std::uint32_t least, std::uint32_t most) {
  const auto read = [=](const setting& written) -> absl::StatusOr<value> {
    if (const auto number = parse_count(written.text, least, most); number && std::has_single_bit(number->number))
      return *number;
    return must_be(written, fmt::format("a power of two from {} to {}", least, most));
  };
  return {read, whole_numbers(least, most)};
}

value_reader real(double most) {
  const auto read = [=](const setting& written) -> absl::StatusOr<value> {
    const auto number = parse_number<double>(written.text);
    if (number && !std::signbit(*number) && *number <= most)
      return value{.text = written.text, .type = value_type::real, .real = *number};
    return must_be(written, fmt::format("a number from 0 to {}", most));
  };
  return {read, {.numbers = value_form::range{.most = most, .is_whole = false}}};
}

value_reader count_among(names choices) {
  const auto read = [choices](const setting& written) -> absl::StatusOr<value> {
    if (const auto number = parse_count(written.text, 0, UINT32_MAX); number && is_among(number->text, choices))
      return *number;
    return must_be(written, one_of(choices));
  };
  return {read, {.words = std::move(choices)}};
}

value_reader size(std::string_view least, std::string_view most) {
  return quantity(size_units, "512MiB", least, most);
}

value_reader size_or_zero(std::string_view most) {
  return word_or("0", size("0B", most));
}

value_reader size_or_auto(std::string_view most) {
  return word_or("auto", size_or_zero(most));
}

value_reader size_or_auto(std::string_view least, std::string_view most) {
  return word_or("auto", size(least, most));
}

value_reader duration(std::string_view least, std::string_view most) {
  return quantity(duration_units, "10s", least, most);
}

value_reader duration_or_auto(std::string_view most) {
  return word_or("auto", duration("0s", most));
}

value_reader choice(names choices) {
  const auto read = [choices](const setting& written) -> absl::StatusOr<value> {
    if (const auto found = std::ranges::find(choices, written.text); found != choices.end())
      return value{written.text, static_cast<std::uint64_t>(found - choices.begin())};
    return invalid("unknown {} {}{}", written.key, quote(written.text), suggest(written.text, choices));
  };
  return {read, {.words = std::move(choices)}};
}

absl::StatusOr<value> device_name(const setting& written) {
  constexpr std::string_view prefix = "cuda:";
  if (is_among(written.text, {"auto", "cpu", "cuda"}))
    return value{written.text};
  if (written.text.starts_with(prefix))
    if (const auto index = parse_count(written.text.substr(prefix.size()), 0, 1023))
      return value{written.text, index->number};
  return must_be(written, "auto, cpu, cuda, or one GPU such as cuda:0");
}

absl::StatusOr<value> boolean(const setting& written) {
  const auto word = absl::AsciiStrToLower(written.text);
  if (word != "true" && word != "false")
    return must_be(written, "true or false");
  return value{word, word == "true" ? 1U : 0U, value_type::boolean};
}

absl::StatusOr<value> any_text(const setting& written) {
  return value{written.text};
}

absl::StatusOr<value> one_line(const setting& written) {
  if (std::ranges::any_of(written.text, absl::ascii_iscntrl))
    return must_be(written, "one line of text with no control characters");
  return value{written.text};
}

absl::StatusOr<value> host_list(const setting& written) {
  for (const auto& entry : items_of(written.text))
    if (const auto status = media::check_allowed_host(entry); !status.ok())
      return invalid("{}: {}", written.key, printable(message_of(status)));
  return value{written.text};
}

std::vector<std::string> items_of(const std::string& list) {
  return absl::StrSplit(list, absl::ByAnyChar{", \n"}, absl::SkipEmpty{});
}

absl::StatusOr<value> colour(const setting& written) {
  if (written.text == "white" || written.text == "black")
    return value{written.text, written.text == "white" ? 0xFFFFFFU : 0U};
  const auto digits = std::string_view{written.text}.substr(written.text.starts_with('#') ? 1 : 0);
  if (const auto number = parse_number<std::uint32_t>(digits, 16); number && digits.size() == 6)
    return value{written.text, *number};
  return must_be(written, "white, black or six hex digits, such as 808080");
}

absl::StatusOr<value> host_name(const setting& written) {
  std::string_view host = written.text;
  if (host.starts_with('[') && host.ends_with(']'))
    host = host.substr(1, host.size() - 2);
  // An IPv6 address has two colons or more; a single one sets off a port.
  if (!is_made_of(host, ".-_:%") || std::ranges::count(host, ':') == 1)
    return must_be(written, "a host name or an IP address, with no scheme or port");
  return value{std::string{host}};
}

absl::StatusOr<value> variable_name(const setting& written) {
  // The text is not quoted, since the likely mistake is to write the secret itself.
  if (!is_made_of(written.text, "_") || absl::ascii_isdigit(static_cast<unsigned char>(written.text.front())))
    return invalid("{} must be the name of an environment variable, not its value", written.key);
  return value{written.text};
}

absl::StatusOr<value> variable_name_or_none(const setting& written) {
  return written.text.empty() ? value{} : variable_name(written);
}

absl::StatusOr<value> folder_path(const setting& written) {
  if (written.text.empty())
    return value{};
  DYNAMO_RETURN_IF_ERROR(one_line(written).status());
  std::error_code failure;
  auto folder = std::filesystem::absolute(written.folder / expand_home(written.text), failure).lexically_normal();
  if (failure)
    return invalid("{} is relative, and the working directory is unknown: {}", written.key, failure.message());
  return value{(folder.has_filename() ? folder : folder.parent_path()).string()};
}

absl::StatusOr<value> bucket_address(const setting& written) {
  if (!written.text.empty())
    DYNAMO_RETURN_IF_ERROR(parse_bucket_url(written.text).status());
  return value{written.text};
}

absl::StatusOr<value> region_name(const setting& written) {
  if (!is_made_of(written.text, "-_") || written.text.size() > max_region_bytes)
    return must_be(written, "the name of a region, such as us-east-1");
  return value{written.text};
}

absl::StatusOr<value> jinja_source(const setting& written) {
  if (written.text.empty())
    return value{};
  DYNAMO_ASSIGN_OR_RETURN(auto source, template_text(written));
  if (const auto parsed = chat_template::parse(source); !parsed.ok())
    return invalid("{}", printable(message_of(parsed.status())));
  return value{std::move(source)};
}

}  // namespace dynamo::graph_file
