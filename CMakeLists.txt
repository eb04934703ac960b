cmake_minimum_required(VERSION 3.25)

file(STRINGS include/rlshm.h version_line REGEX "#define RLSHM_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(rlshm VERSION ${version} LANGUAGES C
  DESCRIPTION "Shared-memory data plane for reinforcement learning")

option(RLSHM_PYTHON "Build the Python package" OFF)
option(RLSHM_TESTS "Build the tests and the examples, and treat warnings as errors" OFF)
option(RLSHM_CUDA "Build the GPU plug-ins if the CUDA toolkit is found" ON)
set(RLSHM_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DISK REQUIRED IMPORTED_TARGET liburing libxxhash)
pkg_check_modules(HOST REQUIRED IMPORTED_TARGET hwloc numa jansson)

include_directories(. include)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
if(CMAKE_SYSTEM_PROCESSOR MATCHES x86_64)
  add_compile_options(-mcx16) # a node of the priority tree changes by one CAS
endif()
# Some builds of xxHash choose their vector code at run time.
include(CheckLibraryExists)
check_library_exists(xxhash XXH3_64bits_withSeed_dispatch "${DISK_LIBRARY_DIRS}" xxhash_dispatches)
find_path(xxhash_dispatch_header xxh_x86dispatch.h HINTS ${DISK_INCLUDE_DIRS})
if(xxhash_dispatches AND xxhash_dispatch_header)
  add_compile_definitions(RLSHM_XXHASH_DISPATCH)
endif()
if(RLSHM_TESTS)
  add_compile_options(-g -Werror)
endif()
if(RLSHM_SANITIZE)
  add_compile_options(-fsanitize=${RLSHM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${RLSHM_SANITIZE})
  # Clang's check also objects to NULL + 0, the end of an empty list.
  add_compile_options("$<$<C_COMPILER_ID:Clang>:-fno-sanitize=pointer-overflow;-Wno-pass-failed>")
endif()

# What only the supervisor needs stays out of the library, which is loaded into other people's processes.
file(GLOB client_sources CONFIGURE_DEPENDS shm/*.c disk/*.c gpu/*.c ipc/*.c replay/*.c store/*.c)
file(GLOB host_sources CONFIGURE_DEPENDS
  shm/segment.c shm/placement.c shm/headroom.c */owner*.c supervisor/*.c tools/*.c)
list(REMOVE_ITEM client_sources ${host_sources})

# Defines <prefix>_library and <prefix>_command, built into `directory`. Further arguments are libraries.
function(rlshm_build prefix directory)
  add_library(${prefix}_client OBJECT ${client_sources})
  target_link_libraries(${prefix}_client PUBLIC Threads::Threads PkgConfig::DISK m ${ARGN})

  add_library(${prefix}_library SHARED)
  target_link_libraries(${prefix}_library PRIVATE ${prefix}_client)
  # Its threads and fork handlers outlive any dlclose().
  target_link_options(${prefix}_library PRIVATE
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/include/rlshm.map,-Bsymbolic,-z,nodelete")
  set_target_properties(${prefix}_library PROPERTIES OUTPUT_NAME rlshm LIBRARY_OUTPUT_DIRECTORY ${directory}/lib)
  if(NOT SKBUILD) # public structs may grow with each minor version
    set_target_properties(${prefix}_library PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  endif()

  add_executable(${prefix}_command ${host_sources})
  target_link_libraries(${prefix}_command PRIVATE ${prefix}_client PkgConfig::HOST)
  set_target_properties(${prefix}_command PROPERTIES OUTPUT_NAME rlshm RUNTIME_OUTPUT_DIRECTORY ${directory}/bin)

  # Where dlopen() finds the GPU plug-ins.
  set_target_properties(${prefix}_library PROPERTIES BUILD_RPATH ${PROJECT_BINARY_DIR}/lib INSTALL_RPATH $ORIGIN)
  set_target_properties(${prefix}_command PROPERTIES
    BUILD_RPATH ${PROJECT_BINARY_DIR}/lib INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
endfunction()

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
  set(plugin_directory rlshm/lib)
else()
  set(plugin_directory ${CMAKE_INSTALL_LIBDIR})
endif()
rlshm_build(rlshm ${PROJECT_BINARY_DIR})

if(RLSHM_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(CUDAToolkit_FOUND)
  add_subdirectory(gpu/cuda)
endif()

if(NOT SKBUILD)
  add_subdirectory(systemd)
  include(tools/packaging.cmake)
endif()
if(RLSHM_PYTHON)
  add_subdirectory(python)
endif()
if(RLSHM_TESTS)
  add_executable(client examples/client.c)
  target_link_libraries(client PRIVATE rlshm_library)
  add_subdirectory(tests)
endif()
