/**
 * @file
 * @brief The tile sizes and the shared memory of chapter 12's production kernel, by head size.
 */
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "device/hopper/pipeline.cuh"
#include "device/hopper/swizzle.cuh"
#include "device/hopper/wgmma.cuh"
#include "device/vector.cuh"
#include "operators/block_mask.h"

namespace workbook::attention {

/// The forms of the kernel for one head size.
enum class Form {
  kPlain,   ///< With no more than a mask for each key, unless its heads are above 128.
  kVideo,   ///< The same for very long sequences and heads of 128. It saves energy.
  kCausal,  ///< It can be causal.
  kBiased,  ///< It can be causal, and each tile of keys comes with a tile of Args::bias.
};

/**
 * @brief A block takes kBlockM queries at a time, and walks along the keys in tiles of kBlockN.
 * @tparam kSize The largest head size. TMA fills a smaller head up with zeros.
 */
template <int kSize, Form kForm = Form::kPlain>
struct KernelTraits {
  static constexpr bool kForVideo = kForm == Form::kVideo;  ///< See Form.
  static constexpr bool kHasBias = kForm == Form::kBiased;  ///< See Form.
  /// Code that never runs still crowds the instruction cache, which costs small heads up to 9%.
  static constexpr bool kMayBeCausal = kForm == Form::kCausal || kHasBias || kSize > 128;
  static_assert(!kForVideo || kSize == 128);
  /// Channels in a head.
  static constexpr int kHeadSize = kSize;
  /// A head of 512 is too wide for one warpgroup's registers. Two peer warpgroups then take the
  /// same queries, and each has half of the channels, as in step 8.
  static constexpr int kPeers = kSize == 512 ? 2 : 1;
  /// Consumer warpgroups. With small heads the softmax takes longer than the GEMMs.
  static constexpr int kConsumers = kSize == 64 ? 3 : 2;
  /// Queries in a tile.
  static constexpr int kBlockM = kConsumers / kPeers * kWgmmaM;
  /// Keys in a tile: as many as the registers hold, and the shared memory in kKvStages.
  static constexpr int kBlockN = kSize >= 256 || kHasBias ? 64
                                 : kSize == 192           ? 96
                                 : kForVideo              ? 144
                                                          : 128;
  /// Whether consumers keep Q in registers, which frees its stage for the next tile.
  static constexpr bool kQInRegisters = kSize > 64 && kSize <= 128;
  /// Stages in the pipeline of Q.
  static constexpr int kQStages = kSize == 64 ? 2 : 1;
  /// Stages in the pipeline through which tiles of K and of V pass alternately.
  static constexpr int kKvStages = kSize == 64   ? 8
                                   : kPeers > 1  ? 2
                                   : kSize > 128 ? 4
                                   : kHasBias    ? 6
                                                 : 5;
  /// Blocks in a cluster. They take neighbouring tiles of Q, and share K and V by multicast.
  /// The rows of a head of 72 straddle cache lines, so one block's TMA cannot load them in time.
  static constexpr int kClusterBlocks = kForVideo || kSize == 80 ? 2 : 1;
  /// Whether a warp skips rescaling by 1, which is nearly all rescaling when the keys are many.
  static constexpr bool kSkipsRescaling = kForVideo || kPeers > 1;
  /// Registers of a consumer's thread.
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : kForVideo ? 240 : 232;
  /// Registers of a producer's thread: what the consumers leave.
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : kForVideo ? 24 : 40;

  /// Threads in a block, with the producer's warpgroup.
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  /// Whether the tiles are the blocks of a BlockMask.
  static constexpr bool kTakesBlocks = kBlockM == BlockMask::kSide && kBlockN == BlockMask::kSide;
  /// The scores that a thread hands to its peer at a time. There is no room for all of them.
  static constexpr int kExchangeScores = 16;
  /// Columns of the output that one consumer computes.
  static constexpr int kColumns = kSize / kPeers;
  /// K of one `wgmma`, which is the same for bf16 and fp16.
  static constexpr int kStepK = kWgmmaK<__nv_bfloat16>;
  /// Channels in a row of a swizzle atom, likewise.
  static constexpr int kAtomWidth = kSwizzleAtomWidth<__nv_bfloat16>;
  /// A tile lies as this many columns of swizzle atoms: kAtomWidth channels of all its tokens, then
  /// the next kAtomWidth, and so on.
  static constexpr int kAtomColumns = (kSize + kAtomWidth - 1) / kAtomWidth;
  static_assert(!kHasBias || (kBlockN == kAtomWidth && kKvStages % 2 == 0));
};

/// What the producer tells the consumers about a tile of keys.
enum KeyTileFlag : std::uint32_t {
  kHasBiases = 1,   ///< Some key is masked, or lies beyond the end.
  kIsLast = 2,      ///< No tile of keys follows for these queries.
  kIsDiagonal = 4,  ///< Some key comes after some query of a causal attention. It has biases too.
};

/// On the diagonal, the bits from this one up are the first query's number less the first key's.
inline constexpr int kDiagonalShift = 3;

/// A block's shared memory. It must be aligned to kSwizzleAtomBytes.
template <typename Traits>
struct SharedStorage {
  /// The barriers of #q.
  using QPipeline = Pipeline<Traits::kQStages>;
  /// The barriers of #kv. Lanes that have read #biases release a stage one by one.
  using KvPipeline = Pipeline<Traits::kKvStages, Traits::kClusterBlocks, kWarpSize>;

  /// Tiles of Q, swizzled.
  char q[Traits::kQStages][Traits::kAtomColumns][Traits::kBlockM][kSwizzleBytes];
  /// Tiles of K or of V, swizzled.
  char kv[Traits::kKvStages][Traits::kAtomColumns][Traits::kBlockN][kSwizzleBytes];
  /// Extra columns for V, all 1, whose products with P are the row sums.
  std::uint32_t ones[Traits::kStepK * kSwizzleBytes / 4];
  /// Tiles of Args::bias, swizzled. K is always in an even stage, whose barriers guard these too.
  char bias[Traits::kKvStages / 2][Traits::kHasBias ? Traits::kBlockM : 1][kSwizzleBytes];
  /// The exchange buffers, through which peers add up their halves of each score.
  Vector<float> exchange[Traits::kPeers][Traits::kExchangeScores / kVectorSize<float>]
                        [Traits::kPeers > 1 ? kWarpgroupSize : 1];
  float biases[Traits::kKvStages][Traits::kBlockN];  ///< One for each key, in units of log2.
  std::uint32_t flags[Traits::kKvStages];            ///< Bits of KeyTileFlag.
  KvPipeline kv_pipeline;                            ///< Guards #kv, #biases and #flags.
  QPipeline q_pipeline;                              ///< Guards #q.
};

}  // namespace workbook::attention
