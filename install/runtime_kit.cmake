# Installed as the CMakeLists.txt of the runtime's sources, for `headroom build-runtime`.
cmake_minimum_required(VERSION 3.22)
project(headroom-runtime LANGUAGES CXX)

include(cmake/Compiler.cmake)
include(cmake/Layers.cmake)
find_package(Threads REQUIRED)

get_filename_component(bundled "${PROJECT_SOURCE_DIR}" DIRECTORY)
get_filename_component(libraries "${bundled}" DIRECTORY)
# The installed library holds every layer but the runtime.
add_library(headroom_app SHARED IMPORTED GLOBAL)
add_library(headroom_run ALIAS headroom_app)
set_target_properties(headroom_app PROPERTIES
  IMPORTED_LOCATION "${libraries}/libheadroom.so"
  INTERFACE_INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}"
  INTERFACE_LINK_DIRECTORIES "${bundled}")

include(cmake/Runtime.cmake)
