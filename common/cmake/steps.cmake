# Turns the manifest into targets. For each step of each chapter:
#
#   solution_CHAPTER_STEP  the solution, as a module in steps/, unless it is another step's
#   exercise_CHAPTER_STEP  the learner's file. Built only on request, so it can break nothing else
#
# and steps/CHAPTER_STEP.flags, the arguments with which a grader judges either. For the tests, the
# modules skeletons_* hold a fresh cut of every exercise.

include("${CMAKE_CURRENT_LIST_DIR}/manifest.cmake")
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

set(WORKBOOK_STEPS_DIR "${PROJECT_BINARY_DIR}/steps")
add_custom_target(solutions)
# An empty gap leaves variables and functions unused.
set(allow_unused "--diag-suppress=177,550")

# A module for a grader. If `architectures` is empty, it is for the H100. PTX_ONLY may follow.
function(workbook_add_module target sources architectures)
  add_library(${target} MODULE ${sources})
  set_target_properties(${target} PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${WORKBOOK_STEPS_DIR}")
  workbook_compile_for_both_devices(${target} ${ARGN} ARCHITECTURES ${architectures})
endfunction()

# Adds the skeleton of `solution` to the module `target`, which tests/join_skeletons.py describes.
# PTX_ONLY may follow.
function(workbook_add_skeleton target solution architectures)
  if(NOT TARGET ${target})
    set(script "${PROJECT_SOURCE_DIR}/tests/join_skeletons.py")
    set(cutter "${PROJECT_SOURCE_DIR}/common/cli/workbook_cli/course/skeleton.py")
    set(joined "${PROJECT_BINARY_DIR}/skeletons/${target}.cu")
    set(solutions "$<TARGET_PROPERTY:${target},SOLUTIONS>")
    add_custom_command(OUTPUT "${joined}" DEPENDS "${solutions}" "${script}" "${cutter}"
      COMMAND Python::Interpreter -I "${script}" "${joined}" "${solutions}"
      COMMAND_EXPAND_LISTS VERBATIM)
    workbook_add_module(${target} "${joined}" "${architectures}" ${ARGN})
    target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/tests")
    target_compile_options(${target} PRIVATE ${allow_unused})
  endif()
  set_property(TARGET ${target} APPEND PROPERTY SOLUTIONS "${solution}")
endfunction()

function(workbook_add_solution id solution cards is_production)
  workbook_add_module(solution_${id} "${solution}" "${cards}")
  add_dependencies(solutions solution_${id})
  # Launch bounds are chosen for the H100 and nvcc 13.0. Other warnings must not stop a user's build.
  if(is_production AND cards MATCHES "^(90)?$" AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.1)
    target_compile_options(solution_${id} PRIVATE "-Xptxas=--warn-on-spills,--warning-as-error")
    set(guard "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/forbid_serialised_wgmma.sh")
    set_property(TARGET solution_${id} PROPERTY CUDA_COMPILER_LAUNCHER
      sh "${guard}" ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endfunction()

# The steps that start from an empty file have no kernel, so one C++ module holds them all.
set(blanks "${PROJECT_BINARY_DIR}/skeletons/blank.cpp")
add_custom_command(OUTPUT "${blanks}"
  DEPENDS "${manifest_file}" "${PROJECT_SOURCE_DIR}/common/cli/workbook_cli/course/blank.py"
  COMMAND Python::Interpreter -I "${PROJECT_SOURCE_DIR}/tests/join_skeletons.py" "${blanks}"
  VERBATIM)
add_library(skeletons_blank MODULE "${blanks}")
target_link_libraries(skeletons_blank PRIVATE workbook_headers)
target_compile_options(skeletons_blank PRIVATE -Wno-unused-parameter)
set_target_properties(skeletons_blank PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${WORKBOOK_STEPS_DIR}")

# Sets `skeletons` to the module that holds the step's skeleton.
function(workbook_add_step chapter grader step_json is_production)
  string(JSON step GET "${step_json}" name)
  string(JSON needs GET "${step_json}" needs)
  set(id ${chapter}_${step})

  workbook_step_flags(flags "${step_json}")
  list(APPEND flags --architecture=90)
  if(is_production)
    list(APPEND flags --production)
  endif()
  string(JSON uses_wgmma ERROR_VARIABLE absent GET "${step_json}" wgmma)
  workbook_architectures_for(cards ${needs} ${uses_wgmma})
  foreach(card IN LISTS cards)
    string(REGEX MATCH "^[0-9]+" capability ${card})
    if(NOT capability EQUAL 90)
      list(APPEND flags --architecture=${capability})
    endif()
  endforeach()
  set_property(GLOBAL PROPERTY workbook_flags_${id} "${flags}")
  list(JOIN flags "\n" lines)
  file(WRITE "${WORKBOOK_STEPS_DIR}/${id}.flags" "${lines}\n")

  set(solution "${PROJECT_SOURCE_DIR}/solutions/${chapter}/${step}.cu")
  if(NOT step MATCHES "_on_your_own$")
    workbook_add_solution(${id} "${solution}" "${cards}" ${is_production})
  endif()

  string(JSON levels ERROR_VARIABLE has_no_levels GET "${step_json}" levels)
  if(NOT has_no_levels)
    set(skeletons skeletons_blank)
  elseif(step MATCHES "_debug_")  # Its bug may be in what the assembler makes of it.
    set(skeletons skeletons_${id})
    workbook_add_skeleton(${skeletons} "${solution}" "${cards}")
  else()
    # A production step stays alone: its headers may use the same names as those of earlier steps.
    string(JOIN _ skeletons skeletons ${grader} ${cards})
    if(is_production)
      set(skeletons skeletons_${id})
    endif()
    workbook_add_skeleton(${skeletons} "${solution}" "${cards}" PTX_ONLY)
    if(step MATCHES "_production$")
      target_compile_options(${skeletons} PRIVATE --pre-include=first_type_only.cuh)
    endif()
  endif()
  set(skeletons ${skeletons} PARENT_SCOPE)

  # A glob, so that deleting or restoring an exercise reconfigures instead of breaking the build.
  file(GLOB exercise CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/chapters/${chapter}/${step}.cu")
  if(NOT exercise)
    return()
  endif()
  # The workbook command keeps a hash of the exercise in this stamp. A file's date is not enough:
  # an older file may be moved into its place.
  set(stamp "${WORKBOOK_STEPS_DIR}/exercise_${id}.stamp")
  if(NOT EXISTS "${stamp}")
    file(TOUCH "${stamp}")
  endif()
  set_source_files_properties("${exercise}" PROPERTIES OBJECT_DEPENDS "${stamp}")
  workbook_add_module(exercise_${id} "${exercise}" "${cards}")
  # printf and assert are there for debugging, without an #include to remember.
  target_compile_options(exercise_${id} PRIVATE ${allow_unused} --pre-include=cstdio,cassert)
  set_target_properties(exercise_${id} PROPERTIES EXCLUDE_FROM_ALL ON)
  if(uses_wgmma)
    set_property(TARGET exercise_${id} PROPERTY CUDA_COMPILER_LAUNCHER
      sh "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/keep_assembler_notes.sh"
      "${WORKBOOK_STEPS_DIR}/exercise_${id}.notes" ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endfunction()
