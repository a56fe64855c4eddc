#include "harness/budgets.h"
#include "harness/device.h"
#include "harness/failure.h"
#include "simulator/simulator.h"

namespace workbook::harness {

void check_speed_budget() { throw Failure("not timed: the simulator never estimates a time"); }

}  // namespace workbook::harness

namespace workbook::harness::device {

bool is_simulator() { return true; }

std::optional<std::string> why_unusable() { return std::nullopt; }

std::shared_ptr<void> name_buffer(const std::string& name, const void* data, std::size_t bytes) {
  return std::make_shared<simulator::NamedBuffer>(name, data, bytes);
}

void mark_unwritten(const void* data, std::size_t bytes) { simulator::mark_unwritten(data, bytes); }

std::shared_ptr<void> reverse_blocks() {
  simulator::set_blocks_reversed(true);
  return {nullptr, [](void*) { simulator::set_blocks_reversed(false); }};
}

std::string explain(cudaError_t status) {
  if (const auto fault = simulator::take_fault()) return fault->message;
  return text("CUDA error: the launcher returned \"", cudaGetErrorString(status),
              "\"\nLikely cause: it refuses arguments that this step must take.");
}

void start_tracing() { simulator::set_tracing(true); }

std::vector<simulator::LaunchRecord> take_launches() { return simulator::take_launches(); }

}  // namespace workbook::harness::device
