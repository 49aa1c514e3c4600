#include "support/process.hpp"

#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "base/unique_fd.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

namespace fs = std::filesystem;

fs::path find_program(const std::string& name) {
  const char* path = std::getenv("PATH");
  std::vector<std::string> folders = absl::StrSplit(path != nullptr ? path : "", ':');
  folders.insert(folders.begin(), source_path(".cache/bin"));
  for (const fs::path folder : folders) {
    if (::access((folder / name).c_str(), X_OK) == 0)
      return fs::absolute(folder / name);
  }
  return {};
}

pid_t spawn(std::vector<std::string> words, const fs::path& log) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](auto& word) { return word.data(); });
  const unique_fd output{::open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600)};
  const auto folder = log.parent_path();
  const pid_t pid = ::fork();
  if (pid == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(output.get(), STDOUT_FILENO);
    ::dup2(output.get(), STDERR_FILENO);
    ::close_range(STDERR_FILENO + 1, ~0U, 0);
    if (::chdir(folder.c_str()) == 0)
      ::execv(arguments.front(), arguments.data());
    ::_exit(EXIT_FAILURE);
  }
  REQUIRE(pid > 0);
  return pid;
}

void kill_child(pid_t& pid) {
  if (pid == 0)
    return;
  ::kill(pid, SIGKILL);
  ::waitpid(std::exchange(pid, 0), nullptr, 0);
}

}  // namespace dynamo::test
