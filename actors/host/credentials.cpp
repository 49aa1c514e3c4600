#include "actors/host/credentials.hpp"

#include <sys/mman.h>

#include <cerrno>

#include "base/files.hpp"
#include "transport/certificates.hpp"

namespace dynamo::host {
namespace {

constexpr std::size_t max_file_bytes = 1 << 20;

absl::StatusOr<unique_fd> copy_to_memory(const std::filesystem::path& file) {
  DYNAMO_ASSIGN_OR_RETURN(const auto text, read_text_file(file, max_file_bytes));
  unique_fd copy{::memfd_create("dynamo-tls", MFD_CLOEXEC)};
  if (!copy || ::write(copy.get(), text.data(), text.size()) != std::ssize(text))
    return system_error(fmt::format("cannot copy {}", file.string()), errno);
  return copy;
}

std::string path_of(const unique_fd& file) {
  return fmt::format("/proc/self/fd/{}", file.get());
}

}  // namespace

absl::StatusOr<credentials> credentials::load(const std::filesystem::path& folder) {
  DYNAMO_RETURN_IF_ERROR(check_certificates(folder));
  credentials loaded;
  DYNAMO_ASSIGN_OR_RETURN(loaded.authority_, copy_to_memory(folder / authority_file));
  DYNAMO_ASSIGN_OR_RETURN(loaded.certificate_, copy_to_memory(folder / certificate_file));
  DYNAMO_ASSIGN_OR_RETURN(loaded.key_, copy_to_memory(folder / key_file));
  return loaded;
}

std::string credentials::authority_path() const {
  return path_of(authority_);
}

std::string credentials::certificate_path() const {
  return path_of(certificate_);
}

std::string credentials::key_path() const {
  return path_of(key_);
}

}  // namespace dynamo::host
