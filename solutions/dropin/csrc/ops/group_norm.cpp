/**
 * @file
 * @brief GroupNorm and the channel norms: chapter 9's production kernels behind torch's dispatcher.
 */
#include "operators/group_norm.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/backend.h"
#include "tensor/checks.h"
#include "tensor/images.h"
#include "tensor/operand.h"

namespace ltx_kernels {
namespace {

using workbook::group_norm::Args;
using workbook::group_norm::Norm;
using OptionalTensor = std::optional<Tensor>;

std::int64_t pixels_of(const Operand& images) {
  std::int64_t pixels = 1;
  for (const std::int64_t size : images.sizes.subspan(kChannelAxis + 1)) pixels *= size;
  return pixels;
}

/// Whether the result is channels-last. `_operators/group_norm.py` mirrors this.
bool is_channels_last(const Operand& input) {
  return input.sizes[kChannelAxis] > 1 && pixels_of(input) > 1 && input.strides[kChannelAxis] == 1;
}

Operand allocate_images(const Operand& input) {
  return allocate_like(input, dense_strides(input, is_channels_last(input)));
}

/// Whether the kernels can count the pixels of @p images along one axis.
bool has_regular_pixels(const Operand& images) {
  return pixels_of(images) == 1 || pixel_stride(images);
}

template <typename View>
View view_of(const Operand& images) {
  // The stride of an axis of size 1 means nothing, and must not make the view look misaligned.
  const auto stride = [&](std::size_t axis) {
    return images.sizes[axis] == 1 ? 0 : images.strides[axis];
  };
  return {images.data, stride(0), stride(kChannelAxis), pixel_stride(images).value_or(0)};
}

/// An optional operand with a value for each channel, and perhaps for each sample.
class ChannelOperand {
 public:
  ChannelOperand(const char* name, OptionalTensor tensor, const Operand& input,
                 const std::optional<Operand>& out, Norm norm) {
    if (!tensor) return;
    Operand& given = operand_.emplace(name, std::move(*tensor), Access::kRead);
    check_same_kind_or_fp32(given, input);
    const std::size_t axis = channel_axis_of(given, input);
    if (out) check_disjoint(*out, given);
    // GroupNorm reads these one by one, and the other norms in vectors.
    if ((given.sizes[axis] > 1 && given.strides[axis] != 1) ||
        (norm != Norm::kGroup && is_worth_aligning(given, input))) {
      std::vector<std::int64_t> strides(given.sizes.size(), 1);
      if (axis == 1) strides[0] = given.sizes[1];
      Operand adjacent = allocate_like(given, strides);
      copy_elements(given, adjacent);
      given = std::move(adjacent);
    }
    view_ = {given.data, given.dtype, axis == 1 && given.sizes[0] > 1 ? given.strides[0] : 0};
  }

  const Operand* get() const { return operand_ ? &*operand_ : nullptr; }
  const workbook::group_norm::PerChannel& view() const { return view_; }

 private:
  static std::size_t channel_axis_of(const Operand& given, const Operand& input) {
    const std::size_t axes = given.sizes.size();
    const auto has_channels_on = [&](std::size_t axis) {
      return given.sizes[axis] == input.sizes[kChannelAxis] &&
             std::ranges::all_of(given.sizes.subspan(axis + 1),
                                 [](std::int64_t size) { return size == 1; });
    };
    if ((axes == 1 || axes + 1 == input.sizes.size()) && has_channels_on(0)) return 0;
    if (axes >= 2 && axes <= input.sizes.size() && has_channels_on(1) &&
        (given.sizes[0] == 1 || given.sizes[0] == input.sizes[0])) {
      return 1;
    }
    reject(given.name, " has shape ", shape_of(given), ", but input of shape ", shape_of(input),
           " needs [C], [C, 1, ...], [N, C] or [N, C, 1, ...], where N may be 1");
  }

  std::optional<Operand> operand_;
  workbook::group_norm::PerChannel view_;
};

/// What the caller asks for, apart from the input and the output.
struct Request {
  Norm norm;
  std::int64_t groups;
  double epsilon;
  bool silu;
  OptionalTensor table;
  OptionalTensor embedding;
  OptionalTensor weight;
  OptionalTensor scale;
  OptionalTensor bias;
  OptionalTensor statistics = std::nullopt;
};

void check_request(const Request& request, const Operand& input) {
  if (input.sizes.size() < 2) reject("input must be [N, C, ...], but it is ", shape_of(input));
  if (const char* reason = backend::unsupported_reason(input.device)) {
    reject("input is on ", to_string(input.device), ", but ", reason);
  }
  const std::int64_t channels = input.sizes[kChannelAxis];
  if (channels > workbook::group_norm::kChannelLimit) {
    reject("input may have ", workbook::group_norm::kChannelLimit, " channels, but it has ",
           channels);
  }
  if (request.groups < 1 || channels % request.groups != 0) {
    reject("num_groups must be positive and divide the ", channels, " channels, but it is ",
           request.groups);
  }
  if (input.count() > 0 && input.sizes[0] * request.groups > std::numeric_limits<int>::max()) {
    reject("input of shape ", shape_of(input), " has 2^31 groups or more");
  }
  check_epsilon(request.epsilon);
}

void check_statistics(const Operand& statistics, const Request& request, const Operand& input) {
  check_statistics_of(statistics, input);
  if (request.table || request.embedding) reject("statistics cannot be combined with add");
  const std::int64_t group = input.sizes[kChannelAxis] / request.groups;
  if (group % workbook::group_norm::kStatisticsChannels != 0) {
    reject("with statistics, a group must have a multiple of 4 channels, but it has ", group);
  }
}

Tensor run(Tensor input_tensor, Request request, OptionalTensor out_tensor) {
  // Outputs come first: a copy-on-write tensor moves when it is made writable.
  std::optional<Operand> out;
  if (out_tensor) out.emplace("out", std::move(*out_tensor), Access::kWrite);
  const Operand input("input", std::move(input_tensor), Access::kRead);
  check_request(request, input);
  if (out) {
    check_output(*out, input);
    check_same_or_disjoint(*out, input);
  }
  const auto statistics = operand_of("statistics", std::move(request.statistics));
  if (statistics) check_statistics(*statistics, request, input);
  if (statistics && out) check_disjoint(*out, *statistics);
  const ChannelOperand table("add", std::move(request.table), input, out, request.norm);
  const ChannelOperand embedding("add", std::move(request.embedding), input, out, request.norm);
  const ChannelOperand weight("weight", std::move(request.weight), input, out, request.norm);
  const ChannelOperand scale("scale", std::move(request.scale), input, out, request.norm);
  const ChannelOperand bias(request.norm == Norm::kGroup ? "bias" : "shift",
                            std::move(request.bias), input, out, request.norm);
  if (!out) out = allocate_images(input);
  if (input.count() == 0) return std::move(out->tensor);

  // A crop has no single stride between pixels. It is copied to or from a tensor that has one.
  std::optional<Operand> staged;
  if (!has_regular_pixels(*out)) staged = allocate_images(input);
  const Operand& target = staged ? *staged : *out;
  const Operand& source = has_regular_pixels(input) ? input : target;
  if (&source != &input) copy_elements(input, target);

  Args args{.dtype = input.dtype,
            .norm = request.norm,
            .samples = input.sizes[0],
            .channels = static_cast<int>(input.sizes[kChannelAxis]),
            .pixels = pixels_of(input),
            .groups = static_cast<int>(request.groups),
            .epsilon = static_cast<float>(request.epsilon),
            .silu = request.silu,
            .input = view_of<workbook::group_norm::ConstImages>(source),
            .output = view_of<workbook::group_norm::Images>(target),
            .table = table.view(),
            .embedding = embedding.view(),
            .weight = weight.view(),
            .scale = scale.view(),
            .bias = bias.view()};
  std::optional<Operand> workspace;
  if (statistics) {
    args.statistics = static_cast<const float4*>(statistics->data);
  } else if (max_splits(args) > 1) {
    workspace = allocate_floats("workspace", input.device, 4 * workspace_entries(args));
    args.workspace = static_cast<float4*>(workspace->data);
  }
  backend::launch(
      input.device,
      {&source, &target, table.get(), embedding.get(), weight.get(), scale.get(), bias.get(),
       workspace ? &*workspace : nullptr, statistics ? &*statistics : nullptr},
      [&args](cudaStream_t stream) { return workbook::group_norm::launch(args, stream); });
  if (staged) copy_elements(*staged, *out);
  return std::move(out->tensor);
}

/// The operator, with @p Out either nothing or the tensor that receives the result.
template <typename... Out>
auto group_norm(Tensor input, std::int64_t groups, OptionalTensor weight, OptionalTensor bias,
                double epsilon, OptionalTensor table, OptionalTensor embedding, bool silu,
                OptionalTensor statistics, Out... out) {
  Tensor result = run(std::move(input),
                      {Norm::kGroup, groups, epsilon, silu, std::move(table), std::move(embedding),
                       std::move(weight), std::nullopt, std::move(bias), std::move(statistics)},
                      OptionalTensor(std::move(out)...));
  if constexpr (sizeof...(Out) == 0) return result;
}

template <typename... Out>
auto channel_rmsnorm(Tensor input, OptionalTensor weight, double epsilon, OptionalTensor table,
                     OptionalTensor embedding, OptionalTensor scale, OptionalTensor shift,
                     bool silu, bool clamp, Out... out) {
  Tensor result =
      run(std::move(input),
          {clamp ? Norm::kChannelLength : Norm::kChannelRms, 1, epsilon, silu, std::move(table),
           std::move(embedding), std::move(weight), std::move(scale), std::move(shift)},
          OptionalTensor(std::move(out)...));
  if constexpr (sizeof...(Out) == 0) return result;
}

constexpr auto* kGroupNorm = &group_norm<>;
constexpr auto* kGroupNormOut = &group_norm<Tensor>;
constexpr auto* kChannelRmsnorm = &channel_rmsnorm<>;
constexpr auto* kChannelRmsnormOut = &channel_rmsnorm<Tensor>;

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ltx_kernels, library) {
  library.def(
      "group_norm(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, "
      "Tensor? table, Tensor? embedding, bool silu, Tensor? statistics) -> Tensor");
  library.def(
      "group_norm_out(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, "
      "Tensor? table, Tensor? embedding, bool silu, Tensor? statistics, Tensor(a!) out) -> ()");
  library.def(
      "channel_rmsnorm(Tensor input, Tensor? weight, float eps, Tensor? table, Tensor? embedding, "
      "Tensor? scale, Tensor? shift, bool silu, bool clamp) -> Tensor");
  library.def(
      "channel_rmsnorm_out(Tensor input, Tensor? weight, float eps, Tensor? table, "
      "Tensor? embedding, Tensor? scale, Tensor? shift, bool silu, bool clamp, Tensor(a!) out) "
      "-> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ltx_kernels, CompositeExplicitAutograd, library) {
  library.impl("group_norm", TORCH_BOX(kGroupNorm));
  library.impl("group_norm_out", TORCH_BOX(kGroupNormOut));
  library.impl("channel_rmsnorm", TORCH_BOX(kChannelRmsnorm));
  library.impl("channel_rmsnorm_out", TORCH_BOX(kChannelRmsnormOut));
}

}  // namespace ltx_kernels
