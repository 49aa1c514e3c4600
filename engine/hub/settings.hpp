#pragma once

#include <chrono>
#include <filesystem>
#include <stop_token>
#include <string>

namespace dynamo::hub {

struct settings {
  std::filesystem::path cache;
  /// Without a trailing slash.
  std::string endpoint;
  std::string token;
  bool offline = false;
  /// Empty for libcurl's defaults. libcurl reads the proxy variables by itself, but not these.
  std::string ca_file;
  std::string ca_folder;

  std::chrono::milliseconds describe_timeout = std::chrono::seconds{30};
  /// How long a download may go without a byte.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds{30};
  /// Failures in a row that end a request.
  int attempts = 4;
  /// Doubles with each failure.
  std::chrono::milliseconds retry_pause{500};
  /// Cuts a download short. What has arrived is kept for the next try.
  std::stop_token stop;
};

/// Reads the variables and the token file that huggingface_hub reads.
settings settings_from_environment();

/// Replaces a leading "~/", which no shell has seen if it comes from a file or follows an equals sign.
std::filesystem::path expand_home(const std::string& path);

}  // namespace dynamo::hub
