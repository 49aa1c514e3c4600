#include "actors/gateway/access/api_keys.hpp"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <set>

#include "text/utf8.hpp"

namespace dynamo {
namespace {

constexpr std::string_view digest_prefix = "sha256:";
constexpr std::size_t max_tenant_name_bytes = 128;

absl::Status read_amount(const std::string& term, const std::string& text, double& amount) {
  if (absl::SimpleAtod(text, &amount) && amount >= 1e-3 && amount <= 1e15)
    return absl::OkStatus();
  return invalid("{} must be a number from 0.001 to 1e15", term);
}

/// kNotFound if `word` is no term.
absl::Status read_term(const std::string& word, tenant_terms& terms) {
  const auto [term, text] = std::pair<std::string, std::string>{absl::StrSplit(word, absl::MaxSplits('=', 1))};
  const auto expect = [name = term](bool is_good, std::string_view what) {
    return is_good ? absl::OkStatus() : invalid("{} must be {}", name, what);
  };
  if (term == "name") {
    terms.name = text;
    return expect(!text.empty() && text.size() <= max_tenant_name_bytes && is_utf8(text), "1 to 128 bytes of UTF-8");
  }
  if (term == "requests_per_minute")
    return read_amount(term, text, terms.requests_per_minute);
  if (term == "tokens_per_minute")
    return read_amount(term, text, terms.tokens_per_minute);
  if (term == "share")
    return read_amount(term, text, terms.share);
  if (term == "max_priority")
    return expect(absl::SimpleAtoi(text, &terms.max_priority), "an integer of 32 bits");
  if (term == "max_strict_priority")
    return expect(absl::SimpleAtoi(text, &terms.max_strict_priority), "an integer of 32 bits, 0 or more");
  if (term != "cache")
    return absl::NotFoundError("");
  terms.shares_cache = text == "shared";
  return expect(terms.shares_cache || text == "own", "own or shared");
}

absl::StatusOr<std::string> digest_in(const std::string& word) {
  if (tenant_terms unused; word.find('=') != std::string::npos && !absl::IsNotFound(read_term(word, unused)))
    return invalid("the key must come first");
  if (!std::ranges::all_of(word, absl::ascii_isgraph))
    return invalid("a key must be printable ASCII");
  if (!word.starts_with(digest_prefix))
    return digest_of_key(word);
  auto digest = absl::AsciiStrToLower(word.substr(digest_prefix.size()));
  if (digest.size() != std::size_t{2} * SHA256_DIGEST_LENGTH || !std::ranges::all_of(digest, absl::ascii_isxdigit))
    return invalid("sha256: must be followed by 64 hex digits");
  return digest;
}

absl::StatusOr<api_key> read_key_entry(const std::vector<std::string>& words) {
  api_key key;
  DYNAMO_ASSIGN_OR_RETURN(key.digest, digest_in(words[0]));
  key.terms.name = "key-" + key.digest.substr(0, 12);
  std::set<std::string> seen;
  for (std::size_t i = 1; i < words.size() && !words[i].starts_with('#'); ++i) {
    const auto status = read_term(words[i], key.terms);
    if (absl::IsNotFound(status))
      return invalid(
          "word {} is none of name=, requests_per_minute=, tokens_per_minute=, share=, max_priority=, "
          "max_strict_priority= and cache=",
          i + 1);
    DYNAMO_RETURN_IF_ERROR(status);
    if (const auto term = words[i].substr(0, words[i].find('=')); !seen.insert(term).second)
      return invalid("{} is given twice", term);
  }
  return key;
}

}  // namespace

std::string digest_of_key(std::string_view key) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

absl::Status parse_api_keys(std::string_view text, const char* separators, std::string_view source,
                            std::vector<api_key>& keys) {
  absl::flat_hash_set<std::string> digests;
  absl::flat_hash_map<std::string, tenant_terms> tenants;
  const auto note = [&](const api_key& key) {
    if (!digests.insert(key.digest).second)
      return invalid("this key is listed twice");
    if (tenants.try_emplace(key.terms.name, key.terms).first->second != key.terms)
      return invalid("an earlier key of {} has other terms; the keys of one name must agree", excerpt(key.terms.name));
    return absl::OkStatus();
  };
  for (const auto& key : keys)
    DYNAMO_RETURN_IF_ERROR(note(key));
  const auto add = [&](const std::vector<std::string>& words) {
    if (words[0] == "version")
      return words.size() == 2 && words[1] == "1" ? absl::OkStatus() : invalid("this program reads only version 1");
    DYNAMO_ASSIGN_OR_RETURN(auto key, read_key_entry(words));
    return note(keys.emplace_back(std::move(key)));
  };
  const std::vector<std::string> entries = absl::StrSplit(std::string{text}, absl::ByAnyChar(separators));
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const std::vector<std::string> words = absl::StrSplit(entries[i], absl::ByAnyChar(" \t\r"), absl::SkipEmpty{});
    if (words.empty() || words[0].starts_with('#'))
      continue;
    if (const auto status = add(words); !status.ok())
      return invalid("{}:{}: {}", source, i + 1, message_of(status));
  }
  return absl::OkStatus();
}

}  // namespace dynamo
