/**
 * @file
 * @brief Convolutions: chapter 17's production kernel and its im2col behind torch's dispatcher.
 *
 * `_operators/convolution.py` works out the result's size, and allocates it.
 */
#include "operators/convolution.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "operators/im2col.h"
#include "runtime/backend.h"
#include "tensor/checks.h"
#include "tensor/images.h"
#include "tensor/operand.h"

namespace ltx_kernels {
namespace {

using workbook::ConstVideo;
using workbook::Extent;
using workbook::kVideoVector;
using workbook::Video;
using workbook::convolution::Args;
using workbook::convolution::PerChannel;
using OptionalTensor = std::optional<Tensor>;
using OptionalOperand = std::optional<Operand>;

const Operand* pointer_to(const OptionalOperand& operand) { return operand ? &*operand : nullptr; }

/// @p value, or if an `int` cannot hold it one that no check accepts.
int narrowed(std::int64_t value) {
  return std::in_range<int>(value) ? static_cast<int>(value) : -1;
}

/// The last axes of a `[N, C, H, W]` or `[N, C, T, H, W]`.
Extent extent_of(const Operand& video) {
  const auto sizes = video.sizes.last(3);
  return {video.sizes.size() == 5 ? narrowed(sizes[0]) : 1, narrowed(sizes[1]), narrowed(sizes[2])};
}

template <typename View>
View view_of(const Operand& video) {
  // The stride of an axis of size 1 means nothing, and must be one that a tensor map accepts.
  const auto stride = [&](std::size_t axis) -> std::int64_t {
    return video.sizes[axis] == 1 ? kVideoVector : video.strides[axis];
  };
  const std::size_t last = video.sizes.size() - 1;
  return {video.data, stride(0), last == 4 ? stride(2) : kVideoVector, stride(last - 1),
          stride(last)};
}

template <typename View>
View view_of(const OptionalOperand& video) {
  return video ? view_of<View>(*video) : View{};
}

bool has_adjacent_channels(const Operand& video) {
  return video.sizes[kChannelAxis] == 1 || video.strides[kChannelAxis] == 1;
}

/// Replaces @p video by a channels-last copy with aligned pixels, unless TMA can read it as it is.
void align_pixels(Operand& video) {
  const auto view = view_of<ConstVideo>(video);
  if (has_adjacent_channels(video) && view.is_aligned() &&
      std::min({view.sample_stride, view.frame_stride, view.row_stride, view.pixel_stride}) > 0) {
    return;
  }
  const std::int64_t channels = video.sizes[kChannelAxis];
  const std::int64_t padded = (channels + kVideoVector - 1) / kVideoVector * kVideoVector;
  std::vector<std::int64_t> strides = dense_strides(video, /*channels_last=*/true);
  for (std::int64_t& stride : strides) stride = stride / channels * padded;
  strides[kChannelAxis] = 1;
  Operand copy = allocate_like(video, strides);
  copy_elements(video, copy);
  video = std::move(copy);
}

/// An optional `[K]` or `[N, K]` for @p output, with adjacent and aligned values.
OptionalOperand per_channel(const char* name, OptionalTensor tensor, const Operand& input,
                            const Operand& output) {
  OptionalOperand given = operand_of(name, std::move(tensor));
  if (!given) return given;
  check_same_kind(*given, input);
  const std::size_t axes = given->sizes.size();
  if (axes < 1 || axes > 2 || given->width() != output.sizes[kChannelAxis] ||
      (axes == 2 && given->sizes[0] != 1 && given->sizes[0] != output.sizes[0])) {
    reject(name, " has shape ", shape_of(*given), ", but a result of shape ", shape_of(output),
           " needs [K], [1, K] or [N, K]");
  }
  const std::int64_t stride = axes == 2 ? given->strides[0] : 0;
  if (given->strides.back() == 1 && !is_misaligned(*given, given->width(), stride)) return given;
  Operand copy = allocate_contiguous(*given);
  copy_elements(*given, copy);
  return copy;
}

PerChannel values_of(const OptionalOperand& given) {
  if (!given) return {};
  return {given->data, given->sizes.size() == 2 && given->sizes[0] > 1 ? given->strides[0] : 0};
}

void check_factors(const Operand& input, const Operand& weight) {
  const std::size_t axes = input.sizes.size();
  if ((axes != 4 && axes != 5) || weight.sizes.size() != axes ||
      weight.sizes[1] != input.sizes[kChannelAxis]) {
    reject("input of shape ", shape_of(input), " does not fit a weight of shape ",
           shape_of(weight));
  }
  if (input.dtype == workbook::DType::kFloat32) reject("input must be bf16 or fp16, not fp32");
  check_same_kind(weight, input);
  if (const char* reason = backend::unsupported_reason(input.device)) {
    reject("input is on ", to_string(input.device), ", but ", reason);
  }
  check_wgmma(input);
}

void check_cache(const Operand& cache, const Operand& input) {
  check_same_kind(cache, input);
  if (cache.sizes.size() != 5 || input.sizes.size() != 5 ||
      !std::ranges::equal(cache.sizes.first(2), input.sizes.first(2)) ||
      !std::ranges::equal(cache.sizes.last(2), input.sizes.last(2))) {
    reject("cache of shape ", shape_of(cache), " must differ from input of shape ", shape_of(input),
           " only in its frames");
  }
}

void check_result(const Operand& result, const Operand& input, const Operand& weight) {
  check_same_kind(result, input);
  if (result.sizes.size() != input.sizes.size() || result.sizes[0] != input.sizes[0] ||
      result.sizes[kChannelAxis] != weight.sizes[0]) {
    reject(result.name, " has shape ", shape_of(result), ", which does not fit input and weight");
  }
  check_output(result, result);
  if (!has_adjacent_channels(result)) reject(result.name, " must be channels-last");
}

/// The kernel's arguments for all that has to do with sizes.
Args geometry_of(const Operand& input, const Operand& weight, const Operand& result) {
  const std::size_t last = weight.sizes.size() - 1;
  return {.dtype = input.dtype,
          .samples = narrowed(input.sizes[0]),
          .in_channels = narrowed(weight.sizes[1]),
          .out_channels = narrowed(weight.sizes[0]),
          .input_size = extent_of(input),
          .output_size = extent_of(result),
          .kernel = extent_of(weight),
          .weight = {weight.data, weight.strides[0], last == 4 ? weight.strides[2] : 0,
                     weight.strides[last - 1], weight.strides[last], weight.strides[1]}};
}

void convolution_out(Tensor input_tensor, Tensor weight_tensor, OptionalTensor bias_tensor,
                     OptionalTensor cache_tensor, OptionalTensor add,
                     OptionalTensor residual_tensor, std::int64_t frame_stride, std::int64_t stride,
                     std::int64_t frames_before, std::int64_t top, std::int64_t left, bool upsample,
                     bool repeats_frames, bool has_norm, OptionalTensor norm_weight, double epsilon,
                     OptionalTensor norm_scale, OptionalTensor norm_shift, bool clamp,
                     Tensor out_tensor, OptionalTensor statistics_tensor) {
  // Outputs come first: a copy-on-write tensor moves when it is made writable.
  const Operand result("out", std::move(out_tensor), Access::kWrite);
  const auto statistics = operand_of("statistics", std::move(statistics_tensor), Access::kWrite);
  Operand input("input", std::move(input_tensor), Access::kRead);
  const Operand weight("weight", std::move(weight_tensor), Access::kRead);
  OptionalOperand cache = operand_of("cache", std::move(cache_tensor));
  OptionalOperand residual = operand_of("residual", std::move(residual_tensor));
  check_factors(input, weight);
  check_result(result, input, weight);
  if (cache) check_cache(*cache, input);
  if (residual) check_same_kind(*residual, input);
  if (residual) check_matches(*residual, result);
  if (statistics) check_statistics_of(*statistics, result);
  check_epsilon(epsilon);
  const OptionalOperand bias = per_channel("bias", std::move(bias_tensor), input, result);
  const OptionalOperand embedding = per_channel("add", std::move(add), input, result);
  const OptionalOperand gain =
      per_channel("the norm's weight", std::move(norm_weight), input, result);
  const OptionalOperand scale =
      per_channel("the norm's scale", std::move(norm_scale), input, result);
  const OptionalOperand shift =
      per_channel("the norm's shift", std::move(norm_shift), input, result);
  for (const Operand* read :
       {&std::as_const(input), &weight, pointer_to(cache), pointer_to(residual), pointer_to(bias),
        pointer_to(embedding), pointer_to(gain), pointer_to(scale), pointer_to(shift)}) {
    if (read == nullptr) continue;
    check_disjoint(result, *read);
    if (statistics) check_disjoint(*statistics, *read);
  }
  if (statistics) check_disjoint(result, *statistics);

  Args args = geometry_of(input, weight, result);
  args.stride = {narrowed(frame_stride), narrowed(stride), narrowed(stride)};
  args.padding = {narrowed(frames_before), narrowed(top), narrowed(left)};
  args.upsamples = upsample;
  args.repeats_frames = repeats_frames;
  args.cache_frames = cache ? extent_of(*cache).frames : 0;
  if (!has_valid_geometry(args)) {
    reject("no kernel convolves input of shape ", shape_of(input), " with a weight of shape ",
           shape_of(weight), " to ", shape_of(result),
           ". No axis of input may be empty, or exceed ", workbook::convolution::kSideLimit);
  }
  if (args.is_empty()) return;

  align_pixels(input);
  if (cache && args.cache_frames > 0) align_pixels(*cache);
  if (residual) align_pixels(*residual);
  args.input = view_of<ConstVideo>(input);
  if (args.cache_frames > 0) args.cache = view_of<ConstVideo>(cache);
  args.bias = values_of(bias);
  args.embedding = values_of(embedding);
  args.residual = view_of<ConstVideo>(residual);
  args.output = view_of<Video>(result);
  args.norm = {
      has_norm,        static_cast<float>(epsilon), clamp, values_of(gain), values_of(scale),
      values_of(shift)};
  if (statistics) args.statistics = static_cast<float4*>(statistics->data);
  OptionalOperand workspace;
  if (const std::int64_t bytes = workspace_bytes(args); bytes > 0) {
    workspace = allocate_floats("workspace", input.device, bytes / 4);
    args.workspace = workspace->data;
  }
  if (!is_valid(args)) {
    reject(
        "a norm or statistics, but not both, need an aligned result with a multiple of 8 channels"
        " from 16 on, and a norm at most ",
        workbook::convolution::kMaxNormChannels, ". The result has shape ", shape_of(result));
  }
  backend::launch(
      input.device,
      {&input, &weight, pointer_to(cache), pointer_to(residual), pointer_to(bias),
       pointer_to(embedding), pointer_to(gain), pointer_to(scale), pointer_to(shift), &result,
       pointer_to(statistics), pointer_to(workspace)},
      [&args](cudaStream_t stream) { return workbook::convolution::launch(args, stream); });
}

void im2col_out(Tensor input_tensor, std::int64_t stride, std::int64_t padding, Tensor out_tensor) {
  const Operand out("out", std::move(out_tensor), Access::kWrite);
  Operand input("input", std::move(input_tensor), Access::kRead);
  check_same_kind(out, input);
  if (input.sizes.size() != 4 || out.sizes.size() != 4 || size_of(input.dtype) != 2 ||
      input.sizes[kChannelAxis] % kVideoVector != 0 || out.sizes[0] != input.sizes[0] ||
      out.width() != input.sizes[kChannelAxis] * workbook::im2col::kTaps ||
      !out.tensor.is_contiguous() || stride < 1 || stride > 2 || padding < 0 || padding > 1) {
    reject("im2col cannot unfold input of shape ", shape_of(input), " to ", shape_of(out));
  }
  check_input(input, workbook::convolution::kSideLimit);
  check_disjoint(out, input);
  if (out.count() == 0) return;
  align_pixels(input);
  const workbook::im2col::Args args{
      .samples = narrowed(input.sizes[0]),
      .channels = narrowed(input.sizes[kChannelAxis]),
      .input_size = extent_of(input),
      .output_size = {1, narrowed(out.sizes[1]), narrowed(out.sizes[2])},
      .stride = narrowed(stride),
      .padding = narrowed(padding),
      .input = view_of<ConstVideo>(input),
      .output = out.data};
  backend::launch(input.device, {&input, &out},
                  [&args](cudaStream_t stream) { return workbook::im2col::launch(args, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ltx_kernels, library) {
  library.def(
      "convolution_out(Tensor input, Tensor weight, Tensor? bias, Tensor? cache, Tensor? add, "
      "Tensor? residual, int frame_stride, int stride, int frames_before, int top, int left, "
      "bool upsample, bool repeats_frames, bool has_norm, Tensor? norm_weight, float eps, "
      "Tensor? norm_scale, Tensor? norm_shift, bool clamp, Tensor(a!) out, "
      "Tensor(b!)? statistics) -> ()");
  library.def("im2col_out(Tensor input, int stride, int padding, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ltx_kernels, CompositeExplicitAutograd, library) {
  library.impl("convolution_out", TORCH_BOX(&convolution_out));
  library.impl("im2col_out", TORCH_BOX(&im2col_out));
}

}  // namespace ltx_kernels
