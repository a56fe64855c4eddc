/**
 * @file
 * @brief Attention, step 10: the production kernel, with a shorter softmax, and masks.
 *
 * The structure is FlashAttention-3's: persistent blocks, each with a producer warp that loads Q, K
 * and V by TMA, and with two or three consumer warpgroups in ping-pong. For each tile of keys, a
 * consumer computes the scores `S = Q K^T`, their probabilities P, and `O += P V`.
 *
 * The tensor cores also compute the row sums, as the product of P with columns of ones. A consumer
 * finds the row max while its own `P V` ends, and rescales O between its exponentials. The producer
 * turns the mask into biases, and skips the tiles of keys that are masked entirely. The last wave
 * of tiles uses split-KV, as in step 9. KernelTraits has the tile sizes for each head size, and the
 * forms that are causal or add a bias to each score.
 */
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "device/elements.cuh"
#include "device/fast_math.cuh"
#include "device/hopper/cluster.cuh"
#include "device/hopper/pipeline.cuh"
#include "device/hopper/tma.cuh"
#include "device/hopper/wgmma.cuh"
#include "device/launch.cuh"
#include "device/ldmatrix.cuh"
#include "device/named_barrier.cuh"
#include "device/predicated.cuh"
#include "kernels/attention/epilogue.cuh"
#include "kernels/attention/mask.cuh"
#include "kernels/attention/operands.cuh"
#include "kernels/attention/params.cuh"
#include "kernels/attention/split_kv.cuh"
#include "kernels/attention/traits.cuh"
#include "operators/attention.h"

namespace workbook::attention {
namespace {

/// The warp that loads Q, K and V. It alone sees the mask and the number of keys: the consumers get
/// the tiles that matter, each with its KeyTileFlag bits, and biases for the few that need them.
template <typename T, typename Traits>
class Producer {
 public:
  __device__ Producer(const Params& params, SharedStorage<Traits>& shared, int lane)
      : params_(params),
        shared_(shared),
        lane_(lane),
        kv_pipeline_(shared.kv_pipeline.producer()),
        q_pipeline_(shared.q_pipeline.producer()) {}

  /// Loads everything for this block's work tiles. The whole warp must call it.
  __device__ void run() {
    const Args& args = params_.args;
    for (std::uint32_t index = blockIdx.x; index < params_.tiles; index += gridDim.x) {
      const WorkTile tile = params_.tile<Traits>(index);
      load_q(tile);
      const int begin = max(tile.split, 0) * params_.split_kv.keys;
      const bool is_causal = Traits::kMayBeCausal && args.is_causal;
      const int end = min(args.keys, is_causal        ? tile.query + Traits::kBlockM
                                     : tile.split < 0 ? args.keys
                                                      : begin + params_.split_kv.keys);
      // If every key is masked, the first tile is loaded all the same, so that O gets its zeros.
      const KeptTiles<Traits> kept(args, tile, lane_);
      int last = kept.template find<-1>((end - 1) / kBlockN * kBlockN, begin);
      while (last > begin && !Biases(args, tile, last, true, lane_).is_live()) {
        last = kept.template find<-1>(last - kBlockN, begin);
      }
      for (int first = begin; first <= last; first += kBlockN) {
        first = kept.template find<1>(first, last);
        const Biases biases(args, tile, first, kept.has(first), lane_);
        if (!biases.is_live() && first != last) continue;
        const int stage = kv_pipeline_.acquire();
        std::uint32_t flags =
            (biases.is_biased() ? kHasBiases : 0U) | (first == last ? kIsLast : 0U);
        if (is_causal && first + kBlockN - 1 > tile.query) {
          flags |= kHasBiases | kIsDiagonal | (tile.query - first) << kDiagonalShift;
        }
        if ((flags & kHasBiases) != 0) biases.store(shared_.biases[stage], lane_);
        if (lane_ == 0) shared_.flags[stage] = flags;
        load_kv(stage, params_.key, tile, first, Traits::kHasBias ? sizeof(shared_.bias[0]) : 0);
        if constexpr (Traits::kHasBias) load_bias(stage, tile, first);
        load_kv(kv_pipeline_.acquire(), params_.value, tile, first);
      }
    }
    if (Traits::kClusterBlocks > 1) kv_pipeline_.tail();
  }

 private:
  static constexpr int kBlockN = Traits::kBlockN;
  using Biases = MaskBiases<T, kBlockN>;

  __device__ void load_q(const WorkTile& tile) {
    const int stage = q_pipeline_.acquire();
    // `ldmatrix` has read the last tile, and the barrier alone does not order that before a copy.
    if constexpr (Traits::kQInRegisters) fence_proxy_async();
    load<1>(shared_.q[stage], q_pipeline_, stage, params_.query, tile, tile.query);
  }

  __device__ void load_bias(int stage, const WorkTile& tile, int first) {
    fence_proxy_async();  // As for Q.
    if (!elect_one()) return;
    tma_load(shared_address(shared_.bias[stage / 2]), params_.bias,
             {first, tile.query, tile.head, tile.sample},
             &shared_.kv_pipeline.barriers[stage].full);
  }

  __device__ void load_kv(int stage, const CUtensorMap& map, WorkTile tile, int first,
                          int more_bytes = 0) {
    tile.head = static_cast<int>(params_.group.quotient(static_cast<std::uint32_t>(tile.head)));
    load<Traits::kClusterBlocks>(shared_.kv[stage], kv_pipeline_, stage, map, tile, first,
                                 more_bytes);
  }

  /// Starts to load the tokens from @p token on, for the @p kBlocks blocks that share them. The
  /// stage's barrier also waits for @p more_bytes, which the caller loads.
  template <int kBlocks, int kTokens>
  __device__ static void load(char (&target)[Traits::kAtomColumns][kTokens][kSwizzleBytes],
                              const PipelineProducer& pipeline, int stage, const CUtensorMap& map,
                              const WorkTile& tile, int token, int more_bytes = 0) {
    __syncwarp();  // The arrival below publishes what every lane has written.
    if (!elect_one()) return;
    std::uint64_t* const full = pipeline.expect_tx(stage, sizeof(target) + more_bytes);
    if constexpr (kBlocks == 1) {
#pragma unroll
      for (int column = 0; column < Traits::kAtomColumns; ++column) {
        tma_load(shared_address(target[column]), map,
                 {column * Traits::kAtomWidth, token, tile.head, tile.sample}, full);
      }
    } else {
      // Each block loads one atom column for all. They share a head, so they skip the same tiles.
      static_assert(kBlocks == Traits::kAtomColumns);
      const int column = cluster_rank();
      tma_multicast(shared_address(target[column]), map,
                    {column * Traits::kAtomWidth, token, tile.head, tile.sample}, full,
                    (1 << kBlocks) - 1);
    }
  }

  const Params& params_;
  SharedStorage<Traits>& shared_;
  int lane_;
  PipelineProducer kv_pipeline_;
  PipelineProducer q_pipeline_;
};

/// One thread's part of `P [V, ones]`: some columns of two rows of O, and both row sums. The ones
/// follow V's first atom column, so that column has a `wgmma` of its own, which is 8 wider.
template <typename T, typename Traits>
class OutputAccumulator {
 public:
  /// Starts `O += P V`, or `O = P V`. @p v and @p ones are shared addresses.
  __device__ void start_pv(const std::uint32_t (&probs)[Traits::kBlockN / Traits::kStepK][4],
                           std::uint32_t v, std::uint32_t ones, bool accumulate) {
    constexpr std::uint32_t kColumnBytes = Traits::kBlockN * kSwizzleBytes;
    constexpr std::uint32_t kStepUnits = Traits::kStepK * kSwizzleBytes / 16;
    const std::uint64_t rest = make_mn_major_smem_descriptor(v + kColumnBytes, kColumnBytes);
    // This leading byte offset leads to the ones. Each k-step starts further on, so it shrinks.
    const std::uint64_t first = make_mn_major_smem_descriptor(v, ones - v);
#pragma unroll
    for (int k = 0; k < Traits::kBlockN / Traits::kStepK; ++k) {
      if constexpr (kRestN > 0) {
        wgmma_rs<T, kRestN, true>(rest_, probs[k], advance_descriptor(rest, k * kStepUnits),
                                  accumulate || k > 0);
      }
      wgmma_rs<T, kFirstN, true>(first_, probs[k],
                                 advance_descriptor(first, k * (kStepUnits - (kStepUnits << 16))),
                                 accumulate || k > 0);
    }
  }

  __device__ void fence_operands() {
    if constexpr (kRestN > 0) fence_operand(rest_);
    fence_operand(first_);
  }

  /// Multiplies each row, with its row sum, by one of @p factors. The whole warp must call it.
  __device__ void rescale(const float (&factors)[2]) {
    const bool matters =
        !Traits::kSkipsRescaling || __any_sync(~0U, factors[0] != 1.0F || factors[1] != 1.0F);
    // While peers rescale, the tensor cores stand idle. So for them a branch saves time.
    if (Traits::kPeers > 1 && !matters) return;
#pragma unroll
    for (int i = 0; i < kRestN / 2; ++i) multiply(matters, rest_[i], factors[i / 2 % 2]);
#pragma unroll
    for (int i = 0; i < kFirstN / 2; ++i) multiply(matters, first_[i], factors[i / 2 % 2]);
  }

  __device__ float operator[](int i) const {
    return i < kAtomSize ? first_[i] : rest_[i - kAtomSize];
  }
  __device__ float row_sum(int half) const { return first_[kAtomSize + 2 * half]; }

 private:
  static constexpr int kFirstN = Traits::kAtomWidth + 8;
  static constexpr int kRestN = Traits::kColumns - Traits::kAtomWidth;
  static constexpr int kAtomSize =
      Traits::kAtomWidth / 2;  // A thread's elements of an atom column.

  /// A predicate saves energy. A branch would keep the multiplications from mixing with the
  /// exponentials.
  __device__ static void multiply(bool matters, float& value, float factor) {
    if constexpr (Traits::kSkipsRescaling && Traits::kPeers == 1) {
      multiply_if(matters, value, factor);
    } else {
      value *= factor;
    }
  }

  float rest_[kRestN > 0 ? kRestN / 2 : 1] = {};
  float first_[kFirstN / 2] = {};
};

/// One thread's part of the online softmax of two rows: `P = 2^(scale_log2 * S - row_max)`.
template <typename T, typename Traits>
struct OnlineSoftmax {
  static constexpr int kScores = Traits::kBlockN / 2;
  static constexpr int kSteps = Traits::kBlockN / Traits::kStepK;  ///< The k-steps of `P V`.
  /// Below this, rounding the row max changes a row's probabilities by less than 1%, and all alike.
  static constexpr float kHugeMax = 0x1p18F;

  float scores[kScores] = {};
  std::uint32_t probs[kSteps][4] = {};
  float scale_log2 = 1.0F;  ///< Turns `scores` into units of log2.
  float tile_max[2] = {};   ///< The largest of the latest scores, in units of log2.
  float row_max[2] = {};    ///< The same over all the tiles that update() has seen.

  /// Turns the scores into units of log2, and adds @p biases.
  __device__ void add_biases(const float* biases, int lane) {
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      const Vector<float, 2> pair = load_vector<2>(&biases[2 * i + lane % 4 * 2]);
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[i + j] = fmaf(scores[i + j], scale_log2, pair[j % 2]);
    }
    scale_log2 = 1.0F;
  }

  /// The whole warp must call it.
  __device__ void find_tile_max() {
    float own[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half];
      float odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < kScores; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      own[half] = fmaxf(even, odd) * scale_log2;
    }
    // The vote looks at each lane's own maxima, so that it need not wait for the shuffles.
    const bool is_huge = __any_sync(~0U, fmaxf(fabsf(own[0]), fabsf(own[1])) >= kHugeMax);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float of_pair = fmaxf(own[half], __shfl_xor_sync(~0U, own[half], 1));
      // It stays finite even if every key is masked, or the probabilities would be NaN.
      of_pair = fmaxf(of_pair, -FLT_MAX);
      tile_max[half] = fmaxf(of_pair, __shfl_xor_sync(~0U, of_pair, 2));
    }
    // update() subtracts a rounded maximum from an exact product. Near 10^9 the two differ by up to
    // 32, and 2^32 is no fp16 number. So huge scores are rounded first, just as the maximum was.
    if (__builtin_expect(is_huge, 0)) {
#pragma unroll
      for (float& score : scores) score = __fmul_rn(score, scale_log2);
      scale_log2 = 1.0F;
    }
  }

  /// Turns the scores into probabilities, and rescales @p output to the new row max.
  __device__ void update(bool is_first, OutputAccumulator<T, Traits>& output) {
    // EXERCISE: Afterwards `row_max` must cover this tile too, and `probs` and `output` must be
    // EXERCISE: under it. If `is_first`, the old `row_max` is that of other queries, and must not
    // EXERCISE: count. Use no branch, so that the assembler can mix the rescaling with the
    // EXERCISE: exponentials.
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = is_first ? -FLT_MAX : row_max[half];
      row_max[half] = fmaxf(before, tile_max[half]);
      factors[half] = fast_exp2(before - row_max[half]);
    }
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const float max = row_max[i / 2 % 2];
      probs[i / 8][i / 2 % 4] =
          ElementTraits<T>::pack(fast_exp2(fmaf(scores[i], scale_log2, -max)),
                                 fast_exp2(fmaf(scores[i + 1], scale_log2, -max)));
    }
    output.rescale(factors);
    // END EXERCISE
  }
};

/// A warpgroup that computes kWgmmaM queries of each of its block's work tiles.
template <typename T, typename Traits>
class Consumer {
 public:
  using Storage = SharedStorage<Traits>;

  __device__ Consumer(const Params& params, Storage& shared, int warp, int lane)
      : params_(params),
        shared_(shared),
        base_(uniform(shared_address(&shared))),
        warp_(warp),
        lane_(lane),
        kv_pipeline_(shared.kv_pipeline.consumer(lane)),
        q_pipeline_(shared.q_pipeline.consumer(lane)) {}

  __device__ void run() {
    // Prologue: consumer 0 goes first, and the first scores have no `P V` to go with them.
    if (kPingPongs && index() == Traits::kConsumers - 1) signal_next_consumer();
    wait_for_q();
    run_gemms</*kPv=*/false, /*kQk=*/true>(false);
    for (std::uint32_t tile = blockIdx.x;; tile += gridDim.x) {
      // Mainloop: one iteration for each tile of keys.
      bool is_first = true;
      for (;; is_first = false) {
        softmax_.update(is_first, output_);
        if (is_last_key_tile_) break;
        run_gemms</*kPv=*/true, /*kQk=*/true>(!is_first);
      }
      if (!Traits::kQInRegisters) q_pipeline_.release(q_stage_);
      // This work tile's last `P V` starts together with the next one's first `Q K^T`.
      const bool is_last = tile + gridDim.x >= params_.tiles;
      if (is_last) {
        run_gemms</*kPv=*/true, /*kQk=*/false>(!is_first);
      } else {
        wait_for_q();
        run_gemms</*kPv=*/true, /*kQk=*/true>(!is_first);
      }
      epilogue(params_.tile<Traits>(tile));
      if (is_last) break;
    }
    // Takes up the last consumer's last signal.
    if (kPingPongs && index() == 0) wait_for_previous_consumer();
  }

 private:
  static constexpr bool kPingPongs = Traits::kPeers == 1;  // Peers need each other's scores.
  static constexpr int kQkSteps = Traits::kColumns / Traits::kStepK;
  static constexpr int kAtomSteps = Traits::kAtomWidth / Traits::kStepK;
  static constexpr int kQBytes = sizeof(Storage::q[0]);
  static constexpr int kKvBytes = sizeof(Storage::kv[0]);

  __device__ int index() const { return warp_ / kWarpgroupWarps; }
  __device__ int first_row() const { return index() / Traits::kPeers * kWgmmaM; }
  __device__ int first_column() const { return index() % Traits::kPeers * Traits::kColumns; }

  /// Ping-pong: a consumer waits at a barrier of its own until the one before it has arrived there.
  __device__ static NamedBarrier barrier_of(int consumer) {
    return {static_cast<unsigned>(1 + consumer), 2 * kWarpgroupSize};
  }
  __device__ void wait_for_previous_consumer() const { barrier_of(index()).sync(); }
  __device__ void signal_next_consumer() const {
    barrier_of(index() == Traits::kConsumers - 1 ? 0 : index() + 1).arrive();
  }

  /// Where step @p k of `Q K^T` starts in a tile of @p tokens, in units of 16 bytes.
  __device__ static constexpr std::uint32_t step_units(int k, int tokens) {
    return k / kAtomSteps * tokens * kSwizzleBytes / 16 + k % kAtomSteps * 2;
  }
  /// How many bytes into a tile of @p tokens this consumer's channels start.
  __device__ int channel_offset(int tokens) const {
    return first_column() / Traits::kAtomWidth * tokens * kSwizzleBytes;
  }
  __device__ std::uint32_t q_address() const {
    return base_ + q_stage_ * kQBytes + first_row() * kSwizzleBytes +
           channel_offset(Traits::kBlockM);
  }
  __device__ std::uint32_t kv_address(int stage) const {
    return base_ + int{offsetof(Storage, kv)} + stage * kKvBytes + channel_offset(Traits::kBlockN);
  }

  __device__ void wait_for_q() {
    q_stage_ = q_pipeline_.wait();
    if constexpr (Traits::kQInRegisters) {
      const std::uint32_t row = q_address() + (warp_ % 4 * 16 + lane_ % 16) * kSwizzleBytes;
#pragma unroll
      for (int k = 0; k < kQkSteps; ++k) {
        ldmatrix_swizzled(row + k / kAtomSteps * Traits::kBlockM * kSwizzleBytes, k % kAtomSteps,
                          lane_, q_[k]);
      }
      __syncwarp();
      q_pipeline_.release(q_stage_);
    }
  }

  /// Runs `Q K^T` for the next tile of keys, and `P V` for the one before it.
  template <bool kPv, bool kQk>
  __device__ __forceinline__ void run_gemms(bool accumulate)
    requires(Traits::kPeers == 1)
  {
    // Wait for the operands first, so that the tensor cores are held only to start the GEMMs.
    const int v_stage = kPv ? kv_pipeline_.wait() : -1;
    const int k_stage = kQk ? kv_pipeline_.wait() : -1;
    const std::uint32_t flags = kQk && lane_ == 0 ? shared_.flags[k_stage] : 0;
    // Without uniform(), the assembler would try to keep a descriptor for every k-step.
    const std::uint32_t q = Traits::kHeadSize > 128 ? uniform(q_address()) : q_address();
    fence_qk_operands();
    fence_pv_operands();

    wait_for_previous_consumer();
    wgmma_fence();
    if constexpr (kQk) {
      start_qk(q, kv_address(k_stage));
      wgmma_commit();
    }
    if constexpr (kPv) {
      start_pv(v_stage, accumulate);
      wgmma_commit();
    }
    signal_next_consumer();

    // The scores come first. Their maximum is found while `P V` is still running.
    if constexpr (kQk) {
      const std::uint32_t uniform_flags = uniform(flags);
      wgmma_wait<kPv ? 1 : 0>();
      fence_qk_operands();
      mask_and_find_max(k_stage, uniform_flags);
    }
    wgmma_wait<0>();
    fence_pv_operands();
    kv_pipeline_.release(v_stage);
  }

  /// The same for peers. K and V have one stage each, so each must land while the other is in use.
  template <bool kPv, bool kQk>
  __device__ __forceinline__ void run_gemms(bool accumulate)
    requires(Traits::kPeers > 1)
  {
    // Starting `Q K^T` behind `P V` would hold the warp up, and V's stage would be released late.
    if constexpr (kPv) {
      const int v_stage = kv_pipeline_.wait();
      fence_pv_operands();
      wgmma_fence();
      start_pv(v_stage, accumulate);
      wgmma_commit();
      wgmma_wait<0>();
      fence_pv_operands();
      kv_pipeline_.release(v_stage);
    }
    if constexpr (kQk) {
      const std::uint32_t q = uniform(q_address());
      const int k_stage = kv_pipeline_.wait();
      const std::uint32_t flags = lane_ == 0 ? shared_.flags[k_stage] : 0;
      fence_qk_operands();
      wgmma_fence();
      start_qk(q, kv_address(k_stage));
      wgmma_commit();
      const std::uint32_t uniform_flags = uniform(flags);
      wgmma_wait<0>();
      fence_qk_operands();
      // Only biases keep the stage busy beyond this point.
      const bool has_biases = (uniform_flags & kHasBiases) != 0;
      kv_pipeline_.release(has_biases ? -1 : k_stage);
      add_peer_scores();
      mask_and_find_max(k_stage, uniform_flags);
    }
  }

  /// Step 8's exchange. The peers swap buffers, so a thread overwrites only what it has read.
  __device__ __forceinline__ void add_peer_scores() {
    constexpr int kVector = kVectorSize<float>;
    const int thread = warp_ % kWarpgroupWarps * kWarpSize + lane_;
    // A warp needs only the one warp of its peer that has the same queries.
    const NamedBarrier barrier{1U + warp_ % kWarpgroupWarps, 2 * kWarpSize};
    static_assert(Traits::kBlockN / 2 == 2 * Traits::kExchangeScores);
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      float* const scores = softmax_.scores + round * Traits::kExchangeScores;
#pragma unroll
      for (int i = 0; i < Traits::kExchangeScores; i += kVector) {
        shared_.exchange[index() ^ round][i / kVector][thread] = {scores[i], scores[i + 1],
                                                                  scores[i + 2], scores[i + 3]};
      }
      barrier.sync();
#pragma unroll
      for (int i = 0; i < Traits::kExchangeScores; i += kVector) {
        const Vector<float> of_peer = shared_.exchange[index() ^ round ^ 1][i / kVector][thread];
#pragma unroll
        for (int n = 0; n < kVector; ++n) scores[i + n] += of_peer[n];
      }
    }
  }

  __device__ __forceinline__ void start_pv(int v_stage, bool accumulate) {
    output_.start_pv(softmax_.probs, kv_address(v_stage), base_ + offsetof(Storage, ones),
                     accumulate);
  }

  __device__ void fence_qk_operands() {
    fence_operand(softmax_.scores);
    if constexpr (Traits::kQInRegisters) fence_operand(q_);
  }
  __device__ void fence_pv_operands() {
    output_.fence_operands();
    fence_operand(softmax_.probs);
  }

  __device__ __forceinline__ void start_qk(std::uint32_t q, std::uint32_t keys) {
    const std::uint64_t a = make_smem_descriptor(q);
    const std::uint64_t first_b = make_smem_descriptor(keys);
#pragma unroll
    for (int k = 0; k < kQkSteps; ++k) {
      const std::uint64_t b = advance_descriptor(first_b, step_units(k, Traits::kBlockN));
      if constexpr (Traits::kQInRegisters) {
        wgmma_rs<T, Traits::kBlockN, false>(softmax_.scores, q_[k], b, k > 0);
      } else {
        wgmma<T, Traits::kBlockN>(softmax_.scores,
                                  advance_descriptor(a, step_units(k, Traits::kBlockM)), b, k > 0);
      }
    }
  }

  /// The part of the softmax that needs neither the registers of P nor those of O.
  __device__ __forceinline__ void mask_and_find_max(int k_stage, std::uint32_t flags) {
    is_last_key_tile_ = (flags & kIsLast) != 0;
    softmax_.scale_log2 = params_.scale_log2;
    if constexpr (Traits::kHasBias) {
      add_bias_tile<T>(softmax_.scores, params_.scale_log2,
                       shared_address(shared_.bias[k_stage / 2][warp_ * 16]), lane_);
      softmax_.scale_log2 = 1.0F;
    }
    const bool has_biases = (flags & kHasBiases) != 0;
    if (__builtin_expect(has_biases, 0)) {
      softmax_.add_biases(shared_.biases[k_stage], lane_);
      if (Traits::kMayBeCausal && (flags & kIsDiagonal) != 0) {
        const int diagonal = static_cast<int>(flags) >> kDiagonalShift;
        mask_later_keys(softmax_.scores, row_in_tile(0) + diagonal, lane_);
      }
      if constexpr (Traits::kClusterBlocks > 1) kv_pipeline_.release_by_every_lane(k_stage);
    }
    __syncwarp();
    if constexpr (Traits::kClusterBlocks > 1) {
      kv_pipeline_.release(has_biases ? -1 : k_stage);
    } else if (Traits::kPeers == 1 || has_biases) {
      kv_pipeline_.release(k_stage, has_biases);
    }
    softmax_.find_tile_max();
  }

  __device__ int row_in_tile(int half) const {
    return first_row() + warp_ % 4 * 16 + half * 8 + lane_ / 4;
  }
  __device__ bool leads_row() const { return lane_ % 4 == 0 && first_column() == 0; }

  /// Divides O by the row sums and stores it, with the log-sum-exp if that is asked for.
  __device__ void epilogue(const WorkTile& tile) const {
    if (__builtin_expect(tile.split >= 0, 0)) return split_kv_epilogue(tile);
    const Args& args = params_.args;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = tile.query + row_in_tile(half);
      const bool exists = query < args.queries;
      T* const target = args.output.head<T>(tile.sample, query, tile.head) + first_column();
      store_output_row<Traits::kColumns>(output_, half, inverse_or_zero(output_.row_sum(half)),
                                         exists, target, lane_, args.head_size - first_column());
      if (args.log_sum_exp != nullptr && exists && leads_row()) {
        args.log_sum_exp[row_of(args, tile) + row_in_tile(half)] =
            log_sum_exp(softmax_.row_max[half], output_.row_sum(half));
      }
    }
  }

  /// Leaves O, the row max and the row sum in the workspace, for merge_kernel().
  __device__ void split_kv_epilogue(const WorkTile& tile) const {
    const Args& args = params_.args;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (tile.query + row_in_tile(half) >= args.queries) continue;
      const std::int64_t entry =
          params_.split_kv.entry(row_of(args, tile) + row_in_tile(half), tile.split);
      store_partial_row<Traits::kColumns>(
          output_, half, args.workspace + entry * Traits::kHeadSize + first_column(), lane_);
      const Vector<float, 2> max_and_sum{softmax_.row_max[half], output_.row_sum(half)};
      if (leads_row()) store_vector(params_.split_kv.statistics + 2 * entry, max_and_sum);
    }
  }

  const Params& params_;
  Storage& shared_;
  std::uint32_t base_;  // The shared address of `shared_`.
  int warp_;
  int lane_;
  Storage::KvPipeline::Consumer kv_pipeline_;
  Storage::QPipeline::Consumer q_pipeline_;
  int q_stage_ = 0;
  bool is_last_key_tile_ = false;
  std::uint32_t q_[Traits::kQInRegisters ? kQkSteps : 1][4] = {};
  OnlineSoftmax<T, Traits> softmax_;
  OutputAccumulator<T, Traits> output_;
};

template <typename T, typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, 1)
    attention_kernel(const __grid_constant__ Params params) {
  extern __shared__ char unaligned[];
  auto& shared = *reinterpret_cast<SharedStorage<Traits>*>(
      unaligned + (0U - shared_address(unaligned)) % kSwizzleAtomBytes);
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = uniform(thread / kWarpSize);
  constexpr int kConsumerWarps = Traits::kConsumers * kWarpgroupWarps;

  // Set up the pipelines and the ones, while the kernel before this one may still be running.
  if (thread < Traits::kKvStages) shared.kv_pipeline.init(thread, kConsumerWarps);
  if (thread < Traits::kQStages) {
    shared.q_pipeline.init(thread, kConsumerWarps);
    prefetch_tensor_map(params.query);
    prefetch_tensor_map(params.key);
    prefetch_tensor_map(params.value);
  }
  for (int i = thread; i < Traits::kStepK * kSwizzleBytes / 4; i += Traits::kThreads) {
    shared.ones[i] = ElementTraits<T>::pack(1.0F, 1.0F);
  }
  fence_proxy_async();
  if constexpr (Traits::kClusterBlocks > 1) {
    publish_barriers();
  } else {
    __syncthreads();
  }
  pdl_wait();

  // Warp specialisation: the last warpgroup gives its registers to the consumers.
  if (warp < kConsumerWarps) {
    warpgroup_reg_alloc<Traits::kConsumerRegisters>();
    Consumer<T, Traits>(params, shared, warp, thread % kWarpSize).run();
  } else {
    warpgroup_reg_dealloc<Traits::kProducerRegisters>();
    if (warp == kConsumerWarps) Producer<T, Traits>(params, shared, thread % kWarpSize).run();
  }
}

template <typename T, typename Traits>
cudaError_t launch_with(const Args& args, cudaStream_t stream) {
  constexpr int kClusterBlocks = Traits::kClusterBlocks;
  constexpr int kSharedBytes = sizeof(SharedStorage<Traits>) + kSwizzleAtomBytes;  // To align it.
  const auto kernel = attention_kernel<T, Traits>;
  const auto head_tiles = static_cast<std::uint32_t>(
      ceil_div(args.queries, Traits::kBlockM * kClusterBlocks) * kClusterBlocks);
  Params params{.args = args,
                .head_tiles = Divisor(head_tiles),
                .heads = Divisor(args.heads),
                .group = Divisor(args.group_size),
                .tiles = head_tiles * args.heads * args.batch,
                .scale_log2 = args.scale * kLog2E};
  int multiprocessors = 0;
  for (const cudaError_t status :
       {make_tensor_maps<T, Traits>(params), count_multiprocessors(multiprocessors),
        allow_shared_bytes(kernel, kSharedBytes)}) {
    if (status != cudaSuccess) return status;
  }
  multiprocessors -= multiprocessors % kClusterBlocks;
  // The rows of a BlockMask differ in length. With a block for each, the hardware evens that out.
  std::int64_t blocks = params.tiles;
  if (args.blocks.data == nullptr) {
    if (!args.is_causal) split_last_wave<Traits>(params, multiprocessors);
    blocks = std::min<std::int64_t>(params.tiles, multiprocessors);
  }
  if (args.is_causal) params.causal = CausalOrder::of(args.batch * args.heads, head_tiles, blocks);
  const cudaError_t status = launch_pdl(kernel, blocks, Traits::kThreads, stream, params,
                                        kClusterBlocks > 1 ? kClusterBlocks : 0, kSharedBytes);
  return status == cudaSuccess ? merge_last_wave<T, Traits>(params, stream) : status;
}

template <typename T>
cudaError_t launch_as(const Args& args, cudaStream_t stream) {
  if (args.batch == 0 || args.heads == 0 || args.queries == 0) return cudaSuccess;
  const int size = padded_head_size(args);
  if (args.bias.data != nullptr) {
    return size == 64 ? launch_with<T, KernelTraits<64, Form::kBiased>>(args, stream)
                      : launch_with<T, KernelTraits<128, Form::kBiased>>(args, stream);
  }
  if (args.is_causal && size <= 128) {
    return size == 64 ? launch_with<T, KernelTraits<64, Form::kCausal>>(args, stream)
                      : launch_with<T, KernelTraits<128, Form::kCausal>>(args, stream);
  }
  if (size == 64) return launch_with<T, KernelTraits<64>>(args, stream);
  if (size == 80) return launch_with<T, KernelTraits<80>>(args, stream);
  if (size == 96) return launch_with<T, KernelTraits<96>>(args, stream);
  if (size == 512) return launch_with<T, KernelTraits<512>>(args, stream);
  if (size == 256) return launch_with<T, KernelTraits<256>>(args, stream);
  if (size == 192) return launch_with<T, KernelTraits<192>>(args, stream);
  // At these lengths, a ragged last tile of keys and a cluster's empty tile cost next to nothing.
  const bool is_video = args.queries >= 4096 && args.keys >= 8192 && args.blocks.data == nullptr;
  return is_video ? launch_with<T, KernelTraits<128, Form::kVideo>>(args, stream)
                  : launch_with<T, KernelTraits<128>>(args, stream);
}

}  // namespace

cudaError_t launch(const Args& args, cudaStream_t stream) {
  if (!is_valid(args)) return cudaErrorInvalidValue;
  return with_one_of<__nv_bfloat16, __half>(
      args.dtype, [&]<typename T>() { return launch_as<T>(args, stream); });
}

}  // namespace workbook::attention
