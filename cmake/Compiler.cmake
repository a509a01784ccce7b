# How everything is compiled, here and in an installed copy of the runtime's sources.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# These let loops vectorise, and change no result but for a product and a sum that are rounded once.
set(HEADROOM_VECTORISING -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast)
