/**
 * @file
 * @brief A view of channels-last videos, for the operators of chapter 17.
 */
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <type_traits>

namespace workbook {

/// The 16-bit channels in a vector of 16 bytes.
inline constexpr int kVideoVector = 8;

/// A number for each axis of a video.
struct Extent {
  int frames = 1;  ///< In time.
  int height = 1;  ///< Downwards.
  int width = 1;   ///< To the right.

  /// Their product.
  __host__ __device__ std::int64_t pixels() const { return std::int64_t{frames} * height * width; }
};

/**
 * @brief A view of `[samples, frames, height, width, channels]`, whose channels are adjacent.
 * @tparam Void `void`, or `const void` for an input.
 */
template <typename Void>
struct BasicVideo {
  Void* data = nullptr;            ///< The first element.
  std::int64_t sample_stride = 0;  ///< Elements from one sample to the next.
  std::int64_t frame_stride = 0;   ///< From one frame to the next.
  std::int64_t row_stride = 0;     ///< From a pixel to the one below it.
  std::int64_t pixel_stride = 0;   ///< From a pixel to the one on its right.

  /// The address of a pixel's first channel, as a @p T.
  template <typename T>
  __host__ __device__ auto* at(int sample, int frame, int y, int x) const {
    using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
    return static_cast<Element*>(data) + sample * sample_stride + frame * frame_stride +
           y * row_stride + x * pixel_stride;
  }

  /// Whether every pixel of 16-bit channels starts at a multiple of 16 bytes.
  bool is_aligned() const {
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 &&
           (sample_stride | frame_stride | row_stride | pixel_stride) % kVideoVector == 0;
  }
};

using Video = BasicVideo<void>;             ///< A video that is written.
using ConstVideo = BasicVideo<const void>;  ///< A video that is only read.

}  // namespace workbook
