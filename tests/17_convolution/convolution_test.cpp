/**
 * @file
 * @brief What every convolution of chapter 17 must get right.
 */
#include <memory>

#include "cases.h"

namespace workbook::harness {
namespace {

using convolution::Args;
using convolution::kStatisticsChannels;

constexpr float kNormEpsilon = 0.01F;

Expectation output_expectation(const Case& given, const std::shared_ptr<const Operands>& operands) {
  const std::pair<Slip, const char*> slips[] = {
      {Slip::kOnlyBias, "the output holds only the bias and the other addends."},
      {Slip::kNoAddends, "the embedding and the residual are missing."},
      {Slip::kNoCache, "the frames before and after the input count as zeros."},
      {Slip::kRepeatsInput,
       "the input's first frame is repeated, but the cache's comes before it."},
      {Slip::kWrapsRows, "the padding on the left and the right holds pixels of the next row."},
      {Slip::kWrapsSamples, "the padding above and below holds rows of the next sample."},
      {Slip::kFlipped, "the taps are mirrored. Tap 0 reads the pixel above and to the left."},
      {Slip::kTransposed, "the rows and the columns of the taps are swapped."},
      {Slip::kUnshifted,
       "the padding is missing. The first tap reads row y - 1 and column x - 1."}};
  Expectation expected{.values = operands->reference()};
  expected.inputs_of = [size = given.output_size(), channels = given.out](std::size_t index) {
    const auto pixel = static_cast<std::int64_t>(index) / channels;
    const std::int64_t image = pixel / size.width / size.height;
    return text("the taps of sample ", image / size.frames,
                size.frames > 1 ? text(", frame ", image % size.frames) : "",
                ", y = ", pixel / size.width % size.height, ", x = ", pixel % size.width);
  };
  for (const auto& [slip, cause] : slips) {
    expected.suspects.push_back({cause, [operands, slip](const std::vector<float>& actual) {
                                   const std::vector<double> wrong = operands->reference(slip);
                                   return wrong != operands->reference() &&
                                          resembles(actual, wrong);
                                 }});
  }
  return expected;
}

/// The Welford states of @p output, as Args::statistics holds them.
std::vector<double> states_of(const Case& given, const std::vector<double>& output) {
  const std::int64_t pixels = given.output_size().pixels();
  const std::int64_t count = pixels * kStatisticsChannels;
  std::vector<double> states;
  for (int first = 0; first < given.samples * given.out; first += kStatisticsChannels) {
    const double* const own = &output[first / given.out * pixels * given.out + first % given.out];
    double sum = 0.0;
    double squares = 0.0;
    for (std::int64_t i = 0; i < count; ++i) {
      const double distance =
          own[i / kStatisticsChannels * given.out + i % kStatisticsChannels] - given.mean;
      sum += distance;
      squares += distance * distance;
    }
    const auto n = static_cast<double>(count);
    states.insert(states.end(), {n, given.mean + sum / n, squares - sum * sum / n, 0.0});
  }
  return states;
}

Expectation statistics_expectation(const Case& given, const std::vector<double>& output) {
  constexpr double kTolerance = 1e-4;
  std::vector<double> stored = output;
  for (double& value : stored) value = rounded(given.dtype, value);
  Expectation expected{
      .values = states_of(given, stored), .relative = kTolerance, .absolute = kTolerance};
  expected.inputs_of = [](std::size_t index) {
    return std::string(std::array{"the count", "the mean", "m2", "unused"}[index % 4]);
  };
  const auto count = static_cast<float>(given.output_size().pixels() * kStatisticsChannels);
  expected.suspects = {
      {"twice as many values are counted as there are. Are lanes with other channels merged?",
       [count](const std::vector<float>& actual) { return actual[0] == 2 * count; }},
      {"pixels beyond the edge of the image are counted.",
       [count](const std::vector<float>& actual) { return actual[0] > count; }},
      {"some values are not counted. Every lane must take part in every shuffle, even one whose "
       "pixels lie outside.",
       [count](const std::vector<float>& actual) { return actual[0] < count; }},
      {"these are the statistics of the sums in fp32. They must be those of the rounded output.",
       [unrounded = states_of(given, output)](const std::vector<float>& actual) {
         return std::ranges::equal(actual, unrounded, [](double found, double state) {
           return std::abs(found - state) <= kTolerance * (1 + std::abs(state));
         });
       }}};
  return expected;
}

/// Adds the norm's operands to @p trial, and expects @p result to be the norm of @p output.
convolution::PixelNorm add_norm(Trial& trial, const Case& given, const Tensor& result,
                                const std::vector<double>& output, Random& random) {
  const Extent size = given.output_size();
  const std::vector<float> gains =
      Operands::draw(random, std::int64_t{given.samples} * given.out, 0.125F);
  const std::vector<float> shifts = Operands::draw(random, std::ssize(gains), 0.125F);
  const auto add = [&](const char* name, const std::vector<float>& values) {
    const Tensor& tensor = trial.input(name, {given.dtype, given.samples, given.out}, values);
    return convolution::PerChannel{tensor.const_rows().data, given.out};
  };
  // With this epsilon, the clamp holds for about half of the pixels.
  const float epsilon =
      given.clamps ? 1.4F * std::sqrt(static_cast<float>(given.out)) : kNormEpsilon;
  convolution::PixelNorm norm{true, epsilon, given.clamps};
  (given.clamps ? norm.weight : norm.scale) = add(given.clamps ? "gamma" : "scale", gains);
  if (!given.clamps) norm.shift = add("shift", shifts);

  Expectation expected{.relative = 1e-5, .absolute = 1e-5};
  for (std::size_t start = 0; start < output.size(); start += given.out) {
    const double* const pixel = &output[start];
    const double mean = std::inner_product(pixel, pixel + given.out, pixel, 0.0) / given.out;
    const double rms = given.clamps ? std::max(std::sqrt(mean), epsilon / std::sqrt(given.out))
                                    : std::sqrt(mean + epsilon);
    for (int out = 0; out < given.out; ++out) {
      const std::size_t own = start / given.out / size.pixels() * given.out + out;
      const double y = given.clamps ? pixel[out] / rms * gains[own]
                                    : pixel[out] / rms * (1 + gains[own]) + shifts[own];
      expected.values.push_back(y / (1 + std::exp(-y)));
    }
  }
  trial.expect(result, std::move(expected));
  return norm;
}

struct Call {
  Trial trial;
  Args args;
};

Call make_call(const Case& given, Random& random) {
  const auto operands = std::make_shared<const Operands>(given, random);
  const Extent size = given.output_size();
  Trial trial(describe(given));
  const auto add_frames = [&](const char* name, int first, int frames) {
    const Extent extent{frames, given.size.height, given.size.width};
    Layout layout = given.inputs;
    layout.row_gap += -given.in & (kVideoVector - 1);
    const TensorSpec spec = video_spec(given.dtype, given.samples, extent, given.in, layout);
    return video_view<ConstVideo>(trial.input(name, spec, operands->video(first, frames)), extent);
  };
  const auto add_rows = [&](const char* name, std::int64_t rows, const std::vector<float>& values) {
    const std::int64_t width = rows == 0 ? 0 : std::ssize(values) / rows;
    return trial.input(name, {given.dtype, rows, width}, values).const_rows().data;
  };
  const std::int64_t taps = given.kernel.pixels();
  const std::int64_t column = given.is_torchs ? 1 : given.in;
  const std::int64_t row = column * given.kernel.width;
  Args args{.dtype = given.dtype,
            .samples = given.samples,
            .in_channels = given.in,
            .out_channels = given.out,
            .input_size = given.size,
            .output_size = size,
            .kernel = given.kernel,
            .stride = given.stride,
            .padding = given.before,
            .upsamples = given.upsamples,
            .repeats_frames = given.repeats,
            .cache_frames = given.cached,
            .input = add_frames("input", 0, given.size.frames),
            .weight = {add_rows("weight", given.out, operands->weight()), taps * given.in,
                       row * given.kernel.height, row, column, given.is_torchs ? taps : 1},
            .bias = {add_rows("bias", 1, operands->bias)}};
  if (given.cached > 0) args.cache = add_frames("cache", -given.cached, given.cached);
  const TensorSpec spec = video_spec(given.dtype, given.samples, size, given.out, given.outputs);
  if (given.has_addends) {
    args.embedding = {add_rows("embedding", given.samples, operands->embedding), given.out};
    args.residual = video_view<ConstVideo>(trial.input("residual", spec, operands->residual), size);
  }

  Expectation expected = output_expectation(given, operands);
  const Tensor& output = trial.output("output", spec);
  args.output = video_view<Video>(output, size);
  if (given.extra == Extra::kStatistics) {
    const std::int64_t entries = given.samples * given.out / kStatisticsChannels;
    const Tensor& statistics = trial.output("statistics", {DType::kFloat32, entries, 4});
    args.statistics = statistics.rows().as<float4>();
    trial.expect(statistics, statistics_expectation(given, expected.values));
  }
  if (given.extra == Extra::kNorm) {
    args.norm = add_norm(trial, given, output, expected.values, random);
  } else {
    trial.expect(output, std::move(expected));
  }
  if (const std::int64_t bytes = workspace_bytes(args); bytes > 0) {
    args.workspace = trial.output("workspace", {DType::kFloat32, 1, bytes / 4}).rows().data;
  }
  trial.call("convolution", args);
  return {std::move(trial), args};
}

/// @p given with what the step under test adds to the plain case.
Case for_step(Case given) {
  given.upsamples = options().limit("upsamples", 0) != 0;
  if (options().limit("fuses", 0) != 0) {
    given.has_addends = true;
    given.extra = Extra::kStatistics;
  }
  return given;
}

::testing::AssertionResult passes(const Case& given) {
  Random random;
  return passes(make_call(given, random).trial);
}

/// A thread for each output takes the simulator too long on several tiles.
bool is_slow() { return device::is_simulator() && options().limit("direct", 0) != 0; }

TEST(Convolution, OnePixel) { ASSERT_TRUE(passes(for_step({1, {1, 1, 1}}))); }

TEST(Convolution, PartOfAPatch) { ASSERT_TRUE(passes(for_step({1, {1, 3, 5}}))); }

TEST(Convolution, NoSampleSeesItsNeighbour) { ASSERT_TRUE(passes(for_step({2, {1, 2, 3}}))); }

TEST(Convolution, SeveralPatchesEachWay) {
  ASSERT_TRUE(passes(for_step({1, {1, is_slow() ? 2 : 19, 17}})));
}

TEST(Convolution, SeveralTilesOfChannels) {
  ASSERT_TRUE(passes(for_step({1, {1, 2, 2}, 32, 160})));
}

TEST(Convolution, EnoughKTilesToWrapThePipeline) {
  ASSERT_TRUE(passes(for_step({1, {1, 2, 2}, 128})));
}

TEST(Convolution, RandomShape) {
  Random random;
  const auto side = [&] { return static_cast<int>(random.integer(1, is_slow() ? 4 : 18)); };
  ASSERT_TRUE(passes(for_step({1, {1, side(), side()}, random.pick({32, 64}), 32})));
}

TEST(Convolution, EmptyBatch) { ASSERT_TRUE(passes(for_step({0, {1, 2, 2}}))); }

TEST(Convolution, ALayerOfAVae) {
  if (device::is_simulator()) GTEST_SKIP() << "too large for the simulator";
  ASSERT_TRUE(passes(for_step({2, {1, 139, 150}, 128, 256})));
}

TEST(Convolution, StatisticsOfValuesWithALargeMean) {
  if (!options().production && options().limit("fuses", 0) == 0) GTEST_SKIP() << "not in this step";
  ASSERT_TRUE(passes({.size = {1, 9, 18}, .mean = 200.0F, .extra = Extra::kStatistics}));
}

TEST(Convolution, FoldedWeightsAreRoundedOnce) {
  if (!options().production && options().limit("upsamples", 0) == 0)
    GTEST_SKIP() << "not in this step";
  ASSERT_TRUE(passes({.size = {1, 2, 3}, .upsamples = true, .has_fine_weights = true}));
}

using ConvolutionProduction = ProductionTest;

/// A causal 3x3x3 convolution of so many @p frames.
Case causal(int frames, int cached) {
  return {
      .size = {frames, 3, 4}, .in = 8, .kernel = {3, 3, 3}, .before = {2, 1, 1}, .cached = cached};
}

TEST_F(ConvolutionProduction, TheCacheAndZerosPadInTime) {
  for (const int cached : {2, 1, 0}) ASSERT_TRUE(passes(causal(cached + 1, cached)));
}

TEST_F(ConvolutionProduction, TheEndFramesPadInTime) {
  Case given = causal(2, 0);
  given.repeats = true;
  given.before.frames = given.after.frames = 1;
  ASSERT_TRUE(passes(given));
  given.before.frames = 2;
  given.cached = 1;
  ASSERT_TRUE(passes(given));
}

TEST_F(ConvolutionProduction, StridesOfTwo) {
  ASSERT_TRUE(passes({.size = {1, 35, 6}, .stride = {1, 2, 2}}));
  ASSERT_TRUE(passes({.size = {1, 4, 36}, .out = 3, .stride = {1, 2, 2}, .before = {0, 0, 0}}));
  Case given = causal(3, 1);
  given.stride = {2, 2, 2};
  ASSERT_TRUE(passes(given));
}

TEST_F(ConvolutionProduction, OneTapInSpace) {
  constexpr Extent kNone{0, 0, 0};
  ASSERT_TRUE(passes({1, {1, 5, 7}, 64, 32, {1, 1, 1}, {}, kNone, kNone}));
  ASSERT_TRUE(passes({1, {3, 2, 2}, 4, 4, {3, 1, 1}, {2, 1, 1}, {2, 0, 0}, kNone}));
}

TEST_F(ConvolutionProduction, PointwisePatchesRunOnFromRowToRow) {
  Case given = causal(1, 1);
  given.size = {1, 9, 30};
  given.kernel = {3, 1, 1};
  given.before = {2, 0, 0};
  given.after = {0, 0, 0};
  given.has_addends = true;
  given.extra = Extra::kStatistics;
  ASSERT_TRUE(passes(given));
  given.outputs = {.group_gap = 16};  // Now they cannot.
  ASSERT_TRUE(passes(given));
}

TEST_F(ConvolutionProduction, Upsampling) {
  ASSERT_TRUE(passes({.size = {1, 3, 9}, .upsamples = true, .extra = Extra::kStatistics}));
  Case given = causal(1, 1);
  given.upsamples = given.is_torchs = true;
  given.before = {2, 0, 0};
  given.after = {0, 0, 0};
  ASSERT_TRUE(passes(given));
}

TEST_F(ConvolutionProduction, FewChannelsAtEitherEnd) {
  ASSERT_TRUE(passes({.size = {1, 4, 5}, .in = 3, .out = 40, .is_torchs = true}));
  ASSERT_TRUE(passes({.samples = 2, .size = {1, 17, 29}, .out = 3, .has_addends = true}));
  ASSERT_TRUE(passes({.size = {1, 3, 4}, .in = 4, .out = 12, .dtype = DType::kFloat16}));
}

TEST_F(ConvolutionProduction, NormsAtEveryWidth) {
  for (const int out : {24, 96, 128, 152, 192}) {
    ASSERT_TRUE(passes({.samples = out == 24 ? 2 : 1,
                        .size = {1, 9, 3},
                        .in = 8,
                        .out = out,
                        .has_addends = out % 64 == 0,
                        .clamps = out % 96 == 0,
                        .extra = Extra::kNorm,
                        .dtype = out % 32 == 0 ? DType::kBFloat16 : DType::kFloat16}));
  }
}

TEST_F(ConvolutionProduction, PatchesOfEveryShape) {
  for (const Extent size : {Extent{1, 31, 7}, Extent{1, 15, 14}, Extent{1, 7, 30}}) {
    ASSERT_TRUE(
        passes({.size = size, .out = 72, .has_addends = true, .extra = Extra::kStatistics}));
  }
}

TEST_F(ConvolutionProduction, StatisticsOfTheWidestTiles) {
  // With a whole wave of patches, the scheduler leaves the channels in one tile.
  constexpr Extent kNone{0, 0, 0};
  Case given{67, {1, 1, 2}, 8, 152, {1, 1, 1}, {}, kNone, kNone};
  given.has_addends = true;
  given.extra = Extra::kStatistics;
  ASSERT_TRUE(passes(given));
}

TEST_F(ConvolutionProduction, BlocksThatTakeSeveralTiles) {
  // A first frame has too few k-tiles for a stagger, and the others have enough.
  Case given = causal(3, 0);
  given.samples = 45;
  given.size = {3, 1, 2};
  given.kernel = {3, 1, 1};
  given.before = {2, 0, 0};
  given.after = {0, 0, 0};
  given.in = device::is_simulator() ? 96 : 160;
  given.extra = Extra::kStatistics;
  ASSERT_TRUE(passes(given));
}

TEST_F(ConvolutionProduction, ViewsWithGaps) {
  Case given{.samples = 2, .size = {1, 3, 4}, .has_addends = true};
  given.inputs = given.outputs = {.offset = 8, .row_gap = 8, .group_gap = 16};
  ASSERT_TRUE(passes(given));
  given.outputs = {.offset = 1, .row_gap = 3};
  ASSERT_TRUE(passes(given));
}

TEST_F(ConvolutionProduction, LayersOfVideoVaes) {
  if (device::is_simulator()) GTEST_SKIP() << "too large for the simulator";
  for (const int channels : {96, 160, 192}) {
    Case given = causal(2, 1);
    given.size = {2, 120, 205};
    given.in = given.out = channels;
    given.has_addends = given.is_torchs = true;
    given.extra = channels == 160 ? Extra::kStatistics : Extra::kNorm;
    ASSERT_TRUE(passes(given));
  }
}

TEST_F(ConvolutionProduction, RefusesWhatItCannotTake) {
  Random random;
  const Call call = make_call({1, {1, 2, 2}}, random);
  const std::pair<const char*, void (*)(Args&)> changes[] = {
      {"fp32", [](Args& args) { args.dtype = DType::kFloat32; }},
      {"5x5 taps", [](Args& args) { args.kernel = {1, 5, 5}; }},
      {"a stride of 3", [](Args& args) { args.stride = {1, 3, 3}; }},
      {"a padding of 2", [](Args& args) { args.padding.width = 2; }},
      {"a cache with no taps in time", [](Args& args) { args.cache_frames = 1; }},
      {"a frame that reads nothing", [](Args& args) { args.output_size.frames = 2; }},
      {"misaligned pixels", [](Args& args) { args.input.pixel_stride = 36; }},
      {"no workspace", [](Args& args) { args.upsamples = true; }},
      {"no output", [](Args& args) { args.output = {}; }},
  };
  ASSERT_TRUE(passes(call.trial));
  for (const auto& [name, change] : changes) {
    Args args = call.args;
    change(args);
    ASSERT_EQ(launcher<Args>("convolution")(args, trial_stream()), cudaErrorInvalidValue) << name;
  }
}

}  // namespace

Trial make_measured_trial(Size size, Random& random) {
  const bool upsamples = options().limit("upsamples", 0) != 0;
  const int side = upsamples ? 128 : 256;
  // Step 6 is judged by its products, so its case fills a tile.
  const Case counted = is_slow()   ? Case{1, {1, 4, 4}}
                       : upsamples ? Case{1, {1, 16, 16}, 32, 128}
                                   : Case{1, {1, 16, 16}, 64, 64};
  const Case given = for_step(size == Size::kTimed ? Case{1, {1, side, side}, 256, 256} : counted);
  Trial trial = make_call(given, random).trial;
  trial.set_flops(2.0 * static_cast<double>(given.output_size().pixels()) * 9 * given.in *
                  given.out);
  return trial;
}

}  // namespace workbook::harness
