# The units name the command by its full path, so they are finished at install time, when the prefix is known.
function(install_unit source destination name)
  install(CODE "
    set(command \"\${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_BINDIR}/rlshm\")
    set(at @)
    file(READ \"${CMAKE_CURRENT_SOURCE_DIR}/service.in\" shared)
    string(CONFIGURE \"\${shared}\" shared @ONLY)
    string(STRIP \"\${shared}\" shared)
    configure_file(\"${CMAKE_CURRENT_SOURCE_DIR}/${source}\" \"${CMAKE_CURRENT_BINARY_DIR}/${name}\" @ONLY)")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name} DESTINATION lib/systemd/${destination})
endfunction()

install_unit(rlshm@.service.in system rlshm@.service)
install_unit(rlshm.service.in user rlshm.service)
install(FILES rlshm@.socket DESTINATION lib/systemd/system)
install(FILES rlshm.socket DESTINATION lib/systemd/user)
