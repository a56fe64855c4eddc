/**
 * @file
 * @brief Cuts overlapping regions into disjoint segments.
 */
#include "simulator/machine/memory_map.h"

#include <algorithm>

#include "simulator/fault.h"

namespace workbook::simulator {

MemoryMap::MemoryMap(std::vector<Region> regions) : regions_(std::move(regions)) {
  std::vector<std::uint64_t> cuts;
  for (const Region& region : regions_) cuts.insert(cuts.end(), {region.begin, region.end});
  std::ranges::sort(cuts);
  cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
  for (std::size_t i = 1; i < cuts.size(); ++i) segments_.push_back({cuts[i - 1], cuts[i]});

  for (const Region& region : regions_) {
    auto segment = std::ranges::lower_bound(segments_, region.begin, {}, &Segment::begin);
    for (; segment != segments_.end() && segment->end <= region.end; ++segment) {
      const Region* rival = segment->region;
      if (rival == nullptr || region.end - region.begin <= rival->end - rival->begin)
        segment->region = &region;
    }
  }
  std::erase_if(segments_, [](const Segment& segment) { return segment.region == nullptr; });
}

const MemoryMap::Segment* MemoryMap::find(std::uint64_t address, std::uint64_t bytes) const {
  const auto first = std::ranges::upper_bound(segments_, address, {}, &Segment::end);
  std::uint64_t reached = address;
  for (auto segment = first; segment != segments_.end() && segment->begin <= reached; ++segment) {
    reached = segment->end;
    if (reached - address >= bytes) return &*first;
  }
  return nullptr;
}

std::string MemoryMap::describe_address(std::uint64_t address) const {
  const Region& region = *find(address, 1)->region;
  return text("byte ", address - region.begin, " of ", region.description);
}

std::string MemoryMap::explain(std::uint64_t address, std::uint64_t bytes) const {
  constexpr std::uint64_t kNullPage = 1 << 20;
  constexpr std::uint64_t kHostAddresses = std::uint64_t{1} << 56;
  if (address < kNullPage) return text("at address ", hex(address), ", through a null pointer");
  if (address >= kHostAddresses)
    return text("at address ", hex(address), ", which is in no buffer");
  return describe_miss(regions_, static_cast<std::int64_t>(address), bytes);
}

std::string describe_miss(const std::vector<Region>& regions, std::int64_t address,
                          std::uint64_t bytes) {
  // An index that overflows 32 bits lands this far away. Beyond that, a name would only mislead.
  std::int64_t nearest = std::int64_t{1} << 36;
  std::string description =
      text("at address ", hex(address), ", which is in no buffer (is it a host pointer?)");
  for (const Region& region : regions) {
    const auto begin = static_cast<std::int64_t>(region.begin);
    const auto end = static_cast<std::int64_t>(region.end);
    const std::int64_t distance = std::max({begin - address, address - end, std::int64_t{0}});
    if (distance >= nearest) continue;
    nearest = distance;
    const std::string size = text(", which has ", byte_count(end - begin));
    if (address < begin) {
      description = text("starting ", byte_count(distance), " before the start of ",
                         region.description, size);
    } else {
      description =
          text("at offset ", address - begin, ", reaching ", byte_count(address + bytes - end),
               " past the end of ", region.description, size);
    }
  }
  return description;
}

}  // namespace workbook::simulator
