/**
 * @file
 * @brief Counts arithmetic that is dear enough for a step's idea to be about it.
 */
#pragma once

#include <utility>

#include "simulator/machine/warp.h"

namespace workbook::simulator {

/// Does @p action, and counts it as a request of @p event.
inline Action counted(Event event, Action action) {
  return [event, action = std::move(action)](Warp& warp, LaneMask lanes) {
    action(warp, lanes);
    warp.launch.counters.request(warp.pc, event, nullptr, lanes, 0).overlapped +=
        warp.wgmmas.groups() > 0 ? 1 : 0;
  };
}

}  // namespace workbook::simulator
