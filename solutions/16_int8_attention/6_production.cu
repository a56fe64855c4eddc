/**
 * @file
 * @brief 8-bit attention, step 6: the production kernel, with masks and lists of blocks.
 *
 * Its frame is that of chapter 12's: persistent blocks, each with a producer warp and two consumer
 * warpgroups. For each tile of keys, a consumer computes the int8 scores, turns them
 * into e4m3 probabilities with no exponential, multiplies those by the values, and adds that
 * product to its output in fp32.
 *
 * The consumers see no mask. The quantiser has made each dead key a copy of a live one with no
 * value and no weight, and the producer skips whole tiles.
 */
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "device/codes.cuh"
#include "device/fast_math.cuh"
#include "device/hopper/tensor_map.cuh"
#include "device/hopper/tma.cuh"
#include "device/hopper/wgmma.cuh"
#include "device/launch.cuh"
#include "device/registers.cuh"
#include "kernels/attention/epilogue.cuh"
#include "kernels/int8_attention/params.cuh"
#include "operators/int8_attention.h"

namespace workbook::int8_attention {
namespace {

constexpr int kScores = kTile / 2;                    // A thread's, of two rows.
constexpr int kSteps = kTile / kWgmmaK<std::int8_t>;  // The k-steps of either product.
static_assert(kTile == kHeadSize);

/// The warp that loads the codes. It alone knows which tiles of keys count.
class Producer {
 public:
  __device__ Producer(const Params& params, SharedStorage& shared, int lane)
      : params_(params),
        shared_(shared),
        lane_(lane),
        key_pipeline_(shared.key_pipeline.producer()),
        query_pipeline_(shared.query_pipeline.producer()) {}

  /// Loads everything for this block's work tiles. The whole warp must call it.
  __device__ void run() {
    for (std::uint32_t index = blockIdx.x; index < params_.tiles; index += gridDim.x) {
      const WorkTile tile = params_.tile(index);
      const int stage = query_pipeline_.acquire();
      if (elect_one()) {
        tma_load_tile(shared_address(shared_.queries[stage]), params_.query, tile.row, 0,
                      query_pipeline_.expect_tx(stage, sizeof(shared_.queries[0])));
      }
      load_keys(tile);
    }
  }

 private:
  __device__ void load_keys(const WorkTile& tile) {
    const std::uint8_t* const kept =
        params_.args.blocks.row(params_.sample_of(tile), params_.head_of(tile), tile.query);
    const int first_tile = tile.head * params_.key_tiles;
    // A tile is held back until the next is found, since only then is it known not to be the last.
    int held = -1;
    TileScales held_scales{};
    for (int first = 0; first < params_.key_tiles; first += kWarpSize) {
      const int own = first + lane_;
      TileScales scales{TileScales::kDead, 0.0F};
      if (own < params_.key_tiles && (kept == nullptr || kept[own] != 0)) {
        scales = params_.args.codes.tile_scales[first_tile + own];
      }
      // EXERCISE: Each lane has the `scales` of one tile. If it does not count, `key` is kDead.
      // EXERCISE: In order, each tile that counts must become `held`, by its number among the
      // EXERCISE: tiles of all heads, and its scales `held_scales`. First pass the tile that was
      // EXERCISE: held, if any, to load_stage(), which all lanes must call alike.
      // SKELETON: held = first_tile;
      // SKELETON: held_scales = {uniform(scales.key), uniform(scales.value)};
      for (unsigned left = __ballot_sync(~0U, scales.key != TileScales::kDead); left != 0;
           left &= left - 1) {
        if (held >= 0) load_stage(held, {held_scales, false});
        const int next = __ffs(static_cast<int>(left)) - 1;
        held = first_tile + first + next;
        held_scales = {__shfl_sync(~0U, scales.key, next), __shfl_sync(~0U, scales.value, next)};
      }
      // END EXERCISE
    }
    // If none counts, the consumers get a tile from beyond the end, which TMA fills with zeros.
    const quantise_heads::Shape& shape = params_.args.shape;
    load_stage(held >= 0 ? held : shape.batch * shape.heads * params_.key_tiles,
               {held_scales, true});
  }

  __device__ void load_stage(int tile, const StageHeader& header) {
    const int stage = key_pipeline_.acquire();
    if (!elect_one()) return;
    shared_.headers[stage] = header;
    auto& target = shared_.stages[stage];
    std::uint64_t* const full = key_pipeline_.expect_tx(stage, sizeof(target));
    tma_load_tile(shared_address(target.keys), params_.key, tile * kTile, 0, full);
    tma_load_tile(shared_address(target.values), params_.value, tile * kValueRows, 0, full);
  }

  const Params& params_;
  SharedStorage& shared_;
  int lane_;
  PipelineProducer key_pipeline_;
  PipelineProducer query_pipeline_;
};

/// One thread's part of the probabilities of a tile, for two rows. The largest of each is 448.
struct TileSoftmax {
  static constexpr int kTopCode = 126;  ///< The bits of 448.

  int scores[kScores] = {};
  std::uint32_t probs[kSteps][4] = {};
  float tile_max[2] = {};  ///< The largest of the latest scores, in units of log2.

  /// Turns the scores into the bits of their probabilities, in place. @p factors turn a row's
  /// scores into units of log2. The whole warp must call it.
  __device__ void exp_cast(const float (&factors)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 2 * half;
      int largest = max(scores[first], scores[first + 1]);
#pragma unroll
      for (int i = 4 + 2 * half; i < kScores; i += 4) {
        largest = max(largest, max(scores[i], scores[i + 1]));
      }
      largest = max(largest, __shfl_xor_sync(~0U, largest, 1));
      largest = max(largest, __shfl_xor_sync(~0U, largest, 2));
      tile_max[half] = static_cast<float>(largest) * factors[half];
      const float slope = -8.0F * factors[half];
#pragma unroll
      for (int n = 0; n < kScores / 2; ++n) {
        int& score = scores[n / 2 * 4 + 2 * half + n % 2];
        // The bits of a small integer are a subnormal float, and those round to integers too. So
        // this needs no conversion. What falls below 0 gets the sign bit, as a negative integer
        // has.
        score = __float_as_int(
            __fmaf_ieee_rn(__int_as_float(largest - score), slope, __int_as_float(kTopCode)));
      }
    }
  }

  /// Packs those bits into the A fragments of `P V`, for whose order the values were permuted.
  __device__ void pack() {
#pragma unroll
    for (int r = 0; r < 4 * kSteps; ++r) {
      const int* const x = &scores[r / 2 * 8 + r % 2 * 2];
      probs[r / 4][r % 4] = pack_saturated(x[0], x[1], x[4], x[5]);
    }
  }
};

/// One thread's part of the output of two rows, in two levels: a tile's `P V`, and their total.
class Output {
 public:
  /// The columns after the head's are the tile's row sums.
  float product[kValueRows / 2] = {};

  /// Starts again, for other queries.
  __device__ void clear() {
#pragma unroll
    for (float& value : total_) value = 0.0F;
    row_sums_[0] = row_sums_[1] = 0.0F;
    reference_[0] = reference_[1] = -FLT_MAX;
  }

  /// Works out how much the next product will count, from its rows' maxima and its values' scale.
  __device__ void weigh(const float (&tile_max)[2], float value_scale) {
    // EXERCISE: Set `weights_` to 2 to the power of how far each row's `tile_max` lies above its
    // EXERCISE: `reference_`. No weight may exceed 2^8, and `total_` and `row_sums_` must keep
    // EXERCISE: counting from `reference_`. Most tiles must leave those three untouched. Element
    // EXERCISE: `i` of `total_` is in row `i / 2 % 2`.
    // SKELETON: weights_[0] = weights_[1] = 1.0F;
    // Any reference will do that keeps the weights from overflowing, so it seldom has to move.
    constexpr float kSlack = 8.0F;
    if (__builtin_expect(fmaxf(tile_max[0] - reference_[0], tile_max[1] - reference_[1]) > kSlack,
                         0)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float raised = fmaxf(reference_[half], tile_max[half]);
        const float factor = fast_exp2(reference_[half] - raised);
        reference_[half] = raised;
        row_sums_[half] *= factor;
#pragma unroll
        for (int n = 0; n < kHeadSize / 4; ++n) total_[n / 2 * 4 + 2 * half + n % 2] *= factor;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights_[half] = fast_exp2(tile_max[half] - reference_[half]);
    // END EXERCISE
    value_scale_ = value_scale;
  }

  /// Adds #product to the total.
  __device__ void promote() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_sums_[half] = fmaf(product[kHeadSize / 2 + 2 * half], weights_[half], row_sums_[half]);
      weights_[half] *= value_scale_;
    }
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; ++i)
      total_[i] = fmaf(product[i], weights_[i / 2 % 2], total_[i]);
  }

  /// Divides the total by the row sums, and gives it back the values' @p centre.
  __device__ void finish(const float* centre, int lane) {
    const float inverses[2] = {attention::inverse_or_zero(row_sums_[0]),
                               attention::inverse_or_zero(row_sums_[1])};
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; i += 4) {
      const Vector<float, 2> pair =
          load_vector_if<2>(row_sums_[0] != 0.0F, &centre[2 * i + lane % 4 * 2]);
#pragma unroll
      for (int j = 0; j < 4; ++j) total_[i + j] = fmaf(total_[i + j], inverses[j / 2], pair[j % 2]);
    }
  }

  __device__ float operator[](int i) const { return total_[i]; }
  __device__ float log_sum_exp(int half) const {
    return attention::log_sum_exp(reference_[half], row_sums_[half] * (1.0F / 448.0F));
  }

 private:
  float total_[kHeadSize / 2];
  float row_sums_[2];
  float reference_[2];  // The score that has a weight of 1, in units of log2.
  float weights_[2] = {};
  float value_scale_ = 0.0F;
};

/// A warpgroup that computes kWgmmaM queries of each of its block's work tiles.
template <typename T>
class Consumer {
 public:
  __device__ Consumer(const Params& params, SharedStorage& shared, int warp, int lane)
      : params_(params),
        shared_(shared),
        base_(uniform(shared_address(&shared))),
        warp_(warp),
        lane_(lane),
        key_pipeline_(shared.key_pipeline.consumer(lane)),
        query_pipeline_(shared.query_pipeline.consumer(lane)) {}

  __device__ void run() {
    // Prologue: the first scores have no `P V` to go with them.
    wait_for_queries(blockIdx.x);
    step</*kPv=*/false, /*kQk=*/true>();
    for (std::uint32_t tile = blockIdx.x;; tile += gridDim.x) {
      output_.clear();
      for (;;) {
        output_.weigh(softmax_.tile_max, header_.scales.value);
        if (header_.is_last) break;
        step</*kPv=*/true, /*kQk=*/true>();
      }
      query_pipeline_.release(query_stage_);
      // This work tile's last `P V` starts together with the next one's first `Q K^T`.
      const bool is_last = tile + gridDim.x >= params_.tiles;
      if (is_last) {
        step</*kPv=*/true, /*kQk=*/false>();
      } else {
        wait_for_queries(tile + gridDim.x);
        step</*kPv=*/true, /*kQk=*/true>();
      }
      epilogue(params_.tile(tile));
      if (is_last) break;
    }
  }

 private:
  __device__ int index() const { return warp_ / kWarpgroupWarps; }
  __device__ int row_in_tile(int half) const { return warp_ * 16 + half * 8 + lane_ / 4; }

  __device__ void wait_for_queries(std::uint32_t tile) {
    const float* const scales = params_.args.codes.query_scales + params_.tile(tile).row;
#pragma unroll
    for (int half = 0; half < 2; ++half) query_scales_[half] = scales[row_in_tile(half)];
    query_stage_ = query_pipeline_.wait();
  }

  __device__ std::uint64_t descriptor_at(int offset) const {
    return make_smem_descriptor(base_ + offset);
  }
  __device__ static int offset_of(int stage) {
    return int{offsetof(SharedStorage, stages)} + stage * int{sizeof(SharedStorage::Stage)};
  }

  /// Finds the probabilities of the next tile of keys, and adds the `P V` of the one before it.
  template <bool kPv, bool kQk>
  __device__ __forceinline__ void step() {
    constexpr int kStepUnits = kWgmmaK<std::int8_t> / 16;  // As a descriptor counts.
    const int stage = kQk ? key_pipeline_.wait() : -1;
    if (kQk && lane_ == 0) header_ = shared_.headers[stage];
    const std::uint64_t queries =
        descriptor_at((query_stage_ * kTile + index() * kWgmmaM) * kHeadSize);
    const std::uint64_t keys = descriptor_at(offset_of(stage));
    const std::uint64_t values = descriptor_at(offset_of(held_stage_) + kTile * kHeadSize);
    fence_operand(softmax_.scores);
    fence_operand(softmax_.probs);
    fence_operand(output_.product);

    wgmma_fence();
    if constexpr (kQk) {
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        wgmma<std::int8_t, kTile>(softmax_.scores, advance_descriptor(queries, k * kStepUnits),
                                  advance_descriptor(keys, k * kStepUnits), k > 0);
      }
      wgmma_commit();
    }
    if constexpr (kPv) {
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        wgmma_rs<__nv_fp8_e4m3, kValueRows, false>(
            output_.product, softmax_.probs[k], advance_descriptor(values, k * kStepUnits), k > 0);
      }
      wgmma_commit();
    }

    // The scores come first. They become probabilities while `P V` is still reading the last ones.
    if constexpr (kQk) {
      header_ = {{uniform(header_.scales.key), uniform(header_.scales.value)},
                 uniform(header_.is_last)};
      const float factor = header_.scales.key * params_.scale_log2;
      wgmma_wait<kPv ? 1 : 0>();
      fence_operand(softmax_.scores);
      softmax_.exp_cast({query_scales_[0] * factor, query_scales_[1] * factor});
      fence_operand(softmax_.scores);
    }
    wgmma_wait<0>();
    fence_operand(softmax_.probs);
    fence_operand(output_.product);
    if constexpr (kPv) {
      key_pipeline_.release(held_stage_);
      output_.promote();
    }
    if constexpr (kQk) softmax_.pack();
    held_stage_ = stage;
  }

  __device__ void epilogue(const WorkTile& tile) {
    const Args& args = params_.args;
    const std::int64_t head = tile.head;
    output_.finish(args.codes.centres + (2 * head + 1) * kHeadSize, lane_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = tile.query + row_in_tile(half);
      const bool exists = query < args.shape.queries;
      T* const target = args.output.head<T>(params_.sample_of(tile), query, params_.head_of(tile));
      attention::store_output_row<kHeadSize>(output_, half, 1.0F, exists, target, lane_);
      if (args.log_sum_exp != nullptr && exists && lane_ % 4 == 0) {
        // EXERCISE: Store this query's log-sum-exp, as operators/int8_attention.h defines it.
        // EXERCISE: `output_` knows that of the centred keys, in natural units. The codes' rows are
        // EXERCISE: padded to whole tiles, and this tile's begin at `tile.row`.
        const float shift = args.codes.query_shifts[tile.row + row_in_tile(half)];
        args.log_sum_exp[head * args.shape.queries + query] =
            output_.log_sum_exp(half) + args.scale * shift;
        // END EXERCISE
      }
    }
  }

  const Params& params_;
  SharedStorage& shared_;
  std::uint32_t base_;  // The shared address of `shared_`.
  int warp_;
  int lane_;
  PipelineConsumer<1> key_pipeline_;
  PipelineConsumer<1> query_pipeline_;
  int query_stage_ = 0;
  int held_stage_ = 0;  // Its keys have been multiplied, and its values have not.
  StageHeader header_{};
  float query_scales_[2] = {};
  TileSoftmax softmax_;
  Output output_;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    int8_attention_kernel(const __grid_constant__ Params params) {
  extern __shared__ char unaligned[];
  auto& shared = *reinterpret_cast<SharedStorage*>(unaligned + (0U - shared_address(unaligned)) %
                                                                   kSwizzleAtomBytes);
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = uniform(thread / kWarpSize);

  if (thread < kStages) shared.key_pipeline.init(thread, kConsumerWarps);
  if (thread < kQueryStages) {
    shared.query_pipeline.init(thread, kConsumerWarps);
    prefetch_tensor_map(params.query);
    prefetch_tensor_map(params.key);
    prefetch_tensor_map(params.value);
  }
  __syncthreads();
  pdl_wait();

  if (warp < kConsumerWarps) {
    warpgroup_reg_alloc<240>();
    Consumer<T>(params, shared, warp, thread % kWarpSize).run();
  } else {
    warpgroup_reg_dealloc<24>();
    if (warp == kConsumerWarps) Producer(params, shared, thread % kWarpSize).run();
  }
}

template <typename T>
cudaError_t launch_as(const Args& args, cudaStream_t stream) {
  constexpr int kSharedBytes = sizeof(SharedStorage) + kSwizzleAtomBytes;
  const auto kernel = int8_attention_kernel<T>;
  const int heads = args.shape.batch * args.shape.heads;
  const int query_tiles = count_tiles(args.shape.queries);
  Params params{.args = args,
                .query_tiles = Divisor(query_tiles),
                .heads = Divisor(args.shape.heads),
                .tiles = static_cast<std::uint32_t>(heads * query_tiles),
                .key_tiles = count_tiles(args.shape.keys),
                .scale_log2 = args.scale * kLog2E};
  const auto make_map = [&](CUtensorMap& map, const void* data, std::int64_t tiles, int rows) {
    return make_matrix_map<std::uint8_t>(map, data, heads * tiles * rows, kTile, kTile, rows);
  };
  int multiprocessors = 0;
  for (const cudaError_t status :
       {make_map(params.query, args.codes.query, query_tiles, kTile),
        make_map(params.key, args.codes.key, params.key_tiles, kTile),
        make_map(params.value, args.codes.value, params.key_tiles, kValueRows),
        count_multiprocessors(multiprocessors), allow_shared_bytes(kernel, kSharedBytes)}) {
    if (status != cudaSuccess) return status;
  }
  // Rows of blocks differ in length. With a block for each, the hardware deals them out evenly.
  const auto tiles = static_cast<int>(params.tiles);
  const int blocks = args.blocks.data == nullptr ? std::min(tiles, multiprocessors) : tiles;
  return launch_pdl(kernel, blocks, kThreads, stream, params, 0, kSharedBytes);
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  const quantise_heads::Shape& shape = args.shape;
  if (!shape.is_valid() || !(args.scale > 0.0F && std::isfinite(args.scale * kLog2E)) ||
      !args.output.is_aligned(args.dtype, kVectorBytes)) {
    return cudaErrorInvalidValue;
  }
  return with_one_of<__nv_bfloat16, __half>(args.dtype, [&]<typename T>() {
    const bool is_empty = shape.batch == 0 || shape.heads == 0 || shape.queries == 0;
    return is_empty ? cudaSuccess : launch_as<T>(args, stream);
  });
}

}  // namespace workbook::int8_attention
