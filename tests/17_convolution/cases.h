/**
 * @file
 * @brief A convolution's test case: its tensors, and their float64 reference.
 *
 * All values lie on a coarse grid, so every sum is exact in fp32 in any order. A result must then
 * be the reference, rounded once.
 */
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "harness/suite.h"
#include "operators/convolution.h"

namespace workbook::harness {

/// What a case asks for besides the output.
enum class Extra { kNothing, kStatistics, kNorm };

/// One call. By default it is what every teaching step gets.
struct Case {
  int samples = 1;           ///< The batch size.
  Extent size;               ///< Of the input.
  int in = 32;               ///< Its channels.
  int out = 32;              ///< Those of the output.
  Extent kernel{1, 3, 3};    ///< See Args.
  Extent stride;             ///< Likewise.
  Extent before{0, 1, 1};    ///< The padding there.
  Extent after{0, 1, 1};     ///< And there.
  bool upsamples = false;    ///< See Args.
  bool repeats = false;      ///< Args::repeats_frames.
  int cached = 0;            ///< Args::cache_frames.
  bool has_addends = false;  ///< Whether there are an embedding and a residual.
  bool is_torchs = false;    ///< Whether the weight is contiguous, and not channels-last.
  bool clamps = false;       ///< The norm is Wan's, with only a weight. Else it has all but that.
  bool has_fine_weights = false;   ///< They use all of bf16's bits, so upsampling's sums round.
  float mean = 0.0F;               ///< Of the bias.
  Extra extra = Extra::kNothing;   ///< See Extra.
  DType dtype = DType::kBFloat16;  ///< Of all tensors.
  Layout inputs;                   ///< Of the input and the cache.
  Layout outputs;                  ///< Of the results and the residual.

  /// That of the output.
  Extent output_size() const {
    const auto along = [&](int Extent::* axis, int factor) {
      return factor * ((size.*axis + before.*axis + after.*axis - kernel.*axis) / stride.*axis + 1);
    };
    const int factor = upsamples ? 2 : 1;
    return {along(&Extent::frames, 1), along(&Extent::height, factor),
            along(&Extent::width, factor)};
  }
};

/// The case in words.
inline std::string describe(const Case& given) {
  const auto shape = [](const Extent& extent, bool has_frames) {
    return text(has_frames ? text(extent.frames, "x") : "", extent.height, "x", extent.width);
  };
  const bool is_video = given.kernel.frames > 1 || given.size.frames > 1;
  return text(given.samples, " x ", shape(given.size, is_video), " pixels, ", given.in, " to ",
              given.out, " channels of ", name_of(given.dtype), ", ", shape(given.kernel, is_video),
              " taps", given.stride.pixels() > 1 ? ", stride " + shape(given.stride, is_video) : "",
              given.upsamples ? ", upsampled" : "", given.repeats ? ", end frames repeated" : "",
              given.cached > 0 ? text(", ", given.cached, " cached frames") : "",
              " (a row of a tensor is a pixel)");
}

/// The nearest number of type @p dtype.
inline double rounded(DType dtype, double value) {
  const double unit = ulp(dtype, value);
  return std::nearbyint(value / unit) * unit;
}

/// A mistake that the reference can make, so that a wrong output is recognised.
enum class Slip {
  kNone,
  kFlipped,
  kTransposed,
  kUnshifted,
  kOnlyBias,
  kNoAddends,
  kNoCache,
  kRepeatsInput,
  kWrapsRows,
  kWrapsSamples
};

/// The values of a case. A large image repeats after kPeriod pixels, and its weight after as many
/// output channels, so that its reference is quick.
class Operands {
 public:
  static constexpr int kPeriod = 37;  ///< A prime that is longer than any side of a patch.

  /// Draws them.
  Operands(const Case& given, Random& random)
      : given_(given),
        period_(given.size.pixels() * given.in * given.out > 1 << 24 ? kPeriod : 1 << 20),
        tile_{given.cached + given.size.frames, std::min(given.size.height, period_),
              std::min(given.size.width, period_)} {
    const std::int64_t k = given.kernel.pixels() * given.in;
    const float weight_step = std::exp2(-3 - std::round(std::log2(static_cast<float>(k)) / 2));
    pixels_ = draw(random, given.samples * tile_.pixels() * given.in, 1.0F / 8);
    taps_ = draw(random, std::min(given.out, period_) * k, weight_step);
    if (given.has_fine_weights) {
      for (float& tap : taps_) tap += static_cast<float>(random.integer(0, 7)) * weight_step / 8;
    }
    bias = draw(random, given.out, 1.0F / 8);
    if (given.mean != 0.0F) {
      for (float& value : bias) value = std::round(value + given.mean);  // So that bf16 holds it.
    }
    if (!given.has_addends) return;
    embedding = draw(random, std::int64_t{given.samples} * given.out, 1.0F / 8);
    residual = draw(random, given.samples * given.output_size().pixels() * given.out, 1.0F / 8);
  }

  /// So many multiples of @p step, of about 8 steps and at most 31.
  static std::vector<float> draw(Random& random, std::int64_t count, float step) {
    std::vector<float> values = random.bell(count);
    for (float& value : values) value = std::clamp(std::round(8 * value), -31.0F, 31.0F) * step;
    return values;
  }

  /// So many @p frames of each sample, from @p first on. Those of the cache are negative.
  std::vector<float> video(int first, int frames) const {
    std::vector<float> values;
    for_each_pixel({frames, given_.size.height, given_.size.width}, [&](int n, int t, int y,
                                                                        int x) {
      values.insert(values.end(), pixel(n, first + t, y, x), pixel(n, first + t, y, x) + given_.in);
    });
    return values;
  }

  /// The weight, in the order that Case::is_torchs chooses.
  std::vector<float> weight() const {
    const std::int64_t taps = given_.kernel.pixels();
    std::vector<float> values;
    for (int out = 0; out < given_.out; ++out) {
      for (std::int64_t i = 0; i < taps * given_.in; ++i) {
        values.push_back(given_.is_torchs ? tap(out, i % taps)[i / taps] : tap(out, 0)[i]);
      }
    }
    return values;
  }

  /// The unrounded output.
  std::vector<double> reference(Slip slip = Slip::kNone) const {
    const Extent size = given_.output_size();
    // Away from the edges, the output repeats too.
    const int period = period_ * (given_.upsamples ? 2 : 1);
    const auto like = [&](int i, int length) {
      return i < 2 || i >= length - 2 ? i : 2 + (i - 2) % period;
    };
    std::map<std::array<int, 4>, std::vector<double>> known;
    std::vector<double> values;
    for_each_pixel(size, [&](int n, int t, int y, int x) {
      auto& sums = known[{n, t, like(y, size.height), like(x, size.width)}];
      if (sums.empty()) sums = products(n, t, y, x, slip);
      for (int out = 0; out < given_.out; ++out) {
        const bool adds = given_.has_addends && slip != Slip::kNoAddends;
        const double addends = adds ? embedding[n * given_.out + out] + residual[values.size()] : 0;
        values.push_back(sums[out % period_] + bias[out] + addends);
      }
    });
    return values;
  }

  std::vector<float> bias;       ///< `[out]`
  std::vector<float> embedding;  ///< `[samples, out]`
  std::vector<float> residual;   ///< Like the output.

 private:
  template <typename Visit>
  void for_each_pixel(const Extent& size, const Visit& visit) const {
    for (int i = 0; i < given_.samples * size.frames * size.height; ++i) {
      const int image = i / size.height;
      for (int x = 0; x < size.width; ++x) {
        visit(image / size.frames, image % size.frames, i % size.height, x);
      }
    }
  }

  const float* pixel(std::int64_t n, int t, int y, int x) const {
    const std::int64_t line = (n * tile_.frames + given_.cached + t) * tile_.height + y % period_;
    return &pixels_[(line * tile_.width + x % period_) * given_.in];
  }

  const float* tap(int out, std::int64_t index) const {
    return &taps_[(out % period_ * given_.kernel.pixels() + index) * given_.in];
  }

  /// The row or column that @p tap of output @p i reads.
  int source(int Extent::* axis, int i, int tap, Slip slip) const {
    const int padding = slip == Slip::kUnshifted ? 0 : given_.before.*axis;
    return (given_.upsamples ? (i + tap + 1) / 2 : i * given_.stride.*axis + tap) - padding;
  }

  /// Carries an @p inner index that lies outside its @p length into the @p outer one.
  static void wrap(int& inner, int length, int& outer) {
    const int carry = inner < 0 ? -1 : inner / length;
    inner -= carry * length;
    outer += carry;
  }

  /// The rounded sum of the 3x3 taps that read the same pixel as tap @p own, if it is the first of
  /// them. Otherwise zeros.
  std::vector<float> folded(int out, int y, int x, int own) const {
    const auto pixel_of = [&](int i) {
      return std::pair(source(&Extent::height, y, i / 3, Slip::kNone),
                       source(&Extent::width, x, i % 3, Slip::kNone));
    };
    std::vector<float> sums(given_.in);
    for (int i = 0; i < 9; ++i) {
      if (pixel_of(i) != pixel_of(own)) continue;
      if (i < own) return sums;
      std::transform(sums.begin(), sums.end(), tap(out, i), sums.begin(), std::plus());
    }
    for (float& sum : sums) sum = static_cast<float>(rounded(given_.dtype, sum));
    return sums;
  }

  std::vector<double> products(int n, int t, int y, int x, Slip slip) const {
    std::vector<double> sums(std::min(given_.out, period_));
    const int side = given_.kernel.width;
    const int first = slip == Slip::kNoCache ? 0 : -given_.cached;
    for (int i = 0; i < given_.kernel.pixels() && slip != Slip::kOnlyBias; ++i) {
      const int dt = i / side / side;
      int frame = t * given_.stride.frames + dt - given_.before.frames;
      if (given_.repeats && slip == Slip::kRepeatsInput && frame < first) frame = 0;
      if (given_.repeats && slip != Slip::kNoCache)
        frame = std::clamp(frame, first, given_.size.frames - 1);
      int sample = n;
      int row = source(&Extent::height, y, i / side % side, slip);
      int column = source(&Extent::width, x, i % side, slip);
      if (slip == Slip::kWrapsRows) wrap(column, given_.size.width, row);
      if (slip == Slip::kWrapsSamples) wrap(row, given_.size.height, sample);
      if (sample < 0 || sample >= given_.samples) continue;
      if (frame < first || frame >= given_.size.frames || row < 0 || row >= given_.size.height ||
          column < 0 || column >= given_.size.width) {
        continue;
      }
      const int own = slip == Slip::kFlipped      ? static_cast<int>(given_.kernel.pixels()) - 1 - i
                      : slip == Slip::kTransposed ? (dt * side + i % side) * side + i / side % side
                                                  : i;
      const float* const values = pixel(sample, frame, row, column);
      for (std::size_t out = 0; out < sums.size(); ++out) {
        const std::vector<float> summed = given_.has_fine_weights
                                              ? folded(static_cast<int>(out), y, x, own)
                                              : std::vector<float>();
        const float* const weights =
            summed.empty() ? tap(static_cast<int>(out), own) : summed.data();
        sums[out] += std::inner_product(values, values + given_.in, weights, 0.0);
      }
    }
    return sums;
  }

  Case given_;
  int period_;
  Extent tile_;
  std::vector<float> pixels_;
  std::vector<float> taps_;
};

/// A tensor with a row for each pixel of so many @p samples of @p size.
inline TensorSpec video_spec(DType dtype, int samples, const Extent& size, int channels,
                             Layout layout) {
  if (layout.group_gap != 0) layout.group_rows = size.width;
  return {dtype, samples * size.pixels(), channels, layout};
}

/// The view of a tensor from video_spec().
template <typename View>
View video_view(const Tensor& tensor, const Extent& size) {
  const TensorSpec& spec = tensor.spec();
  const std::int64_t pixel = spec.width + spec.layout.row_gap;
  const std::int64_t row = size.width * pixel + spec.layout.group_gap;
  return {tensor.rows().data, row * size.height * size.frames, row * size.height, row, pixel};
}

}  // namespace workbook::harness
