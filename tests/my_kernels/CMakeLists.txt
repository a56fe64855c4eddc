# The kernels that `./workbook new` has made. Each is built only on request, so it can break nothing
# else. For chapters/my_kernels/NAME:
#
#   exercise_my_kernels_NAME, grade_my_kernels_NAME_DEVICE  as for a step, with their flags
#   operator_DEVICE_my_kernels_NAME                         my_kernels/DEVICE/NAME.so, for torch

set(WORKBOOK_STEPS_DIR "${PROJECT_BINARY_DIR}/steps")
set(home "${PROJECT_SOURCE_DIR}/chapters/my_kernels")
set(dropin "${PROJECT_SOURCE_DIR}/solutions/dropin")

function(add_my_kernel name)
  set(id my_kernels_${name})
  set(cards "${WORKBOOK_ARCHITECTURE_LIST}")
  set(stamp "${WORKBOOK_STEPS_DIR}/exercise_${id}.stamp")  # See common/cmake/steps.cmake.
  if(NOT EXISTS "${stamp}")
    file(TOUCH "${stamp}")
  endif()
  set_source_files_properties("${home}/${name}/kernel.cu" PROPERTIES OBJECT_DEPENDS "${stamp}")
  workbook_add_module(exercise_${id} "${home}/${name}/kernel.cu" "${cards}")
  target_compile_options(exercise_${id} PRIVATE --pre-include=cstdio,cassert)
  add_graders(${id} "${home}/${name}/*_test.cpp")

  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${home}/${name}/budgets.txt")
  # Without an encoding, a comment would end at its first letter outside ASCII.
  file(STRINGS "${home}/${name}/budgets.txt" flags ENCODING UTF-8 REGEX "^[ \t]*[^# \t]")
  list(TRANSFORM cards REPLACE "^([0-9]+).*" "--architecture=\\1")
  list(APPEND flags --production --architecture=90 ${cards})
  list(JOIN flags "\n" lines)
  file(WRITE "${WORKBOOK_STEPS_DIR}/${id}.flags" "${lines}\n")
endfunction()

if(WORKBOOK_DROPIN)
  get_target_property(torch_headers ltx_kernels_torch INTERFACE_INCLUDE_DIRECTORIES)
  add_library(my_kernels_value_error OBJECT value_error.cpp)
  target_include_directories(my_kernels_value_error SYSTEM PRIVATE ${torch_headers})
  target_link_libraries(my_kernels_value_error PUBLIC "${torch_headers}/../lib/libc10.so")
endif()

function(add_my_operator name)
  set(id my_kernels_${name})
  add_library(binding_${id} OBJECT "${home}/${name}/operator.cpp")
  target_include_directories(binding_${id} PRIVATE "${dropin}/csrc")
  target_link_libraries(binding_${id} PRIVATE ltx_kernels_torch workbook_headers)
  set_target_properties(binding_${id} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  get_target_property(objects ltx_kernels_operators ALL_OBJECTS)
  foreach(device gpu sim)
    add_torch_module(operator_${device}_${id} ${device}
      $<TARGET_OBJECTS:binding_${id}> $<TARGET_OBJECTS:exercise_${id}>
      "$<FILTER:${objects},INCLUDE,/(checks|operand|overlap|row_order)[.]cpp[^/]*$>")
    target_link_libraries(operator_${device}_${id} PRIVATE my_kernels_value_error)
    set_target_properties(operator_${device}_${id} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/my_kernels/${device}")
  endforeach()
endfunction()

# Globs, so that a file which comes or goes reconfigures the build instead of breaking it.
set(needed kernel.cu kernel_test.cpp budgets.txt operator.cpp)
list(TRANSFORM needed PREPEND "${home}/*/" OUTPUT_VARIABLE patterns)
file(GLOB files CONFIGURE_DEPENDS RELATIVE "${home}" ${patterns})
foreach(file IN LISTS files)
  if(file MATCHES "^([a-z][a-z0-9_]*)/kernel[.]cu$")
    set(name ${CMAKE_MATCH_1})
    list(TRANSFORM needed PREPEND ${name}/ OUTPUT_VARIABLE missing)
    list(REMOVE_ITEM missing ${files})
    if(NOT missing)
      add_my_kernel(${name})
      if(WORKBOOK_DROPIN)
        add_my_operator(${name})
      endif()
    endif()
  endif()
endforeach()
