/**
 * @file
 * @brief Chapter 12's operator: `softmax(scale * query @ key.T + mask) @ value` for each head.
 */
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

#include "operators/block_mask.h"
#include "operators/dtype.h"
#include "operators/heads.h"

namespace workbook::attention {

/// The production step's limit on the keys, and on the queries of all heads together.
inline constexpr int kLengthLimit = 1 << 30;

/// What the elements of a KeyMask are.
enum class MaskType {
  kBool,      ///< Bytes. A key whose byte is 0 is left out.
  kAdditive,  ///< Of Args::dtype, and added to the scaled scores. -infinity leaves a key out.
  kFloat32,   ///< The same, in fp32.
};

/// An entry for each key, which holds for all queries: `[batch, heads, keys]`, with adjacent keys.
struct KeyMask {
  const void* data = nullptr;       ///< Null for no mask. Aligned to its element.
  MaskType type = MaskType::kBool;  ///< What the elements are.
  std::int64_t batch_stride = 0;    ///< Elements from one sample to the next. May be 0.
  std::int64_t head_stride = 0;     ///< Elements from one head to the next. May be 0.
};

/// The production step takes every multiple of 8 up to this as a head size.
inline constexpr int kMaxHeadSize = 512;
/// The largest head size for which it takes a ScoreBias.
inline constexpr int kMaxBiasedHeadSize = 128;

/// What is added to each scaled score: `[batch, heads, queries, keys]` of Args::dtype, with
/// adjacent keys. -infinity leaves a key out. The pointer and strides are multiples of 16 bytes.
struct ScoreBias {
  const void* data = nullptr;     ///< Null for no bias.
  std::int64_t batch_stride = 0;  ///< Elements from one sample to the next. May be 0.
  std::int64_t head_stride = 0;   ///< Elements from one head to the next. May be 0.
  std::int64_t query_stride = 0;  ///< Elements from one query to the next. May be 0.
};

/**
 * @brief Tensors of `[batch, tokens, heads, head_size]`, every head aligned to 16 bytes.
 *
 * Teaching steps get bf16, no #mask or #log_sum_exp, and nothing that follows #workspace. A query
 * with no key left gets zeros, and a #log_sum_exp of -infinity. The keys and values of masked keys
 * must be finite, as in PyTorch. #output overlaps nothing.
 */
struct Args {
  DType dtype = DType::kBFloat16;  ///< bf16 or fp16.
  int batch = 0;                   ///< May be 0.
  int heads = 0;                   ///< May be 0.
  int queries = 0;                 ///< Tokens of #query and #output. May be 0.
  int keys = 0;                    ///< Tokens of #key and #value. At least 1.
  int head_size = 0;               ///< A multiple of 8. A teaching step takes only one size.
  float scale = 1.0F;              ///< Finite and above 0. Usually `1 / sqrt(head_size)`.
  ConstHeads query;                ///< What each token looks for.
  ConstHeads key;                  ///< What each token offers to be found by.
  ConstHeads value;                ///< What is averaged.
  Heads output;                    ///< The averages.
  KeyMask mask;                    ///< Optional.
  /// Optional, and contiguous `[batch, heads, queries]`: each query's log-sum-exp (LSE), which is
  /// the natural logarithm of the sum of `exp(score)` over its keys.
  float* log_sum_exp = nullptr;
  /// Scratch memory, aligned to 16 bytes. Steps 1 and 9 need it, and the production step is
  /// faster with it. The functions below give its size.
  float* workspace = nullptr;
  BlockMask blocks;  ///< Optional, for heads of 128. See chapter 16.
  ScoreBias bias;    ///< Optional, and not together with #blocks.
  /// Whether query `i` sees only the keys up to `i`. Not together with #blocks.
  bool is_causal = false;
  /// Grouped queries: so many adjacent heads of #query share one head of #key and of #value.
  int group_size = 1;
};

/// The largest number of splits into which step 9 cuts the keys.
inline constexpr int kMaxSplits = 32;

/// The size of step 1's Args::workspace: each query's scores, in whole tiles of 64 keys.
constexpr std::int64_t floats_for_scores(const Args& args) {
  return (std::int64_t{args.keys} + 63) / 64 * 64 * args.batch * args.heads * args.queries;
}

/// The size of step 9's workspace: an output and a log-sum-exp for every split of every query.
constexpr std::int64_t floats_for_splits(const Args& args) {
  return std::int64_t{kMaxSplits} * (args.head_size + 1) * args.batch * args.heads * args.queries;
}

/// The head size that the production step computes with: the next for which it has a kernel.
constexpr int padded_head_size(const Args& args) {
  const bool is_plain = args.bias.data == nullptr && !args.is_causal;
  for (const int size : {64, 80, 96, 128, 192, 256}) {
    if (args.head_size <= size && (size % 64 == 0 || is_plain)) return size;
  }
  return kMaxHeadSize;
}

/// The largest number of splits that the production step gives the tiles of its last wave.
constexpr int max_splits_in_last_wave(const Args& args) { return std::min(args.keys / 1024, 16); }

/// The size of the production step's workspace, which is no more than the others for their heads:
/// the accumulator, the row max and the row sum for every split of every query of the last wave.
constexpr std::int64_t floats_for_last_wave(const Args& args) {
  constexpr std::int64_t kMaxFloats = 4'500'000;  // They stay in the L2 cache until the merge.
  const std::int64_t splits = max_splits_in_last_wave(args);
  if (splits < 2) return 0;
  return std::min(splits * (padded_head_size(args) + 2) * args.batch * args.heads * args.queries,
                  kMaxFloats);
}

/**
 * @brief Enqueues the attention on @p stream. Each step defines this function.
 * @return The launch status, or `cudaErrorInvalidValue` for arguments that the step cannot take.
 *         Faults inside the kernel surface when @p stream is synchronised.
 */
cudaError_t launch(const Args& args, cudaStream_t stream);

}  // namespace workbook::attention
