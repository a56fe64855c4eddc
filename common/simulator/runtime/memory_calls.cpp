/**
 * @file
 * @brief The runtime calls that allocate, fill and copy memory. All finish before they return.
 */
#include <cstring>

#include "simulator/fault.h"
#include "simulator/runtime/device.h"

namespace workbook::simulator {
namespace {

cudaError_t check_range(const void* data, std::size_t bytes) {
  const DeviceLock device;
  if (device->sticky_error != cudaSuccess) return finish_call(device->sticky_error);
  const bool is_bad = bytes != 0 && (data == nullptr || device->allocations.overruns(data, bytes));
  return finish_call(is_bad ? cudaErrorInvalidValue : cudaSuccess);
}

/// Finds the @p bytes bytes at @p offset in the variable that @p symbol stands for.
cudaError_t find_symbol(const void* symbol, std::size_t offset, std::size_t bytes, void** data) {
  const DeviceLock device;
  const auto registered = device->registry.variables.find(symbol);
  if (registered == device->registry.variables.end()) return finish_call(cudaErrorInvalidSymbol);
  try {
    const Module& module = registered->second.binary->module();
    const auto variable = module.variables.find(registered->second.name);
    if (variable == module.variables.end()) return finish_call(cudaErrorInvalidSymbol);
    const std::uint64_t size = variable->second.declaration.bytes;
    if (offset > size || bytes > size - offset) return finish_call(cudaErrorInvalidValue);
    *data = reinterpret_cast<void*>(variable->second.address + offset);
    return cudaSuccess;
  } catch (const Stop& stopped) {
    if (!device->fault) device->fault = stopped.fault;
    return finish_call(cudaErrorNotSupported);
  }
}

std::uint64_t as_address(const void* data) { return reinterpret_cast<std::uint64_t>(data); }

/// The host writes this memory without a call, so all of it counts as written.
cudaError_t allocate_for_host(void** data, std::size_t bytes) {
  if (const cudaError_t error = cudaMalloc(data, bytes)) return error;
  DeviceLock()->allocations.unwritten.remove(as_address(*data));
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  const DeviceLock device;
  *data = nullptr;
  try {
    if (bytes != 0) *data = device->allocations.allocate(bytes);
  } catch (const Stop& stopped) {
    // It lasts as a kernel's fault does, because a program that leaks seldom checks for errors.
    if (!device->fault) device->fault = stopped.fault;
    if (device->sticky_error == cudaSuccess) device->sticky_error = cudaErrorMemoryAllocation;
  }
  return finish_call(bytes != 0 && *data == nullptr ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t cudaFree(void* data) {
  if (data != nullptr && !DeviceLock()->allocations.release(data))
    return finish_call(cudaErrorInvalidValue);
  return synchronize();
}

cudaError_t cudaMallocAsync(void** data, std::size_t bytes, cudaStream_t) {
  return cudaMalloc(data, bytes);
}
cudaError_t cudaMallocManaged(void** data, std::size_t bytes, unsigned) {
  return allocate_for_host(data, bytes);
}
cudaError_t cudaMallocHost(void** data, std::size_t bytes) {
  return allocate_for_host(data, bytes);
}
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned) {
  return allocate_for_host(data, bytes);
}
cudaError_t cudaFreeAsync(void* data, cudaStream_t) { return cudaFree(data); }
cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind) {
  if (const cudaError_t error = check_range(to, bytes)) return error;
  if (const cudaError_t error = check_range(from, bytes)) return error;
  if (bytes != 0) std::memmove(to, from, bytes);
  DeviceLock()->allocations.unwritten.copy(as_address(to), as_address(from), bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemset(void* data, int value, std::size_t bytes) {
  if (const cudaError_t error = check_range(data, bytes)) return error;
  if (bytes != 0) std::memset(data, value, bytes);
  DeviceLock()->allocations.unwritten.mark(as_address(data), bytes, false);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t) {
  return cudaMemset(data, value, bytes);
}

cudaError_t cudaGetSymbolAddress(void** data, const void* symbol) {
  return find_symbol(symbol, 0, 0, data);
}

cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, std::size_t bytes,
                               std::size_t offset, cudaMemcpyKind kind) {
  void* to = nullptr;
  if (const cudaError_t error = find_symbol(symbol, offset, bytes, &to)) return error;
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, std::size_t bytes,
                                 std::size_t offset, cudaMemcpyKind kind) {
  void* from = nullptr;
  if (const cudaError_t error = find_symbol(symbol, offset, bytes, &from)) return error;
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemcpyToSymbolAsync(const void* symbol, const void* from, std::size_t bytes,
                                    std::size_t offset, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpyToSymbol(symbol, from, bytes, offset, kind);
}

cudaError_t cudaMemcpyFromSymbolAsync(void* to, const void* symbol, std::size_t bytes,
                                      std::size_t offset, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpyFromSymbol(to, symbol, bytes, offset, kind);
}

}  // extern "C"

}  // namespace workbook::simulator
