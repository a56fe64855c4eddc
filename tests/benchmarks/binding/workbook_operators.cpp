/**
 * @file
 * @brief The Python module `workbook_operators`, through which the benchmarks call compiled steps.
 *
 * Each operator is a submodule with its `Args` and a function `load`. Only the fields that a
 * benchmark sets are bound. A step is loaded at run time, so a new one needs nothing here.
 */
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>

#include "device.h"
#include "fields.h"
#include "harness/step.h"
#include "operators/activation.h"
#include "operators/adaln.h"
#include "operators/attention.h"
#include "operators/causal_attention.h"
#include "operators/convolution.h"
#include "operators/cross_entropy.h"
#include "operators/dot.h"
#include "operators/embedding.h"
#include "operators/gemm.h"
#include "operators/group_norm.h"
#include "operators/h100.h"
#include "operators/histogram.h"
#include "operators/int8_attention.h"
#include "operators/int8_gemm.h"
#include "operators/nms.h"
#include "operators/norm_backward.h"
#include "operators/qk_norm_rope.h"
#include "operators/quantise.h"
#include "operators/residual_add.h"
#include "operators/rms_norm.h"
#include "operators/rope.h"
#include "operators/scan.h"
#include "operators/softmax.h"
#include "operators/softmax_backward.h"
#include "operators/tf32_gemm.h"
#include "operators/transpose.h"

namespace workbook::benchmarks {
namespace {

void* open_library(const std::string& file, int visibility) {
  void* const library = dlopen(file.c_str(), RTLD_NOW | visibility);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

void share_runtime() { open_library(device::runtime_library(), RTLD_GLOBAL); }

void* find_launch(const std::string& file, const std::string& operator_name) {
  share_runtime();
  void* const launch =
      dlsym(open_library(file, RTLD_LOCAL), harness::launcher_symbol(operator_name).c_str());
  if (launch == nullptr) throw std::runtime_error(file + " is not a step of " + operator_name);
  return launch;
}

void check_launch(cudaError_t status, const std::string& file) {
  device::finish_launch();
  if (status != cudaSuccess) {
    throw std::runtime_error(file + " returned CUDA error " + std::to_string(status));
  }
}

/// Adds the submodule of an operator. Its `load(file)` returns the step's `launch(args, stream)`.
template <typename Args>
py::module_ add_operator(py::module_& module, const char* name) {
  return module.def_submodule(name).def("load", [name](const std::string& file) {
    const auto launch = reinterpret_cast<harness::Launcher<Args>>(find_launch(file, name));
    return py::cpp_function([launch, file](const Args& args, const py::int_& stream) {
      check_launch(launch(args, static_cast<cudaStream_t>(PyLong_AsVoidPtr(stream.ptr()))), file);
    });
  });
}

void bind_residual_add(py::module_& module) {
  using residual_add::Args;
  const py::module_ scope = add_operator<Args>(module, "residual_add");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("rows", &Args::rows)
      .add("width", &Args::width)
      .add("input", &Args::input)
      .add("residual", &Args::residual)
      .add("output", &Args::output);
}

void bind_dot(py::module_& module) {
  using dot::Args;
  const py::module_ scope = add_operator<Args>(module, "dot");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("rows", &Args::rows)
      .add("width", &Args::width)
      .add("left", &Args::left)
      .add("right", &Args::right)
      .add("result", &Args::result)
      .add("scratch", &Args::scratch);
  scope.attr("SCRATCH_FLOATS") = dot::kScratchFloats;
}

void bind_rms_norm(py::module_& module) {
  using rms_norm::Args;
  const py::module_ scope = add_operator<Args>(module, "rms_norm");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("weight_dtype", &Args::weight_dtype)
      .add("rows", &Args::rows)
      .add("width", &Args::width)
      .add("epsilon", &Args::epsilon)
      .add("weight", &Args::weight)
      .add("input", &Args::input)
      .add("output", &Args::output);
}

void bind_activation(py::module_& module) {
  using activation::Args;
  const py::module_ scope = add_operator<Args>(module, "activation");
  py::enum_<activation::Function>(scope, "Function")
      .value("SILU", activation::Function::kSilu)
      .value("GELU_ERF", activation::Function::kGeluErf)
      .value("GELU_TANH", activation::Function::kGeluTanh);
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("function", &Args::function)
      .add("rows", &Args::rows)
      .add("width", &Args::width)
      .add("gate", &Args::gate)
      .add("value", &Args::value)
      .add("output", &Args::output);
}

void bind_rope(py::module_& module) {
  using rope::Args;
  const py::module_ scope = add_operator<Args>(module, "rope");
  using rope::Axis;
  using rope::Positions;
  using rope::Table;
  Fields<Table>(scope, "Table")
      .add("dtype", &Table::dtype)
      .add("cos", &Table::cos)
      .add("sin", &Table::sin);
  Fields<Axis>(scope, "Axis").add("channels", &Axis::channels).add("theta_base", &Axis::theta_base);
  Fields<Positions>(scope, "Positions")
      .add("height", &Positions::height)
      .add("width", &Positions::width)
      .add("frame", &Positions::frame)
      .add("row", &Positions::row)
      .add("column", &Positions::column);
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("batch", &Args::batch)
      .add("tokens", &Args::tokens)
      .add("heads", &Args::heads)
      .add("key_heads", &Args::key_heads)
      .add("head_size", &Args::head_size)
      .add("rotary_width", &Args::rotary_width)
      .add("rotated_tokens", &Args::rotated_tokens)
      .add("query", &Args::query)
      .add("key", &Args::key)
      .add("query_output", &Args::query_output)
      .add("key_output", &Args::key_output)
      .add("table", &Args::table)
      .add("positions", &Args::positions);
}

void bind_adaln(py::module_& module) {
  using adaln::Args;
  const py::module_ scope = add_operator<Args>(module, "adaln");
  py::enum_<adaln::Norm>(scope, "Norm")
      .value("LAYER", adaln::Norm::kLayer)
      .value("RMS", adaln::Norm::kRms);
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("norm", &Args::norm)
      .add("rows", &Args::rows)
      .add("tokens", &Args::tokens)
      .add("width", &Args::width)
      .add("epsilon", &Args::epsilon)
      .add("input", &Args::input)
      .add("output", &Args::output)
      .add("scale", &Args::scale)
      .add("shift", &Args::shift);
}

void bind_qk_norm_rope(py::module_& module) {
  using qk_norm_rope::Args;
  const py::module_ scope = add_operator<Args>(module, "qk_norm_rope");
  Fields<Args>(scope, "Args")
      .add("rope", &Args::rope)
      .add("weight_dtype", &Args::weight_dtype)
      .add("epsilon", &Args::epsilon)
      .add("query_weight", &Args::query_weight)
      .add("key_weight", &Args::key_weight);
}

void bind_transpose(py::module_& module) {
  using transpose::Args;
  const py::module_ scope = add_operator<Args>(module, "transpose");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("batch", &Args::batch)
      .add("rows", &Args::rows)
      .add("columns", &Args::columns)
      .add("input", &Args::input)
      .add("output", &Args::output);
}

void bind_group_norm(py::module_& module) {
  using group_norm::Args;
  py::module_ scope = add_operator<Args>(module, "group_norm");
  py::enum_<group_norm::Norm>(scope, "Norm")
      .value("GROUP", group_norm::Norm::kGroup)
      .value("CHANNEL_RMS", group_norm::Norm::kChannelRms);
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("norm", &Args::norm)
      .add("samples", &Args::samples)
      .add("channels", &Args::channels)
      .add("pixels", &Args::pixels)
      .add("groups", &Args::groups)
      .add("epsilon", &Args::epsilon)
      .add("silu", &Args::silu)
      .add("input", &Args::input)
      .add("output", &Args::output)
      .add("weight", &Args::weight)
      .add("bias", &Args::bias)
      .add("workspace", &Args::workspace);
  scope.def("workspace_entries", &group_norm::workspace_entries);
}

void bind_convolution(py::module_& module) {
  using convolution::Args;
  py::module_ scope = add_operator<Args>(module, "convolution");
  Fields<Args>(scope, "Args")
      .add("samples", &Args::samples)
      .add("in_channels", &Args::in_channels)
      .add("out_channels", &Args::out_channels)
      .add("input_size", &Args::input_size)
      .add("output_size", &Args::output_size)
      .add("upsamples", &Args::upsamples)
      .add("input", &Args::input)
      .add("weight", &Args::weight)
      .add("bias", &Args::bias)
      .add("residual", &Args::residual)
      .add("output", &Args::output)
      .add("statistics", &Args::statistics)
      .add("workspace", &Args::workspace);
  scope.def("workspace_bytes", &convolution::workspace_bytes);
}

void bind_softmax(py::module_& module) {
  using softmax::Args;
  const py::module_ scope = add_operator<Args>(module, "softmax");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("rows", &Args::rows)
      .add("width", &Args::width)
      .add("input", &Args::input)
      .add("output", &Args::output);
}

/// Binds what the 8-bit GEMM has in common with the other.
template <typename Args>
Fields<Args> bind_gemm(py::module_& module, const char* name) {
  return Fields<Args>(add_operator<Args>(module, name), "Args")
      .add("dtype", &Args::dtype)
      .add("rows", &Args::rows)
      .add("columns", &Args::columns)
      .add("depth", &Args::depth)
      .add("input", &Args::input)
      .add("weight", &Args::weight)
      .add("bias", &Args::bias)
      .add("output", &Args::output);
}

void bind_quantise(py::module_& module) {
  using quantise::Args;
  Fields<Args>(add_operator<Args>(module, "quantise"), "Args")
      .add("rows", &Args::rows)
      .add("width", &Args::width)
      .add("group", &Args::group)
      .add("input", &Args::input)
      .add("codes", &Args::codes)
      .add("scales", &Args::scales);
}

void bind_attention(py::module_& module) {
  using attention::Args;
  py::module_ scope = add_operator<Args>(module, "attention");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("batch", &Args::batch)
      .add("heads", &Args::heads)
      .add("queries", &Args::queries)
      .add("keys", &Args::keys)
      .add("head_size", &Args::head_size)
      .add("scale", &Args::scale)
      .add("query", &Args::query)
      .add("key", &Args::key)
      .add("value", &Args::value)
      .add("output", &Args::output)
      .add("workspace", &Args::workspace);
  scope.def("floats_for_scores", &attention::floats_for_scores);
  scope.def("floats_for_splits", &attention::floats_for_splits);
  scope.def("floats_for_last_wave", &attention::floats_for_last_wave);
}

void bind_int8_attention(py::module_& module) {
  using quantise_heads::Codes;
  using quantise_heads::Shape;
  const py::module_ scope = add_operator<quantise_heads::Args>(module, "quantise_heads");
  Fields<Shape>(scope, "Shape")
      .add("batch", &Shape::batch)
      .add("heads", &Shape::heads)
      .add("queries", &Shape::queries)
      .add("keys", &Shape::keys);
  Fields<Codes>(scope, "Codes")
      .add("query", &Codes::query)
      .add("query_scales", &Codes::query_scales)
      .add("query_shifts", &Codes::query_shifts)
      .add("key", &Codes::key)
      .add("value", &Codes::value)
      .add("tile_scales", &Codes::tile_scales)
      .add("centres", &Codes::centres);
  Fields<quantise_heads::Args>(scope, "Args")
      .add("shape", &quantise_heads::Args::shape)
      .add("query", &quantise_heads::Args::query)
      .add("key", &quantise_heads::Args::key)
      .add("value", &quantise_heads::Args::value)
      .add("codes", &quantise_heads::Args::codes);
  using int8_attention::Args;
  Fields<Args>(add_operator<Args>(module, "int8_attention"), "Args")
      .add("shape", &Args::shape)
      .add("scale", &Args::scale)
      .add("codes", &Args::codes)
      .add("output", &Args::output);
}

void bind_norm_backward(py::module_& module) {
  using norm_backward::Args;
  py::module_ scope = add_operator<Args>(module, "norm_backward");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("norm", &Args::norm)
      .add("rows", &Args::rows)
      .add("tokens", &Args::tokens)
      .add("width", &Args::width)
      .add("epsilon", &Args::epsilon)
      .add("input", &Args::input)
      .add("weight", &Args::weight)
      .add("saved_inverse_rms", &Args::saved_inverse_rms)
      .add("grad_output", &Args::grad_output)
      .add("grad_input", &Args::grad_input)
      .add("grad_weight", &Args::grad_weight)
      .add("grad_bias", &Args::grad_bias)
      .add("parts", &Args::parts)
      .add("workspace", &Args::workspace);
  scope.def("workspace_floats", &norm_backward::workspace_floats);
}

void bind_softmax_backward(py::module_& module) {
  using softmax_backward::Args;
  const py::module_ scope = add_operator<Args>(module, "softmax_backward");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("rows", &Args::rows)
      .add("width", &Args::width)
      .add("output", &Args::output)
      .add("grad_output", &Args::grad_output)
      .add("grad_input", &Args::grad_input);
}

void bind_cross_entropy(py::module_& module) {
  using cross_entropy::Args;
  const py::module_ scope = add_operator<Args>(module, "cross_entropy");
  Fields<Args>(scope, "Args")
      .add("dtype", &Args::dtype)
      .add("rows", &Args::rows)
      .add("classes", &Args::classes)
      .add("input", &Args::input)
      .add("targets", &Args::targets)
      .add("losses", &Args::losses)
      .add("summaries", &Args::summaries)
      .add("grad_loss", &Args::grad_loss)
      .add("grad_input", &Args::grad_input);
}

void bind_embedding(py::module_& module) {
  using embedding::Args;
  const py::module_ scope = add_operator<Args>(module, "embedding");
  Fields<Args>(scope, "Args")
      .add("tokens", &Args::tokens)
      .add("vocabulary", &Args::vocabulary)
      .add("width", &Args::width)
      .add("ids", &Args::ids)
      .add("table", &Args::table)
      .add("output", &Args::output);
}

void bind_histogram(py::module_& module) {
  using histogram::Args;
  const py::module_ scope = add_operator<Args>(module, "histogram");
  Fields<Args>(scope, "Args")
      .add("count", &Args::count)
      .add("bins", &Args::bins)
      .add("lowest", &Args::lowest)
      .add("bins_per_unit", &Args::bins_per_unit)
      .add("input", &Args::input)
      .add("output", &Args::output);
}

void bind_scan(py::module_& module) {
  using scan::Args;
  py::module_ scope = add_operator<Args>(module, "scan");
  Fields<Args>(scope, "Args")
      .add("count", &Args::count)
      .add("input", &Args::input)
      .add("output", &Args::output)
      .add("workspace", &Args::workspace);
  scope.def("workspace_bytes", &scan::workspace_bytes);
}

void bind_nms(py::module_& module) {
  using nms::Args;
  py::module_ scope = add_operator<Args>(module, "nms");
  Fields<Args>(scope, "Args")
      .add("count", &Args::count)
      .add("threshold", &Args::threshold)
      .add("boxes", &Args::boxes)
      .add("output", &Args::output)
      .add("workspace", &Args::workspace);
  scope.def("workspace_bytes", &nms::workspace_bytes);
}

void bind_tf32_gemm(py::module_& module) {
  using tf32_gemm::Args;
  const py::module_ scope = add_operator<Args>(module, "tf32_gemm");
  Fields<Args>(scope, "Args")
      .add("rows", &Args::rows)
      .add("columns", &Args::columns)
      .add("depth", &Args::depth)
      .add("input", &Args::input)
      .add("weight", &Args::weight)
      .add("output", &Args::output);
}

void bind_causal_attention(py::module_& module) {
  using causal_attention::Args;
  const py::module_ scope = add_operator<Args>(module, "causal_attention");
  Fields<Args>(scope, "Args")
      .add("batch", &Args::batch)
      .add("tokens", &Args::tokens)
      .add("heads", &Args::heads)
      .add("scale", &Args::scale)
      .add("query", &Args::query)
      .add("key", &Args::key)
      .add("value", &Args::value)
      .add("output", &Args::output);
}

void bind(py::module_& module) {
  module.doc() = "Calls a compiled step of any operator on torch tensors.";
  module.attr("MULTIPROCESSORS") = h100::kMultiprocessors;
  module.def("share_runtime", &share_runtime,
             "Offers this device's CUDA runtime to steps. They take the first that is offered.");
  bind_residual_add(module);
  bind_dot(module);
  bind_rms_norm(module);
  bind_activation(module);
  bind_rope(module);
  bind_adaln(module);
  bind_qk_norm_rope(module);
  bind_transpose(module);
  bind_group_norm(module);
  bind_softmax(module);
  bind_gemm<gemm::Args>(module, "gemm");
  bind_quantise(module);
  bind_int8_attention(module);
  bind_gemm<int8_gemm::Args>(module, "int8_gemm")
      .add("input_scales", &int8_gemm::Args::input_scales)
      .add("weight_scales", &int8_gemm::Args::weight_scales);
  bind_attention(module);
  bind_convolution(module);
  bind_norm_backward(module);
  bind_softmax_backward(module);
  bind_cross_entropy(module);
  bind_embedding(module);
  bind_histogram(module);
  bind_scan(module);
  bind_nms(module);
  bind_tf32_gemm(module);
  bind_causal_attention(module);
}

}  // namespace
}  // namespace workbook::benchmarks

PYBIND11_MODULE(workbook_operators, module) { workbook::benchmarks::bind(module); }
