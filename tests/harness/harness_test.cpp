/**
 * @file
 * @brief What the harness says about an output, and about a card, without any step.
 */
#include <stdexcept>

#include "harness/speed_need.h"
#include "harness/suite.h"

namespace workbook::harness {
namespace {

constexpr int kSide = 64;

/// The row and the column from which an element comes, given those of its place.
using Move = std::function<std::pair<int, int>(int row, int column)>;

std::vector<float> moved(const std::vector<float>& values, const Move& move) {
  std::vector<float> result(values.size());
  for (int index = 0; index < kSide * kSide; ++index) {
    const auto [row, column] = move(index / kSide, index % kSide);
    result[index] = row < 0 ? 0.0F : values[row * kSide + column];
  }
  return result;
}

/// The message for random values after @p move, in which a negative row gives a zero.
std::string message_for(const Move& move, bool can_rerun) {
  const std::vector<float> values = Random().bell(std::int64_t{kSide} * kSide);
  const Probe probe{
      "input", "patterned input",
      kSide,   kSide,
      true,    [&](const std::vector<float>& patterned) { return moved(patterned, move); }};
  try {
    compare(Tensor("output", {DType::kFloat32, kSide, kSide}), moved(values, move),
            {{values.begin(), values.end()}}, std::vector(can_rerun ? 1 : 0, probe));
  } catch (const Failure& failure) {
    return failure.what();
  }
  return "passed";
}

struct Example {
  Move move;
  std::vector<std::string> phrases;
};

void expect_phrases(const std::vector<Example>& examples, bool can_rerun) {
  for (const auto& [move, phrases] : examples) {
    const std::string message = message_for(move, can_rerun);
    for (const std::string& phrase : phrases) {
      EXPECT_NE(message.find(phrase), std::string::npos) << "lacks " << phrase << ":\n" << message;
    }
  }
}

Move zero_where(bool (*is_lost)(int row, int column)) {
  return [=](int row, int column) { return std::pair(is_lost(row, column) ? -1 : row, column); };
}

TEST(Explanations, NameAndDrawWhereTheWrongElementsLie) {
  expect_phrases(
      {{zero_where([](int row, int column) { return row / 16 == 1 && column / 8 == 1; }),
        {"cause: one tile. The wrong elements fill rows 16 to 31 in columns 8 to 15.",
         "in cells of 4 x 1", "\n  row 12  ..................", "\n  row 28  ........########.."}},
       {zero_where([](int row, int) { return row >= 61; }),
        {"cause: whole rows. The wrong elements fill rows 61 to 63.", "\n  row 60  ++++"}},
       {zero_where([](int, int column) { return column == 63; }),
        {"cause: whole columns. The wrong elements fill column 63."}},
       {zero_where([](int row, int) { return row % 2 == 1; }),
        {"cause: a repeating pattern. The wrong elements fill row 1 of every 2.",
         "\n  row  0  ....", "\n  row  1  ####"}},
       {zero_where([](int row, int column) { return (row * row + column * 7) % 5 == 0; }),
        {"cause: the formula or an index is wrong.\nMap of `output`"}},
       {[](int row, int column) { return std::pair(row ^ 8, column); },
        {"cause: permuted rows", "row 0 holds those of row 8, 1 those of 9"}},
       {[](int row, int column) { return std::pair(row, column ^ 1); },
        {"cause: permuted columns", "column 0 holds those of column 1"}}},
      false);
}

TEST(Explanations, ARerunNamesHowTheElementsHaveMoved) {
  expect_phrases({{[](int row, int column) { return std::pair(column, row); },
                   {"cause: transposed", "input[1, 0] arrives in the place of [0, 1]"}},
                  {[](int row, int column) { return std::pair(row / 8 * 2 + row % 8, column); },
                   {"cause: permuted rows", "stride byte offset",
                    "input[2, 0] arrives in the place of [8, 0]"}},
                  {[](int row, int column) { return std::pair(row ^ 1, column); },
                   {"cause: permuted rows", "which row each lane names"}},
                  {[](int row, int column) { return std::pair(row ^ (column & 8), column); },
                   {"cause: permuted blocks of 8 x 8"}},
                  {[](int row, int column) { return std::pair(row ^ (column / 8 % 2), column); },
                   {"cause: permuted pieces of 16 bytes"}},
                  {[](int row, int column) { return std::pair(row, column ^ 8); },
                   {"cause: permuted columns"}},
                  {[](int row, int column) { return std::pair(row, column ^ (row % 8 * 8)); },
                   {"cause: a wrong swizzle"}},
                  {[](int row, int column) { return std::pair(row, (row + column) % kSide); },
                   {"cause: misplaced elements"}},
                  {zero_where([](int, int column) { return column >= 16; }),
                   {"cause: whole columns", "columns 16 to 63", "never arrive",
                    "Map of `input` in that rerun"}}},
                 true);
}

TEST(Explanations, ARerunThatFaultsLeavesTheWrongValueToBeReported) {
  const Probe faulting{
      "input", "patterned input",
      1,       1,
      false,   [](const auto&) -> std::vector<float> { throw Failure("out of bounds"); }};
  EXPECT_EQ(explain_by_probing({faulting}), std::nullopt);
}

TEST(Tolerance, AnErrorIsAShareOfItsOwnBound) {
  // The second element is about 10^37 ulps off, because its terms have cancelled.
  const Expectation expected{.values = {1.0, 0.0}, .allowances = {0.0F, 1.0F}};
  const Tensor tensor("output", {DType::kBFloat16, 1, 2});
  EXPECT_EQ(compare(tensor, {1.0F, 0.0F}, expected), 0.0);
  EXPECT_DOUBLE_EQ(compare(tensor, {1.0F, 0.25F}, expected), 0.25);
  EXPECT_DOUBLE_EQ(compare(tensor, {1.0F + 0x1p-9F, 0.25F}, expected), 0.5);
  EXPECT_THROW(compare(tensor, {1.0F, 1.01F}, expected), Failure);
  EXPECT_THROW(compare(tensor, {1.0F, NAN}, expected), Failure);
}

TEST(SpeedBudgets, AskTheSameTimeWhereMemoryIsFaster) {
  constexpr double kBytes = 125.8e6;  // Step 4.2's, which an H100 copies in 43.4 microseconds.
  const auto allowed_us = [](double copy_us) {
    return copy_us / needed_copy_share(0.7, kBytes, copy_us);
  };
  EXPECT_NEAR(allowed_us(43.4), 62.0, 0.2);
  EXPECT_NEAR(allowed_us(31.0), 62.0, 0.2);
  EXPECT_NEAR(allowed_us(70.0), 100.0, 0.2);  // Slower memory allows more.
}

TEST(SpeedBudgets, HoldOnlyWithTheMultiprocessorsOfAnH100) {
  EXPECT_TRUE(has_speed_budgets({9, 132, 1980}));
  EXPECT_FALSE(has_speed_budgets({9, 114, 1980}));
  EXPECT_FALSE(has_speed_budgets({9, 132, 1785}));
  EXPECT_FALSE(has_speed_budgets({12, 170, 2400}));
}

}  // namespace

Trial make_measured_trial(Size /*size*/, Random& /*random*/) {
  throw std::logic_error("this suite has no step to measure");
}

}  // namespace workbook::harness
