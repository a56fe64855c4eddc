/**
 * @file
 * @brief GroupNorm, step 6: the kernels that `ltx_kernels` ships.
 *
 * Every path has three phases. It finds each channel's Welford state and moves its mean by the
 * channel's addend, it merges those states into groups, and it stores `silu(a * x + b)` with one
 * `{a, b}` for each channel. The paths differ in where a group waits until its statistics are
 * known, and launch_tiled() takes the first that fits:
 *
 * 1. Small tiles: single_block_kernel() reads a tile twice, the second time from L1.
 * 2. Channels-first groups that fit a cluster's registers: cluster_kernel() reads them once.
 * 3. Anything larger: statistics_kernel() and apply_kernel() make a split reduction. If there are
 *    many partial results, merge_kernel() runs between them.
 *
 * A tile is some whole groups of one sample: see kernels/group_norm/tiling.cuh. The norms over the
 * channel axis only share this file's launch(), and are in kernels/group_norm/channel_norm.cuh.
 */
#include <cooperative_groups.h>
#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "device/divisor.cuh"
#include "device/fast_math.cuh"
#include "device/launch.cuh"
#include "device/packed.cuh"
#include "device/welford.cuh"
#include "kernels/group_norm/affine.cuh"
#include "kernels/group_norm/channel_norm.cuh"
#include "kernels/group_norm/layout.cuh"
#include "kernels/group_norm/tile_iterator.cuh"
#include "kernels/group_norm/tiling.cuh"
#include "operators/group_norm.h"
#include "operators/h100.h"

namespace workbook::group_norm {
namespace {

// Path 1: one launch, in which a block takes a whole tile.
constexpr int kSingleThreads = 512;
constexpr int kSingleTileBytes = 32;       // The least of a pixel that a channels-last tile covers.
constexpr int kSingleMinVectors = 8;       // For each thread of such a tile.
constexpr int kSingleMaxElements = 24576;  // Larger tiles are split.

// Path 2: one launch, in which a cluster takes a group.
constexpr int kClusterVectors = 16;   // In each thread's registers.
constexpr int kClusterMaxWarps = 20;  // In a block. So many threads can have 96 registers each.
constexpr int kClusterMaxBlocks = 8;  // The most that every card with clusters allows.

// Path 3: two launches, each of as many blocks as an H100 runs at once.
constexpr int kThreads = kMaxTileChannels;
constexpr int kBlocksPerSm = 2;
constexpr int kResidentBlocks = kBlocksPerSm * h100::kMultiprocessors;
constexpr int kTileBytes = 128;
constexpr int kMinVectors = 2;      // For each thread.
constexpr int kMaxPartials = 1280;  // If a block would have to merge more, merge_kernel() does it.

// Path 3 for tensors that L2 cannot hold: many short blocks, and always merge_kernel().
constexpr int kLargeMegabytes = 48;
constexpr int kLargeTileBytes = 512;
constexpr int kLargeStatisticsVectors = 32;  // For each thread.
constexpr int kLargeApplyVectors = 8;
constexpr int kLargeOneChannelVectors = 16;  // In place of both, if a thread has one channel.
constexpr int kMergeThreads = 256;

/// The argument of the kernels of paths 1 and 3.
struct Plan {
  Args args;
  Tiling tiling;
  int group_partials;  ///< Partial results that the workspace has of each group.
  float4* partials;    ///< `[samples * groups, group_partials]` packed Welford states.
};

/// The `{a, b}` for which `a * x + b` is a channel's result before SiLU. Every path ends with it.
__device__ float2 fused_params(const Affine& affine, const WelfordState& group, float epsilon) {
  // TODO: Fold the addend, the group's statistics, the gain and the bias into the two numbers.
  // About 2 lines.
  return {1.0F, 0.0F};
}

// The phases of a block that takes a chunk of a tile, for paths 1 and 3.

/// The operands of the tile's channel number `threadIdx.x`, if it has that many.
template <typename T, Vectors kVectors>
__device__ Affine load_tile_affine(const Plan& plan, const TileIterator<T, kVectors>& iterator) {
  const int channel = static_cast<int>(threadIdx.x);
  if (channel >= plan.tiling.channels) return {};
  return load_affine<T, false>(plan.args, iterator.sample, iterator.first_channel + channel);
}

/// The first pass: the Welford state of each of a thread's channels, over that thread's pixels.
template <typename Iterator, int kChannels>
__device__ void thread_statistics(Iterator& iterator, WelfordState (&states)[kChannels]) {
  // The shifted-data algorithm. Distances from a pivot, which is one of the values, are about as
  // small as the standard deviation, so their sums do not cancel.
  const auto pivots = iterator.front();
  float sums[kChannels] = {};
  float squares[kChannels] = {};
  float count = 0.0F;
  iterator.for_each([&](const typename Iterator::Floats& x) {
    count += Iterator::kPixels;
#pragma unroll
    for (int i = 0; i < Iterator::kSize; ++i) {
      const float distance = x[i] - pivots[i % kChannels];
      sums[i % kChannels] += distance;
      squares[i % kChannels] += distance * distance;
    }
  });
  const float inverse_count = fast_reciprocal(fmaxf(count, 1.0F));
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const float offset = sums[i] * inverse_count;
    states[i] = {count, pivots[i] + offset, squares[i] - sums[i] * offset};
  }
}

/**
 * @brief Merges @p entries states for each of @p groups groups, with a team of lanes for each.
 * @param load `load(group, entry)` returns a state. The first must not be empty.
 * @param store One thread calls `store(group, state)` for each group.
 * @pre Every thread of the block calls it, and there are at least @p groups of them.
 */
template <typename Load, typename Store>
__device__ void merge_groups(int groups, int entries, const Load& load, const Store& store) {
  int shift = 5;
  while (groups << shift > static_cast<int>(blockDim.x)) --shift;
  const int team = 1 << shift;
  const int thread = static_cast<int>(threadIdx.x);
  if ((thread - thread % kWarpSize) >> shift >= groups) return;  // Whole warps leave.
  const int group = thread >> shift;
  const int member = thread & (team - 1);
  const int clamped = min(group, groups - 1);  // Every lane takes part in the shuffles.

  // Sums about a pivot again. A chain of merge() calls would wait for each division, and the whole
  // block waits for this.
  const float pivot = load(clamped, 0).mean;
  float count = 0.0F;
  float sum = 0.0F;
  float squares = 0.0F;
#pragma unroll 4
  for (int entry = member; entry < entries; entry += team) {
    const WelfordState next = load(clamped, entry);
    const float distance = next.mean - pivot;
    count += next.count;
    sum = fmaf(next.count, distance, sum);
    squares += fmaf(next.count * distance, distance, next.m2);
  }
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance >= team) continue;
    count += __shfl_xor_sync(kAllLanes, count, distance);
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
    squares += __shfl_xor_sync(kAllLanes, squares, distance);
  }
  const float offset = sum * fast_reciprocal(fmaxf(count, 1.0F));
  if (member == 0 && group < groups) store(group, {count, pivot + offset, squares - sum * offset});
}

/// Reads the block's chunk, and calls `store(group, state)` once for each group of the tile.
template <int kMaxThreads, typename Iterator, typename Store>
__device__ void block_statistics(const Tiling& tiling, Iterator& iterator, float addend,
                                 const Store& store) {
  constexpr int kChannels = Iterator::kChannels;
  __shared__ float2 of_channel[kMaxThreads * kChannels];  // [pixel_thread, channel]: mean and m2.
  __shared__ float counts[kMaxThreads];                   // [pixel_thread]
  __shared__ float addends[kMaxThreads];                  // [channel]

  // Each thread reduces its own pixels, and publishes a state for each of its channels.
  WelfordState states[kChannels];
  thread_statistics(iterator, states);
  addends[threadIdx.x] = addend;
  if (iterator.is_active) {
    if (iterator.channel == 0) counts[iterator.pixel_thread] = states[0].count;
    for (int i = 0; i < kChannels; ++i) {
      const int index = iterator.pixel_thread * tiling.channels + iterator.channel + i;
      of_channel[index] = {states[i].mean, states[i].m2};
    }
  }
  __syncthreads();

  // Only now do channels form groups.
  const unsigned width = tiling.group_channels.value();
  const auto load = [&](unsigned group, unsigned entry) -> WelfordState {
    const unsigned pixel_thread = tiling.group_channels.quotient(entry);
    const unsigned channel = group * width + (entry - pixel_thread * width);
    const float2 found = of_channel[pixel_thread * tiling.channels + channel];
    // TODO: Return the state that this thread's values would have with the channel's addend.
    // One line.
    return {counts[pixel_thread], found.x, found.y};
  };
  merge_groups(tiling.groups, static_cast<int>(width) * tiling.pixel_threads, load, store);
}

/// The second pass: stores `a * x + b`, activated. @p params has `{a, b}` for the tile's channels.
template <typename Iterator>
__device__ void thread_outputs(Iterator& iterator, const float2* params, bool silu) {
  constexpr int kChannels = Iterator::kChannels;
  if (!iterator.is_active) return;
  const auto own = load_vector<kChannels>(params + iterator.channel);
  iterator.for_each([&](typename Iterator::Floats x) {
#pragma unroll
    for (int i = 0; i < Iterator::kSize; ++i) {
      x[i] = fmaf(own[i % kChannels].x, x[i], own[i % kChannels].y);
    }
    iterator.store(x, silu);
  });
}

/// Writes the block's chunk of the output. `state_of(group)` gives a group's statistics.
template <int kMaxThreads, typename Iterator, typename StateOf>
__device__ void normalise(const Plan& plan, Iterator& iterator, const Affine& affine,
                          const StateOf& state_of) {
  // One thread works out each channel's `{a, b}`, and then all threads apply them.
  __shared__ alignas(kVectorBytes) float2 params[kMaxThreads];
  if (static_cast<int>(threadIdx.x) < plan.tiling.channels) {
    const WelfordState group = state_of(plan.tiling.group_channels.quotient(threadIdx.x));
    params[threadIdx.x] = fused_params(affine, group, plan.args.epsilon);
  }
  __syncthreads();
  thread_outputs(iterator, params, plan.args.silu);
}

/// Path 1: both passes over a tile in one block. The second finds the tile in L1.
template <typename T, Vectors kVectors>
__global__ void __launch_bounds__(kSingleThreads, 1) single_block_kernel(const Plan plan) {
  __shared__ float4 of_group[kSingleThreads];
  TileIterator<T, kVectors> first(plan.args, plan.tiling, /*backwards=*/false);
  TileIterator<T, kVectors> second = first;
  pdl_wait();
  first.prefetch();
  second.prefetch();
  const Affine affine = load_tile_affine(plan, first);
  block_statistics<kSingleThreads>(
      plan.tiling, first, affine.addend,
      [&](int group, WelfordState state) { of_group[group] = pack(state); });
  __syncthreads();
  normalise<kSingleThreads>(plan, second, affine,
                            [&](unsigned group) { return unpack(of_group[group]); });
}

/// The argument of cluster_kernel().
struct ClusterPlan {
  Args args;
  Divisor channel_warps;  ///< Warps for each channel.
  Divisor groups;         ///< Groups in a sample.
  int warps;              ///< Warps for a group. The cluster's last block may have spare ones.
  int warp_vectors;       ///< Vectors that a warp takes.
};

/// Path 2: a cluster holds a channels-first group in its registers, and so reads it once.
template <typename T>
__global__ void __launch_bounds__(kClusterMaxWarps* kWarpSize, 1)
    cluster_kernel(const ClusterPlan plan) {
#if __CUDA_ARCH__ >= 900
  constexpr int kSize = kVectorSize<T>;
  __shared__ float4 exchange[kClusterMaxBlocks * kClusterMaxWarps];  // A state from each warp.
  const Args& args = plan.args;
  const cooperative_groups::cluster_group cluster = cooperative_groups::this_cluster();

  // Roles: a warp takes consecutive pixels of one channel, so it has one addend and one `{a, b}`.
  const int lane = static_cast<int>(threadIdx.x);
  const int warp = static_cast<int>(cluster.block_rank() * blockDim.y + threadIdx.y);
  const unsigned group = __clusterIdx().x;
  const unsigned sample = plan.groups.quotient(group);
  const auto channel = static_cast<int>(
      plan.groups.remainder(group) * args.group_channels() +
      plan.channel_warps.quotient(static_cast<unsigned>(min(warp, plan.warps - 1))));
  const int start = static_cast<int>(plan.channel_warps.remainder(static_cast<unsigned>(warp))) *
                    plan.warp_vectors;
  const int length = min(plan.warp_vectors, static_cast<int>(args.pixels / kSize) - start);
  const int left = warp < plan.warps ? length - lane : 0;
  const std::int64_t pixel = std::int64_t{start + lane} * kSize;

  // A block's shared memory exists only once that block has started. Arrive now, and wait later.
  __cluster_barrier_arrive_relaxed();

  // Loads: all of them are in flight at once.
  pdl_wait();
  const Affine affine = load_affine<T, false>(args, sample, channel);
  const T* const input = args.input.at<T>(sample, channel, pixel);
  Packed<T> fragment[kClusterVectors];
#pragma unroll
  for (int v = 0; v < kClusterVectors; ++v) {
    fragment[v].load_if(v * kWarpSize < left, input + v * kWarpSize * kSize);
  }

  // The warp's statistics, from sums about a pivot as in thread_statistics().
  const float pivot = fragment[0].floats()[0];
  float sum = 0.0F;
  float squares = 0.0F;
  float count = 0.0F;
#pragma unroll
  for (int v = 0; v < kClusterVectors; ++v) {
    if (v * kWarpSize >= left) break;
    count += kSize;
    for (const float x : fragment[v].floats_again().values) {
      sum += x - pivot;
      squares += (x - pivot) * (x - pivot);
    }
  }
  const float offset = sum * fast_reciprocal(fmaxf(count, 1.0F));
  const WelfordState own =
      warp_welford({count, pivot + offset + affine.addend, squares - sum * offset});

  // Exchange: lane i writes the warp's state to block i, through distributed shared memory.
  __cluster_barrier_wait();
  const float4 message = {__shfl_sync(kAllLanes, own.count, 0), __shfl_sync(kAllLanes, own.mean, 0),
                          __shfl_sync(kAllLanes, own.m2, 0), 0.0F};
  if (lane < static_cast<int>(cluster.num_blocks())) {
    *cluster.map_shared_rank(&exchange[warp], lane) = message;
  }
  cluster.sync();  // After this no block touches another's memory, so each may end when it likes.

  // Reduction: every warp merges all the states. Lanes differ in the last bits, so lane 0 decides.
  WelfordState all = lane < plan.warps ? unpack(exchange[lane]) : WelfordState{};
#pragma unroll 1
  for (int other = lane + kWarpSize; other < plan.warps; other += kWarpSize) {
    all = merge(all, unpack(exchange[other]));
  }
  const float2 params = fused_params(affine, warp_welford(all), args.epsilon);
  const float a = __shfl_sync(kAllLanes, params.x, 0);
  const float b = __shfl_sync(kAllLanes, params.y, 0);

  // Epilogue, from the registers.
  T* const output = args.output.at<T>(sample, channel, pixel);
#pragma unroll
  for (int v = 0; v < kClusterVectors; ++v) {
    if (v * kWarpSize >= left) return;
    Vector<float, kSize> values = fragment[v].floats_again();
    for (float& x : values.values) x = fmaf(a, x, b);
    store_activated(output + v * kWarpSize * kSize, values, args.silu);
  }
#endif
}

/// Path 3, first kernel: a block leaves a partial result for each group of its chunk.
template <typename T, Vectors kVectors>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) statistics_kernel(const Plan plan) {
  TileIterator<T, kVectors> iterator(plan.args, plan.tiling, /*backwards=*/false);
  pdl_wait();
  iterator.prefetch();
  const float addend = load_tile_affine(plan, iterator).addend;
  block_statistics<kThreads>(plan.tiling, iterator, addend, [&](int group, WelfordState partial) {
    const std::int64_t row = std::int64_t{iterator.tile} * plan.tiling.groups + group;
    plan.partials[row * plan.group_partials + iterator.split] = pack(partial);
  });
}

/// Path 3, if needed: a block merges one group. The results follow the last group's partials.
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const Plan plan) {
  const float4* const own = plan.partials + std::int64_t{blockIdx.x} * plan.group_partials;
  const int thread = static_cast<int>(threadIdx.x);
  pdl_wait();
  WelfordState total = thread < plan.group_partials ? unpack(own[thread]) : WelfordState{};
#pragma unroll 4
  for (int entry = thread + kMergeThreads; entry < plan.group_partials; entry += kMergeThreads) {
    total = merge(total, unpack(own[entry]));
  }
  total = block_welford(total);
  if (thread == 0) {
    plan.partials[std::int64_t{gridDim.x} * plan.group_partials + blockIdx.x] = pack(total);
  }
}

/// Path 3, last kernel: writes the output. It runs backwards, to find the input in L2.
template <typename T, Vectors kVectors>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) apply_kernel(const Plan plan) {
  __shared__ float4 staged[kMaxPartials];
  __shared__ float4 of_group[kThreads];
  TileIterator<T, kVectors> iterator(plan.args, plan.tiling, /*backwards=*/true);
  const int count = plan.tiling.groups * plan.group_partials;
  const float4* const partials = plan.partials + std::int64_t{iterator.tile} * count;

  // Loads. The partials go first, or they would queue behind the input.
  pdl_wait();
  for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) {
    __pipeline_memcpy_async(&staged[i], &partials[i], sizeof(float4));
  }
  __pipeline_commit();
  iterator.prefetch();
  const Affine affine = load_tile_affine(plan, iterator);
  __pipeline_wait_prior(0);
  __syncthreads();

  // While the input arrives, merge the tile's partials, unless merge_kernel() has done so.
  if (plan.group_partials > 1) {
    merge_groups(
        plan.tiling.groups, plan.group_partials,
        [&](int group, int entry) { return unpack(staged[group * plan.group_partials + entry]); },
        [&](int group, WelfordState state) { of_group[group] = pack(state); });
    __syncthreads();
  }
  normalise<kThreads>(plan, iterator, affine, [&](unsigned group) {
    return unpack(plan.group_partials > 1 ? of_group[group] : staged[group]);
  });
}

/// The fallback for groups that are wider than a tile, which no model has: step 1 with any strides.
template <typename T>
__global__ void __launch_bounds__(kMaxBlockThreads) wide_group_kernel(const Args args) {
  const unsigned sample = blockIdx.x / args.groups;
  const int width = args.group_channels();
  const int first = static_cast<int>(blockIdx.x % args.groups) * width;
  const auto for_each = [&](const auto& use) {  // A warp takes a channel.
    for (int own = static_cast<int>(threadIdx.x) / kWarpSize; own < width; own += kWarpSize) {
      const Affine affine = load_affine<T, false>(args, sample, first + own);
      for (std::int64_t pixel = threadIdx.x % kWarpSize; pixel < args.pixels; pixel += kWarpSize) {
        use(to_float(*args.input.at<T>(sample, first + own, pixel)), affine,
            args.output.at<T>(sample, first + own, pixel));
      }
    }
  };
  pdl_wait();
  WelfordState state;
  for_each([&](float x, const Affine& affine, T*) {
    state = merge(state, {1.0F, x + affine.addend, 0.0F});
  });
  state = block_welford(state);
  for_each([&](float x, const Affine& affine, T* output) {
    const float2 params = fused_params(affine, state, args.epsilon);
    store_activated(output, Vector<float, 1>{fmaf(params.x, x, params.y)}, args.silu);
  });
}

/// The warps that hold one channel of @p vectors vectors in cluster_kernel().
std::int64_t warps_for_channel(std::int64_t vectors) {
  return ceil_div(vectors, std::int64_t{kClusterVectors} * kWarpSize);
}

/// Launches path 2. Each channel has @p vectors vectors, and a group must fit a cluster.
template <typename T>
cudaError_t launch_clusters(const Args& args, std::int64_t vectors, cudaStream_t stream) {
  const std::int64_t channel_warps = warps_for_channel(vectors);
  const std::int64_t warps = channel_warps * args.group_channels();
  const std::int64_t min_blocks = ceil_div(warps, kClusterMaxWarps);
  const std::int64_t max_blocks = std::min<std::int64_t>(warps, kClusterMaxBlocks);
  // One block on each SM is fastest. But clusters of more than two blocks cannot cover all SMs that
  // way, so their blocks are made small enough to share an SM.
  const std::int64_t one_per_sm =
      std::clamp(h100::kMultiprocessors / (args.samples * args.groups), min_blocks, max_blocks);
  const auto blocks = static_cast<int>(one_per_sm <= 2 ? one_per_sm : max_blocks);
  const ClusterPlan plan{
      .args = args,
      .channel_warps = Divisor(static_cast<std::uint32_t>(channel_warps)),
      .groups = Divisor(args.groups),
      .warps = static_cast<int>(warps),
      .warp_vectors = static_cast<int>(ceil_div(vectors, channel_warps * kWarpSize)) * kWarpSize};
  const dim3 threads(kWarpSize, static_cast<unsigned>(ceil_div(warps, blocks)));
  return launch_pdl(cluster_kernel<T>, args.samples * args.groups * blocks, threads, stream, plan,
                    blocks);
}

/// Chooses among the three paths.
template <typename T, Vectors kVectors>
cudaError_t launch_tiled(const Args& args, cudaStream_t stream) {
  constexpr int kChannels = TileIterator<T, kVectors>::kChannels;
  const std::int64_t vectors = args.pixels / TileIterator<T, kVectors>::kPixels;
  const auto launch_kernel = [&](void (*kernel)(Plan), const Plan& plan) {
    return launch_pdl(kernel, plan.tiling.blocks(), plan.tiling.threads, stream, plan);
  };

  // Into how many chunks would path 3 split a tile?
  const std::int64_t bytes = args.samples * args.channels * args.pixels * size_of(args.dtype);
  const bool is_large = bytes > std::int64_t{kLargeMegabytes} << 20;
  const Tiling tiling =
      make_tiling(args, kChannels, vectors, kThreads, is_large ? kLargeTileBytes : kTileBytes);
  const auto splits_for = [&](int vectors_if_large) {
    const int large = kChannels == 1 ? kLargeOneChannelVectors : vectors_if_large;
    const std::int64_t splits =
        ceil_div(vectors, std::int64_t{tiling.pixel_threads} * (is_large ? large : kMinVectors));
    return is_large ? splits
                    : std::min<std::int64_t>(splits, kResidentBlocks / tiling.tiles.value());
  };
  const std::int64_t splits =
      std::min<std::int64_t>(splits_for(kLargeStatisticsVectors), max_splits(args));

  // A convolution may have left the partial results, so that only path 3's last kernel remains.
  if (args.statistics != nullptr) {
    return launch_kernel(
        apply_kernel<T, kVectors>,
        {args, split_tiles(tiling, vectors, splits_for(kLargeApplyVectors)),
         args.group_channels() / kStatisticsChannels, const_cast<float4*>(args.statistics)});
  }

  // Path 1. Each thread adds states that one warp must merge, so it gets several vectors to reduce.
  const std::int64_t pixel_threads = ceil_div(vectors, kChannels > 1 ? kSingleMinVectors : 1);
  const Tiling single =
      make_tiling(args, kChannels, pixel_threads, kSingleThreads, kSingleTileBytes);
  if (splits <= 1 || single.channels * args.pixels <= kSingleMaxElements) {
    return launch_kernel(single_block_kernel<T, kVectors>, {args, split_tiles(single, vectors, 1)});
  }

  // Path 2.
  if (kVectors == Vectors::kOfPixels && has_clusters() &&
      warps_for_channel(vectors) * args.group_channels() <=
          std::int64_t{kClusterMaxBlocks} * kClusterMaxWarps) {
    return launch_clusters<T>(args, vectors, stream);
  }

  // Path 3.
  Plan plan{args, split_tiles(tiling, vectors, splits), 0, args.workspace};
  plan.group_partials = plan.tiling.splits;
  cudaError_t status = launch_kernel(statistics_kernel<T, kVectors>, plan);
  if (status == cudaSuccess && (is_large || plan.group_partials * tiling.groups > kMaxPartials)) {
    const std::int64_t groups = args.samples * args.groups;
    status = launch_pdl(merge_kernel, groups, kMergeThreads, stream, plan);
    plan.partials += groups * plan.group_partials;
    plan.group_partials = 1;
  }
  if (status != cudaSuccess) return status;
  plan.tiling = split_tiles(tiling, vectors, splits_for(kLargeApplyVectors));
  return launch_kernel(apply_kernel<T, kVectors>, plan);
}

/// Chooses the kind of vector.
template <typename T>
cudaError_t launch_group_norm(const Args& args, cudaStream_t stream) {
  static_assert(kSingleThreads >= kMaxTileChannels, "A tile needs a thread for each channel.");
  const std::int64_t groups = args.samples * args.groups;
  if (groups >= Divisor::kLimit) return cudaErrorInvalidValue;
  if (args.group_channels() > kMaxTileChannels) {
    return launch_pdl(wide_group_kernel<T>, groups, kMaxBlockThreads, stream, args);
  }
  const Vectors vectors = vectors_of(args);
  if (vectors == Vectors::kOfPixels) return launch_tiled<T, Vectors::kOfPixels>(args, stream);
  if (vectors == Vectors::kOfChannels &&
      std::lcm(args.group_channels(), kVectorSize<T>) <= kMaxTileChannels) {
    return launch_tiled<T, Vectors::kOfChannels>(args, stream);
  }
  return launch_tiled<T, Vectors::kNone>(args, stream);
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (!is_valid(args)) return cudaErrorInvalidValue;
  if (args.is_empty()) return cudaSuccess;
  return with_element_type(args.dtype, [&]<typename T>() {
    return args.norm == Norm::kGroup ? launch_group_norm<T>(args, stream)
                                     : channel_norm::launch<T>(args, stream);
  });
}

}  // namespace workbook::group_norm
