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
pkg_check_modules(CODEC REQUIRED IMPORTED_TARGET libzstd liblz4)

include_directories(. include)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition -fno-plt)
if(CMAKE_SYSTEM_PROCESSOR MATCHES x86_64)
  add_compile_options(-mcx16) # a node of the priority tree changes by one CAS
  # This needs no newer processor. GCC's default clears small structs by `rep stos`, which is slow to start.
  add_compile_options(-mtune=skylake)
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

# The tests build everything a second time, as "faulty", with a fault_point() that can kill or stop the process.
set(variants rlshm)
if(RLSHM_TESTS)
  list(APPEND variants faulty)
endif()
foreach(variant IN LISTS variants)
  add_library(${variant}_client INTERFACE)
  add_library(${variant}_server INTERFACE)
  add_library(${variant}_tools INTERFACE)
  target_link_libraries(${variant}_client INTERFACE Threads::Threads PkgConfig::DISK PkgConfig::CODEC m)
  target_link_libraries(${variant}_server INTERFACE ${variant}_client PkgConfig::HOST)
  target_link_libraries(${variant}_tools INTERFACE ${variant}_server)
endforeach()

# Compiles sources as the target <variant>_<name>, and adds them to <variant>_<part>.
function(add_code part name)
  foreach(variant IN LISTS variants)
    add_library(${variant}_${name} OBJECT ${ARGN})
    target_link_libraries(${variant}_${name} PRIVATE PkgConfig::DISK PkgConfig::CODEC PkgConfig::HOST)
    target_sources(${variant}_${part} INTERFACE $<TARGET_OBJECTS:${variant}_${name}>)
  endforeach()
  if(RLSHM_TESTS)
    target_compile_definitions(faulty_${name} PRIVATE RLSHM_FAULT_POINTS)
    # clang-tidy would look at each source twice.
    set_target_properties(faulty_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endif()
endfunction()

# Client code is the library, which is loaded into other people's processes. Server code is what only the
# supervisor needs. The command has both, and its own.
function(add_client_code name)
  add_code(client ${name} ${ARGN})
endfunction()
function(add_server_code name)
  add_code(server ${name} ${ARGN})
endfunction()
function(add_command_code name)
  add_code(tools ${name} ${ARGN})
endfunction()

# Adds a file of GPU kernels to those that the CUDA plug-in carries.
function(add_kernels source)
  set_property(GLOBAL APPEND_STRING PROPERTY kernel_includes "#include \"${CMAKE_CURRENT_SOURCE_DIR}/${source}\"\n")
endfunction()

# From the bottom up: a folder calls only those before it. tests/test_layers.py checks that.
foreach(folder base tensor shm disk gpu ipc supervisor config collective weights store replay library tools)
  add_subdirectory(${folder})
endforeach()

# Defines <prefix>_library and <prefix>_command, built into `directory`. Further arguments are libraries.
function(rlshm_build prefix directory)
  target_link_libraries(${prefix}_client INTERFACE ${ARGN})

  add_library(${prefix}_library SHARED)
  target_link_libraries(${prefix}_library PRIVATE ${prefix}_client)
  if(NOT RLSHM_SANITIZE) # a call from client code to server code must not link
    target_link_options(${prefix}_library PRIVATE LINKER:--no-undefined)
  endif()
  # Its threads and fork handlers outlive any dlclose().
  target_link_options(${prefix}_library PRIVATE
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/include/rlshm.map,-Bsymbolic,-z,nodelete")
  set_target_properties(${prefix}_library PROPERTIES OUTPUT_NAME rlshm LIBRARY_OUTPUT_DIRECTORY ${directory}/lib)
  if(NOT SKBUILD) # it changes only when a compiled program would break, and options grow without that
    set_target_properties(${prefix}_library PROPERTIES SOVERSION 0.2)
  endif()

  add_executable(${prefix}_command)
  target_link_libraries(${prefix}_command PRIVATE ${prefix}_tools)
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
  include(tools/packaging/packaging.cmake)
endif()
if(RLSHM_PYTHON)
  add_subdirectory(python)
endif()
if(RLSHM_TESTS)
  add_executable(client examples/client.c)
  target_link_libraries(client PRIVATE rlshm_library)
  if(CUDAToolkit_FOUND)
    add_custom_command(OUTPUT cuda_graph VERBATIM DEPENDS examples/cuda_graph.cu include/rlshm.h rlshm_library
      COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -Wno-deprecated-gpu-targets -I${PROJECT_SOURCE_DIR}/include
        -o cuda_graph ${PROJECT_SOURCE_DIR}/examples/cuda_graph.cu -L$<TARGET_FILE_DIR:rlshm_library> -lrlshm
        -Xlinker=-rpath,$<TARGET_FILE_DIR:rlshm_library>,--allow-shlib-undefined)
    add_custom_target(cuda_example ALL DEPENDS cuda_graph)
  endif()
  add_subdirectory(tests)
endif()
