# libdynamo_cuda.so: all that needs CUDA or NCCL. It is left out where the toolkit is missing, unless DYNAMO_CUDA is ON.
# It needs the targets absl::statusor and fmt::fmt, and nothing else of the project, so scripts/gpu-check.sh builds it
# alone.
set(DYNAMO_CUDA AUTO CACHE STRING "Build the CUDA module: AUTO, ON or OFF")
set(DYNAMO_CUDA_ARCHITECTURES "80;90;100;120" CACHE STRING "Compute capabilities to compile for; newer GPUs compile the PTX")

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH source_root)
if(NOT DYNAMO_CUDA STREQUAL "OFF")
  find_package(CUDAToolkit 12.9 QUIET)
  if(CUDAToolkit_FOUND)
    find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_ROOT}/include)
  endif()
endif()
if(DYNAMO_CUDA STREQUAL "OFF" OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT NCCL_INCLUDE_DIR)
  if(DYNAMO_CUDA STREQUAL "ON")
    message(FATAL_ERROR "The CUDA module needs the CUDA Toolkit 12.9 or later (CUDAToolkit_ROOT) and nccl.h (NCCL_ROOT)")
  endif()
  return()
endif()

file(GLOB cuda_kernel_sources CONFIGURE_DEPENDS ${source_root}/kernels/cuda/device/*.cu)
file(GLOB cuda_host_sources CONFIGURE_DEPENDS
  ${source_root}/kernels/cuda/*.cpp ${source_root}/transport/cuda/*.cpp ${source_root}/engine/cuda/*.cpp)
list(APPEND cuda_host_sources ${source_root}/base/status.cpp ${source_root}/base/units.cpp)

# What the module has in common with the tests' copy of it, which runs on a stand-in for a GPU.
function(dynamo_cuda_target name)
  target_include_directories(${name} PRIVATE ${source_root})
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE absl::statusor fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

add_library(dynamo_cuda MODULE ${cuda_host_sources})
dynamo_cuda_target(dynamo_cuda)
target_link_libraries(dynamo_cuda PRIVATE CUDA::cudart_static CUDA::cublasLt)
target_compile_definitions(dynamo_cuda PRIVATE DYNAMO_NCCL_LIBRARY="libnccl.so.2")
set_target_properties(dynamo_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)

# The kernels use nothing newer than 8.0, so one pass of the front end serves every GPU. A spilled register or a local
# array fails the build. nvcc is run by hand, since CMake would give it the C++ compiler's flags, and the linters this
# command.
list(TRANSFORM DYNAMO_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE machines)
list(JOIN machines , machines)
set(nvcc_flags -std=c++20 -O3 --expt-relaxed-constexpr -lineinfo -ccbin ${CMAKE_CXX_COMPILER} -I${source_root}
  -Xcompiler=-fPIC,-fvisibility=hidden -arch=compute_80 -code=${machines},compute_80
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage $<$<BOOL:${DYNAMO_WERROR}>:-Werror=all-warnings>)
foreach(source ${cuda_kernel_sources})
  cmake_path(GET source STEM stem)
  add_custom_command(OUTPUT ${stem}.cu.o
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_flags} -MD -MF ${stem}.cu.d -c ${source} -o ${stem}.cu.o
    DEPENDS ${source} DEPFILE ${stem}.cu.d COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(dynamo_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${stem}.cu.o)
endforeach()
