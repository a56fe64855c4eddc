# Which cards the kernels are compiled for. docs/cards.md describes the setting.

set(WORKBOOK_ARCHITECTURES 90 CACHE STRING
  "Compute capabilities to compile for, such as 80;90, or 80-virtual for PTX alone; native; all")
set(WORKBOOK_OTHER_ARCHITECTURE "" CACHE STRING "One more compute capability, such as 86")

# The compute capabilities of this machine's cards, or the H100's if no kernel runs on any of them.
function(workbook_native_architectures result known)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listing RESULT_VARIABLE failure ERROR_QUIET)
  set(found "")
  if(NOT failure)
    string(REGEX MATCHALL "[0-9]+[.][0-9]" cards "${listing}")
    string(REPLACE "." "" cards "${cards}")
    foreach(card IN LISTS cards)
      if(card IN_LIST known)
        list(APPEND found ${card})
      elseif(card GREATER 80)  # Newer than this nvcc. The driver compiles the PTX for it.
        list(APPEND found 80-virtual)
      endif()
    endforeach()
  endif()
  if(NOT found)
    message(STATUS "nvidia-smi lists no card of compute capability 8.0 or more: assuming an H100")
    set(found 90)
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Turns `setting` into a list of entries such as 80 and 80-virtual.
function(workbook_read_architectures result setting)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE listing)
  string(REGEX MATCHALL "[0-9]+" known "${listing}")
  list(FILTER known EXCLUDE REGEX "^[0-7].$")  # They have no bf16.
  list(SORT known COMPARE NATURAL)

  string(REGEX MATCHALL "[^;, ]+" words "${setting}")
  set(entries "")
  foreach(word IN LISTS words)
    string(REGEX REPLACE "^sm_|[.]" "" entry "${word}")
    string(REGEX REPLACE "^90a" "90" entry "${entry}")
    string(REGEX REPLACE "-virtual$" "" capability "${entry}")
    if(word STREQUAL "native")
      workbook_native_architectures(entry "${known}")
    elseif(word STREQUAL "all")
      set(entry 80 89 90 100 120)
      if(121 IN_LIST known)  # From CUDA 12.9 on. The code for 120 runs on that card too.
        list(APPEND entry 121)
      endif()
    elseif(NOT capability IN_LIST known)
      list(JOIN known ", " known)
      message(FATAL_ERROR "The kernels cannot be compiled for the architecture '${word}'. "
        "Choose from native, all, ${known}. A number followed by -virtual gives PTX alone.")
    endif()
    list(APPEND entries ${entry})
  endforeach()
  if(NOT entries)
    message(FATAL_ERROR "The list of architectures is empty. Choose native, all, or numbers.")
  endif()
  list(REMOVE_DUPLICATES entries)
  set(${result} "${entries}" PARENT_SCOPE)
endfunction()

# The entries of the build that can run a kernel which `needs` a compute capability. One that
# `uses_wgmma` runs on no later card either.
function(workbook_architectures_for result needs uses_wgmma)
  set(entries "")
  foreach(entry IN LISTS WORKBOOK_ARCHITECTURE_LIST)
    string(REGEX MATCH "^[0-9]+" capability ${entry})
    if(capability EQUAL needs OR (capability GREATER needs AND NOT uses_wgmma))
      list(APPEND entries ${entry})
    endif()
  endforeach()
  set(${result} "${entries}" PARENT_SCOPE)
endfunction()

# nvcc's flags for `entries`. With `ptx_only`, none of them gets machine code.
#
# The source differs only between three generations, so it becomes PTX at most three times. That PTX
# is kept as well: the simulator runs it, and the driver compiles it for a card that is not listed.
function(workbook_architecture_flags result entries ptx_only)
  set(flags "")
  foreach(entry IN LISTS entries)
    string(REGEX MATCH "^[0-9]+" card ${entry})
    if(card LESS 90)
      set(generation 80)
    elseif(card EQUAL 90)
      set(generation 90a)
      set(card 90a)
    else()
      set(generation 100)
    endif()
    if(NOT ptx_only AND NOT entry MATCHES "-virtual$")
      list(APPEND flags "-gencode=arch=compute_${generation},code=sm_${card}")
    endif()
    list(APPEND flags "-gencode=arch=compute_${generation},code=compute_${generation}")
  endforeach()
  list(REMOVE_DUPLICATES flags)
  set(${result} "${flags}" PARENT_SCOPE)
endfunction()

set(setting "${WORKBOOK_ARCHITECTURES}")
if(WORKBOOK_OTHER_ARCHITECTURE GREATER_EQUAL 80)
  list(APPEND setting ${WORKBOOK_OTHER_ARCHITECTURE})
endif()
workbook_read_architectures(WORKBOOK_ARCHITECTURE_LIST "${setting}")
message(STATUS "Compiling the kernels for: ${WORKBOOK_ARCHITECTURE_LIST}")
