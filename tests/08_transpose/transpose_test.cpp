/**
 * @file
 * @brief What every step of chapter 8 must get right. Nothing is rounded, so outputs must be exact.
 */
#include "operators/transpose.h"

#include "harness/suite.h"

namespace workbook::harness {
namespace {

/// A layout's `group_gap` lies between matrices.
struct Case {
  std::int64_t batch = 1;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  DType dtype = DType::kBFloat16;
  Layout input;
  Layout output;
};

Trial make_trial(const Case& given, Random& random);

/// A transpose hands any input through, so its values can simply be their own coordinates.
Probe make_probe() {
  constexpr int kSide = 128;
  const auto make = [] {
    Random random;
    return make_trial({1, kSide, kSide}, random);
  };
  return {"input", "patterned input", kSide, kSide, false, [=](const std::vector<float>& input) {
            return transposed(output_for({{"input", input}}, make), kSide);
          }};
}

Trial make_trial(const Case& given, Random& random) {
  const auto spec = [&](std::int64_t height, std::int64_t width, Layout layout) {
    layout.group_rows = layout.group_gap == 0 ? 0 : height;
    return TensorSpec{given.dtype, given.batch * height, width, layout};
  };
  const TensorSpec before = spec(given.rows, given.columns, given.input);
  const TensorSpec after = spec(given.columns, given.rows, given.output);
  Trial trial(text(given.batch, 'x', given.rows, 'x', given.columns, ' ', name_of(given.dtype),
                   describe("input", before.layout), describe("output", after.layout)));
  const std::int64_t area = given.rows * given.columns;
  const Tensor& input = trial.input("input", before, random.bell(given.batch * area));
  const Tensor& output = trial.output("output", after);
  const Rows from = input.rows();
  const Rows to = output.rows();
  trial.call(
      "transpose",
      transpose::Args{given.dtype,
                      given.batch,
                      given.rows,
                      given.columns,
                      {from.data, from.stride, given.rows * from.stride + given.input.group_gap},
                      {to.data, to.stride, given.columns * to.stride + given.output.group_gap}});

  // The bound is half an ulp, which no other value of the type is within.
  const std::vector<float> values = input.initial_values();
  Expectation moved{.values = std::vector<double>(values.size())};
  for (std::int64_t start = 0; start < given.batch * area; start += area) {
    for (std::int64_t row = 0; row < given.rows; ++row) {
      for (std::int64_t column = 0; column < given.columns; ++column) {
        moved.values[start + column * given.rows + row] =
            values[start + row * given.columns + column];
      }
    }
  }
  moved.suspects = {
      {"the elements are copied in their old order: rows and columns never swap.",
       [&input](const std::vector<float>& actual) { return actual == input.initial_values(); }}};
  trial.expect(output, std::move(moved));
  trial.set_probes({make_probe()});
  return trial;
}

/// The least length from @p length up that the step takes.
std::int64_t side(std::int64_t length) {
  const std::int64_t multiple = options().limit("side_multiple", 1);
  return (length + multiple - 1) / multiple * multiple;
}

TEST(Transpose, WholeTiles) {
  Random random;
  ASSERT_TRUE(passes(make_trial({1, 64, 64}, random)));
  ASSERT_TRUE(passes(make_trial({2, 128, 192}, random)));
  ASSERT_TRUE(passes(make_trial({2, 192, 128}, random)));
}

TEST(Transpose, RaggedEdges) {
  Random random;
  for (const int rows : {1, 31, 65}) {
    for (const int columns : {1, 33, 63, 130}) {
      ASSERT_TRUE(passes(make_trial({2, side(rows), side(columns)}, random)));
    }
  }
}

TEST(Transpose, RandomShapes) {
  Random random;
  for (int round = 0; round < 4; ++round) {
    const Case given{random.integer(1, 3), side(random.integer(1, 150)),
                     side(random.integer(1, 150))};
    ASSERT_TRUE(passes(make_trial(given, random)));
  }
}

TEST(Transpose, EmptyTensor) {
  Random random;
  ASSERT_TRUE(passes(make_trial({0, 8, 8}, random)));
  ASSERT_TRUE(passes(make_trial({2, 0, 8}, random)));
  ASSERT_TRUE(passes(make_trial({2, 8, 0}, random)));
}

using TransposeProduction = ProductionTest;

TEST_F(TransposeProduction, FewChannelsInBothDirections) {
  Random random;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const int channels : {1, 2, 3, 4, 8, 9, 16, 17}) {
      ASSERT_TRUE(passes(make_trial({2, channels, 1032, dtype}, random)));
      ASSERT_TRUE(passes(make_trial({2, 1032, channels, dtype}, random)));
    }
  }
}

TEST_F(TransposeProduction, FewChannelsInEachLayout) {
  Random random;
  for (const Layout& layout : kAwkwardLayouts) {
    for (Layout Case::* const tensor : {&Case::input, &Case::output}) {
      for (Case given : {Case{5, 3, 264}, Case{5, 264, 9}}) {
        given.*tensor = layout;
        ASSERT_TRUE(passes(make_trial(given, random)));
      }
    }
  }
}

TEST_F(TransposeProduction, EachTensorInEachLayout) {
  Random random;
  for (const DType dtype : kAllDTypes) {
    for (const Layout& layout : kAwkwardLayouts) {
      for (Layout Case::* const tensor : {&Case::input, &Case::output}) {
        Case given{2, 40, 72, dtype};
        given.*tensor = layout;
        ASSERT_TRUE(passes(make_trial(given, random)));
      }
    }
  }
}

TEST_F(TransposeProduction, AlignedRowsThatEndWithinAVector) {
  Random random;
  const Layout padded{.row_gap = 3};
  for (const DType dtype : kAllDTypes) {
    ASSERT_TRUE(passes(make_trial({2, 21, 24, dtype, {}, padded}, random)));
    ASSERT_TRUE(passes(make_trial({2, 24, 21, dtype, padded, {}}, random)));
  }
}

TEST_F(TransposeProduction, TensorsThatL2CannotHold) {
  Random random;
  // Just over 24 MiB, where the tiles get wider, and with a ragged edge on both sides.
  ASSERT_TRUE(passes(make_trial({2, 264, 23848}, random)));
  ASSERT_TRUE(passes(make_trial({2, 23844, 132, DType::kFloat32}, random)));
}

TEST_F(TransposeProduction, RandomCases) {
  Random random;
  for (int round = 0; round < 30; ++round) {
    const std::int64_t unit = random.pick({1, 4, 8});
    const Case given{random.integer(1, 3),         random.integer(1, 20) * unit,
                     random.integer(1, 20) * unit, random.pick(kAllDTypes),
                     random_layout(random),        random_layout(random)};
    ASSERT_TRUE(passes(make_trial(given, random)));
  }
}

}  // namespace

Trial make_measured_trial(Size size, Random& random) {
  return make_trial(size == Size::kTimed ? Case{2, 320, 16384} : Case{2, 128, 256}, random);
}

}  // namespace workbook::harness
