cmake_minimum_required(VERSION 3.20)
project(qarl LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(MSVC)
  message(FATAL_ERROR "qarl's kernels need GCC or Clang. On Windows, install it inside WSL.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The products are the kernels that multiply by weights, keys, values and recurrent states.
# Their bits do not depend on the width of a vector.
file(GLOB PRODUCTS CONFIGURE_DEPENDS csrc/attention*.cpp csrc/delta_scan*.cpp csrc/gemm*.cpp csrc/pack.cpp)
file(GLOB OTHERS CONFIGURE_DEPENDS csrc/*.cpp)
list(REMOVE_ITEM OTHERS ${PRODUCTS} ${PROJECT_SOURCE_DIR}/csrc/bindings.cpp)

function(compile_for target name)
  target_compile_definitions(${target} PRIVATE QARL_MODULE=_${name} QARL_SIMD="simd/${name}.h")
  target_include_directories(${target} PRIVATE csrc)
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN})
  # GCC reorders integer sums in a way that drives a tile's accumulators out of their registers.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc>)
endfunction()

# Each instruction set is a module of its own, so the linker cannot lend one's instructions to another.
# This one compiles only the products, and takes the other kernels from the set `base`.
function(add_products name base)
  nanobind_add_module(_${name} NB_STATIC NOMINSIZE NB_DOMAIN qarl csrc/bindings.cpp ${PRODUCTS})
  compile_for(_${name} ${name} ${ARGN})
  target_link_libraries(_${name} PRIVATE others_${base})
  install(TARGETS _${name} LIBRARY DESTINATION qarl/kernels)
endfunction()

function(add_instruction_set name)
  add_library(others_${name} OBJECT ${OTHERS})
  set_target_properties(others_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  compile_for(others_${name} ${name} ${ARGN})
  add_products(${name} ${name} ${ARGN})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512_VNNI -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_products(avxvnni avx2 -mavx2 -mfma -mavxvnni)
  add_products(avx512vnni avx2 ${AVX512_VNNI})
  add_instruction_set(avx512 ${AVX512_VNNI} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
