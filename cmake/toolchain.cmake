set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

option(DYNAMO_WERROR "Treat compiler warnings as errors" ${PROJECT_IS_TOP_LEVEL})
add_compile_options(-Wall -Wextra -Wpedantic -Wno-missing-field-initializers $<$<BOOL:${DYNAMO_WERROR}>:-Werror>)
# In a cold build, one source's constants are in scope in the next, so only locals count.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wshadow=local>)
# GCC 12 reports overlaps that cannot happen in std::string's operator+.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
# Results are bit-identical across code paths only if the compiler fuses no multiply and add of its own accord.
add_compile_options(-ffp-contract=off)
add_link_options(LINKER:--as-needed)

if(DYNAMO_SANITIZE)
  add_compile_options(-fsanitize=${DYNAMO_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_link_options(-fsanitize=${DYNAMO_SANITIZE})
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
endif()
