# `cpack` makes the packages dynamo, dynamo-dev and, if the module was built, dynamo-cuda. It needs dpkg-dev and file.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The dynamo project" CACHE STRING "The Maintainer field of the Debian packages")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM serving runtime")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)

set(CPACK_DEBIAN_RUNTIME_PACKAGE_NAME dynamo)
set(CPACK_DEBIAN_RUNTIME_DESCRIPTION "The program dynamo-run, its graphs, their schema and shell completion.")
set(CPACK_DEBIAN_RUNTIME_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_RUNTIME_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_RUNTIME_PACKAGE_SUGGESTS dynamo-cuda)

# A program that links the static libraries needs the same -dev packages as this build.
file(READ scripts/common.sh script)
string(REGEX MATCH "\\[build\\]=\"[^\"]*" build_packages "${script}")
string(REGEX MATCHALL "[^ \n\"]+-dev" build_packages "${build_packages}")
list(JOIN build_packages ", " build_packages)
set(CPACK_DEBIAN_DEV_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_DEV_DESCRIPTION "The header, static libraries and CMake package for embedding it.")
set(CPACK_DEBIAN_DEV_PACKAGE_DEPENDS "dynamo (= ${PROJECT_VERSION}), pkgconf, ${build_packages}")

# CUDA is installed in many ways that dpkg does not see, so the module depends on none of it. Its other libraries are
# the program's too.
set(CPACK_DEBIAN_CUDA_DESCRIPTION "The module for NVIDIA GPUs, which needs the driver and cuBLAS, and NCCL for several.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "dynamo (= ${PROJECT_VERSION})")

include(CPack)
