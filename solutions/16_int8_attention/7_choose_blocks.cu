/**
 * @file
 * @brief 8-bit attention, step 7: the production kernels that choose the blocks worth computing.
 *
 * The first multiplies every sixteenth query by all the keys, and keeps only each tile's
 * log-sum-exp. The second turns those into masses, and finds for each row of blocks the threshold
 * below which they may be dropped.
 */
#include <cuda.h>
#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "device/elements.cuh"
#include "device/fast_math.cuh"
#include "device/hopper/pipeline.cuh"
#include "device/hopper/tensor_map.cuh"
#include "device/hopper/tma.cuh"
#include "device/hopper/wgmma.cuh"
#include "device/launch.cuh"
#include "device/ldmatrix.cuh"
#include "device/maximum.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "kernels/attention/live_keys.cuh"
#include "operators/choose_blocks.h"

namespace workbook::choose_blocks {
namespace {

// ---- The probes' scores ----

// A block has so many tiles of probes. They share each tile of keys that it loads.
constexpr int kProbeTiles = 2;
constexpr int kTileThreads = kTile / kWgmmaM * kWarpgroupSize;  // Those that take one of them.
constexpr int kThreads = kProbeTiles * kTileThreads;
constexpr int kStages = 6;
constexpr int kAhead = 4;  // Tiles in flight. The other stages let the warpgroups drift apart.
constexpr int kAtomColumns = 2;  // A head has twice the bytes of a swizzled row.
constexpr int kScores = kTile / 2;
constexpr int kStepK = kWgmmaK<__nv_bfloat16>;
constexpr int kSteps = kHeadSize / kStepK;
constexpr int kAtomSteps = kSteps / kAtomColumns;

struct Params {
  CUtensorMap probes;
  CUtensorMap keys;
  Args args;
  int probe_groups;  // Of kProbeTiles, in a head.
  int parts;         // Into which a head's keys are cut.
  int part_tiles;    // Tiles of keys in each.
};

/// The probes pass through the pipeline first, and then the keys.
struct SharedStorage {
  using Tile = char[kAtomColumns][kTile][kSwizzleBytes];
  Tile tiles[kStages];
  Pipeline<kStages> pipeline;
};

/// A warp's 16 probes. In shared memory, they would add half to what each product reads there.
using Probes = std::uint32_t[kSteps][4];

__device__ void read_probes(Probes& probes, const SharedStorage::Tile& tile) {
  const auto lane = static_cast<int>(threadIdx.x) % kWarpSize;
  const int row = static_cast<int>(threadIdx.x) % kTileThreads / kWarpSize * 16 + lane % 16;
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    const int chunk = (k % kAtomSteps * 2 + lane / 16) ^ (lane % 8);
    ldmatrix_x4(shared_address(tile[k / kAtomSteps][row]) + chunk * 16, probes[k]);
  }
}

/// Starts and waits for the scores of this warpgroup's @p probes with a tile of @p keys.
template <typename T>
__device__ void multiply(float (&scores)[kScores], Probes& probes,
                         const SharedStorage::Tile& keys) {
  const std::uint64_t first = make_smem_descriptor(shared_address(keys));
  fence_operand(scores);
  fence_operand(probes);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    const int bytes = k / kAtomSteps * kTile * kSwizzleBytes + k % kAtomSteps * kStepK * 2;
    wgmma_rs<T, kTile, false>(scores, probes[k], advance_descriptor(first, bytes / 16), k > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(scores);
}

/// The log2 of the sum of `2^(scale_log2 * score)` over one of a quad's two rows.
__device__ float log_sum_exp2(const float (&scores)[kScores], int half, float scale_log2) {
  const auto own = [&](int n) { return scores[n / 2 * 4 + 2 * half + n % 2]; };
  float largest = own(0);
#pragma unroll
  for (int n = 1; n < kScores / 2; ++n) largest = fmaxf(largest, own(n));
  largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
  largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  // Rounded down, so the sum cannot vanish. Beyond 2^30 it may overflow, and the row stays dense.
  const float shift = fmaxf(__fmul_rd(largest, scale_log2), -FLT_MAX);
  float sum = 0.0F;
#pragma unroll
  for (int n = 0; n < kScores / 2; ++n) sum += fast_exp2(fmaf(own(n), scale_log2, -shift));
  return shift + __log2f(warp_sum(sum, 4));
}

/// Fills Args::workspace, which is `[batch, heads, rows, columns, kProbes]`.
template <typename T>
__global__ void __launch_bounds__(kThreads, 1) probe_kernel(const __grid_constant__ Params params) {
  extern __shared__ char unaligned[];
  auto& shared = *reinterpret_cast<SharedStorage*>(unaligned + (0U - shared_address(unaligned)) %
                                                                   kSwizzleAtomBytes);
  const Args& args = params.args;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto block = static_cast<int>(blockIdx.x);
  const int rows = count_tiles(args.shape.queries);
  const int columns = count_tiles(args.shape.keys);
  const int first_probe = block % params.probe_groups * kProbeTiles * kTile;
  const int begin = block / params.probe_groups % params.parts * params.part_tiles;
  const int tiles = min(params.part_tiles, columns - begin);
  const int of_batch = block / params.probe_groups / params.parts;
  const int sample = of_batch / args.shape.heads;
  const int head = of_batch % args.shape.heads;
  const int lane = thread % kWarpSize;
  if (thread < kStages) shared.pipeline.init(thread, kThreads / kWarpSize);
  __syncthreads();
  pdl_wait();
  if (!(*args.dropped > 0.0F)) return;

  // Starts to load tile @p i of this block's keys. Those before 0 are its probes.
  auto producer = shared.pipeline.producer();
  const auto load = [&](int i) {
    if (thread != 0 || i >= tiles) return;
    const int stage = producer.acquire();
    fence_proxy_async();  // The stage may be one that `ldmatrix` has read.
    std::uint64_t* const full = producer.expect_tx(stage, sizeof(SharedStorage::Tile));
    const int token = i < 0 ? first_probe + (kProbeTiles + i) * kTile : (begin + i) * kTile;
#pragma unroll
    for (int column = 0; column < kAtomColumns; ++column) {
      tma_load(shared_address(shared.tiles[stage][column]), i < 0 ? params.probes : params.keys,
               {column * kSwizzleAtomWidth<T>, token, head, sample}, full);
    }
  };
#pragma unroll 1
  for (int i = -kProbeTiles; i < kAhead; ++i) load(i);
  auto consumer = shared.pipeline.consumer(lane);
  for (int i = 0; i < kProbeTiles; ++i) consumer.wait();
  Probes probes;
  read_probes(probes, shared.tiles[thread / kTileThreads]);
  __syncwarp();
  for (int i = 0; i < kProbeTiles; ++i) consumer.release(i);

  const attention::HeadMask mask(args.mask, args.shape.keys, sample, head);
  // The eight quads of a warp have the probes of two rows of blocks. Two lanes of each store them.
  const int row = first_probe / kProbes + thread / kWarpSize * 2 + lane % 4;
  const std::int64_t first = (std::int64_t{of_batch} * rows + row) * columns + begin;
  float* const entries =
      lane % 4 < 2 && row < rows ? args.workspace + first * kProbes + lane / 4 : nullptr;
  float scores[kScores] = {};
  for (int i = 0; i < tiles; ++i) {
    load(i + kAhead);
    const int stage = consumer.wait();
    multiply<T>(scores, probes, shared.tiles[stage]);
    consumer.release(stage);
    if (args.mask.data != nullptr || begin + i + 1 == columns) {
      const attention::LiveKeys live(mask, (begin + i) * kTile);
#pragma unroll
      for (int n = 0; n < kScores; ++n) {
        if ((live.from(n / 4 * 8) >> (lane % 4 * 2 + n % 2)) % 2 == 0) scores[n] = -INFINITY;
      }
    }
    float own = 0.0F;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float logarithm = log_sum_exp2(scores, half, args.scale * kLog2E);
      if (half == lane % 4) own = logarithm;
    }
    if (entries != nullptr) entries[std::int64_t{i} * kProbes] = own;
  }
}

// ---- The choice ----

/// Writes the @p masses of a row of blocks, from the @p logarithms of its first @p probes.
__device__ void find_masses(float* masses, const float* logarithms, int columns, int probes) {
  // A lane takes a block at a time, and calls `visit(column, probe, logarithm)`.
  const auto for_each_entry = [&](const auto& visit) {
#pragma unroll 4
    for (auto column = static_cast<int>(threadIdx.x); column < columns; column += kWarpSize) {
      const float* const own = logarithms + std::int64_t{column} * kProbes;
      const Vector<float> halves[] = {load_vector<4>(own), load_vector<4>(own + 4)};
#pragma unroll
      for (int probe = 0; probe < kProbes; ++probe) {
        visit(column, probe, halves[probe / 4][probe % 4]);
      }
    }
  };
  float largest[kProbes];
  for (float& value : largest) value = -FLT_MAX;
  for_each_entry([&](int, int probe, float x) { largest[probe] = fmaxf(largest[probe], x); });
  for (float& value : largest) value = warp_max(value);
  float factors[kProbes] = {};
  for_each_entry([&](int, int probe, float x) { factors[probe] += fast_exp2(x - largest[probe]); });
  for (float& factor : factors) factor = 1.0F / (warp_sum(factor) * static_cast<float>(probes));
  float mass = 0.0F;
  for_each_entry([&](int column, int probe, float x) {
    if (probe == 0) mass = 0.0F;
    if (probe < probes) mass += fast_exp2(x - largest[probe]) * factors[probe];
    if (probe == kProbes - 1) masses[column] = mass;
  });
}

/// The largest threshold for which the @p masses below it come to no more than @p dropped.
__device__ float find_threshold(const float* masses, int columns, float dropped) {
  unsigned bits = 0;
  // EXERCISE: `bits` must become those of that threshold, in every lane of the block's one warp.
  // EXERCISE: Masses are at least 0, and a threshold below 2 is enough. Do not sort.
  for (unsigned bit = 1U << 29; bit != 0; bit /= 2) {
    const float threshold = __uint_as_float(bits | bit);
    float below = 0.0F;
    for (auto i = static_cast<int>(threadIdx.x); i < columns; i += kWarpSize) {
      below += masses[i] < threshold ? masses[i] : 0.0F;
    }
    if (warp_sum(below) <= dropped) bits |= bit;
  }
  // END EXERCISE
  return __uint_as_float(bits);
}

/// Whether @p tile holds one of the first or the last Args::dense_tokens of all @p tokens.
__device__ bool is_dense(const Args& args, int tile, int tokens) {
  return tile * kTile < args.dense_tokens ||
         min((tile + 1) * kTile, tokens) > tokens - args.dense_tokens;
}

/// A block of one warp chooses in one row of blocks.
__global__ void __launch_bounds__(kWarpSize) choose_kernel(const Args args) {
  extern __shared__ float masses[];
  const auto lane = static_cast<int>(threadIdx.x);
  const int columns = count_tiles(args.shape.keys);
  const int row = static_cast<int>(blockIdx.x) % count_tiles(args.shape.queries);
  const std::int64_t first = std::int64_t{blockIdx.x} * columns;
  pdl_wait();
  const float dropped = *args.dropped;
  if (!(dropped > 0.0F) || is_dense(args, row, args.shape.queries)) {
    for (int i = lane; i < columns; i += kWarpSize) args.blocks[first + i] = 1;
    return;
  }
  const int probes = (args.shape.queries - row * kTile + kProbeStride - 1) / kProbeStride;
  find_masses(masses, args.workspace + first * kProbes, columns, min(probes, kProbes));
  for (int i = lane; i < columns; i += kWarpSize) {
    if (i == row || is_dense(args, i, args.shape.keys)) masses[i] = INFINITY;
  }
  __syncwarp();
  const float threshold = find_threshold(masses, columns, dropped);
  for (int i = lane; i < columns; i += kWarpSize)
    args.blocks[first + i] = masses[i] < threshold ? 0 : 1;
}

// ---- The launch ----

/// The tiles of keys for each block, so that the last of @p groups of probes finishes soonest.
int choose_part_tiles(std::int64_t groups, int columns, int multiprocessors) {
  constexpr int kMaxParts = 32;
  constexpr int kStartCost = 3;  // Starting a block takes as long as so many tiles.
  const auto cost = [&](std::int64_t tiles) {
    return ceil_div(groups * ceil_div(columns, tiles), multiprocessors) * (kStartCost + tiles);
  };
  std::int64_t best = columns;
  for (int parts = 2; parts <= kMaxParts; ++parts) {
    if (const std::int64_t tiles = ceil_div(columns, parts); cost(tiles) < cost(best)) best = tiles;
  }
  return static_cast<int>(best);
}

template <typename T>
cudaError_t launch_as(const Args& args, cudaStream_t stream) {
  const quantise_heads::Shape& shape = args.shape;
  const std::int64_t probes = ceil_div(shape.queries, kProbeStride);
  Params params{.args = args,
                .probe_groups = static_cast<int>(ceil_div(ceil_div(probes, kTile), kProbeTiles))};
  int multiprocessors = 0;
  const auto make_map = [&](CUtensorMap& map, const ConstHeads& heads, std::int64_t tokens,
                            int step) {
    return make_tensor_map<T>(map, heads.data,
                              {{kHeadSize, 1, kSwizzleAtomWidth<T>},
                               {tokens, step * heads.token_stride, kTile},
                               {shape.heads, heads.head_stride, 1},
                               {shape.batch, heads.batch_stride, 1}});
  };
  constexpr int kSharedBytes = sizeof(SharedStorage) + kSwizzleAtomBytes;
  for (const cudaError_t status :
       {make_map(params.probes, args.query, probes, kProbeStride),
        make_map(params.keys, args.key, shape.keys, 1), count_multiprocessors(multiprocessors),
        allow_shared_bytes(probe_kernel<T>, kSharedBytes)}) {
    if (status != cudaSuccess) return status;
  }
  const std::int64_t heads = std::int64_t{shape.batch} * shape.heads;
  const std::int64_t groups = heads * params.probe_groups;
  params.part_tiles = choose_part_tiles(groups, count_tiles(shape.keys), multiprocessors);
  params.parts = static_cast<int>(ceil_div(count_tiles(shape.keys), params.part_tiles));
  const cudaError_t status =
      launch_pdl(probe_kernel<T>, groups * params.parts, kThreads, stream, params, 0, kSharedBytes);
  if (status != cudaSuccess) return status;
  return launch_pdl(choose_kernel, heads * count_tiles(shape.queries), kWarpSize, stream, args, 0,
                    count_tiles(shape.keys) * sizeof(float));
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (!args.shape.is_valid() || args.shape.keys > kMaxKeys || args.dense_tokens < 0 ||
      !(args.scale > 0.0F && std::isfinite(args.scale * kLog2E)) ||
      args.mask.type != attention::MaskType::kBool ||
      !args.query.is_aligned(args.dtype, kVectorBytes) ||
      !args.key.is_aligned(args.dtype, kVectorBytes)) {
    return cudaErrorInvalidValue;
  }
  return with_one_of<__nv_bfloat16, __half>(args.dtype, [&]<typename T>() {
    return count_blocks(args.shape) == 0 ? cudaSuccess : launch_as<T>(args, stream);
  });
}

}  // namespace workbook::choose_blocks
