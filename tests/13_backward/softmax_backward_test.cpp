/**
 * @file
 * @brief What step 8 of chapter 13 must get right.
 */
#include "operators/softmax_backward.h"

#include <cmath>
#include <cstddef>
#include <vector>

#include "harness/suite.h"

namespace workbook::harness {
namespace {

struct Case {
  std::int64_t rows = 1;
  std::int64_t width = 1;
  DType dtype = DType::kBFloat16;
  Layout output;
  Layout grad_output;
  Layout grad_input;
};

/// Rows that add up to 1. One element in six is masked, and so exactly 0.
std::vector<float> probabilities(const Case& given, Random& random) {
  std::vector<float> values = random.bell(given.rows * given.width);
  for (auto row = values.begin(); row != values.end(); row += given.width) {
    double sum = 0.0;
    for (auto x = row; x != row + given.width; ++x) {
      *x = *x < -1 && x != row ? 0.0F : std::exp(*x);
      sum += *x;
    }
    for (auto x = row; x != row + given.width; ++x) *x = static_cast<float>(*x / sum);
  }
  return values;
}

Expectation expectation(const std::vector<float>& y, const std::vector<float>& dy,
                        std::size_t width) {
  Expectation expected{.relative = 2 * kFloatEpsilon};
  std::vector<double> without_sum;
  for (std::size_t start = 0; start < y.size(); start += width) {
    double sum = 0.0;
    double size_of_terms = 0.0;
    for (std::size_t i = start; i < start + width; ++i) {
      sum += double{y[i]} * dy[i];
      size_of_terms += std::abs(double{y[i]} * dy[i]);
    }
    for (std::size_t i = start; i < start + width; ++i) {
      expected.values.push_back(y[i] * (dy[i] - sum));
      // The sum's rounding errors stay when the difference cancels.
      expected.allowances.push_back(static_cast<float>(16 * kFloatEpsilon * size_of_terms * y[i]));
      without_sum.push_back(double{y[i]} * dy[i]);
    }
  }
  const auto is_unbalanced = [width](const std::vector<float>& actual) {
    double sum = 0.0;
    double size = 0.0;
    for (std::size_t i = 0; i < width; ++i) {
      sum += actual[i];
      size += std::abs(actual[i]);
    }
    return std::abs(sum) > 0.03 * size;
  };
  expected.suspects = {
      {"the row's sum is 0, or is left out.",
       [without_sum](const std::vector<float>& actual) { return resembles(actual, without_sum); }},
      {"the gradients of a row do not add up to 0, as they must. A logit moves every probability "
       "of its row, not only its own.",
       is_unbalanced}};
  return expected;
}

Trial make_trial(const Case& given, Random& random) {
  Trial trial(text(given.rows, 'x', given.width, ' ', name_of(given.dtype),
                   describe("output", given.output), describe("grad_output", given.grad_output),
                   describe("grad_input", given.grad_input)));
  const auto spec = [&](const Layout& layout) {
    return TensorSpec{given.dtype, given.rows, given.width, layout};
  };
  // With a mean of 0, a wide row's sum would be too small to be missed.
  std::vector<float> incoming = random.bell(given.rows * given.width);
  for (float& value : incoming) value += 1;
  const Tensor& output = trial.input("output", spec(given.output), probabilities(given, random));
  const Tensor& grad_output = trial.input("grad_output", spec(given.grad_output), incoming);
  const Tensor& grad_input = trial.output("grad_input", spec(given.grad_input));
  trial.expect(grad_input,
               expectation(output.initial_values(), grad_output.initial_values(), given.width));
  trial.call("softmax_backward", softmax_backward::Args{.dtype = given.dtype,
                                                        .rows = given.rows,
                                                        .width = static_cast<int>(given.width),
                                                        .output = output.const_rows(),
                                                        .grad_output = grad_output.const_rows(),
                                                        .grad_input = grad_input.rows()});
  return trial;
}

TEST(SoftmaxBackward, EveryTeamAndType) {
  Random random;
  for (const DType dtype : kAllDTypes) {
    for (const int width : {256, 1, 7, 8, 40, 77, 128, 1001, 1032, 8200}) {
      ASSERT_TRUE(passes(make_trial({3, width, dtype}, random)));
    }
  }
}

TEST(SoftmaxBackward, AwkwardRowCounts) {
  Random random;
  for (const int rows : {0, 1, 67}) ASSERT_TRUE(passes(make_trial({rows, 40}, random)));
}

TEST(SoftmaxBackward, RowsThatFillAClusterOrOverflowIt) {
  Random random;
  for (const Case& given : {Case{1, 262144}, Case{1, 262148, DType::kFloat32}, Case{2, 65537}}) {
    ASSERT_TRUE(passes(make_trial(given, random)));
  }
}

TEST(SoftmaxBackward, EachTensorInEachLayout) {
  Random random;
  for (const Layout& layout : kAwkwardLayouts) {
    for (Layout Case::* const tensor : {&Case::output, &Case::grad_output, &Case::grad_input}) {
      Case given{5, random.integer(1, 200) * 8, random.pick(kAllDTypes)};
      given.*tensor = layout;
      ASSERT_TRUE(passes(make_trial(given, random)));
    }
  }
}

}  // namespace

Trial make_measured_trial(Size size, Random& random) {
  return make_trial({size == Size::kTimed ? 8192 : 16, 4096}, random);
}

}  // namespace workbook::harness
