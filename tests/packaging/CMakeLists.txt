include(GNUInstallDirs)
find_package(PkgConfig QUIET)
set(settings
  -DBUILD=${PROJECT_BINARY_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/work
  -DLIBDIR=${CMAKE_INSTALL_LIBDIR} -DVERSION=${PROJECT_VERSION} -DNM=${CMAKE_NM}
  -DPKG_CONFIG=${PKG_CONFIG_EXECUTABLE})
add_test(NAME installed_copy
  COMMAND ${CMAKE_COMMAND} ${settings} -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_copy.cmake)
