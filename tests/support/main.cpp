#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

/// Snapshots go to a folder that lasts as long as the program, unless the caller shares one between programs.
int main(int argc, char** argv) {
  std::string own_folder;
  if (const char* shared = std::getenv("DYNAMO_SNAPSHOT_DIR"); shared == nullptr || *shared == '\0') {
    own_folder = std::filesystem::temp_directory_path() / "dynamo-snapshots-XXXXXX";
    if (::mkdtemp(own_folder.data()) == nullptr || ::setenv("DYNAMO_SNAPSHOT_DIR", own_folder.c_str(), 1) != 0) {
      std::perror(own_folder.c_str());
      return EXIT_FAILURE;
    }
  }
  const int status = doctest::Context{argc, argv}.run();
  std::error_code ignored;
  std::filesystem::remove_all(own_folder, ignored);
  return status;
}
