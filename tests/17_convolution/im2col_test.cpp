/**
 * @file
 * @brief What chapter 17's im2col must get right.
 */
#include "operators/im2col.h"

#include "cases.h"

namespace workbook::harness {
namespace {

using im2col::kTaps;

/// The rows of the output. With @p has_taps_first, a row is ordered by tap and then by channel.
std::vector<double> unfolded(const Case& given, const std::vector<float>& input,
                             bool has_taps_first) {
  const Extent size = given.output_size();
  std::vector<double> values;
  for (std::int64_t pixel = 0; pixel < given.samples * size.pixels(); ++pixel) {
    const std::int64_t sample = pixel / size.pixels();
    const std::int64_t top =
        pixel / size.width % size.height * given.stride.width - given.before.width;
    const std::int64_t left = pixel % size.width * given.stride.width - given.before.width;
    for (int i = 0; i < kTaps * given.in; ++i) {
      const int tap = has_taps_first ? i / given.in : i % kTaps;
      const std::int64_t y = top + tap / 3;
      const std::int64_t x = left + tap % 3;
      const bool is_inside = y >= 0 && y < given.size.height && x >= 0 && x < given.size.width;
      const std::int64_t first =
          ((sample * given.size.height + y) * given.size.width + x) * given.in;
      values.push_back(is_inside ? input[first + (has_taps_first ? i % given.in : i / kTaps)]
                                 : 0.0);
    }
  }
  return values;
}

Trial make_trial(const Case& given, Random& random) {
  Trial trial(describe(given));
  const Tensor& input = trial.input(
      "input", video_spec(given.dtype, given.samples, given.size, given.in, given.inputs),
      random.bell(given.samples * given.size.pixels() * given.in));
  const Extent size = given.output_size();
  const Tensor& output =
      trial.output("output", video_spec(given.dtype, given.samples, size, kTaps * given.in, {}));
  trial.call("im2col", im2col::Args{given.samples, given.in, given.size, size, given.stride.width,
                                    given.before.width, video_view<ConstVideo>(input, given.size),
                                    output.rows().data});
  const std::vector<float> values = input.initial_values();
  trial.expect(output,
               {.values = unfolded(given, values, false),
                .suspects = {{"a row is ordered by tap. The weight is ordered by channel first.",
                              [given, values](const std::vector<float>& actual) {
                                return resembles(actual, unfolded(given, values, true));
                              }}}});
  return trial;
}

::testing::AssertionResult passes(const Case& given) {
  Random random;
  return passes(make_trial(given, random));
}

TEST(Im2col, OnePixel) { ASSERT_TRUE(passes({1, {1, 1, 1}, 8})); }

TEST(Im2col, SeveralImagesAndBlocks) { ASSERT_TRUE(passes({2, {1, 5, 7}, 24})); }

TEST(Im2col, StridesOfTwoWithEitherPadding) {
  ASSERT_TRUE(passes({.size = {1, 7, 6}, .stride = {1, 2, 2}}));
  ASSERT_TRUE(passes({.size = {1, 6, 8}, .stride = {1, 2, 2}, .before = {0, 0, 0}}));
}

TEST(Im2col, AViewWithGaps) {
  ASSERT_TRUE(passes({.samples = 2,
                      .size = {1, 3, 4},
                      .dtype = DType::kFloat16,
                      .inputs = {.offset = 8, .row_gap = 8, .group_gap = 16}}));
}

TEST(Im2col, EmptyBatch) { ASSERT_TRUE(passes({0, {1, 2, 2}})); }

}  // namespace

Trial make_measured_trial(Size size, Random& random) {
  return make_trial(size == Size::kTimed ? Case{2, {1, 16, 16}, 1280} : Case{1, {1, 8, 8}, 64},
                    random);
}

}  // namespace workbook::harness
