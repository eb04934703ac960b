# `cmake --install` and the .deb: the command, the library, and what C programs build against.
include(CMakePackageConfigHelpers)

set_target_properties(rlshm_library PROPERTIES EXPORT_NAME rlshm)
install(TARGETS rlshm_command)
install(TARGETS rlshm_library EXPORT rlshm INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/rlshm.h TYPE INCLUDE)
install(FILES README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
# The package bundles no library, but the inline functions of liburing's header are compiled in.
install(FILES /usr/share/doc/liburing-dev/copyright DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses
  RENAME liburing.copyright OPTIONAL)

# The command describes itself.
function(install_output file destination)
  add_custom_command(OUTPUT described/${file} DEPENDS rlshm_command
    COMMAND mkdir -p described && $<TARGET_FILE:rlshm_command> ${ARGN} > described/${file})
  add_custom_target(described_${file} ALL DEPENDS described/${file})
  install(FILES ${PROJECT_BINARY_DIR}/described/${file} DESTINATION ${destination})
endfunction()
if(NOT CMAKE_CROSSCOMPILING)
  install_output(rlshm.1 ${CMAKE_INSTALL_MANDIR}/man1 manual)
  install_output(rlshm ${CMAKE_INSTALL_DATADIR}/bash-completion/completions completion bash)
  install_output(_rlshm ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions completion zsh)
  install_output(rlshm.fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d completion fish)
endif()

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/rlshm)
install(EXPORT rlshm NAMESPACE rlshm:: FILE rlshm-config.cmake DESTINATION ${package_directory})
write_basic_package_version_file(rlshm-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/rlshm-config-version.cmake DESTINATION ${package_directory})

# Relative to the file itself, because the prefix may be chosen at install time.
file(RELATIVE_PATH up_to_prefix /prefix/${CMAKE_INSTALL_LIBDIR}/pkgconfig /prefix)
file(CONFIGURE OUTPUT rlshm.pc @ONLY CONTENT [[
prefix=${pcfiledir}/@up_to_prefix@
Name: rlshm
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${prefix}@CMAKE_INSTALL_INCLUDEDIR@
Libs: -L${prefix}@CMAKE_INSTALL_LIBDIR@ -lrlshm
]])
install(FILES ${PROJECT_BINARY_DIR}/rlshm.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The rlshm maintainers")
set(CPACK_PACKAGE_DESCRIPTION "A supervisor owns replay tables and model weights in shared memory, and \
checkpoints them to disk.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
if(CUDAToolkit_FOUND)
  # The plug-ins' libraries are no dependencies: without them, only the GPU is lost.
  get_target_property(driver_stub CUDA::cuda_driver IMPORTED_LOCATION)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/optional)
  file(CREATE_LINK ${driver_stub} ${PROJECT_BINARY_DIR}/optional/libcuda.so.1 SYMBOLIC)
  file(CREATE_LINK ${driver_stub} ${PROJECT_BINARY_DIR}/optional/libnccl.so.2 SYMBOLIC)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS ${PROJECT_BINARY_DIR}/optional)
endif()
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/systemd/postinst ${PROJECT_SOURCE_DIR}/systemd/prerm)
include(CPack)
