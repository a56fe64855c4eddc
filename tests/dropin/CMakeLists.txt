# The pytest suite of ltx_kernels, and the two builds of the package that it chooses between.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

ltx_kernels_add_package(sim backend_simulator.cpp workbook_simulator)
ltx_kernels_add_hub_library(sim)
add_custom_target(dropin_tests
  DEPENDS ltx_kernels_gpu ltx_kernels_sim ltx_kernels_hub_gpu ltx_kernels_hub_sim)

# Runs pytest with ARGN. CTest starts the tests with the highest `cost` first. It runs one on every
# core, so more threads or workers in a test would only wait for one another.
function(add_pytest name cost)
  add_test(NAME ${name} COMMAND "${Python_EXECUTABLE}" -m pytest ${ARGN}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set(environment
    "WORKBOOK_BUILD_DIR=${PROJECT_BINARY_DIR}" OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1)
  set_tests_properties(${name} PROPERTIES
    LABELS dropin ENVIRONMENT "${environment}" TIMEOUT 900 COST ${cost})
endfunction()

# In two parts, so that two cores can share the work.
set(model_tests test_distributed.py test_family_cases.py test_features.py test_models.py
  test_layer_tier.py test_plans.py test_stock_plans.py test_tapes.py test_unet_plans.py
  test_block_fallback.py test_small_lora.py test_transformer_fallback.py test_unet_fallback.py)
list(TRANSFORM model_tests PREPEND --ignore= OUTPUT_VARIABLE without_model_tests)
add_pytest(dropin_models 2000 ${model_tests})
add_pytest(dropin 2000 . ${without_model_tests} -m "not packaging")
add_pytest(dropin_packaging 100 test_packaging.py -m packaging)
