# The plug-in uses only the driver API, and carries all kernels as one fat binary. Each GPU gets machine code,
# since a driver cannot compile the PTX of a toolkit that is newer than itself. The PTX is for later GPUs.
set(architectures 75 80 90)
if(CUDAToolkit_VERSION VERSION_LESS 13)
  list(PREPEND architectures 70)
endif()
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100 120)
endif()
list(TRANSFORM architectures REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
get_property(kernel_includes GLOBAL PROPERTY kernel_includes)
file(CONFIGURE OUTPUT all_kernels.h CONTENT "${kernel_includes}")
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
# Without fused multiply-adds, an n-step return has the same bits as on the host.
set(kernel_options -O3 -fmad=false -Wno-deprecated-gpu-targets -diag-suppress=177)
if(RLSHM_TESTS)
  list(APPEND kernel_options -Xptxas=--warn-on-spills,--warning-as-error)
endif()
add_custom_command(OUTPUT ${image} VERBATIM DEPFILE ${image}.d
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin ${kernel_options} ${architectures}
    -gencode=arch=compute_75,code=compute_75 -MD -MF ${image}.d -I${PROJECT_SOURCE_DIR}
    -I${PROJECT_SOURCE_DIR}/include -I${CMAKE_CURRENT_BINARY_DIR} -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu)

# With no run path: the toolkit's libcuda is a stub, and its NCCL may not be the user's.
function(add_plugin name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib C_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  install(TARGETS ${name} DESTINATION ${plugin_directory})
endfunction()

add_plugin(rlshm_cuda driver.c memory.c work.c ${image})
set_source_files_properties(work.c PROPERTIES COMPILE_DEFINITIONS KERNEL_IMAGE="${image}" OBJECT_DEPENDS ${image})
target_link_libraries(rlshm_cuda PRIVATE CUDA::cuda_driver Threads::Threads)

find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NCCL_LIBRARY AND NCCL_INCLUDE_DIR)
  add_plugin(rlshm_nccl nccl.c nccl_ranks.c)
  target_include_directories(rlshm_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(rlshm_nccl PRIVATE ${NCCL_LIBRARY})
  if(SKBUILD) # where PyTorch's wheels put it
    set_target_properties(rlshm_nccl PROPERTIES INSTALL_RPATH $ORIGIN/../../nvidia/nccl/lib)
  endif()
endif()
