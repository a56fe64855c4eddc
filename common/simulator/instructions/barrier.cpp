/**
 * @file
 * @brief `bar` and `barrier`: `__syncthreads` and named barriers.
 */
#include "simulator/instructions/opcodes.h"
#include "simulator/machine/block.h"

namespace workbook::simulator {
namespace {

Action decode_barrier(Statement& statement) {
  using enum BarrierRequest::Reduction;
  statement.take("cta");
  const Token kind = statement.require_any({"sync", "arrive", "red"});
  BarrierRequest form{.waits = kind != "arrive",
                      .is_aligned = statement.opcode() == "bar" || statement.take("aligned")};
  const bool reduces = kind == "red";
  if (reduces) {
    const Token operation = statement.require_any({"popc", "and", "or"});
    form.reduction = operation == "popc" ? kCount : operation == "and" ? kAll : kAny;
    require_type(statement, form.reduction == kCount ? kU32 : kPredicate);
    form.result = statement.destination();
  }
  const Slot id = statement.source(kU32);
  const Slot threads =
      statement.operands_left() > (reduces ? 1 : 0) ? statement.source(kU32) : kZeroSlot;
  const Condition vote = reduces ? statement.condition() : Condition{};

  return [=](Warp& warp, LaneMask lanes) {
    if (reduces) warp.poison.report_racy_load(warp, vote.slot, lanes);
    const LaneMask votes =
        reduces ? warp.true_lanes(vote.slot) ^ (vote.negated ? kAllLanes : 0) : 0;
    while (lanes != 0) {
      const int leader = first_lane(lanes);
      BarrierRequest request = form;
      request.id = from_bits<std::uint32_t>(warp[id][leader]);
      request.threads = from_bits<std::uint32_t>(warp[threads][leader]);
      const LaneMask alike = lanes_where(
          lanes, [&](int lane) { return from_bits<std::uint32_t>(warp[id][lane]) == request.id; });
      warp.block.barriers.arrive(warp, alike, request, votes & alike);
      lanes &= ~alike;
    }
  };
}

const Opcodes kBarrierOpcodes{{"bar", decode_barrier}, {"barrier", decode_barrier}};

}  // namespace

}  // namespace workbook::simulator
