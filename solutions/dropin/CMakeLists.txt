# The shared library of ltx_kernels: the chapters' final kernels behind libtorch operators.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# Only torch's headers and libtorch_cpu are needed. Its own CMake package would demand a whole
# CUDA Toolkit that matches the one it was built with.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "from importlib.util import find_spec; print(find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_root}/include/torch/csrc/stable/device.h")
  message(FATAL_ERROR "ltx_kernels needs torch 2.10 or newer, which ${Python_EXECUTABLE} lacks. "
    "Install it there, or name another Python with -DPython_EXECUTABLE.")
endif()

add_library(ltx_kernels_torch INTERFACE)
target_include_directories(ltx_kernels_torch SYSTEM INTERFACE "${torch_root}/include")
# The stable ABI of 2.10: the result loads in that torch and in every later one.
target_compile_definitions(ltx_kernels_torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(ltx_kernels_torch INTERFACE "${torch_root}/lib/libtorch_cpu.so")

# Everything but the backend. A new operator adds its kernel and its binding here.
add_library(ltx_kernels_operators OBJECT
  ../03_rms_norm/6_production.cu
  csrc/ops/rms_norm.cpp
  ../04_activations/5_production.cu
  ../13_backward/1_activation.cu
  csrc/ops/activation.cpp
  ../05_rope/5_production.cu
  csrc/ops/rope.cpp
  ../06_adaln/5_production.cu
  csrc/ops/adaln.cpp
  ../13_backward/6_adaln.cu
  csrc/ops/norm_backward.cpp
  ../07_qk_norm_rope/4_production.cu
  ../13_backward/7_qk_norm_rope.cu
  csrc/ops/qk_norm_rope.cpp
  ../08_transpose/6_production.cu
  csrc/ops/transpose.cpp
  ../09_group_norm/6_production.cu
  csrc/ops/group_norm.cpp
  ../10_softmax/6_production.cu
  csrc/ops/softmax.cpp
  ../11_gemm/11_production.cu
  ../15_int8_gemm/7_production.cu
  csrc/ops/linear.cpp
  ../15_int8_gemm/5_registers.cu
  csrc/ops/quantise.cpp
  ../12_attention/10_production.cu
  ../16_int8_attention/3_one_pass.cu
  ../16_int8_attention/6_production.cu
  csrc/ops/attention.cpp
  ../16_int8_attention/7_choose_blocks.cu
  csrc/ops/choose_blocks.cpp
  csrc/kernels/merge_attention.cu
  csrc/ops/merge_attention.cpp
  csrc/kernels/linear_attention.cu
  csrc/ops/linear_attention.cpp
  ../13_backward/8_softmax.cu
  ../13_backward/10_production.cu
  csrc/ops/cross_entropy.cpp
  ../17_convolution/2_im2col.cu
  ../17_convolution/7_production.cu
  csrc/ops/convolution.cpp
  csrc/ops/program.cpp
  csrc/tensor/adaln_operands.cpp
  csrc/tensor/checks.cpp
  csrc/tensor/heads.cpp
  csrc/tensor/images.cpp
  csrc/tensor/matrix.cpp
  csrc/tensor/operand.cpp
  csrc/tensor/overlap.cpp
  csrc/tensor/rope_operands.cpp
  csrc/tensor/row_order.cpp
  csrc/tensor/sample_rows.cpp
  csrc/runtime/absent_kernels.cpp
  csrc/runtime/library.cpp)
target_include_directories(ltx_kernels_operators PUBLIC csrc)
target_link_libraries(ltx_kernels_operators PUBLIC ltx_kernels_torch workbook_headers)
set_target_properties(ltx_kernels_operators PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_precompile_headers(ltx_kernels_operators PRIVATE <algorithm> <torch/csrc/stable/library.h>)

# These run on compute capability 9.0 alone. Every other kernel must compile for 8.0 and later.
set(wgmma_kernels ../11_gemm/11_production.cu ../12_attention/10_production.cu
  ../15_int8_gemm/7_production.cu ../16_int8_attention/6_production.cu
  ../16_int8_attention/7_choose_blocks.cu ../17_convolution/7_production.cu)

# Except in a wheel's build, each kernel is also a step, whose object serves here as it is.
# ALL_OBJECTS lists those with the target's own.
set(all_objects "$<TARGET_OBJECTS:ltx_kernels_operators>")
get_target_property(kernels ltx_kernels_operators SOURCES)
list(FILTER kernels INCLUDE REGEX "[.]cu$")
foreach(source IN LISTS kernels)
  string(REGEX REPLACE "^[.][.]/(.*)/(.*)[.]cu$" "solution_\\1_\\2" step "${source}")
  set(cards "${WORKBOOK_ARCHITECTURE_LIST}")
  if(source IN_LIST wgmma_kernels)
    workbook_architectures_for(cards 90 TRUE)
  endif()
  if(NOT cards)
    set_source_files_properties(${source} PROPERTIES HEADER_FILE_ONLY ON)
  elseif(TARGET ${step})
    set_source_files_properties(${source} PROPERTIES HEADER_FILE_ONLY ON)
    target_sources(ltx_kernels_operators INTERFACE "$<TARGET_OBJECTS:${step}>")
    string(APPEND all_objects "$<SEMICOLON>$<TARGET_OBJECTS:${step}>")
  else()
    workbook_architecture_flags(flags "${cards}" FALSE)
    if(NOT SKBUILD)
      list(APPEND flags --no-compress)  # For the simulator.
    endif()
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${flags};-lineinfo")
  endif()
endforeach()
set_target_properties(ltx_kernels_operators PROPERTIES ALL_OBJECTS "${all_objects}")

# What either backend asks about the card.
add_library(ltx_kernels_support OBJECT csrc/runtime/support.cu)
target_include_directories(ltx_kernels_support PRIVATE csrc)
workbook_compile_for_both_devices(ltx_kernels_support
  ARCHITECTURES ${WORKBOOK_ARCHITECTURE_LIST})

# Fills the folder `package` with symbolic links to the Python sources, so that edits need no build.
function(ltx_kernels_link_sources package)
  set(sources "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/ltx_kernels")
  file(GLOB subpackages CONFIGURE_DEPENDS "${sources}/*/__init__.py")
  list(TRANSFORM subpackages REPLACE "/__init__[.]py$" "")
  file(MAKE_DIRECTORY "${package}")
  foreach(path IN LISTS subpackages ITEMS "${sources}/__init__.py")
    cmake_path(GET path FILENAME name)
    file(CREATE_LINK "${path}" "${package}/${name}" SYMBOLIC)
  endforeach()
endfunction()

# Links the operators with the backend in `source`, and makes the result importable from
# <build>/dropin/<device>.
function(ltx_kernels_add_package device source)
  set(target ltx_kernels_${device})
  set(package "${PROJECT_BINARY_DIR}/dropin/${device}/ltx_kernels")
  set(exports "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/csrc/runtime/exports.map")
  add_library(${target} MODULE "${source}")
  target_link_libraries(${target} PRIVATE
    ${ARGN} ltx_kernels_support ltx_kernels_operators)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME operators LIBRARY_OUTPUT_DIRECTORY "${package}" CXX_VISIBILITY_PRESET hidden)
  ltx_kernels_link_sources("${package}")
endfunction()

find_library(WORKBOOK_CUDART_STATIC REQUIRED
  NAMES cudart_static
  HINTS "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}" ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
  PATH_SUFFIXES lib lib64)
ltx_kernels_add_package(gpu csrc/runtime/backend_cuda.cpp
  "${WORKBOOK_CUDART_STATIC}" Threads::Threads ${CMAKE_DL_LIBS} rt)

install(TARGETS ltx_kernels_gpu LIBRARY DESTINATION ltx_kernels COMPONENT ltx_kernels)

if(NOT SKBUILD)
  include(hub/hub.cmake)
endif()
