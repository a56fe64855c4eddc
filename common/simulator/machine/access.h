/**
 * @file
 * @brief Turns the addresses of a warp's memory instruction into host pointers, checking and
 * counting.
 */
#pragma once

#include <cstddef>

#include "simulator/machine/cluster.h"

namespace workbook::simulator {

/// What a memory instruction does.
struct Access {
  /// Its direction.
  enum class Kind { kLoad, kStore, kAtomic };

  Kind kind = Kind::kLoad;        ///< Its direction.
  Space space = Space::kGeneric;  ///< Its state space.
  Address address;                ///< Its address operand.
  std::uint32_t bytes = 0;        ///< Its width, a power of two.
};

/// Where each lane's access goes.
struct Targets {
  Lanes addresses;      ///< Within the lane's own state space, or its block's shared memory.
  Lanes pointers;       ///< Within the host's memory.
  LaneMask shared = 0;  ///< The lanes that go to shared memory.
  LaneMask remote = 0;  ///< Those of them that go to another block's.
  LaneMask global = 0;  ///< The lanes that go to global memory which kernels can write.
  std::array<Block*, kWarpSize> owners;  ///< The blocks that those go to.

  /// The bytes that @p lane accesses.
  std::byte* data(int lane) const { return reinterpret_cast<std::byte*>(pointers[lane]); }
  /// The block to whose shared memory @p lane of @p warp goes.
  Block& owner(const Warp& warp, int lane) const {
    return has_lane(remote, lane) ? *owners[lane] : warp.block;
  }
  /// The generic address of @p lane of @p warp, unless it is local.
  std::uint64_t generic_address(const Warp& warp, int lane) const {
    if (!has_lane(shared, lane)) return addresses[lane];
    return kSharedWindow + window_of(owner(warp, lane).rank) + addresses[lane];
  }
  /// Where @p lane goes within that block's shared memory.
  std::uint32_t shared_address(int lane) const {
    return static_cast<std::uint32_t>(addresses[lane]);
  }
};

/// Finds, checks and counts the accesses of @p lanes. Race detection is left to the caller.
void locate(Warp& warp, LaneMask lanes, const Access& access, Targets& targets);

/// The same for the addresses that are already in @p targets, in place of the operand.
void locate_addresses(Warp& warp, LaneMask lanes, const Access& access, Targets& targets);

/// The segment that holds @p bytes bytes at @p address. Stops the kernel if there is none.
const MemoryMap::Segment& find_global(Warp& warp, int lane, std::uint64_t address,
                                      std::uint64_t bytes, Access::Kind kind);

/// Stops the kernel unless @p address is a multiple of @p alignment. @p what is such as "a bulk
/// copy".
void check_alignment(const Warp& warp, int lane, std::uint64_t address, std::uint32_t alignment,
                     const char* what);

/// Where in its own block's shared memory @p address, which is in @p space, points in @p lane.
std::uint32_t shared_address(Warp& warp, int lane, Space space, Address address);

/// A place in the shared memory of some block of the cluster.
struct SharedPlace {
  Block& owner;           ///< The block.
  std::uint32_t address;  ///< Within its shared memory.
};

/// Like shared_address(), but unless @p space is the block's own, it may be any running block's.
SharedPlace cluster_address(Warp& warp, int lane, Space space, Address address);

/// Where the @p mbarrier of a copy into @p owner is. Stops the kernel if it is in another block.
std::uint32_t mbarrier_in(const Block& owner, Warp& warp, int lane, Space space, Address mbarrier);

}  // namespace workbook::simulator
