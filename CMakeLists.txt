cmake_minimum_required(VERSION 3.20)
project(multigraft LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/bindings.cpp csrc/dispatch.cpp csrc/memory.cpp csrc/pool.cpp
  csrc/model/adapter.cpp csrc/model/checks.cpp csrc/model/matrix.cpp csrc/model/model.cpp
  csrc/model/quantized_matrix.cpp
  csrc/ops/attend.cpp csrc/ops/experts.cpp csrc/ops/gemm_problem.cpp csrc/ops/linear.cpp
  csrc/ops/recurrent.cpp csrc/ops/routing.cpp csrc/ops/rows.cpp
  csrc/runner/encoding.cpp csrc/runner/op_runner.cpp csrc/runner/runner.cpp csrc/runner/sampler.cpp
  csrc/runner/step.cpp)
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)

# Contraction would let the compiler round one tile shape differently from another.
set(common_options -ffp-contract=off -fno-strict-aliasing -Wall -Wextra)
target_compile_options(_native PRIVATE ${common_options})

# Add these from the plainest up: the linker keeps the first copy of a shared inline function.
function(add_kernels isa float_isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/quantized/table.cpp)
  if(isa STREQUAL float_isa)
    target_sources(kernels_${isa} PRIVATE csrc/kernels/table.cpp)
  endif()
  target_include_directories(kernels_${isa} PRIVATE csrc)
  target_compile_definitions(kernels_${isa} PRIVATE
    ISA=${isa} FLOAT_ISA=${float_isa} SIMD_HEADER="simd/${float_isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${common_options} ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_options -mavx2 -mfma -mf16c -mprfchw)
  add_kernels(avx2 avx2 ${avx2_options})
  add_kernels(avxvnni avx2 ${avx2_options} -mavxvnni)
  set(avx512f_options -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprfchw)
  add_kernels(avx512f avx512f ${avx512f_options})
  add_kernels(avx512vnni avx512f ${avx512f_options} -mavx512vnni)
  add_kernels(avx512 avx512 ${avx512f_options} -mavx512bf16 -mavx512vnni)
  add_kernels(amx amx ${avx512f_options} -mavx512bf16 -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(dotprod portable -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION multigraft/backends/cpu)
