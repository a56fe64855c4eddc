/**
 * @file
 * @brief What every step of chapter 12 must get right.
 *
 * An element may be off by one rounding, and by the errors that reference.h derives for it.
 */
#include "operators/attention.h"

#include "cases.h"
#include "harness/suite.h"
#include "operators/h100.h"
#include "probes.h"

namespace workbook::harness {
namespace {

using attention::MaskType;
using h100::kMultiprocessors;
using Case = AttentionCase;

constexpr std::initializer_list<DType> kHalfTypes = {DType::kBFloat16, DType::kFloat16};
constexpr std::initializer_list<int> kHeadSizes = {64, 128, 512};
constexpr std::initializer_list<Order> kOrders = {Order::kTokensFirst, Order::kHeadsFirst,
                                                  Order::kSpacedOut, Order::kPacked};
constexpr std::initializer_list<MaskType> kMaskTypes = {MaskType::kBool, MaskType::kAdditive,
                                                        MaskType::kFloat32};
constexpr std::initializer_list<Owners> kOwners = {
    {true, true}, {true, false}, {false, true}, {false, false}};
// Stands for the lowest finite value of the mask's type.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Masks that any type can express. With 600 keys or more, each leaves out whole tiles of 256.
constexpr MaskCase kPrefix{
    "a prefix", [](int row, int key, int) { return key < 9 + 131 * (row % 3) ? 0 : kLeftOut; }};
constexpr MaskCase kGap{"a gap in the middle", [](int row, int key, int keys) {
                          return key < 5 + 40 * (row % 3) || key >= keys - 70 ? 0 : kLeftOut;
                        }};
constexpr MaskCase kSuffix{"a suffix", [](int row, int key, int keys) {
                             return key >= keys - 1 - 75 * (row % 3) ? 0 : kLeftOut;
                           }};
constexpr MaskCase kScattered{"scattered keys", [](int row, int key, int) {
                                return (key * key + row * key + row) % 7 < 3 ? 0 : kLeftOut;
                              }};
constexpr MaskCase kEmptyRows{"no key in every other row", [](int row, int key, int) {
                                return row % 2 == 1 && key != 3 ? 0 : kLeftOut;
                              }};
// Additive masks.
constexpr MaskCase kBias{"a bias", [](int row, int key, int) {
                           return static_cast<float>((key * 5 + row * 3) % 13 - 6) / 2;
                         }};
constexpr MaskCase kTenThousand{"-10000 after a prefix, and on all of row 0",
                                [](int row, int key, int) { return key < 21 * row ? 0 : -1e4F; }};
constexpr MaskCase kLowestOnSome{
    "the lowest value on all but a few", [](int row, int key, int keys) {
      return (row % 2 == 0 ? key < 11 : key >= keys - 11) ? 0 : kLowest;
    }};
constexpr MaskCase kLowestOnAll{"the lowest value on all that are left", [](int row, int key, int) {
                                  return row % 2 == 1 && key % 3 == 0 ? kLeftOut : kLowest;
                                }};

::testing::AssertionResult passes(const Case& given, Random& random) {
  Trial trial = make_call(given, random).trial;
  trial.set_probes({probe_of_values(given.head_size), probe_of_scores(given.head_size)});
  return passes(trial);
}

/// The step's limit called @p name, or @p otherwise.
int limit(const char* name, int otherwise) {
  return static_cast<int>(options().limit(name, otherwise));
}

/// These sizes, with the step's head size.
Case shape(int batch, int heads, std::int64_t queries, std::int64_t keys) {
  return {batch, heads, static_cast<int>(queries), static_cast<int>(keys), limit("head_size", 128)};
}

/// @p given with @p mask in the form of @p type, and with its log_sum_exp.
Case masked(Case given, const MaskCase& mask, MaskType type) {
  given.mask = mask;
  given.mask.type = type;
  given.has_log_sum_exp = true;
  return given;
}

/// The simulator is too slow for them, and so is compute-sanitizer, which runs without guards.
bool can_run_large_cases() { return !device::is_simulator() && options().guards; }

TEST(Attention, OneTile) {
  Random random;
  ASSERT_TRUE(passes(shape(1, 1, 16, 128), random));
}

TEST(Attention, RaggedLengths) {
  Random random;
  ASSERT_TRUE(passes(shape(1, 1, 13, 13), random));
  ASSERT_TRUE(passes(shape(1, 1, 1, 1), random));
  ASSERT_TRUE(passes(shape(1, 1, 65, 77), random));
  ASSERT_TRUE(passes(shape(1, 1, 129, 129), random));
}

TEST(Attention, EnoughKeysToReuseEveryStageTwice) {
  Random random;
  ASSERT_TRUE(passes(shape(1, 1, 9, limit("test_keys", 641)), random));
}

TEST(Attention, EachLayoutWithNaNBesideIt) {
  Random random;
  for (const Order order : kOrders) ASSERT_TRUE(passes(shape(2, 2, 5, 13).in(order), random));
  Case mixed = shape(2, 3, 3, 7);
  mixed.query = Order::kPacked;
  mixed.key = Order::kHeadsFirst;
  mixed.output = Order::kSpacedOut;
  mixed.sharpness = 1.7F;
  ASSERT_TRUE(passes(mixed, random));
}

/// Scores that overflow, that all underflow, and whose maximum comes late or early.
::testing::AssertionResult passes_with_large_scores(const Case& plain, Random& random) {
  const std::pair<float Case::*, float> changes[] = {{&Case::spread, 60.0F},
                                                     {&Case::shift, -200.0F},
                                                     {&Case::slope, 0.03F},
                                                     {&Case::slope, -1.0F}};
  for (const auto& [field, value] : changes) {
    Case given = plain;
    given.*field = value;
    const ::testing::AssertionResult result = passes(given, random);
    if (!result) return result;
  }
  return ::testing::AssertionSuccess();
}

TEST(Attention, LargeScores) {
  Random random;
  ASSERT_TRUE(passes_with_large_scores(shape(1, 1, 11, 300), random));
}

/// Gives three queries huge positive, huge negative and zero scores, the same for every key, and
/// throws a Failure unless each gets the mean of the values. The reference's bound would be too
/// loose here, because it allows for the rounding of each score.
void require_mean_of_values(const Case& given, float level, Random& random) {
  const auto size = static_cast<std::size_t>(given.head_size);
  std::vector<float> query(3 * size);
  std::fill_n(query.begin(), size, level);
  std::fill_n(&query[size], size, -level);
  const std::vector<float> key(given.keys * size, level);
  std::vector<float> value(key.size());
  for (std::size_t i = 0; i < value.size(); ++i) value[i] = i / size % 2 == 0 ? 0.5F : 1.5F;
  for (const float actual : output_for({{"query", query}, {"key", key}, {"value", value}},
                                       [&] { return make_call(given, random).trial; })) {
    if (actual == 1.0F) continue;
    throw Failure(text("wrong value: ", actual, ", but equal scores must give the mean of the ",
                       "values, which is 1.\nLikely cause: with huge scores, the largest one less "
                       "the row max is not exactly 0. Subtract the row max before scaling.\nCase: ",
                       describe(given), ", with queries and keys of magnitude ", level));
  }
}

TEST(Attention, HugeScores) {
  if (limit("may_fuse_scale", 0) != 0) GTEST_SKIP() << "a fused multiply-add is accepted here";
  Random random;
  for (const float level : {17408.0F, 3e6F, 1e17F}) {
    for (const int keys : {128, 256}) {
      ASSERT_TRUE(judge([&] { require_mean_of_values(shape(1, 1, 3, keys), level, random); }));
    }
  }
}

TEST(Attention, RandomShape) {
  Random random;
  ASSERT_TRUE(passes(shape(1, 2, random.integer(1, 150), random.integer(1, 280)), random));
}

TEST(Attention, EmptyOutput) {
  Random random;
  ASSERT_TRUE(passes(shape(0, 2, 8, 8), random));
  ASSERT_TRUE(passes(shape(2, 0, 8, 8), random));
  ASSERT_TRUE(passes(shape(2, 2, 0, 8), random));
}

TEST(Attention, BlocksThatTakeSeveralTiles) {
  if (limit("persistent", 0) == 0 && !options().production) GTEST_SKIP() << "a block has one tile";
  Random random;
  // An odd number of key tiles: a block's second tile of queries starts in the middle of the
  // pipeline.
  ASSERT_TRUE(passes(shape(2, kMultiprocessors / 2 + 1, 2, 5), random));
  ASSERT_TRUE(passes(shape(1, 2 * kMultiprocessors + 3, 2, 5), random));
}

TEST(Attention, MoreThan2To28Products) {
  if (!can_run_large_cases()) GTEST_SKIP() << "too large";
  Random random;
  ASSERT_TRUE(passes(shape(3, 13, 1100, 777), random));
  ASSERT_TRUE(passes(shape(1, 2, 70, 9001), random));
}

using AttentionProduction = ProductionTest;

TEST_F(AttentionProduction, EachHeadSizeInEachType) {
  Random random;
  for (const int size : kHeadSizes) {
    for (const DType dtype : kHalfTypes) {
      // Just over tiles of 64 to 192 tokens, or of 64 where a head is wide.
      const int over = size == 512 ? 65 : 193;
      for (const auto& [queries, keys] : {std::pair{1, 1}, {13, 13}, {over, 77}, {3, 2 * over}}) {
        Case given = Case{1, 1, queries, keys, size, dtype}.in(Order::kSpacedOut);
        given.has_log_sum_exp = keys != 13;
        ASSERT_TRUE(passes(given, random));
      }
    }
  }
}

TEST_F(AttentionProduction, LargeScoresAtEachHeadSize) {
  Random random;
  for (const int size : kHeadSizes) {
    Case given{1, 1, 11, size == 512 ? 150 : 400, size, DType::kFloat16};
    given.has_log_sum_exp = true;
    ASSERT_TRUE(passes_with_large_scores(given, random));
  }
}

TEST_F(AttentionProduction, ViewsOfAPackedProjection) {
  Random random;
  for (const int size : kHeadSizes) {
    Case given = Case{2, 2, 19, 19, size}.in(Order::kPacked);
    given.output = Order::kHeadsFirst;
    given.has_log_sum_exp = true;
    ASSERT_TRUE(passes(given, random));
  }
}

TEST_F(AttentionProduction, KeysSharedByHeadsOrSamples) {
  Random random;
  for (const Owners owners : {Owners{true, false}, Owners{false, true}, Owners{false, false}}) {
    Case given = Case{2, 3, 4, 21, random.pick(kHeadSizes)}.in(random.pick(kOrders));
    given.key_owners = owners;
    ASSERT_TRUE(passes(given, random));
  }
}

TEST_F(AttentionProduction, MasksThatLeaveOutWholeTiles) {
  Random random;
  for (const MaskCase& mask : {kPrefix, kGap, kSuffix}) {
    for (const MaskType type : kMaskTypes) {
      const int size = type == MaskType::kAdditive ? 64 : 128;
      ASSERT_TRUE(
          passes(masked({2, 1, 3, 601, size, random.pick(kHalfTypes)}, mask, type), random));
    }
    ASSERT_TRUE(passes(masked({2, 1, 3, 201, 512}, mask, random.pick(kMaskTypes)), random));
  }
}

TEST_F(AttentionProduction, MasksWithEachBroadcast) {
  Random random;
  for (const MaskType type : kMaskTypes) {
    for (const Owners owners : kOwners) {
      Case given = masked({2, 2, 3, 77, random.pick({64, 128})}, kScattered, type);
      given.mask.owners = owners;
      given.mask.offset = random.pick({0, 1, 3});
      ASSERT_TRUE(passes(given, random));
    }
  }
}

TEST_F(AttentionProduction, FiniteMaskEntriesAreAdded) {
  Random random;
  for (const MaskCase& mask : {kBias, kTenThousand, kLowestOnSome, kLowestOnAll}) {
    const Case cases[] = {masked({2, 1, 3, 270, 64}, mask, MaskType::kAdditive),
                          masked({2, 1, 3, 270, 128, DType::kFloat16}, mask, MaskType::kAdditive),
                          masked({2, 1, 3, 270, 128}, mask, MaskType::kFloat32),
                          masked({2, 1, 3, 70, 512}, mask, MaskType::kAdditive)};
    for (Case given : cases) {
      // Beside the lowest value, the logarithm of the sum would vanish.
      given.has_log_sum_exp = mask.entry != kLowestOnAll.entry;
      ASSERT_TRUE(passes(given, random));
    }
  }
}

TEST_F(AttentionProduction, ASampleWithNoKeyLeftGetsZeros) {
  Random random;
  for (const int size : kHeadSizes) {
    for (const int keys : {5, 200}) {
      ASSERT_TRUE(
          passes(masked({3, 1, 3, keys, size}, kEmptyRows, random.pick(kMaskTypes)), random));
    }
  }
}

/// Runs @p given, and throws a Failure if it reads more than half of the keys or of the values.
void require_skipped_tiles(const Case& given, Random& random) {
  const Trial trial = make_call(given, random).trial;
  const std::vector<simulator::LaunchRecord> launches = trial.run();
  for (const char* const name : {"key", "value"}) {
    std::int64_t bytes = 0;
    for (const simulator::LaunchRecord& launch : launches) {
      for (const simulator::LineCount& line : launch.counts) {
        if (line.buffer == name) bytes += static_cast<std::int64_t>(line.bytes);
      }
    }
    if (2 * bytes <= trial.bytes_of(name)) continue;
    throw Failure(text("over budget: the results are right, but ", bytes, " of the ",
                       trial.bytes_of(name), " bytes of `", name,
                       "` are read, and this step may read half.\nLikely cause: tiles in which "
                       "the mask leaves no key are not skipped.\nCase: ",
                       trial.description()));
  }
}

TEST_F(AttentionProduction, TilesWithNoKeyLeftAreNotLoaded) {
  Random random;  // A GPU counts nothing, and there only the results are checked.
  const Case cases[] = {masked({1, 1, 3, 1500, 128}, kGap, MaskType::kBool),
                        masked({1, 1, 3, 1500, 64}, kSuffix, MaskType::kAdditive),
                        masked({1, 1, 3, 1500, 128}, kPrefix, MaskType::kFloat32),
                        masked({1, 1, 3, 600, 512}, kGap, MaskType::kBool)};
  for (const Case& given : cases) {
    ASSERT_TRUE(judge([&] { require_skipped_tiles(given, random); }));
  }
}

TEST_F(AttentionProduction, BlockMasks) {
  Random random;
  Case given{2, 2, 130, 260, 128, random.pick(kHalfTypes)};
  given.blocks = kSomeBlocks;
  given.blocks.owners = random.pick(kOwners);
  ASSERT_TRUE(passes(given, random));
  // The mask leaves the first row of blocks no key. Without blocks, so many keys would be split.
  given = masked({1, 1, 130, 4300}, kGap, random.pick(kMaskTypes));
  given.blocks = {"column 5, or columns 0, 2 and 33", [](int, int row, int column) {
                    return row == 0 ? column == 5 : column == 0 || column == 2 || column == 33;
                  }};
  ASSERT_TRUE(passes(given, random));
  given.mask = {};
  ASSERT_TRUE(judge([&] { require_skipped_tiles(given, random); }));
}

TEST_F(AttentionProduction, HeadsOfAnyMultipleOfEight) {
  Random random;
  for (const int size : {8, 40, 72, 80, 88, 120, 160, 192, 200, 256, 384}) {
    // The NaN after each head shows if the kernel reads or writes the channels that it pads.
    const Case given{1, 1, 9, size > 256 ? 70 : 200, size, random.pick(kHalfTypes)};
    ASSERT_TRUE(passes(masked(given.in(Order::kSpacedOut), kSuffix, MaskType::kAdditive), random));
  }
}

TEST_F(AttentionProduction, GroupedQueries) {
  Random random;
  for (const int group_size : {2, 3}) {
    Case given = Case{2, 6, 3, 21, random.pick({64, 96})}.in(random.pick(kOrders));
    given.group_size = group_size;
    ASSERT_TRUE(passes(given, random));
  }
}

TEST_F(AttentionProduction, Causal) {
  Random random;
  const Case cases[] = {{1, 1, 330, 330, 64},
                        {1, 2, 140, 130, 128, DType::kFloat16},
                        {1, 1, 135, 20, 160},
                        {1, 1, 70, 90, 512},
                        masked({2, 1, 40, 2100, 80}, kScattered, MaskType::kBool)};
  for (Case given : cases) {
    given.is_causal = given.has_log_sum_exp = true;
    ASSERT_TRUE(passes(given, random));
  }
  Case few{1, 1, 5, 1500};
  few.is_causal = true;
  ASSERT_TRUE(judge([&] { require_skipped_tiles(few, random); }));
}

TEST_F(AttentionProduction, CausalTilesOfSeveralWaves) {
  Random random;
  // Two whole waves and a part of a third, in several sets of heads.
  Case given = can_run_large_cases() ? Case{2, 30, 600, 600, 96} : Case{2, 67, 129, 2, 96};
  given.is_causal = true;
  ASSERT_TRUE(passes(given, random));
}

TEST_F(AttentionProduction, ABiasForEachScore) {
  Random random;
  constexpr BiasCase kByDistance{"by distance", [](int owner, int query, int key) {
                                   return static_cast<float>((query + 7 * key + owner) % 11) / 2;
                                 }};
  constexpr BiasCase kWindow{"a window, and no key for query 1", [](int, int query, int key) {
                               return query != 1 && std::abs(query - key) < 70 ? 0 : kLeftOut;
                             }};
  constexpr BiasCase kLowestRows{
      "the lowest value on all of every other row",
      [](int, int query, int key) { return query % 2 == 0 || key < 99 ? kLowest : 0; }};
  for (const int size : {64, 128}) {
    for (const BiasCase& bias : {kByDistance, kWindow, kLowestRows}) {
      const bool is_tall = bias.entry == kWindow.entry;
      Case given{is_tall ? 1 : 2,        is_tall ? 1 : 2, is_tall ? 200 : 5, 301, size,
                 random.pick(kHalfTypes)};
      given.bias = bias;
      given.bias.owners = random.pick(kOwners);
      given.has_log_sum_exp = bias.entry != kLowestRows.entry;
      ASSERT_TRUE(passes(given, random));
    }
  }
  Case all = masked({1, 2, 70, 70, 40}, kScattered, MaskType::kBool);
  all.bias = kByDistance;
  all.is_causal = true;
  all.group_size = 2;
  ASSERT_TRUE(passes(all, random));
}

TEST_F(AttentionProduction, BlocksWhoseTilesHaveDifferentMasks) {
  Random random;
  // A block's second tile has other keys than its first: more, fewer or none.
  constexpr MaskCase kVaried{"no key, the first, the last or all",
                             [](int row, int key, int) {
                               const bool keeps[] = {false, key < 9, key >= 200, true, key < 9};
                               return keeps[row % 5] ? 0 : kLeftOut;
                             },
                             MaskType::kBool, Owners{}};
  Case given = masked({1, kMultiprocessors + 12, 2, 222, 64}, kVaried, MaskType::kBool);
  given.key_owners.heads = false;
  ASSERT_TRUE(passes(given, random));
}

TEST_F(AttentionProduction, ABlocksNextTileHasFarLowerScores) {
  Random random;
  // Under a row max left over from the block's first tile, every probability would be 0.
  constexpr MaskCase kFalling{
      "-300 on each block's second tile of queries",
      [](int row, int, int) { return row < kMultiprocessors ? 0.0F : -300.0F; }, MaskType::kFloat32,
      Owners{}};
  ASSERT_TRUE(
      passes(masked({1, kMultiprocessors + 1, 1, 2, 64}, kFalling, MaskType::kFloat32), random));
}

// With 2048 keys or more, the tiles of the last wave are split. The simulator is spared most keys.
constexpr MaskCase kEnds{"a few keys at the start, at the end, at both or at neither",
                         [](int row, int key, int keys) {
                           const bool keeps = (row % 2 == 0 && key < 9) ||
                                              (row % 4 < 2 && key >= keys - 3 - row % 7);
                           return keeps ? 0 : kLeftOut;
                         },
                         MaskType::kBool, Owners{}};

TEST_F(AttentionProduction, SplitKv) {
  Random random;
  for (const int size : kHeadSizes) {
    const Case given = Case{2, 2, 5, 2100, size, random.pick(kHalfTypes)}.in(random.pick(kOrders));
    ASSERT_TRUE(passes(masked(given, kEnds, random.pick(kMaskTypes)), random));
  }
  for (const int size : {72, 160}) {
    Case padded = masked(Case{1, 2, 5, 4200, size}.in(Order::kSpacedOut), kEnds, MaskType::kBool);
    if (size == 72)
      padded.bias = {"by key", [](int, int, int key) { return key % 2 == 0 ? 0 : 2.0F; }};
    ASSERT_TRUE(passes(padded, random));
  }
  Case rising{1, 1, 3, 3100, 64};
  rising.slope = 0.004F;
  rising.has_log_sum_exp = true;
  ASSERT_TRUE(passes(rising, random));
}

TEST_F(AttentionProduction, SplitsBesideTheLowestValueCountTheirKeys) {
  Random random;
  constexpr MaskCase kUneven{
      "the lowest value on 100 keys at the start and 3 at the end",
      [](int, int key, int keys) { return key < 100 || key >= keys - 3 ? kLowest : kLeftOut; }};
  Case given = masked({1, 1, 3, 2100, 64}, kUneven, MaskType::kFloat32);
  given.has_log_sum_exp = false;
  ASSERT_TRUE(passes(given, random));
}

TEST_F(AttentionProduction, SplitsAfterAWaveOfWholeTiles) {
  Random random;
  Case given = masked({1, kMultiprocessors + 2, 2, 2048, 64}, kEnds, MaskType::kBool);
  given.key_owners.heads = false;
  ASSERT_TRUE(passes(given, random));
}

TEST_F(AttentionProduction, TheFormForVideo) {
  Random random;
  // An odd number of tiles, so one block of a cluster has no query. The keys' last tile is ragged.
  constexpr MaskCase kThreeTiles{
      "a whole tile of 144 keys, its neighbour's first, and the last",
      [](int, int key, int keys) { return key <= 144 || key == keys - 1 ? 0 : kLeftOut; }};
  Case given =
      masked({1, 1, 4097, 8200, 128, random.pick(kHalfTypes)}, kThreeTiles, MaskType::kBool);
  given.slope = 0.0005F;
  given.has_workspace = false;
  ASSERT_TRUE(passes(given, random));
  ASSERT_TRUE(passes(masked({1, 1, 4097, 8200, 128}, kEnds, MaskType::kAdditive), random));
}

TEST_F(AttentionProduction, ManyKeysWithoutAWorkspace) {
  Random random;
  Case given = masked({1, 1, 3, 2100, 64}, kEnds, MaskType::kBool);
  given.has_workspace = false;
  ASSERT_TRUE(passes(given, random));
}

TEST_F(AttentionProduction, RandomCases) {
  Random random;
  for (int round = 0; round < 8; ++round) {
    const int size = random.pick({64, 64, 128, 128, 512});
    const auto length = [&] { return static_cast<int>(random.integer(1, size == 512 ? 80 : 260)); };
    Case given{random.pick({1, 2}),    random.pick({1, 2}), length(), length(), size,
               random.pick(kHalfTypes)};
    for (Order* order : {&given.query, &given.key, &given.value, &given.output}) {
      *order = random.pick(kOrders);
    }
    given.sharpness = random.pick({1.0F, 0.3F, 4.0F});
    given.mask = random.pick({MaskCase{}, MaskCase{}, kPrefix, kSuffix, kScattered, kBias});
    given.mask.type = random.pick(kMaskTypes);
    given.mask.owners = random.pick(kOwners);
    given.has_log_sum_exp = random.pick({false, true});
    ASSERT_TRUE(passes(given, random));
  }
}

TEST_F(AttentionProduction, RejectsWhatItCannotTake) {
  using attention::Args;
  Random random;
  const AttentionCall call = make_call(masked({2, 2, 3, 9}, kBias, MaskType::kFloat32), random);
  const std::pair<const char*, void (*)(Args&)> changes[] = {
      {"fp32", [](Args& args) { args.dtype = DType::kFloat32; }},
      {"a head size of 100", [](Args& args) { args.head_size = 100; }},
      {"a head size of 520", [](Args& args) { args.head_size = 520; }},
      {"groups that do not divide the heads", [](Args& args) { args.group_size = 3; }},
      {"a misaligned bias", [](Args& args) { args.bias = {args.key.data, 0, 0, 9}; }},
      {"a bias with heads of 136",
       [](Args& args) {
         args.head_size = 136;
         args.bias.data = args.key.data;
       }},
      {"causal blocks",
       [](Args& args) {
         args.is_causal = true;
         args.blocks.data = args.key.as<std::uint8_t>();
       }},
      {"blocks with heads of 64",
       [](Args& args) {
         args.head_size = 64;
         args.blocks.data = args.key.as<std::uint8_t>();
       }},
      {"no keys", [](Args& args) { args.keys = 0; }},
      {"a negative batch", [](Args& args) { args.batch = -1; }},
      {"negative heads", [](Args& args) { args.heads = -1; }},
      {"negative queries", [](Args& args) { args.queries = -1; }},
      {"too many keys", [](Args& args) { args.keys = attention::kLengthLimit + 1; }},
      {"too many rows", [](Args& args) { args.queries = attention::kLengthLimit / 2; }},
      {"rows beyond 2^64", [](Args& args) { args.batch = args.heads = args.queries = 1 << 22; }},
      {"a scale of 0", [](Args& args) { args.scale = 0; }},
      {"a negative scale", [](Args& args) { args.scale = -1; }},
      {"an infinite scale", [](Args& args) { args.scale = -kLeftOut; }},
      {"a scale of NaN", [](Args& args) { args.scale = std::nanf(""); }},
      {"a misaligned query", [](Args& args) { args.query.data = args.query.as<char>() + 8; }},
      {"misaligned keys", [](Args& args) { args.key.token_stride += 4; }},
      {"misaligned values", [](Args& args) { args.value.head_stride += 1; }},
      {"a misaligned output", [](Args& args) { args.output.batch_stride += 2; }},
      {"a misaligned mask",
       [](Args& args) { args.mask.data = static_cast<const char*>(args.mask.data) + 2; }},
      {"a misaligned workspace", [](Args& args) { args.workspace = args.log_sum_exp; }},
      // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
      {"an unknown type of mask", [](Args& args) { args.mask.type = MaskType{99}; }},
  };
  ASSERT_TRUE(passes(call.trial));
  for (const auto& [name, change] : changes) {
    Args args = call.args;
    change(args);
    ASSERT_EQ(launcher<Args>("attention")(args, trial_stream()), cudaErrorInvalidValue) << name;
  }
}

/// Tests of the production step that are too large for the simulator.
class AttentionProductionOnAGpu : public ProductionTest {
 protected:
  void SetUp() override {
    if (!can_run_large_cases()) GTEST_SKIP() << "too large";
    ProductionTest::SetUp();
  }
};

TEST_F(AttentionProductionOnAGpu, MoreThan2To32ProductsAtEachHeadSizeAndMask) {
  Random random;
  for (const int size : kHeadSizes) {
    for (const MaskCase& mask : {MaskCase{}, kGap, kEmptyRows, kBias}) {
      const Case given{3, size == 512 ? 3 : 13, 2100, 777, size, random.pick(kHalfTypes)};
      ASSERT_TRUE(passes(masked(given, mask, random.pick(kMaskTypes)), random));
    }
  }
}

TEST_F(AttentionProductionOnAGpu, MoreThan2To16Samples) {
  Random random;
  ASSERT_TRUE(passes({70000, 1, 1, 2, 64}, random));
}

TEST_F(AttentionProductionOnAGpu, MoreThan2To32ProductsInModels) {
  Random random;
  ASSERT_TRUE(passes(Case{1, 24, 4608, 4608, 128}.in(Order::kPacked), random));  // FLUX.1
  ASSERT_TRUE(passes({1, 2, 32760, 32760, 128}, random));                        // Wan
  ASSERT_TRUE(passes({2, 10, 4096, 77, 64, DType::kFloat16}, random));           // SDXL
  for (const MaskCase& mask : {kGap, kBias, kEmptyRows}) {  // Video, with an odd number of tiles.
    ASSERT_TRUE(
        passes(masked({2, 3, 8300, 8300, 128, DType::kFloat16}, mask, MaskType::kFloat32), random));
  }
  ASSERT_TRUE(passes({2, 10, 4096, 4096, 64}, random));    // SDXL
  ASSERT_TRUE(passes({1, 1, 9000, 9000, 512}, random));    // A last wave of 9 tiles
  ASSERT_TRUE(passes({1, 1, 16384, 16384, 512}, random));  // Its VAE
  // LTX-Video's cross-attention, and Qwen-Image with padded prompts.
  ASSERT_TRUE(passes(masked({2, 32, 7392, 128, 64}, kTenThousand, MaskType::kAdditive), random));
  ASSERT_TRUE(passes(masked({2, 3, 4224, 4224, 128}, kScattered, MaskType::kBool), random));
}

/// Calls the step with the samples of each tensor 2^31 elements apart.
void run_with_distant_samples(const AttentionCall& call) {
  constexpr std::int64_t kStride = std::int64_t{1} << 31;
  constexpr std::int64_t kRoom = 1 << 20;  // The tensors lie side by side, with this much each.
  attention::Args args = call.args;
  const auto memory = allocate((kStride + 4 * kRoom) * sizeof(std::uint16_t));
  auto* const start = reinterpret_cast<std::uint16_t*>(memory.get());
  const auto copy = [](void* to, std::int64_t to_stride, const void* from,
                       std::int64_t from_stride) {
    for (const int sample : {0, 1}) {
      require_success(cudaMemcpy(static_cast<std::uint16_t*>(to) + sample * to_stride,
                                 static_cast<const std::uint16_t*>(from) + sample * from_stride,
                                 std::min(to_stride, from_stride) * sizeof(std::uint16_t),
                                 cudaMemcpyDeviceToDevice),
                      "copy a sample");
    }
    require_success(cudaDeviceSynchronize(), "copy the samples");
  };
  std::uint16_t* place = start;
  for (ConstHeads* const input : {&args.query, &args.key, &args.value}) {
    place += kRoom;
    copy(place, kStride, input->data, input->batch_stride);
    input->data = place;
    input->batch_stride = kStride;
  }
  args.output.data = start;
  args.output.batch_stride = kStride;
  require_success(launcher<attention::Args>("attention")(args, trial_stream()), "launch the step");
  require_success(cudaDeviceSynchronize(), "run the step");
  copy(call.args.output.data, call.args.output.batch_stride, start, kStride);
  call.trial.verify();
}

TEST_F(AttentionProductionOnAGpu, MoreThan2To31ElementsApart) {
  Random random;
  for (const int size : kHeadSizes) {
    ASSERT_TRUE(
        judge([&] { run_with_distant_samples(make_call({2, 2, 200, 300, size}, random)); }));
  }
}

}  // namespace

Trial make_measured_trial(Size size, Random& random) {
  const Case given = size == Size::kCounted
                         ? shape(1, limit("counted_heads", 1), limit("counted_queries", 128),
                                 limit("counted_keys", 384))
                         : shape(1, limit("timed_heads", 24), limit("timed_queries", 4608),
                                 limit("timed_keys", 4608));
  Trial trial = make_call(given, random).trial;
  trial.set_flops(4.0 * given.heads * given.queries * given.keys * given.head_size);
  return trial;
}

}  // namespace workbook::harness
