cmake_minimum_required(VERSION 3.18)
project(run_package CXX)

# find_package(Torch) would ask for the CUDA toolkit whenever torch is a CUDA build, even to run on the CPU.
set(TORCH_ROOT "" CACHE PATH "An unpacked libtorch, or the folder of Python's torch package")
find_path(TORCH_INCLUDE ATen/ATen.h PATHS "${TORCH_ROOT}/include" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH torch PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_C10 c10 PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)

add_executable(run_package run_package.cpp)
target_compile_features(run_package PRIVATE cxx_std_20)
target_include_directories(run_package SYSTEM PRIVATE "${TORCH_INCLUDE}" "${TORCH_INCLUDE}/torch/csrc/api/include")
# The library in the package needs libtorch.so, though this program calls nothing in it.
target_link_options(run_package PRIVATE LINKER:--no-as-needed)
target_link_libraries(run_package PRIVATE "${TORCH}" "${TORCH_CPU}" "${TORCH_C10}")
