/**
 * @file
 * @brief Convolution, step 7: the production kernel, for images and videos.
 *
 * It is chapter 11's persistent GEMM, with a producer and two staggered consumers. M is a patch of
 * 256 pixels, N is up to 192 output channels, and K runs over frames, input channels and taps.
 *
 * A k-tile is a box of 32 channels, which covers the patch and its halo above and below. Moving a
 * descriptor down by one row of pixels gives the next tap. Zeros beyond the tensor map are the
 * padding in space. In time, the producer picks each box's frame: from the input or from the cache.
 * The two blocks of a cluster have different patches, and share the weights by multicast.
 *
 * The epilogues are in kernels/convolution/. One adds the bias, the time vector and the residual,
 * and may end in a norm or in statistics. The other is for three output channels.
 */
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "device/elements.cuh"
#include "device/hopper/cluster.cuh"
#include "device/hopper/tensor_map.cuh"
#include "device/hopper/tma.cuh"
#include "device/launch.cuh"
#include "device/named_barrier.cuh"
#include "device/registers.cuh"
#include "kernels/convolution/narrow_epilogue.cuh"
#include "kernels/convolution/pack_weight.cuh"
#include "kernels/convolution/params.cuh"
#include "kernels/convolution/schedule.cuh"
#include "kernels/convolution/statistics.cuh"
#include "kernels/convolution/tile_epilogue.cuh"
#include "kernels/gemm/mainloop.cuh"
#include "operators/convolution.h"

namespace workbook::convolution {
namespace {

using gemm::kUnitBytes;

// ---- The producer ----

/// Where the boxes of one tap in time come from.
struct FrameSource {
  const CUtensorMap* map;
  int frame;
};

/// The source of the video's @p frame, which may lie before or after the input.
__device__ FrameSource source_of(const Params& params, int frame) {
  const Args& args = params.args;
  // TODO: The cache holds the `args.cache_frames` frames just before frame 0. A frame that
  // neither tensor has is asked for only if the video's first or last one stands in.
  // About 3 lines.
  return {&params.input, frame};
}

/// Loads every k-tile of one @p tile.
__device__ void load_tile(const Params& params, const Tile& tile,
                          MainloopPipeline::Producer& producer, std::uint32_t smem) {
  const Args& args = params.args;
  const Taps& taps = params.taps;
  const FrameTaps frames = FrameTaps::of(args, tile.frame);
  const int top = tile.y * args.stride.height - args.padding.height + (tile.phase >> 1);
  const int left = tile.x * args.stride.width - args.padding.width + (tile.phase & 1);
#pragma unroll 1
  for (int dt = frames.first; dt < frames.end; ++dt) {
    const FrameSource source = source_of(params, frames.origin + dt);
    const int first_row = ((dt << params.scheduler.phase_shift) + tile.phase) * taps.rows;
#pragma unroll 1
    for (int channel = 0; channel < params.channels; channel += kBlockK) {
#pragma unroll 1
      for (int dy = 0; dy < taps.rows; dy += taps.per_box) {
#pragma unroll 1
        for (int dx = 0; dx < taps.columns; ++dx) {
          const int stage = producer.acquire();
          std::uint64_t* const full = producer.expect_tx(stage, params.stage_bytes);
          const std::uint32_t box = smem + stage * params.stage_bytes;
          tma_load(box, *source.map, {channel, left + dx, top + dy, source.frame, tile.sample},
                   full);
          // The blocks of a cluster take turns to load the weights for both.
          if (((stage ^ blockIdx.x) & params.scheduler.cluster_shift) != 0) continue;
#pragma unroll 1
          for (int tap = 0; tap < taps.per_box; ++tap) {
            const int k = ((first_row + dy + tap) * taps.columns + dx) * params.channels;
            const std::uint32_t weights = box + params.box_bytes + tap * params.tap_bytes;
            const int at[] = {k + channel, 0, 0, 0, tile.subtile};
            if (params.scheduler.cluster_shift == 0) {
              tma_load(weights, params.weight, at, full);
            } else {
              tma_multicast(weights, params.weight, at, full, 0b11);
            }
          }
        }
      }
    }
  }
}

/// The producer's one thread: loads this block's tiles.
template <typename T>
__device__ void produce(const Params& params, MainloopPipeline& pipeline, std::uint32_t smem) {
  const TileScheduler& scheduler = params.scheduler;
  MainloopPipeline::Producer producer = pipeline.producer(params.stages);
  for (unsigned index = scheduler.first + blockIdx.x; index < scheduler.end; index += gridDim.x) {
#pragma unroll 1
    for (int pass = count_passes<T>(params); pass > 0; --pass) {
      load_tile(params, scheduler.tile(index), producer, smem);
    }
  }
  producer.tail();
}

// ---- The consumers ----

/// The GEMM's mainloop, for stages that hold one box and the weights of its taps.
template <typename T>
class Mainloop : public gemm::BasicMainloop<MainloopPipeline::Consumer> {
 public:
  __device__ Mainloop(const Params& params, MainloopPipeline& pipeline, std::uint32_t smem,
                      int consumer, int lane)
      : BasicMainloop(pipeline.consumer(lane, params.stages, params.scheduler.cluster_blocks())),
        params_(params),
        input_(make_smem_descriptor<kRowBytes>(
            uniform(smem + consumer * kConsumerPixels * kRowBytes))),
        weight_(make_smem_descriptor<kRowBytes>(uniform(smem + params.box_bytes))) {}

  /// Starts @p k_tiles more k-tiles. The shape is chosen here, so that the loop has no branch.
  template <int kFewest, int kSubtiles, typename Acc>
  __device__ __forceinline__ void mma(Acc& acc, int k_tiles) {
    if constexpr (kSubtiles > kFewest) {
      if (params_.scheduler.subtiles < kSubtiles) return mma<kFewest, kSubtiles - 1>(acc, k_tiles);
    }
    constexpr int kN = kSubtiles * kSubtileN;
    if (params_.taps.per_box == 3) return mma_of<kN, 3>(acc, k_tiles);
    if (params_.taps.per_box == 2) return mma_of<kN, 2>(acc, k_tiles);
    mma_of<kN, 1>(acc, k_tiles);
  }

 private:
  template <int kN, int kTaps, typename Acc>
  __device__ __forceinline__ void mma_of(Acc& acc, int k_tiles) {
    constexpr int kRowUnits = kRowBytes / kUnitBytes;
    constexpr int kSteps = kBlockK / kWgmmaK<T>;
    const int line_units = params_.scheduler.patch_width() * kRowUnits;
    const int stage_units = params_.stage_bytes / kUnitBytes;
    run(k_tiles, [&](int stage) {
#pragma unroll
      for (int i = 0; i < kTaps * kSteps * kMTiles; ++i) {
        const int tap = i / (kSteps * kMTiles);
        const int m = i % kMTiles;
        const int units = stage * stage_units + i / kMTiles % kSteps * (kRowUnits / kSteps);
        wgmma<T, kN>(acc[m],
                     advance_descriptor(input_, units + tap * line_units + m * kWgmmaM * kRowUnits),
                     advance_descriptor(weight_, units + tap * kN * kRowUnits), true);
      }
    });
  }

  const Params& params_;
  std::uint64_t input_;   // The descriptor of this consumer's pixels for the first tap, in stage 0.
  std::uint64_t weight_;  // That of the first tap's weights there.
};

/// A consumer warpgroup: computes and stores half of the pixels of each of its block's tiles.
template <typename T, typename Epilogue>
__device__ __forceinline__ void consume(const Params& params, MainloopPipeline& pipeline,
                                        std::uint32_t smem, int warp) {
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  const int consumer = warp / kWarpgroupWarps;
  const NamedBarrier stagger{.id = 1, .threads = kConsumers * kWarpgroupSize};
  Mainloop<T> mainloop(params, pipeline, smem, consumer, lane);

  int parity = 0;
  const TileScheduler& scheduler = params.scheduler;
  for (unsigned index = scheduler.first + blockIdx.x; index < scheduler.end; index += gridDim.x) {
    const Tile tile = scheduler.tile(index);
    typename Epilogue::Acc acc = {};
    Epilogue epilogue;
    epilogue.start(acc, {params, tile, warp, fresh_lane()});
    for (auto& part : acc) fence_operand(part);

    // The mainloop. The second consumer pauses until the first has issued its tile's last wgmma.
    const FrameTaps frames = FrameTaps::of(params.args, tile.frame);
    int k_tiles = (frames.end - frames.first) * params.frame_k_tiles * count_passes<T>(params);
    const int lag = k_tiles > params.stages ? params.stages - 1 : 0;
    int after_pause = consumer == 1 ? lag : 0;
#pragma unroll 1
    while (true) {
      mainloop.template mma<Epilogue::kMinSubtiles, Epilogue::kMaxSubtiles>(acc,
                                                                            k_tiles - after_pause);
      if (after_pause == 0) break;
      mainloop.drain();
      stagger.sync();
      k_tiles = after_pause;
      after_pause = 0;
    }
    if (consumer == 0 && lag > 0) stagger.arrive();
    mainloop.drain();

    // The epilogue, during which the other consumer has the tensor cores.
    for (auto& part : acc) fence_operand(part);
    epilogue.finish(acc, {params, tile, warp, fresh_lane()}, parity ^= 1);
  }
}

// ---- The kernel ----

template <typename T, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    convolution_kernel(const __grid_constant__ Params params) {
  extern __shared__ char unaligned_smem[];
  __shared__ MainloopPipeline pipeline;
  constexpr std::uint32_t kAtomBytes = 8 * kRowBytes;
  const std::uint32_t smem = (shared_address(unaligned_smem) + kAtomBytes - 1) & ~(kAtomBytes - 1);
  const int warp = uniform(static_cast<int>(threadIdx.x) / kWarpSize);

  if (threadIdx.x == 0) {
    prefetch_tensor_map(params.input);
    prefetch_tensor_map(params.weight);
  }
  if (threadIdx.x < kMaxStages) {
    pipeline.init(threadIdx.x, kConsumerWarps, params.scheduler.cluster_blocks());
  }
  publish_barriers();
  pdl_wait();

  if (warp < kConsumerWarps) {
    warpgroup_reg_alloc<kConsumerRegisters>();
    consume<T, Epilogue>(params, pipeline, smem, warp);
  } else {
    warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == kConsumerWarps && elect_one()) produce<T>(params, pipeline, smem);
  }
}

// ---- The launch ----

/// The tensor map of a @p video of so many @p frames.
template <typename T>
cudaError_t make_video_map(CUtensorMap& map, const Params& params, const ConstVideo& video,
                           int frames) {
  const Args& args = params.args;
  const int width = params.scheduler.patch_width();
  const int height = params.scheduler.patch_height();
  // TODO: A box must have just the pixels that the taps of one k-tile read for a patch of `width`
  // by `height` outputs. These axes do that for a stride of 1, but not yet for 2.
  // About 3 lines.
  const Axis x{args.input_size.width, video.pixel_stride, width};
  const Axis y{args.input_size.height, video.row_stride, height + params.taps.per_box - 1};
  return make_tensor_map<T, kRowBytes>(map, video.data,
                                       {{args.in_channels, 1, kBlockK},
                                        x,
                                        y,
                                        {frames, video.frame_stride, 1},
                                        {args.samples, video.sample_stride, 1}});
}

/// The weight's tensor map, which permutes rows as the GEMM's does.
template <typename T>
cudaError_t make_weight_map(Params& params) {
  const Args& args = params.args;
  const std::int64_t k = (std::int64_t{args.kernel.frames} << params.scheduler.phase_shift) *
                         params.taps.rows * params.taps.columns * params.channels;
  return make_tensor_map<T, kRowBytes>(
      params.weight, has_ready_weight(args) ? args.weight.data : args.workspace,
      {{k, 1, kBlockK},
       {2, k, 2},
       {4, 8 * k, 4},
       {4, 2 * k, 4},
       {count_subtiles(args), kSubtileN * k, params.scheduler.subtiles}});
}

/// All of Params but the tensor maps.
Params make_params(const Args& args, const TileScheduler& scheduler) {
  Params params{.args = args, .scheduler = scheduler, .taps = Taps::of(args)};
  const Taps& taps = params.taps;
  params.channels = padded_channels(args);
  params.frame_k_tiles = params.channels / kBlockK * taps.columns * taps.rows / taps.per_box;
  params.box_bytes = (kPatchPixels + (taps.per_box - 1) * scheduler.patch_width()) * kRowBytes;
  params.tap_bytes = scheduler.subtiles * kSubtileN * kRowBytes;
  params.stage_bytes = params.box_bytes + taps.per_box * params.tap_bytes;
  params.stages = std::min(kPipelineBytes / params.stage_bytes, kMaxStages);

  const auto channels = static_cast<float>(args.out_channels);
  params.inverse_channels = 1.0F / channels;
  params.norm_epsilon = args.norm.clamps ? 0.0F : args.norm.epsilon;
  params.max_factor = args.norm.clamps && args.norm.epsilon > 0.0F
                          ? std::sqrt(channels) / args.norm.epsilon
                          : std::numeric_limits<float>::infinity();
  params.partials = partials_of(args);
  params.overflow = overflow_of(args);
  return params;
}

/// Enqueues the tiles of one @p scheduler.
template <typename T>
cudaError_t launch_tiles(const Args& args, const TileScheduler& scheduler, int multiprocessors,
                         cudaStream_t stream) {
  Params params = make_params(args, scheduler);
  cudaError_t status = make_video_map<T>(params.input, params, args.input, args.input_size.frames);
  if (status == cudaSuccess && args.cache_frames > 0) {
    status = make_video_map<T>(params.cache, params, args.cache, args.cache_frames);
  }
  if (status == cudaSuccess) status = make_weight_map<T>(params);
  if (status != cudaSuccess) return status;

  // The widest tiles leave few registers, so the others have a kernel of their own.
  const auto kernel = !has_vectors(args) ? convolution_kernel<T, NarrowEpilogue<T>>
                      : scheduler.subtiles <= 4
                          ? convolution_kernel<T, TileEpilogue<T, kMinSubtiles, 4>>
                          : convolution_kernel<T, TileEpilogue<T, 5, kMaxSubtiles>>;
  constexpr int kSharedBytes = kPipelineBytes + 8 * kRowBytes;  // Room to align the stages.
  status = allow_shared_bytes(kernel, kSharedBytes);
  if (status != cudaSuccess) return status;
  const auto blocks = std::min<std::int64_t>(scheduler.end - scheduler.first, multiprocessors);
  return launch_pdl(kernel, blocks, kThreads, stream, params, scheduler.cluster_blocks(),
                    kSharedBytes);
}

template <typename T>
cudaError_t launch_as(const Args& args, cudaStream_t stream) {
  int multiprocessors = 0;
  if (const cudaError_t status = count_multiprocessors(multiprocessors)) return status;
  multiprocessors -= multiprocessors % 2;  // Whole clusters.
  const auto [bulk, tail] = choose_schedule(args, multiprocessors);
  if (bulk.end == 0) return cudaErrorInvalidValue;

  cudaError_t status = has_ready_weight(args) ? cudaSuccess : pack_weight<T>(args, stream);
  for (const TileScheduler& scheduler : {bulk, tail}) {
    if (status == cudaSuccess && scheduler.end > 0) {
      status = launch_tiles<T>(args, scheduler, multiprocessors, stream);
    }
  }
  if (status != cudaSuccess || args.statistics == nullptr) return status;
  return merge_statistics(args, bulk.patches * kConsumers, stream);
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (!is_valid(args)) return cudaErrorInvalidValue;
  if (args.is_empty()) return cudaSuccess;
  return with_one_of<__nv_bfloat16, __half>(
      args.dtype, [&]<typename T>() { return launch_as<T>(with_joined_rows(args), stream); });
}

}  // namespace workbook::convolution
