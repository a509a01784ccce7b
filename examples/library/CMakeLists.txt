cmake_minimum_required(VERSION 3.22)
project(fewest-gpus LANGUAGES CXX)

find_package(headroom 0.1 REQUIRED)
add_executable(fewest-gpus fewest_gpus.cpp)
target_link_libraries(fewest-gpus PRIVATE headroom::planner)
