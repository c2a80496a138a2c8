# What find_package(Cupola) finds: once in the Python package, and once for `cmake --install`.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(GLOB public_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/cupola/*.h)
if(NOT CUPOLA_TORCHSCRIPT)
  list(FILTER public_headers EXCLUDE REGEX "/torchscript\\.h$")
endif()

# `library_folder` and `include_folder` are as seen from where the files will lie.
function(cupola_write_config folder library_folder include_folder torch_hint)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CupolaConfig.cmake.in ${folder}/CupolaConfig.cmake @ONLY)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/TorchVersion.cmake ${folder}/TorchVersion.cmake COPYONLY)
  write_basic_package_version_file(${folder}/CupolaConfigVersion.cmake COMPATIBILITY SameMinorVersion)
endfunction()

if(CUPOLA_PYTHON)
  cupola_write_config(${CUPOLA_PACKAGE_DIR}/cmake .. ../include "\${CMAKE_CURRENT_LIST_DIR}/../../torch")
  foreach(header IN LISTS public_headers)
    cmake_path(GET header FILENAME name)
    configure_file(${header} ${CUPOLA_PACKAGE_DIR}/include/cupola/${name} COPYONLY)
  endforeach()
endif()

set(config_folder ${CMAKE_INSTALL_FULL_LIBDIR}/cmake/Cupola)
file(RELATIVE_PATH to_headers ${config_folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
cupola_write_config(${PROJECT_BINARY_DIR}/package ../.. ${to_headers} ${TORCH_ROOT})
install(TARGETS cupola LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(FILES ${public_headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/cupola)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/Cupola)
