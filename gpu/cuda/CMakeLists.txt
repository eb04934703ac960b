# The plug-in uses only the driver API, and carries its one kernel as a fat binary.
set(architectures 80 90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100)
endif()
list(TRANSFORM architectures REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
add_custom_command(OUTPUT ${image} VERBATIM
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -O3 ${architectures} -gencode=arch=compute_75,code=compute_75
    -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/kernel.cu
  DEPENDS kernel.cu kernel.h ../piece.h ../../tensor/narrow.h ../../include/rlshm.h)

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
