#include "harness/trial.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "harness/device.h"
#include "harness/failure.h"
#include "harness/options.h"
#include "harness/report.h"

namespace workbook::harness {
namespace {

/// Ends the process with SIGALRM if it lives too long. Nothing else can stop a hung kernel.
class Watchdog {
 public:
  Watchdog() { alarm(options().timeout_s); }
  ~Watchdog() { alarm(0); }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
};

/// Saves @p values as raw fp32, so that two devices can be compared.
void dump(const Tensor& tensor, const std::vector<float>& values) {
  static int dumps = 0;
  const std::string path = text(options().dump, '/', dumps++, ".f32");
  std::ofstream(path, std::ios::binary)
      .write(reinterpret_cast<const char*>(values.data()),
             static_cast<std::streamsize>(values.size() * sizeof(float)));
  report("dump", {{"test", ::testing::UnitTest::GetInstance()->current_test_info()->name()},
                  {"dtype", std::string(name_of(tensor.spec().dtype))},
                  {"path", path}});
}

Trial::InputEditor& input_editor() {
  static Trial::InputEditor editor;
  return editor;
}

}  // namespace

void Trial::edit_inputs(InputEditor editor) { input_editor() = std::move(editor); }

Trial::Trial(std::string description) : description_(std::move(description)) {}

const Tensor& Trial::input(const std::string& name, const TensorSpec& spec,
                           const std::vector<float>& values) {
  const InputEditor& edit = input_editor();
  auto tensor = edit ? std::make_unique<Tensor>(name, spec, edit(name, spec, values))
                     : std::make_unique<Tensor>(name, spec, values);
  entries_.push_back({std::move(tensor), true, nullptr});
  return *entries_.back().tensor;
}

const Tensor& Trial::output(const std::string& name, const TensorSpec& spec) {
  entries_.push_back({std::make_unique<Tensor>(name, spec), false, nullptr});
  entries_.back().tensor->mark_unwritten();
  return *entries_.back().tensor;
}

void Trial::expect(const Tensor& tensor, Expectation expectation) {
  for (Entry& entry : entries_) {
    if (entry.tensor.get() != &tensor) continue;
    entry.expectation = std::make_unique<Expectation>(std::move(expectation));
    return;
  }
  throw std::logic_error("expect() was given a tensor of another trial");
}

void Trial::count_instead(const std::string& metric, Maker make) {
  special_cases_[metric].push_back(std::move(make));
}

std::vector<Trial::Maker> Trial::cases_for(const std::string& metric) const {
  const auto found = special_cases_.find(metric);
  return found == special_cases_.end() ? std::vector<Maker>() : found->second;
}

std::int64_t Trial::least_bytes() const {
  std::int64_t bytes = 0;
  for (const Entry& entry : entries_) {
    if (entry.is_input) bytes += entry.tensor->bytes();
    if (entry.expectation) bytes += entry.tensor->bytes();
  }
  return bytes;
}

std::int64_t Trial::bytes_of(const std::string& name) const {
  for (const Entry& entry : entries_) {
    if (entry.tensor->name() == name) return entry.tensor->bytes();
  }
  return 0;
}

void Trial::enqueue(cudaStream_t stream) const {
  const cudaError_t status = launch_(stream);
  if (status != cudaSuccess) fail(device::explain(status));
}

void Trial::restore() const {
  for (const Entry& entry : entries_) {
    entry.tensor->restore();
    if (!entry.is_input) entry.tensor->mark_unwritten();
  }
}

void Trial::verify() const {
  try {
    for (const Entry& entry : entries_) {
      if (entry.is_input && !entry.expectation) {
        entry.tensor->require_unchanged();
        continue;
      }
      const std::vector<float> values = entry.tensor->download();
      if (!entry.expectation) continue;
      if (!options().dump.empty()) dump(*entry.tensor, values);
      report("error", {{"share", compare(*entry.tensor, values, *entry.expectation, probes_)}});
    }
  } catch (const Failure& failure) {
    fail(failure.what());
  }
}

std::vector<simulator::LaunchRecord> Trial::execute() const {
  report("trial", {{"case", description_}});
  {
    const Watchdog watchdog;
    enqueue(trial_stream());
    const cudaError_t status = cudaDeviceSynchronize();
    if (status != cudaSuccess) fail(device::explain(status));
  }
  auto launches = device::take_launches();
  for (const simulator::LaunchRecord& launch : launches) {
    if (launch.stream == trial_stream()) continue;
    fail(
        "wrong stream: a kernel ran on another stream than the one that `launch` was given\n"
        "Likely cause: `stream` is missing as the fourth value in <<< >>>.");
  }
  return launches;
}

std::vector<simulator::LaunchRecord> Trial::run() const {
  auto launches = execute();
  verify();
  return launches;
}

void Trial::fail(const std::string& message) const {
  throw Failure(text(message, "\nCase: ", description_, " (seed ", options().seed, ')'));
}

cudaStream_t trial_stream() {
  static cudaStream_t stream = nullptr;
  if (stream == nullptr) {
    require_success(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  }
  return stream;
}

std::vector<float> output_for(const std::map<std::string, std::vector<float>>& inputs,
                              const Trial::Maker& make) {
  Trial::edit_inputs(
      [&](const std::string& name, const TensorSpec&, const std::vector<float>& values) {
        return inputs.contains(name) ? inputs.at(name) : values;
      });
  const std::shared_ptr<void> stop_editing(nullptr, [](void*) { Trial::edit_inputs({}); });
  const Trial trial = make();
  trial.execute();
  for (const Trial::Entry& entry : trial.entries()) {
    if (entry.tensor->name() == "output") return entry.tensor->download();
  }
  throw std::logic_error("the trial has no tensor called output");
}

::testing::AssertionResult passes(const Trial& trial) {
  return judge([&] {
    // Blocks that do not race can still learn their order from atomics, and may rely on it.
    if (std::ranges::none_of(trial.run(), &simulator::LaunchRecord::may_depend_on_block_order))
      return;
    if (!options().dump.empty()) return;  // A GPU has no second run to compare this one with.
    const auto reversal = device::reverse_blocks();
    trial.restore();
    try {
      trial.run();
    } catch (const Failure& failure) {
      throw Failure(
          text("depends on the order of blocks: the step is right when they run from first to "
               "last, and wrong when they run from last to first. A GPU may run them in any "
               "order.\n",
               failure.what()));
    }
  });
}

}  // namespace workbook::harness
