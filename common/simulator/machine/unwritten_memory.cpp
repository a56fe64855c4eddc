/**
 * @file
 * @brief Marks ranges of allocations as written or unwritten.
 */
#include "simulator/machine/unwritten_memory.h"

#include <algorithm>

#include "simulator/lanes.h"

namespace workbook::simulator {

UnwrittenMemory::Allocation* UnwrittenMemory::find(std::uint64_t address, std::uint64_t bytes) {
  auto next = allocations_.upper_bound(address);
  if (next == allocations_.begin()) return nullptr;
  Allocation& allocation = (--next)->second;
  const std::uint64_t offset = address - allocation.begin;
  return offset < allocation.bytes && bytes <= allocation.bytes - offset ? &allocation : nullptr;
}

void UnwrittenMemory::add(std::uint64_t address, std::uint64_t bytes) {
  allocations_[address] = {address, bytes};
  mark(address, bytes, true);
}

void UnwrittenMemory::mark(std::uint64_t address, std::uint64_t bytes, bool is_unwritten) {
  Allocation* allocation = find(address, bytes);
  if (allocation == nullptr) return;
  std::vector<Bits>& bits = allocation->bits;
  if (!is_unwritten && (bits.empty() || bytes == allocation->bytes)) return bits.clear();
  bits.resize(round_up(allocation->bytes, kPageBytes) / kChunkBytes);
  const std::uint64_t end = address - allocation->begin + bytes;
  for (std::uint64_t at = end - bytes; at < end;) {
    const std::uint64_t next = std::min(end, round_up(at + 1, kChunkBytes));
    const Bits part = mask(at, next - at);
    Bits& chunk = bits[at / kChunkBytes];
    chunk = is_unwritten ? chunk | part : chunk & ~part;
    at = next;
  }
}

void UnwrittenMemory::copy(std::uint64_t to, std::uint64_t from, std::uint64_t bytes) {
  const Allocation* source = find(to, bytes) != nullptr ? find(from, bytes) : nullptr;
  // Read before anything is marked, because both ranges may lie in one allocation.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> gaps;
  for (std::uint64_t i = 0; source != nullptr && !source->bits.empty() && i < bytes; ++i) {
    const std::uint64_t at = from - source->begin + i;
    if ((source->bits[at / kChunkBytes] & mask(at, 1)) == 0) continue;
    if (gaps.empty() || gaps.back().second != i) gaps.emplace_back(i, i);
    ++gaps.back().second;
  }
  mark(to, bytes, false);
  for (const auto& [begin, end] : gaps) mark(to + begin, end - begin, true);
}

UnwrittenMemory::Bits* UnwrittenMemory::bits_of_page(std::uint64_t address) {
  Allocation* allocation = find(address, 1);
  if (allocation == nullptr || allocation->bits.empty()) return nullptr;
  return &allocation->bits[(address - allocation->begin) / kChunkBytes];
}

}  // namespace workbook::simulator
