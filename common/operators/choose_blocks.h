/**
 * @file
 * @brief Chapter 16's third operator, which chooses the blocks of a block-sparse attention.
 */
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "operators/attention.h"
#include "operators/block_mask.h"
#include "operators/dtype.h"
#include "operators/heads.h"
#include "operators/quantise_heads.h"

namespace workbook::choose_blocks {

using quantise_heads::count_tiles;
using quantise_heads::kHeadSize;
using quantise_heads::kTile;

/// Of a tile's queries, so many are probes.
inline constexpr int kProbes = 8;
/// A query is a probe if its number is a multiple of this.
inline constexpr int kProbeStride = kTile / kProbes;
/// The most keys.
inline constexpr int kMaxKeys = 1 << 20;

/**
 * @brief Makes a BlockMask that drops the lightest blocks of `softmax(scale * query @ key.T)`.
 *
 * A block's *mass* is the sum of a query's probabilities over its keys, as a mean over its probes.
 * These blocks are always kept: those on the diagonal, and those that hold one of the first or the
 * last #dense_tokens, as a query or as a key. Of the others, each row drops its lightest, as many
 * as have a mass of at most `*dropped` together. Blocks of equal mass stay or go as one.
 */
struct Args {
  DType dtype = DType::kBFloat16;  ///< bf16 or fp16.
  quantise_heads::Shape shape;     ///< The sizes.
  float scale = 1.0F;              ///< Finite and above 0.
  ConstHeads query;                ///< `[batch, tokens, heads, kHeadSize]`, aligned to 16 bytes.
  ConstHeads key;                  ///< Likewise.
  attention::KeyMask mask;         ///< Optional, and of attention::MaskType::kBool.
  /// In device memory, so that it can change without the host. Unless it is above 0, every block is
  /// kept and no score is computed. A row whose mass is NaN keeps every block too, as may one with
  /// a scaled score beyond 2^30.
  const float* dropped = nullptr;
  int dense_tokens = 0;            ///< At least 0.
  float* workspace = nullptr;      ///< Scratch of workspace_floats(), aligned to 16 bytes.
  std::uint8_t* blocks = nullptr;  ///< Contiguous `[batch, heads, rows, columns]` of 0 and 1.
};

/// The blocks in all heads.
constexpr std::int64_t count_blocks(const quantise_heads::Shape& shape) {
  return std::int64_t{shape.batch} * shape.heads * count_tiles(shape.queries) *
         count_tiles(shape.keys);
}

/// The size of Args::workspace: one number for each probe of each block.
constexpr std::int64_t workspace_floats(const quantise_heads::Shape& shape) {
  return count_blocks(shape) * kProbes;
}

/**
 * @brief Enqueues the choice on @p stream. Each step defines this function.
 * @return The launch status, or `cudaErrorInvalidValue` for arguments that the step cannot take.
 */
cudaError_t launch(const Args& args, cudaStream_t stream);

}  // namespace workbook::choose_blocks
