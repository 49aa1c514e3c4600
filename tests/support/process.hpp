/// For tests that run other programs.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

namespace dynamo::test {

/// In .cache/bin or on the PATH. Empty if it is in neither.
std::filesystem::path find_program(const std::string& name);

/// Runs in the folder of `log`, which gets its output. The child dies with this thread, so that a test that crashes
/// leaves nothing running.
pid_t spawn(std::vector<std::string> words, const std::filesystem::path& log);

/// Kills a child and waits for it. Then `pid` is 0, for which this does nothing.
void kill_child(pid_t& pid);

}  // namespace dynamo::test
