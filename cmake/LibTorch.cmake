# Defines the targets `libtorch` and, where that LibTorch has CUDA, `libtorch_cuda`, from HEADROOM_TORCH_ROOT.
# find_package(Torch) is not used: it demands nvcc, though nothing here is compiled for a GPU.
set(root "${HEADROOM_TORCH_ROOT}")
set(version_header "${root}/include/torch/headeronly/version.h")
if(EXISTS "${version_header}")
  file(STRINGS "${version_header}" version_lines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR) ")
  string(REGEX MATCHALL "[0-9]+" torch_version "${version_lines}")
  list(JOIN torch_version "." torch_version)
endif()
if(NOT torch_version VERSION_GREATER_EQUAL 2.10)
  message(FATAL_ERROR "HEADROOM_TORCH_ROOT: ${root} is not LibTorch 2.10 or newer")
endif()

add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE "${root}/include" "${root}/include/torch/csrc/api/include")
target_compile_definitions(libtorch INTERFACE AT_PER_OPERATOR_HEADERS USE_DISTRIBUTED USE_C10D_GLOO)
# A conda prefix brings a newer libstdc++, which must be found first.
target_link_directories(libtorch INTERFACE "${root}/lib")
target_link_libraries(libtorch INTERFACE "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so")

if(NOT EXISTS "${root}/lib/libtorch_cuda.so")
  message(STATUS "LibTorch ${torch_version} has no CUDA: building the cpu and dry devices")
  return()
endif()

# A wheel keeps CUDA in the nvidia packages beside it, and conda under targets/. The zip needs an installed toolkit.
# HEADROOM_CUDA_HEADERS may name a folder with more of those packages.
file(GLOB cuda_roots "${root}/../nvidia/*" "${root}/targets/*" "${HEADROOM_CUDA_HEADERS}/nvidia/*")
list(APPEND cuda_roots "${root}")
if(NOT EXISTS "${root}/../nvidia")
  list(APPEND cuda_roots "$ENV{CUDA_HOME}" /usr/local/cuda /usr)
endif()
set(cuda_includes "")
foreach(header cuda_runtime_api.h crt/host_defines.h nv/target nccl.h cublas_v2.h cusparse.h cusolverDn.h)
  find_path(folder "${header}" PATHS ${cuda_roots} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
  if(NOT folder)
    message(FATAL_ERROR "This LibTorch has CUDA, but its header ${header} is missing; see docs/quick-start.md")
  endif()
  list(APPEND cuda_includes "${folder}")
  unset(folder)
endforeach()
list(REMOVE_DUPLICATES cuda_includes)
find_library(cudart NAMES libcudart.so.13 libcudart.so.12 cudart PATHS ${cuda_roots} PATH_SUFFIXES lib lib64
             NO_DEFAULT_PATH NO_CACHE REQUIRED)

# Our kernels are compiled when they are first used. Without these, training falls back to LibTorch's.
find_library(nvrtc NAMES libnvrtc.so.13 libnvrtc.so.12 PATHS ${cuda_roots} PATH_SUFFIXES lib lib64 NO_DEFAULT_PATH NO_CACHE)
get_filename_component(nvrtc_folder "${nvrtc}" DIRECTORY)
file(GLOB nvrtc_builtins "${nvrtc_folder}/libnvrtc-builtins.so.*")
list(APPEND nvrtc_builtins libnvrtc-builtins.so)
list(GET nvrtc_builtins 0 nvrtc_builtins)
find_path(half_headers cuda_bf16.h PATHS ${cuda_roots} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)

add_library(libtorch_cuda INTERFACE)
target_include_directories(libtorch_cuda SYSTEM INTERFACE ${cuda_includes})
target_compile_definitions(libtorch_cuda INTERFACE USE_C10D_NCCL
  HEADROOM_NVRTC="${nvrtc}" HEADROOM_NVRTC_BUILTINS="${nvrtc_builtins}" HEADROOM_CUDA_INCLUDE="${half_headers}")
target_link_libraries(libtorch_cuda INTERFACE "${root}/lib/libtorch_cuda.so" "${root}/lib/libc10_cuda.so" "${cudart}")
message(STATUS "LibTorch ${torch_version} with CUDA: building the cuda, cpu and dry devices")
