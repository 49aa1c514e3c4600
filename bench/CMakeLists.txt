add_library(dynamo_bench_support STATIC measure.cpp trace.cpp)
target_link_libraries(dynamo_bench_support PUBLIC dynamo_graph)

# Each NAME_bench.cpp is a program.
file(GLOB sources CONFIGURE_DEPENDS *_bench.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE dynamo_bench_support)
endforeach()
target_sources(eviction_bench PRIVATE ${PROJECT_SOURCE_DIR}/tests/engine/kv/cache_loads.cpp)
target_sources(timing_bench PRIVATE ${PROJECT_SOURCE_DIR}/tests/engine/timing/measurements.cpp)
target_sources(gpu_bench PRIVATE gpu/random_model.cpp)
