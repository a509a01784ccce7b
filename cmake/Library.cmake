# libheadroom.so: the public API, and the planner's internals for a runtime that is built later.
add_library(headroom_library SHARED api/planner.cpp)
foreach(layer support models hw_profiles data planner importers run app)
  target_sources(headroom_library PRIVATE $<TARGET_OBJECTS:headroom_${layer}>)
endforeach()
target_link_libraries(headroom_library PRIVATE headroom_app)
target_include_directories(headroom_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/api> $<INSTALL_INTERFACE:include>)
target_compile_features(headroom_library INTERFACE cxx_std_17)
# The libraries that were installed with it may need a newer libstdc++ than the system has.
target_link_directories(headroom_library INTERFACE $<INSTALL_INTERFACE:lib/headroom>)
set_target_properties(headroom_library PROPERTIES OUTPUT_NAME headroom EXPORT_NAME planner)

# Only our own names, so that none of fmt's can meet those of LibTorch's copy.
file(CONFIGURE OUTPUT exported.map CONTENT "{ global: _ZN8headroom*; _ZNK8headroom*; _ZT?N8headroom*; local: *; };\n")
target_link_options(headroom_library PRIVATE "LINKER:--version-script=${PROJECT_BINARY_DIR}/exported.map")
