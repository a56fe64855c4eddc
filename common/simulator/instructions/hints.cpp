/**
 * @file
 * @brief Instructions that change only how fast a kernel runs. They are checked, and then do
 * nothing.
 */
#include "simulator/instructions/opcodes.h"

namespace workbook::simulator {
namespace {

Action decode_prefetch(Statement& statement) {
  statement.take_space();
  statement.require_any({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
  statement.address();
  return no_effect();
}

Action decode_bulk_prefetch(Statement& statement) {
  statement.require("global");
  statement.address();
  statement.source(kU32);
  if (statement.take("L2::cache_hint")) statement.source(kB64);
  return no_effect();
}

Action decode_createpolicy(Statement& statement) {
  const bool is_range = statement.require_any({"fractional", "range"}) == "range";
  statement.require_any(
      {"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"});
  statement.take_any({"L2::evict_first", "L2::evict_unchanged"});
  require_type(statement, kB64);
  const Slot policy = statement.destination();
  if (is_range) {
    statement.take("global");
    statement.address();
    statement.source(kU32);
    statement.source(kU32);
  } else if (statement.operands_left() != 0) {
    statement.source(kF32);
  }
  return lanewise(policy, [] { return Bits{0}; });
}

Action decode_nanosleep(Statement& statement) {
  require_type(statement, kU32);
  statement.source(kU32);
  return no_effect();
}

const Opcodes kHintsOpcodes{
    {"prefetch", decode_prefetch},
    {"prefetchu", decode_prefetch},
    {"cp.async.bulk.prefetch.L2", decode_bulk_prefetch},
    {"createpolicy", decode_createpolicy},
    {"nanosleep", decode_nanosleep},
};

}  // namespace

}  // namespace workbook::simulator
