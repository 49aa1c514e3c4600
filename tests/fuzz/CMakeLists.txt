# A project of its own, which scripts/fuzz.sh configures with clang. Each target takes only the sources that it needs.
cmake_minimum_required(VERSION 3.25)
project(dynamo_fuzz LANGUAGES C CXX)

cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
include(${root}/cmake/dependencies.cmake)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

set(CMAKE_CXX_STANDARD 20)
set(checks -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(${checks} -fsanitize=fuzzer-no-link -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -w
  -ffunction-sections -fdata-sections)
# A function that no target reaches is dropped, and with it the need for the sources that it calls.
add_link_options(${checks} -fsanitize=fuzzer LINKER:--gc-sections)
include_directories(${root} ${root}/graph/include ${PROJECT_BINARY_DIR})
link_libraries(absl::statusor absl::strings absl::flat_hash_map fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json)

# fuzzed_part(NAME GLOB...): a library whose sources are compiled in groups, as in cmake/cold_build.cmake.
function(fuzzed_part name)
  list(TRANSFORM ARGN PREPEND ${root} OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_library(${name} STATIC ${sources} CMakeLists.txt)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  execute_process(COMMAND ${Python3_EXECUTABLE} -B ${root}/scripts/source_groups.py ${sources}
    OUTPUT_VARIABLE groups OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  foreach(source group IN ZIP_LISTS sources groups)
    if(group AND NOT group STREQUAL "alone")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

# fuzz_target(NAME LIBRARY...): the program NAME, from NAME_fuzzer.cpp.
function(fuzz_target name)
  add_executable(${name} ${name}_fuzzer.cpp)
  target_link_libraries(${name} PRIVATE ${ARGN} common)
endfunction()

fuzzed_part(common base/files.cpp base/json.cpp base/shell.cpp base/status.cpp base/units.cpp text/utf8.cpp)

fuzzed_part(templates text/chat_template.cpp text/jinja/*.cpp)
fuzz_target(template templates PkgConfig::utf8proc)

fuzzed_part(replies text/reply/call_reader.cpp text/reply/reply_parser.cpp)
fuzz_target(reply replies)

fuzzed_part(checkpoints engine/model/safetensors.cpp)
fuzz_target(safetensors checkpoints)

fuzzed_part(tokenizers text/tokenizer/*.cpp text/detokenizer.cpp base/checksum.cpp base/log.cpp base/pages.cpp
  base/snapshot*.cpp)
fuzz_target(tokenizer_file tokenizers PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash)
fuzz_target(tokenizer_text tokenizers PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash)
target_compile_definitions(tokenizer_text PRIVATE DYNAMO_SOURCE_DIR="${root}")

file(GLOB schemas RELATIVE ${root} ${root}/transport/proto/*.proto)
list(TRANSFORM schemas REPLACE "proto$" pb.cc OUTPUT_VARIABLE generated)
list(TRANSFORM schemas PREPEND ${root})
add_custom_command(OUTPUT ${generated} DEPENDS ${schemas}
  COMMAND protobuf::protoc -I${root} --cpp_out=${PROJECT_BINARY_DIR} ${schemas})
add_library(messages STATIC ${generated})
target_compile_options(messages PRIVATE -O0 -fno-sanitize=all)
target_link_libraries(messages PUBLIC protobuf::libprotobuf-lite)

fuzzed_part(graphs graph/file/*.cpp graph/api/kinds.cpp)
# What the checks of a graph consult. They parse none of it, so they need not steer the fuzzer.
fuzzed_part(graph_facts actors/external/placeholders.cpp actors/topology.cpp engine/kv/stores/bucket_url.cpp
  engine/model/config.cpp engine/model/rope_config.cpp engine/model/shard.cpp engine/model/vision_config.cpp
  engine/timing/*.cpp graph/supervisor/host_plan.cpp media/fetching/address_rule.cpp)
target_compile_options(graph_facts PRIVATE -O0 -fno-sanitize=fuzzer-no-link)
target_link_libraries(graphs PUBLIC graph_facts messages templates yaml-cpp PkgConfig::utf8proc)
target_link_libraries(graph_facts PUBLIC messages CURL::libcurl)
fuzz_target(graph graphs)
