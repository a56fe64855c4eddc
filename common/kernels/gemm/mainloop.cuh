/**
 * @file
 * @brief The tiled GEMM's mainloop, for any type of element. See chapter 11, step 11.
 */
#pragma once

#include <cstdint>

#include "device/hopper/wgmma.cuh"
#include "device/registers.cuh"
#include "kernels/gemm/params.cuh"

namespace workbook::gemm {

/// A descriptor counts its address in units of so many bytes.
inline constexpr int kUnitBytes = 16;

/**
 * @brief A consumer's loop over the stages of a Pipeline, whatever they hold.
 *
 * It keeps one group of `wgmma` in flight, also between its calls. Chapter 17 runs it too.
 */
template <typename Consumer>
class BasicMainloop {
 public:
  /// For the warp that has this end of the pipeline.
  __device__ explicit BasicMainloop(const Consumer& consumer) : consumer_(consumer) {}

  /// Starts @p k_tiles more k-tiles, at least one. `multiply(stage)` issues the `wgmma` of one.
  template <typename Multiply>
  __device__ __forceinline__ void run(int k_tiles, const Multiply& multiply) {
#pragma unroll 1
    do {
      const int stage = consumer_.wait();
      wgmma_fence();
      multiply(stage);
      wgmma_commit();
      wgmma_wait<1>();
      consumer_.release(held_);
      held_ = stage;
    } while (--k_tiles > 0);
  }

  /// Waits for the group in flight, and releases its stage.
  __device__ void drain() {
    wgmma_wait<0>();
    consumer_.release(held_);
    held_ = -1;
  }

 private:
  Consumer consumer_;
  int held_ = -1;  // The stage that the group in flight is reading.
};

/// The GEMM's mainloop, whose stages hold one k-tile of the input and one of the weight.
class Mainloop : public BasicMainloop<MainloopPipeline::Consumer> {
 public:
  /// For @p lane of the warpgroup @p consumer. The stages start at @p smem.
  __device__ Mainloop(const Params& params, MainloopPipeline& pipeline, std::uint32_t smem,
                      int consumer, int lane)
      : BasicMainloop(pipeline.consumer(lane, params.stages)),
        input_(make_smem_descriptor(uniform(smem + consumer * kWgmmaM * kSwizzleBytes))),
        weight_(make_smem_descriptor(uniform(smem + kInputBytes))),
        stage_units_(uniform(params.stage_bytes / kUnitBytes)) {}

  /// Starts @p k_tiles more k-tiles, at least one, with the `wgmma` that is @p boxes wide.
  template <typename T, int kBoxesPerSubtile, int kBoxes = kMaxBoxes, typename Accumulator>
  __device__ __forceinline__ void mma(Accumulator (&acc)[kAccSize], int boxes, int k_tiles) {
    // The width is chosen outside the loop. A warp waits at each wgmma until the tensor cores take
    // it, so they run dry if it does much between two k-tiles.
    if constexpr (kBoxes > kBoxesPerSubtile) {
      if (boxes < kBoxes) {
        return mma<T, kBoxesPerSubtile, kBoxes - kBoxesPerSubtile>(acc, boxes, k_tiles);
      }
    }
    constexpr int kWgmmaUnits = kWgmmaK<T> * sizeof(T) / kUnitBytes;
    run(k_tiles, [&](int stage) {
#pragma unroll
      for (int k = 0; k < kBlockK<T> / kWgmmaK<T>; ++k) {
        const int units = stage * stage_units_ + kWgmmaUnits * k;
        wgmma<T, kBoxes * kSubtileN>(acc, advance_descriptor(input_, units),
                                     advance_descriptor(weight_, units), true);
      }
    });
  }

 private:
  std::uint64_t input_;   // The descriptor of this consumer's rows in stage 0.
  std::uint64_t weight_;  // That of the weight's boxes there.
  int stage_units_;
};

}  // namespace workbook::gemm
