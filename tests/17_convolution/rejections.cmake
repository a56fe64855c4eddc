include(gaps.cmake)

add_grading_test(wrong.none MODULE wrong_${chapter} STEP 1_direct
  FLAGS --gtest_filter=*.PartOfAPatch:*.NoSampleSeesItsNeighbour)
add_grading_test(wrong.none_im2col MODULE wrong_${chapter} STEP 2_im2col
  FLAGS --gtest_filter=*.SeveralImagesAndBlocks)

expect_mistake_rejected(mirrored 1_direct "the taps are mirrored")
expect_mistake_rejected(swapped_axes 1_direct "of the taps are swapped")
expect_mistake_rejected(no_padding 1_direct "the padding is missing")
expect_mistake_rejected(wraps_round 1_direct "pixels of the next row")
expect_mistake_rejected(rounds_each_tap 1_direct "^wrong value")
expect_mistake_rejected(taps_first 2_im2col "ordered by channel first")

add_grading_test(budget.3_implicit_gemm_as_4_halo DEVICES sim
  MODULE solution_${chapter}_3_implicit_gemm STEP 4_halo BUDGET input_reads FAILS_WITH "^over budget")
add_grading_test(budget.store_width DEVICES sim MODULE wrong_${chapter} STEP 2_im2col
  BUDGET store_width FAILS_WITH "^over budget")

add_answer_test(folds_in_bf16 6_upsampling FAILS_WITH "^wrong value")
add_answer_test(measures_before_rounding 5_fused_epilogue FAILS_WITH "of the rounded output")

# Each gap of the production step lies on a path of its own.
expect_each_test_fails(7_production 7_production "^wrong value"
  TheCacheAndZerosPadInTime StridesOfTwo)
