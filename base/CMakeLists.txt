dynamo_layer(base
  PUBLIC absl::status absl::statusor absl::strings absl::flat_hash_map absl::flat_hash_set absl::function_ref fmt::fmt spdlog::spdlog
         nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE PkgConfig::xxhash)
