/**
 * @file
 * @brief `ld` and `st`, in every state space.
 */
#include "simulator/instructions/opcodes.h"
#include "simulator/machine/access.h"

namespace workbook::simulator {
namespace {

constexpr unsigned kMaxAccessBytes = 16;

/// A decoded load or store.
struct Transfer {
  Access access;
  Type type;                 // Of one element.
  std::vector<Slot> values;  // One register for each element.
  bool is_volatile = false;
  bool is_atomic = false;  // `.relaxed`, `.acquire` or `.release`.
  Semantics semantics;
  bool has_policy = false;
};

Transfer take_modifiers(Statement& statement, Access::Kind kind) {
  Transfer transfer{{kind, statement.take_space()}};
  const Token order = statement.take_any(
      {"weak", "volatile", "relaxed", kind == Access::Kind::kLoad ? "acquire" : "release"});
  transfer.is_volatile = order == "volatile";
  transfer.is_atomic = order == "relaxed" || order == "acquire" || order == "release";
  // A volatile flag acquires for the same reason as a plain atomic does.
  transfer.semantics = {transfer.is_atomic ? take_scope(statement) : Scope::kDevice,
                        order == "acquire" || order == "volatile", order == "release"};
  transfer.has_policy = take_cache_hints(statement);
  transfer.values.resize(statement.take_vector_length());
  transfer.type = statement.take_type();
  transfer.access.bytes = transfer.values.size() * transfer.type.bytes();
  if (transfer.access.bytes == 0 || transfer.access.bytes > kMaxAccessBytes)
    reject("an H100 has no access of this width");
  const Space space = transfer.access.space;
  if (is_shared(space) || space == Space::kGeneric)
    statement.may_access_shared(transfer.access.bytes);
  return transfer;
}

Symbol take_address(Statement& statement, Transfer& transfer) {
  const Symbol symbol = statement.address();
  transfer.access.address = symbol.address;
  if (symbol.space == Space::kCallParameter) transfer.access.space = Space::kCallParameter;
  if (transfer.access.space == Space::kGeneric && symbol.space == Space::kShared)
    transfer.access.space = Space::kShared;
  if (transfer.access.space == Space::kGeneric && symbol.space == Space::kLocal)
    transfer.access.space = Space::kLocal;
  // Copying a struct to the stack may copy padding that nobody wrote.
  const bool is_private =
      transfer.access.space == Space::kLocal || transfer.access.space == Space::kCallParameter;
  statement.instruction().role = is_private ? Role::kIgnore : Role::kEffect;
  return symbol;
}

/// Calls @p body with the element size as a constant, so that its copies become single moves.
template <typename Body>
Action for_element_size(Type type, Body body) {
  switch (type.bytes()) {
    case 1:
      return body(std::integral_constant<unsigned, 1>());
    case 2:
      return body(std::integral_constant<unsigned, 2>());
    case 4:
      return body(std::integral_constant<unsigned, 4>());
    default:
      return body(std::integral_constant<unsigned, 8>());
  }
}

/// Tells the race detector that @p lanes read from @p owner, and marks what was unwritten.
inline void note_shared_load(Warp& warp, Block& owner, LaneMask lanes, const Transfer& load,
                             const Targets& targets, bool is_strong) {
  if (lanes == 0) return;
  SharedMemory& shared = owner.shared;
  for_each_lane(
      shared.read(warp, lanes, targets.addresses, load.access.bytes, is_strong), [&](int lane) {
        std::uint32_t address = targets.shared_address(lane);
        for (const Slot slot : load.values) {
          if (!shared.is_written(address, load.type.bytes()))
            warp.poison.mark(
                slot, lane,
                {warp.pc, window_of(owner.rank) + address, static_cast<std::uint8_t>(lane)});
          address += load.type.bytes();
        }
      });
}

/// Tells the race detector and the scheduler about a load.
void note_load(Warp& warp, LaneMask lanes, const Transfer& load, const Targets& targets) {
  // `volatile` alone does not make sharing data safe. It does make a flag that is polled work.
  const bool reads_flag = warp.instruction().reads_flag;
  const bool is_strong = load.is_atomic || reads_flag;
  if (reads_flag) warp.note_poll(lanes, 0);
  for_each_lane(is_strong ? lanes : 0, [&](int lane) {
    const std::uint64_t address = targets.generic_address(warp, lane);
    if (warp.instruction().is_result_used)
      warp.block.ordering.read_flag(warp.index, lane, address, load.semantics);
    if (!has_lane(targets.global, lane)) return;
    GlobalMemory& global = warp.launch.global;
    const AccessId access =
        global.begin(warp, lane_bit(lane), GlobalAccess::Kind::kStrongRead, load.semantics.scope);
    if (global.touch(warp, lane, access, {address, load.access.bytes}))
      global.mark_unwritten(warp, lane, address, load.values, load.type.bytes());
  });
  if (!is_strong && targets.global != 0)
    warp.launch.global.load(warp, targets.global, targets.addresses, load.values,
                            load.type.bytes());
  note_shared_load(warp, warp.block, targets.shared & ~targets.remote, load, targets, is_strong);
  for (LaneMask rest = targets.remote; rest != 0;) {
    Block* owner = targets.owners[first_lane(rest)];
    const LaneMask alike =
        lanes_where(rest, [&](int lane) { return targets.owners[lane] == owner; });
    note_shared_load(warp, *owner, alike, load, targets, is_strong);
    rest &= ~alike;
  }
}

/// A kernel parameter at a fixed place is the same for every lane, and needs no check at run time.
Action load_parameter(const Transfer& load) {
  return [=, view = IntegerView(load.type)](Warp& warp, LaneMask lanes) {
    const std::byte* element = warp.launch.parameters + load.access.address.offset;
    for (const Slot slot : load.values) {
      for_each_lane_fast(lanes, [out = warp[slot].data(),
                                 value = view.widen(load_bits(element, load.type.bytes()))](
                                    int lane) { out[lane] = value; });
      element += load.type.bytes();
    }
  };
}

Action decode_load(Statement& statement) {
  statement.take("nc");
  Transfer load = take_modifiers(statement, Access::Kind::kLoad);
  load.values = statement.destinations(load.values.size());
  const Symbol symbol = take_address(statement, load);
  if (load.has_policy) statement.source(kB64);
  statement.instruction().is_atomic = load.is_atomic;
  statement.is_strong_read = load.is_volatile || load.is_atomic;
  if (symbol.space == Space::kParameter) {
    const std::uint64_t size = statement.symbols().program().parameter_bytes;
    if (symbol.address.offset > size || load.access.bytes > size - symbol.address.offset)
      reject("it reads outside the kernel's parameters");
    return load_parameter(load);
  }
  return for_element_size(load.type, [&](auto size) -> Action {
    return [=](Warp& warp, LaneMask lanes) {
      Targets targets;
      locate(warp, lanes, load.access, targets);
      const IntegerView view(load.type);
      for (std::size_t i = 0; i < load.values.size(); ++i) {
        Lanes& values = warp[load.values[i]];
        for_each_lane_fast(lanes, [&](int lane) {
          values[lane] = view.widen(load_bits(targets.data(lane) + i * size, size));
        });
      }
      note_load(warp, lanes, load, targets);
    };
  });
}

/// Tells the race detectors that @p lane is about to store @p value.
void note_store(Warp& warp, int lane, const Transfer& store, const Targets& targets,
                const std::byte* value) {
  using enum GlobalAccess::Kind;
  const bool is_strong = store.is_atomic || store.is_volatile;
  if (has_lane(targets.shared, lane)) {
    targets.owner(warp, lane)
        .shared.write({warp, lane, targets.shared_address(lane), store.access.bytes}, value,
                      is_strong);
  } else if (has_lane(targets.global, lane)) {
    GlobalMemory& global = warp.launch.global;
    const AccessId access = global.begin(warp, lane_bit(lane), is_strong ? kStrongWrite : kWrite,
                                         store.semantics.scope);
    global.touch(warp, lane, access, {targets.addresses[lane], store.access.bytes}, value);
  }
  if (!is_strong) return;
  warp.block.ordering.write_flag(warp.index, lane, targets.generic_address(warp, lane),
                                 store.semantics);
  ++warp.block.progress;
}

Action decode_store(Statement& statement) {
  Transfer store = take_modifiers(statement, Access::Kind::kStore);
  take_address(statement, store);
  store.values = statement.sources(store.values.size(), store.type);
  if (store.has_policy) statement.source(kB64);
  return for_element_size(store.type, [&](auto size) -> Action {
    return [=](Warp& warp, LaneMask lanes) {
      Targets targets;
      locate(warp, lanes, store.access, targets);
      const bool is_strong = store.is_atomic || store.is_volatile;
      // These lanes are checked one by one, because it matters what each of them overwrites.
      LaneMask checked = is_strong ? lanes : targets.shared;
      if (!is_strong && targets.global != 0)
        checked |=
            warp.launch.global.store(warp, targets.global, targets.addresses, store.access.bytes);
      for (std::size_t i = 0; i < store.values.size(); ++i) {
        const Lanes& values = warp[store.values[i]];
        for_each_lane_fast(lanes & ~checked, [&](int lane) {
          store_bits(targets.data(lane) + i * size, size, values[lane]);
        });
      }
      const auto gather = [&](int lane, std::byte* data) {
        for (std::size_t i = 0; i < store.values.size(); ++i)
          store_bits(data + i * size, size, warp[store.values[i]][lane]);
      };
      for_each_lane(checked, [&](int lane) {
        std::array<std::byte, kMaxAccessBytes> value;
        gather(lane, value.data());
        note_store(warp, lane, store, targets, value.data());
        gather(lane, targets.data(lane));
      });
    };
  });
}

const Opcodes kLoadStoreOpcodes{{"ld", decode_load}, {"ldu", decode_load}, {"st", decode_store}};

}  // namespace

}  // namespace workbook::simulator
