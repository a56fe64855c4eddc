/**
 * @file
 * @brief The Device, and the functions of simulator.h.
 */
#include "simulator/runtime/device.h"

#include <utility>

namespace workbook::simulator {
namespace {

Device& the_device() {
  // Never destroyed: libraries unregister their kernels while the program exits.
  static auto* const kDevice = new Device;
  return *kDevice;
}

}  // namespace

DeviceLock::DeviceLock() : device_(the_device()), lock_(device_.mutex) {}

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t finish_call(cudaError_t status) {
  if (status != cudaSuccess) last_error() = status;
  return status;
}

cudaError_t synchronize() { return finish_call(DeviceLock()->sticky_error); }

std::vector<LaunchRecord> take_launches() {
  std::deque<LaunchRecord> launches = std::exchange(DeviceLock()->launches, {});
  return {std::make_move_iterator(launches.begin()), std::make_move_iterator(launches.end())};
}

void set_tracing(bool is_on) { DeviceLock()->is_tracing = is_on; }

void set_blocks_reversed(bool is_on) { DeviceLock()->reverses_blocks = is_on; }

void mark_unwritten(const void* data, std::size_t bytes) {
  DeviceLock()->allocations.unwritten.mark(reinterpret_cast<std::uint64_t>(data), bytes, true);
}

std::optional<Fault> take_fault() {
  const DeviceLock device;
  device->sticky_error = cudaSuccess;
  if (device->fault) last_error() = cudaSuccess;
  return std::exchange(device->fault, std::nullopt);
}

NamedBuffer::NamedBuffer(std::string name, const void* data, std::size_t bytes)
    : id_(DeviceLock()->allocations.add_name(std::move(name), data, bytes)) {}

NamedBuffer::~NamedBuffer() { DeviceLock()->allocations.remove_name(id_); }

}  // namespace workbook::simulator
