#include "actors/gateway/http/tls.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>
#include <cstring>

#include "base/file_watcher.hpp"
#include "base/log.hpp"

namespace dynamo::http {
namespace {

absl::Status unusable_pem(std::string_view key, const std::string& file, std::string_view expected) {
  const auto code = ERR_get_error();
  const char* reason = ERR_SYSTEM_ERROR(code) ? std::strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
  ERR_clear_error();
  return invalid("{}: cannot use {} as {}: {}", key, file, expected,
                 reason == nullptr ? "it is something else" : reason);
}

}  // namespace

tls_session::tls_session(ssl_ctx_st& context) : ssl_{SSL_new(&context), &SSL_free} {
  if (!ssl_)
    return;
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  SSL_set_accept_state(ssl_.get());
}

bool tls_session::open(std::string_view received, std::string& plain, std::string& wire) {
  ERR_clear_error();
  if (!ssl_ || BIO_write(SSL_get_rbio(ssl_.get()), received.data(), static_cast<int>(received.size())) <= 0)
    return false;
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> buffer;
  int count = 0;
  while ((count = SSL_read(ssl_.get(), buffer.data(), buffer.size())) > 0)
    plain.append(buffer.data(), static_cast<std::size_t>(count));
  const bool goes_on = SSL_get_error(ssl_.get(), count) == SSL_ERROR_WANT_READ;
  take_output(wire);
  return goes_on;
}

bool tls_session::seal(std::string_view plain, bool is_last, std::string& wire) {
  ERR_clear_error();
  // A record at a time, since a memory buffer never shrinks.
  for (; !plain.empty(); take_output(wire)) {
    const auto record = plain.substr(0, SSL3_RT_MAX_PLAIN_LENGTH);
    if (SSL_write(ssl_.get(), record.data(), static_cast<int>(record.size())) <= 0)
      return false;
    plain.remove_prefix(record.size());
  }
  if (is_last && (SSL_get_shutdown(ssl_.get()) & SSL_SENT_SHUTDOWN) == 0)
    SSL_shutdown(ssl_.get());
  take_output(wire);
  return true;
}

void tls_session::take_output(std::string& wire) {
  auto* output = SSL_get_wbio(ssl_.get());
  const auto count = BIO_ctrl_pending(output);
  wire.resize(wire.size() + count);
  BIO_read(output, wire.data() + wire.size() - count, static_cast<int>(count));
}

absl::StatusOr<std::shared_ptr<const tls_identity>> tls_identity::load(std::string certificate_file,
                                                                       std::string key_file) {
  auto identity = std::make_shared<tls_identity>();
  identity->certificate_file_ = std::move(certificate_file);
  identity->key_file_ = std::move(key_file);
  identity->watcher_ = watch_files({identity->certificate_file_, identity->key_file_}, [self = identity.get()] {
    if (const auto status = self->read_files(); status.ok())
      log_event(spdlog::level::info, "the certificate has been read again", {{"file", self->certificate_file_}});
    else
      log_event(spdlog::level::err, "the certificate stays as it was", {{"cause", message_of(status)}});
  });
  DYNAMO_RETURN_IF_ERROR(identity->read_files());
  return std::shared_ptr<const tls_identity>{std::move(identity)};
}

absl::Status tls_identity::read_files() {
  ERR_clear_error();
  std::shared_ptr<SSL_CTX> fresh{SSL_CTX_new(TLS_server_method()), &SSL_CTX_free};
  if (!fresh)
    return absl::InternalError("cannot set TLS up");
  SSL_CTX_set_min_proto_version(fresh.get(), TLS1_2_VERSION);
  SSL_CTX_set_options(fresh.get(), SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_mode(fresh.get(), SSL_MODE_RELEASE_BUFFERS);
  // Or it would ask the terminal for the password of an encrypted key.
  SSL_CTX_set_default_passwd_cb(fresh.get(),
                                [](char* /*buffer*/, int /*size*/, int /*writes*/, void* /*data*/) { return -1; });
  if (SSL_CTX_use_certificate_chain_file(fresh.get(), certificate_file_.c_str()) != 1)
    return unusable_pem("tls_certificate", certificate_file_, "a certificate chain in PEM");
  if (SSL_CTX_use_PrivateKey_file(fresh.get(), key_file_.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(fresh.get()) != 1)
    return unusable_pem("tls_key", key_file_, "the certificate's key, in PEM and with no password");
  const std::scoped_lock lock{mutex_};
  context_ = std::move(fresh);
  return absl::OkStatus();
}

std::unique_ptr<tls_session> tls_identity::begin_session() const {
  const std::scoped_lock lock{mutex_};
  return std::make_unique<tls_session>(*context_);
}

}  // namespace dynamo::http
