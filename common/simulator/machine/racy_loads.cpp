/**
 * @file
 * @brief The list of racy loads, and the undo log with which a launch is run again.
 */
#include "simulator/machine/racy_loads.h"

#include <cstring>

namespace workbook::simulator {

void RacyLoads::rewind(Run next) {
  for (; !saved_.empty(); saved_.pop_back()) {
    const Saved& saved = saved_.back();
    std::memcpy(saved.data, saved.value.data(), saved.bytes);
    if (saved.unwritten != nullptr) *saved.unwritten |= saved.unwritten_bits;
  }
  run_ = next;
}

std::size_t RacyLoads::save(Extent range, UnwrittenMemory::Bits* unwritten) {
  if (run_ == Run::kFollow) return 0;
  Saved& saved = saved_.emplace_back(Saved{.data = reinterpret_cast<std::byte*>(range.offset),
                                           .unwritten = unwritten,
                                           .bytes = static_cast<std::uint8_t>(range.bytes)});
  std::memcpy(saved.value.data(), saved.data, range.bytes);
  if (unwritten != nullptr)
    saved.unwritten_bits = *unwritten & UnwrittenMemory::mask(range.offset, range.bytes);
  return sizeof(saved);
}

void RacyLoads::add(GlobalHistory::Stamp load, const Race& race) {
  if (run_ == Run::kFirst) throw Found{};
  if (run_ == Run::kList) races_.try_emplace({load, race.range.offset + race.range.bytes}, race);
}

const RacyLoads::Race* RacyLoads::find(GlobalHistory::Stamp load, Extent range) const {
  const auto next = races_.upper_bound({load, range.offset});
  if (next == races_.end() || next->first.first != load) return nullptr;
  return next->second.range.offset < range.offset + range.bytes ? &next->second : nullptr;
}

}  // namespace workbook::simulator
