#pragma once

namespace dynamo {

/// The whole life of a child process: runs the replica that its supervisor names until that closes the channel.
[[noreturn]] void run_child();

}  // namespace dynamo
