# headroom-runtime, on the target headroom_app and the LibTorch in HEADROOM_TORCH_ROOT.
include(cmake/LibTorch.cmake)
if(NOT TARGET libtorch_cuda)
  set(without_cuda "^runtime/cuda/")
endif()
add_layer(runtime EXCLUDE ${without_cuda} BATCHES cuda kernels/cpu operators USES run PUBLIC libtorch Threads::Threads)
# By flag rather than by path, so that our kernels share the OpenMP library that LibTorch brings.
target_compile_options(headroom_runtime PRIVATE -fopenmp)
target_link_options(headroom_runtime INTERFACE -fopenmp)
# A source with flags of its own is left out of its batch, so the kernels' flags go to the batch itself.
set_source_files_properties("${PROJECT_BINARY_DIR}/CMakeFiles/headroom_runtime.dir/Unity/unity_runtime_kernels_cpu_cxx.cxx"
  PROPERTIES COMPILE_OPTIONS "${HEADROOM_VECTORISING}")
set_source_files_properties(runtime/collectives/gloo_backend.cpp PROPERTIES
  COMPILE_OPTIONS "-isystem${PROJECT_SOURCE_DIR}/runtime/collectives/gloo_declarations")
if(TARGET libtorch_cuda)
  target_link_libraries(headroom_runtime PRIVATE libtorch_cuda)
  target_compile_definitions(headroom_runtime PRIVATE HEADROOM_HAS_CUDA)
endif()
add_library(headroom_runtime_main STATIC app/runtime/runtime_main.cpp)
target_link_libraries(headroom_runtime_main PUBLIC headroom_runtime headroom_app)
add_executable(headroom-runtime app/runtime/main.cpp)
target_link_libraries(headroom-runtime PRIVATE headroom_runtime_main)
# `headroom` reads this, to notice a LibTorch that has changed since.
file(GENERATE OUTPUT "$<TARGET_FILE:headroom-runtime>.libtorch" CONTENT "${torch_version}\n${HEADROOM_TORCH_ROOT}\n")
