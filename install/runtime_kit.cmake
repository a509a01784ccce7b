# Installed as the CMakeLists.txt of the runtime's sources, for `headroom build-runtime`.
cmake_minimum_required(VERSION 3.22)
project(headroom-runtime LANGUAGES CXX)

include(cmake/Compiler.cmake)
include(cmake/Layers.cmake)
find_package(Threads REQUIRED)

get_filename_component(bundled "${PROJECT_SOURCE_DIR}" DIRECTORY)
get_filename_component(libraries "${bundled}" DIRECTORY)
add_library(headroom_app SHARED IMPORTED)
set_target_properties(headroom_app PROPERTIES
  IMPORTED_LOCATION "${libraries}/libheadroom.so"
  INTERFACE_INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/include"
  INTERFACE_LINK_DIRECTORIES "${bundled}")

include(cmake/Runtime.cmake)
