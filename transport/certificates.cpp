#include "transport/certificates.hpp"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <memory>
#include <span>

#include "base/types.hpp"
#include "base/unique_fd.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;

template <class T, auto release>
using owned = std::unique_ptr<T, decltype([](T* object) { release(object); })>;
using key = owned<EVP_PKEY, EVP_PKEY_free>;
using certificate = owned<X509, X509_free>;

constexpr int valid_days = 3650;

struct extension {
  int id;
  const char* value;
};

constexpr std::array authority_extensions{
    extension{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
    extension{NID_key_usage, "critical,keyCertSign"},
    extension{NID_subject_key_identifier, "hash"},
};

constexpr std::array node_extensions{
    extension{NID_basic_constraints, "critical,CA:FALSE"},
    extension{NID_key_usage, "critical,digitalSignature"},
    extension{NID_ext_key_usage, "serverAuth,clientAuth"},
    extension{NID_authority_key_identifier, "keyid"},
    // Nodes check no names. These let etcdctl reach an etcd that uses this certificate, from etcd's own host.
    extension{NID_subject_alt_name, "DNS:localhost,IP:127.0.0.1,IP:::1"},
};

/// Takes the cause from this thread's queue of OpenSSL errors, and empties it.
absl::Status openssl_error(std::string_view what) {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return make_error(absl::StatusCode::kFailedPrecondition, "{}: {}", what,
                    reason != nullptr ? reason : "unknown cause");
}

/// With no `issuer`, the certificate is its own. Null on failure.
certificate issue(const std::string& name, EVP_PKEY* subject_key, std::span<const extension> extensions, X509* issuer,
                  EVP_PKEY* issuer_key) {
  certificate result{X509_new()};
  auto* made = result.get();
  if (made == nullptr)
    return nullptr;
  issuer = issuer != nullptr ? issuer : made;
  // It is valid from yesterday, for hosts whose clocks are behind.
  bool ok = X509_set_version(made, X509_VERSION_3) == 1 &&
            ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), random_id()) == 1 &&
            X509_time_adj_ex(X509_getm_notBefore(made), -1, 0, nullptr) != nullptr &&
            X509_time_adj_ex(X509_getm_notAfter(made), valid_days, 0, nullptr) != nullptr &&
            X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                                       reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) == 1 &&
            X509_set_issuer_name(made, X509_get_subject_name(issuer)) == 1 && X509_set_pubkey(made, subject_key) == 1;
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer, made, nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions) {
    const owned<X509_EXTENSION, X509_EXTENSION_free> encoded{X509V3_EXT_conf_nid(nullptr, &context, id, value)};
    ok = ok && encoded && X509_add_ext(made, encoded.get(), -1) == 1;
  }
  if (!ok || X509_sign(made, issuer_key, EVP_sha256()) == 0)
    return nullptr;
  return result;
}

/// Removes the files that it made unless told to keep them.
class new_files {
public:
  new_files() = default;
  new_files(const new_files&) = delete;
  new_files& operator=(const new_files&) = delete;
  ~new_files() {
    for (const auto& path : made_)
      ::unlink(path.c_str());
  }

  absl::Status add(const fs::path& path, mode_t mode, const auto& write) {
    const auto what = "cannot write " + path.string();
    const unique_fd file{::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)};
    if (!file && errno == EEXIST)
      return invalid("{} exists, and certificates are never overwritten; name a new folder", path.string());
    if (!file)
      return system_error(what, errno);
    made_.push_back(path);
    const owned<BIO, BIO_free> output{BIO_new_fd(file.get(), BIO_NOCLOSE)};
    if (!output || write(output.get()) != 1 || ::fsync(file.get()) != 0) {
      const int error = errno;
      ERR_clear_error();
      return system_error(what, error);
    }
    return absl::OkStatus();
  }

  void keep() { made_.clear(); }

private:
  std::vector<fs::path> made_;
};

absl::Status check_chain(SSL_CTX* tls, const fs::path& folder) {
  STACK_OF(X509)* intermediates = nullptr;
  SSL_CTX_get0_chain_certs(tls, &intermediates);
  for (const int purpose : {X509_PURPOSE_SSL_SERVER, X509_PURPOSE_SSL_CLIENT}) {
    const owned<X509_STORE_CTX, X509_STORE_CTX_free> check{X509_STORE_CTX_new()};
    if (!check || X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(tls), SSL_CTX_get0_certificate(tls),
                                      intermediates) != 1)
      return openssl_error("cannot check certificates");
    X509_STORE_CTX_set_purpose(check.get(), purpose);
    if (X509_verify_cert(check.get()) != 1) {
      ERR_clear_error();
      return invalid("{} is not valid for a {} under {}: {}", (folder / certificate_file).string(),
                     purpose == X509_PURPOSE_SSL_SERVER ? "server" : "client", authority_file,
                     X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status make_certificates(const fs::path& folder) {
  const key authority_key{EVP_EC_gen("P-256")};
  const key node_key{EVP_EC_gen("P-256")};
  if (!authority_key || !node_key)
    return openssl_error("cannot make a key");
  // With a name of its own, another graph's certificate fails as being of an unknown authority.
  const auto authority = issue(fmt::format("dynamo authority {:x}", random_id()), authority_key.get(),
                               authority_extensions, nullptr, authority_key.get());
  const auto node =
      authority ? issue("dynamo node", node_key.get(), node_extensions, authority.get(), authority_key.get()) : nullptr;
  if (!node)
    return openssl_error("cannot make a certificate");

  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    return system_error("cannot make the folder " + folder.string(), error.value());
  new_files files;
  DYNAMO_RETURN_IF_ERROR(
      files.add(folder / authority_file, 0644, [&](BIO* to) { return PEM_write_bio_X509(to, authority.get()); }));
  DYNAMO_RETURN_IF_ERROR(
      files.add(folder / certificate_file, 0644, [&](BIO* to) { return PEM_write_bio_X509(to, node.get()); }));
  DYNAMO_RETURN_IF_ERROR(files.add(folder / key_file, 0600, [&](BIO* to) {
    return PEM_write_bio_PrivateKey(to, node_key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  }));
  files.keep();
  return absl::OkStatus();
}

absl::Status check_certificates(const fs::path& folder) {
  for (const auto* name : {authority_file, certificate_file, key_file}) {
    if (const auto path = folder / name; ::faccessat(AT_FDCWD, path.c_str(), R_OK, AT_EACCESS) != 0) {
      const int error = errno;
      return system_error("cannot read " + path.string(), error);
    }
  }
  const owned<SSL_CTX, SSL_CTX_free> tls{SSL_CTX_new(TLS_method())};
  if (!tls)
    return openssl_error("cannot check certificates");
  // OpenSSL would ask for the password at the terminal.
  SSL_CTX_set_default_passwd_cb(tls.get(), [](char*, int, int, void*) { return -1; });
  if (const auto path = folder / authority_file; SSL_CTX_load_verify_file(tls.get(), path.c_str()) != 1)
    return openssl_error(path.string() + " is not a PEM certificate");
  if (const auto path = folder / certificate_file; SSL_CTX_use_certificate_chain_file(tls.get(), path.c_str()) != 1)
    return openssl_error(path.string() + " is not a usable PEM certificate");
  if (const auto path = folder / key_file;
      SSL_CTX_use_PrivateKey_file(tls.get(), path.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(tls.get()) != 1)
    return openssl_error(
        fmt::format("{} is not the key of {}, in PEM and without a password", path.string(), certificate_file));
  return check_chain(tls.get(), folder);
}

}  // namespace dynamo
