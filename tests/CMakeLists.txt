find_package(doctest CONFIG REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(dynamo_test_support STATIC ${support_sources})
target_include_directories(dynamo_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dynamo_test_support PUBLIC dynamo_base doctest::doctest)
target_compile_definitions(dynamo_test_support
  PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
  PRIVATE DYNAMO_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

function(dynamo_test_program name layer)
  add_executable(${name}_tests ${ARGN})
  target_link_libraries(${name}_tests PRIVATE dynamo_${layer} dynamo_test_support)
  # Optimising test bodies costs more time than it saves.
  target_compile_options(${name}_tests PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name}_tests)
endfunction()

# One program for each layer, from the folder of the same name.
foreach(layer base kernels transport text media engine actors graph)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  list(FILTER sources EXCLUDE REGEX /actors/host/running/)
  dynamo_test_program(${layer} ${layer} ${sources})
endforeach()

# ThreadSanitizer cannot run a program that starts CAF. So discovery, which does not, is apart from the rest of its
# layer, and so is the actor host, which does.
file(GLOB sources CONFIGURE_DEPENDS discovery/*.cpp)
dynamo_test_program(discovery graph ${sources})
file(GLOB sources CONFIGURE_DEPENDS actors/host/running/*.cpp)
dynamo_test_program(host actors ${sources})

# The mock of the model hub.
target_link_libraries(engine_tests PRIVATE PkgConfig::httplib OpenSSL::Crypto)

# Choosing an instruction set, digests of pixels, and writing PNG files.
target_link_libraries(media_tests PRIVATE hwy::hwy OpenSSL::Crypto ZLIB::ZLIB)

# The pictures that the vision executor is given.
target_link_libraries(engine_tests PRIVATE PNG::PNG)

# The published GPU timings, which a shipped graph is held against.
target_sources(graph_tests PRIVATE engine/timing/measurements.cpp)

# The CUDA module's own source on a stand-in for a GPU, always under AddressSanitizer, whose library must come first in
# any program that loads it. Without the toolkit's headers these tests are skipped.
file(GLOB sources CONFIGURE_DEPENDS cuda/*.cpp)
dynamo_test_program(cuda engine ${sources} engine/model/served_model.cpp engine/model/tiny_model.cpp)
if(TARGET dynamo_cuda AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND NOT DYNAMO_SANITIZE STREQUAL "thread")
  file(GLOB sources CONFIGURE_DEPENDS cuda/stand_in/*.cpp)
  set_source_files_properties(${cuda_kernel_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O2)
  add_library(dynamo_cuda_stand_in MODULE ${sources} ${cuda_host_sources} ${cuda_kernel_sources})
  target_include_directories(dynamo_cuda_stand_in PRIVATE cuda/stand_in/include)
  dynamo_cuda_target(dynamo_cuda_stand_in)
  target_compile_definitions(dynamo_cuda_stand_in PRIVATE DYNAMO_NCCL_LIBRARY="$<TARGET_FILE:dynamo_cuda_stand_in>")
  set(checks -fsanitize=address,alignment,bounds -fno-sanitize-recover=all)
  # The sanitizer knows nothing of the fibers' stacks.
  target_compile_options(dynamo_cuda_stand_in PRIVATE ${checks} --param=asan-stack=0 -fno-sanitize-address-use-after-scope -O1 -g1
    -fno-strict-aliasing -Wno-unknown-pragmas -Wno-maybe-uninitialized)
  target_link_options(dynamo_cuda_stand_in PRIVATE ${checks})
  target_link_options(cuda_tests PRIVATE -fsanitize=address)
  target_compile_definitions(cuda_tests PRIVATE DYNAMO_STAND_IN_MODULE="$<TARGET_FILE:dynamo_cuda_stand_in>")
  # Preloading the library instead makes a program hang at its exit, in p11-kit.
  foreach(program dynamo-run gpu_bench)
    add_executable(${program}-asan $<TARGET_OBJECTS:${program}>)
    target_link_libraries(${program}-asan PRIVATE dynamo::dynamo)
    target_link_options(${program}-asan PRIVATE -fsanitize=address)
  endforeach()
  add_dependencies(cuda_tests dynamo_cuda_stand_in)
endif()
