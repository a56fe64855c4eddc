/**
 * @file
 * @brief Makes a struct a Python class whose fields take numbers, torch's dtypes and its tensors.
 *
 * Tensors are read through their Python methods, so no header of torch is needed.
 */
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>

#include "device.h"
#include "operators/adaln.h"
#include "operators/convolution.h"
#include "operators/dtype.h"
#include "operators/group_norm.h"
#include "operators/heads.h"
#include "operators/norm_backward.h"
#include "operators/rows.h"
#include "operators/transpose.h"

namespace workbook::benchmarks {

namespace py = pybind11;

inline void* data_of(py::handle tensor) {
  const auto address = [](py::handle owner) {
    return PyLong_AsVoidPtr(owner.attr("data_ptr")().ptr());
  };
  const py::object storage = tensor.attr("untyped_storage")();
  device::allow_access(address(storage), storage.attr("nbytes")().cast<std::size_t>());
  return address(tensor);
}

inline DType to_dtype(py::handle dtype) {
  const std::string name = py::str(dtype);
  if (name == "torch.bfloat16") return DType::kBFloat16;
  if (name == "torch.float16") return DType::kFloat16;
  if (name == "torch.float32") return DType::kFloat32;
  throw py::type_error("no operator takes " + name);
}

inline DType dtype_of(py::handle tensor) { return to_dtype(tensor.attr("dtype")); }

/// The strides of a tensor that must have @p kAxes axes.
template <std::size_t kAxes>
std::array<std::int64_t, kAxes> strides_of(py::handle tensor) {
  const py::tuple given = tensor.attr("stride")();
  if (given.size() != kAxes) {
    throw py::value_error("the field takes a tensor of " + std::to_string(kAxes) + " axes");
  }
  std::array<std::int64_t, kAxes> strides{};
  for (std::size_t axis = 0; axis < kAxes; ++axis) strides[axis] = given[axis].cast<std::int64_t>();
  return strides;
}

/// The same for a view that has no stride for its last axis.
template <std::size_t kAxes>
std::array<std::int64_t, kAxes> strides_of_rows(py::handle tensor) {
  const auto strides = strides_of<kAxes>(tensor);
  if (strides.back() != 1) throw py::value_error("the field needs a contiguous last axis");
  return strides;
}

/// A number, an enumerator or a bound struct.
template <typename Field>
void assign(Field& field, py::handle value) {
  field = value.cast<Field>();
}

inline void assign(DType& field, py::handle dtype) { field = to_dtype(dtype); }

template <typename Element>
void assign(Element*& field, py::handle tensor) {
  field = static_cast<Element*>(data_of(tensor));
}

/// Takes `[rows, width]`, or `[groups, rows, width]`.
template <typename Void>
void assign(BasicRows<Void>& field, py::handle tensor) {
  if (tensor.attr("ndim").cast<int>() == 2) {
    field = {.data = data_of(tensor), .stride = strides_of_rows<2>(tensor)[0]};
    return;
  }
  const auto strides = strides_of_rows<3>(tensor);
  field = {.data = data_of(tensor),
           .stride = strides[1],
           .group_rows = tensor.attr("size")(1).cast<std::int64_t>(),
           .group_stride = strides[0]};
}

template <typename Void>
void assign(BasicHeads<Void>& field, py::handle tensor) {
  const auto strides = strides_of_rows<4>(tensor);
  field = {.data = data_of(tensor),
           .batch_stride = strides[0],
           .token_stride = strides[1],
           .head_stride = strides[2]};
}

template <typename Void>
void assign(transpose::BasicMatrices<Void>& field, py::handle tensor) {
  const auto strides = strides_of_rows<3>(tensor);
  field = {.data = data_of(tensor), .row_stride = strides[1], .matrix_stride = strides[0]};
}

template <typename Void>
void assign(group_norm::BasicImages<Void>& field, py::handle tensor) {
  const auto strides = strides_of<3>(tensor);
  field = {.data = data_of(tensor),
           .sample_stride = strides[0],
           .channel_stride = strides[1],
           .pixel_stride = strides[2]};
}

/// Takes channels-last images, `[N, C, H, W]`.
template <typename Void>
void assign(BasicVideo<Void>& field, py::handle tensor) {
  const auto strides = strides_of_rows<4>(tensor.attr("movedim")(1, -1));
  field = {data_of(tensor), strides[0], strides[0], strides[1], strides[2]};
}

/// Takes `(height, width)`.
inline void assign(Extent& field, py::handle size) {
  field = {1, size[py::int_(0)].cast<int>(), size[py::int_(1)].cast<int>()};
}

inline void assign(convolution::Weight& field, py::handle tensor) {
  const auto strides = strides_of<4>(tensor);
  field = {data_of(tensor), strides[0], 0, strides[2], strides[3], strides[1]};
}

inline void assign(convolution::PerChannel& field, py::handle tensor) {
  strides_of_rows<1>(tensor);
  field = {data_of(tensor)};
}

/// An operand with one element for each column or channel, which all samples share.
template <typename Vector>
  requires std::same_as<Vector, adaln::Columns> || std::same_as<Vector, group_norm::PerChannel> ||
           std::same_as<Vector, norm_backward::Gradient>
void assign(Vector& field, py::handle tensor) {
  strides_of_rows<1>(tensor);
  field = {.data = data_of(tensor), .dtype = dtype_of(tensor)};
}

inline void assign(adaln::Modulation& field, py::handle embedding) {
  field = {.dtype = dtype_of(embedding)};
  assign(field.embedding, embedding);
}

/// Binds @p Struct as a class whose constructor takes fields by name. Others keep their defaults.
template <typename Struct>
class Fields {
 public:
  Fields(py::handle scope, const char* name) : class_(scope, name) {
    class_.def(py::init([](const py::kwargs& fields) {
      const py::object made = py::cast(Struct{});
      for (const auto [field, value] : fields) py::setattr(made, field, value);
      return made.cast<Struct>();
    }));
  }

  /// Lets Python set @p member. The struct does not keep a tensor alive.
  template <typename Field, typename Owner>
    requires std::derived_from<Struct, Owner>
  Fields& add(const char* name, Field Owner::* member) {
    class_.def_property(name, nullptr,
                        [member](Struct& self, py::handle value) { assign(self.*member, value); });
    return *this;
  }

 private:
  py::class_<Struct> class_;
};

}  // namespace workbook::benchmarks
