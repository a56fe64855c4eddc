/**
 * @file
 * @brief `cp.async.bulk.tensor`: TMA copies of a box that a tensor map describes.
 */
#include <algorithm>
#include <array>
#include <cstring>

#include "simulator/instructions/bulk_destination.h"
#include "simulator/instructions/opcodes.h"
#include "simulator/machine/access.h"
#include "simulator/machine/trace.h"
#include "simulator/tensor_map.h"

namespace workbook::simulator {
namespace {

constexpr std::uint32_t kLineBytes = 128;
constexpr std::uint32_t kMapAlignment = 64;
constexpr std::uint64_t kSectorBytes = 32;

using Coordinates = std::array<std::int64_t, TensorMap::kMaxRank>;

TensorMap read_map(Warp& warp, int lane, std::uint64_t address, std::size_t rank) {
  if (space_of(address) == Space::kLocal || space_of(address) == Space::kShared) {
    warp.fail(FaultKind::kOutOfBounds, lane,
              "TMA reads a tensor map from the kernel's parameters, or from constant "
              "or global memory. Declare the parameter `const __grid_constant__`, and do not copy "
              "it.");
  }
  TensorMap map;
  // Parameters and constants are aligned by the compiler, but not in the simulator's memory.
  if (!find_global(warp, lane, address, sizeof(map), Access::Kind::kLoad).region->is_read_only)
    check_alignment(warp, lane, address, kMapAlignment, "a tensor map");
  std::memcpy(&map, reinterpret_cast<const void*>(address), sizeof(map));
  if (map.signature != TensorMap::kSignature) {
    warp.fail(FaultKind::kOutOfBounds, lane,
              "this is not a tensor map. Did cuTensorMapEncodeTiled succeed?");
  }
  if (map.rank != rank) {
    warp.fail(FaultKind::kOutOfBounds, lane,
              text("it gives ", rank, " coordinates to a tensor map of rank ", map.rank, "."));
  }
  if (const unsigned row_bytes = map.box[0] * map.element_bytes; row_bytes < map.swizzle_bytes) {
    warp.fail(
        FaultKind::kUnsupported, lane,
        text("the box is narrower than its swizzle: its rows have ", row_bytes,
             " bytes, and the swizzle has ", unsigned{map.swizzle_bytes}, ". Make the two equal."));
  }
  if (!map.is_modelled) {
    warp.fail(FaultKind::kUnsupported, lane,
              "interleaving, an element stride on the first axis, NaN fill and types that round "
              "are not modelled. The kernel may still be right on a GPU.");
  }
  return map;
}

/// The operands of a copy in either direction.
struct TensorCopy {
  Event event = Event::kBulkLoad;
  Space space = Space::kShared;
  Address shared;
  Address map_address;
  std::vector<Slot> coordinates;

  Coordinates read_corner(Warp& warp, int lane, const TensorMap& map) const {
    Coordinates corner{};
    for (std::size_t axis = 0; axis < map.rank; ++axis) {
      corner[axis] = from_bits<std::int32_t>(warp[coordinates[axis]][lane]);
      if (corner[axis] < 0 && event == Event::kBulkStore) {
        warp.fail(FaultKind::kOutOfBounds, lane,
                  "a store's box may overhang the end of the tensor, but may not start at a "
                  "negative coordinate.");
      }
    }
    if (corner[0] * map.element_bytes % TensorMap::kChunkBytes != 0) {
      warp.fail(FaultKind::kMisaligned, lane,
                text("a box must start at a multiple of 16 bytes within its row, but its first "
                     "coordinate is ",
                     corner[0], ". Coordinates go innermost first."));
    }
    return corner;
  }

  /// Checks and counts the copy of @p lane. Only what lies inside the tensor is counted.
  std::pair<Copy, Counters::Tally*> prepare(Warp& warp, int lane) const {
    const TensorMap map =
        read_map(warp, lane, warp[map_address.base][lane] + map_address.offset, coordinates.size());
    const Coordinates corner = read_corner(warp, lane, map);
    std::uint64_t box_bytes = map.element_bytes;
    for (std::size_t axis = 0; axis < map.rank; ++axis) box_bytes *= map.box[axis];
    const auto bytes = static_cast<std::uint32_t>(std::min<std::uint64_t>(box_bytes, INT32_MAX));
    const std::uint32_t near = cluster_address(warp, lane, space, shared).address;
    check_alignment(warp, lane, near, kLineBytes, "the shared end of a tensor copy");
    warp.block.shared.check_bounds({warp, lane, near, bytes}, "copies");

    const auto kind = event == Event::kBulkLoad ? Access::Kind::kLoad : Access::Kind::kStore;
    auto pieces = std::make_shared<std::vector<Piece>>();
    const Region* region = nullptr;
    std::uint64_t moved = 0;
    std::uint64_t sectors = 0;
    std::uint64_t last_sector = 0;
    for (std::uint32_t offset = 0; offset < bytes; offset += TensorMap::kChunkBytes) {
      const auto [far, length] = locate_chunk(map, corner, offset);
      if (length == 0) continue;
      if (length < TensorMap::kChunkBytes && event == Event::kBulkStore) {
        warp.fail(FaultKind::kOutOfBounds, lane,
                  "it stores a row that ends within a 16-byte piece of the box, and an H100 then "
                  "writes past the row's end. Make the row a multiple of 16 bytes long.");
      }
      region = find_global(warp, lane, far, length, kind).region;
      pieces->push_back({reinterpret_cast<std::byte*>(far),
                         swizzle(near + offset, map.swizzle_bytes) - near, length});
      moved += length;
      if (far / kSectorBytes != last_sector) ++sectors;
      last_sector = far / kSectorBytes;
    }
    Counters::Tally& tally =
        warp.launch.counters.request(warp.pc, event, region, lane_bit(lane), moved);
    tally.sectors += sectors;
    if (is_traced(warp) && region != nullptr) [[unlikely]] {
      std::vector<Touch> touches;
      for (const Piece& piece : *pieces)
        touches.push_back({lane, piece.bytes, reinterpret_cast<std::uint64_t>(piece.global)});
      trace(warp, warp.pc, {.event = event, .region = region, .touches = touches});
    }
    warp.block.spend(bytes / TensorMap::kChunkBytes);
    return {Copy{.shared = near, .bytes = bytes, .pieces = std::move(pieces)}, &tally};
  }

  /// The global address of the chunk at @p offset in the box, and its bytes inside the tensor.
  static std::pair<std::uint64_t, std::uint32_t> locate_chunk(const TensorMap& map,
                                                              const Coordinates& corner,
                                                              std::uint32_t offset) {
    std::uint64_t address = map.address;
    std::uint64_t length = TensorMap::kChunkBytes;
    std::uint32_t rest = offset / map.element_bytes;
    for (std::size_t axis = 0; axis < map.rank; rest /= map.box[axis++]) {
      // A negative index wraps round to beyond every size.
      const std::int64_t along = std::int64_t{rest % map.box[axis]} * (map.skips[axis] + 1);
      const auto index = static_cast<std::uint64_t>(corner[axis] + along);
      if (index >= map.sizes[axis]) return {0, 0};
      address += index * map.strides[axis];
      if (axis == 0) length = std::min(length, (map.sizes[0] - index) * map.element_bytes);
    }
    return {address, static_cast<std::uint32_t>(length)};
  }
};

std::size_t take_rank(Statement& statement) {
  return statement.require_any({"1d", "2d", "3d", "4d", "5d"})[0] - '0';
}

Action decode_tensor_copy(Statement& statement) {
  const std::size_t rank = take_rank(statement);
  statement.require("global");
  const bool is_own = statement.require_any({"shared::cta", "shared::cluster"}) == "shared::cta";
  statement.take("tile");
  const bool is_load = statement.take("mbarrier::complete_tx::bytes");
  if (!is_load) statement.require("bulk_group");
  statement.instruction().role = Role::kEffect;

  TensorCopy operands;
  operands.event = is_load ? Event::kBulkLoad : Event::kBulkStore;
  if (is_load && !is_own) operands.space = Space::kClusterShared;
  if (is_load) operands.shared = statement.address().address;
  std::tie(operands.map_address, operands.coordinates) = statement.tensor_address(rank);
  if (!is_load) operands.shared = statement.address().address;
  BulkDestination destination{operands.space, operands.shared};
  if (is_load) destination.take_signal(statement);
  if (statement.take("L2::cache_hint")) statement.source(kB64);

  return [=](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      const auto [copy, tally] = operands.prepare(warp, lane);
      if (!is_load) return warp.block.copies.start_bulk_store(warp, lane, copy);
      destination.start(warp, lane, copy, *tally);
    });
  };
}

/// A prefetch changes only how fast a later copy is, but it needs a map too.
Action decode_tensor_prefetch(Statement& statement) {
  const std::size_t rank = take_rank(statement);
  statement.require("L2");
  statement.require("global");
  statement.take("tile");
  statement.instruction().role = Role::kEffect;
  const Address map = statement.tensor_address(rank).first;
  if (statement.take("L2::cache_hint")) statement.source(kB64);
  return [=](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes,
                  [&](int lane) { read_map(warp, lane, warp[map.base][lane] + map.offset, rank); });
  };
}

const Opcodes kTensorCopyOpcodes{{"cp.async.bulk.tensor", decode_tensor_copy},
                                 {"cp.async.bulk.prefetch.tensor", decode_tensor_prefetch}};

}  // namespace

}  // namespace workbook::simulator
