# Chooses nvcc before project(): the one that was named, an installed CUDA Toolkit, or else the one
# from NVIDIA's wheels, which ./workbook or pip has fetched.

function(workbook_is_recent_nvcc result nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+[.][0-9]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(Python_EXECUTABLE NAMES python3 python)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import sys; print(';'.join(path + '/nvidia/cu13/bin' for path in sys.path), end='')"
    OUTPUT_VARIABLE wheel_folders)
  find_program(found_nvcc nvcc NO_CACHE VALIDATOR workbook_is_recent_nvcc
    PATHS /usr/local/cuda/bin "${CMAKE_CURRENT_SOURCE_DIR}/.build/nvcc/nvidia/cu13/bin"
          ${wheel_folders})
  if(NOT found_nvcc)
    message(FATAL_ERROR
      "No nvcc of CUDA 12.8 or later was found. Install the CUDA Toolkit, or name an nvcc in the "
      "environment variable CUDACXX. ./workbook gets one by itself.")
  endif()
  set(CMAKE_CUDA_COMPILER "${found_nvcc}" CACHE FILEPATH "The CUDA compiler")
endif()

# The nvcc of the wheels looks for its libraries in lib64, and they are in lib. Only CMake's test of
# the compiler needs them from there.
foreach(nvcc IN ITEMS "${CMAKE_CUDA_COMPILER}" "$ENV{CUDACXX}")
  if(nvcc MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
    set(ENV{LIBRARY_PATH} "${CMAKE_MATCH_1}/lib:$ENV{LIBRARY_PATH}")
  endif()
endforeach()
