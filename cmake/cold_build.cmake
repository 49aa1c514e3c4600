# For a build from nothing that is not worked in afterwards. The code comes out the same, but ccache can neither supply
# nor keep what uses a precompiled header.
set(common_headers
  <algorithm> <chrono> <deque> <filesystem> <functional> <map> <memory> <mutex> <optional> <random> <set> <span>
  <thread> <variant> <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h> <absl/status/statusor.h>
  <fmt/format.h> <nlohmann/json.hpp> <spdlog/spdlog.h> <transport/proto/control.pb.h> <transport/proto/messages.pb.h>)

# Only these have enough sources to repay a header of their own.
foreach(target dynamo_actors dynamo_graph dynamo_engine actors_tests graph_tests engine_tests)
  if(TARGET ${target})
    target_precompile_headers(${target} PRIVATE ${common_headers})
    # GCC would otherwise sweep all of that header for garbage several times in each source.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=524288>)
  endif()
endforeach()
