/**
 * @file
 * @brief Races in global memory and reads of unwritten parts of it, beside correct kernels.
 */
#include <cuda_pipeline_primitives.h>

#include <cstdio>

#include "cluster.cuh"
#include "device_array.h"
#include "reports.h"

namespace workbook::simulator::testing::global_faults_tests {
namespace {

using enum FaultKind;

/// Every verdict must be the same whether blocks run from first to last or from last to first.
class GlobalFaults : public ::testing::TestWithParam<bool> {
 protected:
  GlobalFaults() { set_blocks_reversed(GetParam()); }
  ~GlobalFaults() override { set_blocks_reversed(false); }

  void clear() const { cudaMemset(data, 0, array.bytes()); }

  const DeviceArray<int> array{1024};
  int* const data = array.get();
};
INSTANTIATE_TEST_SUITE_P(BlockOrders, GlobalFaults, ::testing::Bool());

enum class Add { kPlain, kVolatile, kAtomic, kBlockAtomic, kAtomicAfterClearing };

__global__ void add_up(int* total, Add add) {
  if (add == Add::kPlain) *total += 1;  // plain add
  if (add == Add::kVolatile)
    *static_cast<volatile int*>(total) = *static_cast<volatile int*>(total) + 1;
  if (add == Add::kBlockAtomic) atomicAdd_block(total, 1);                           // block atomic
  if (add == Add::kAtomicAfterClearing && blockIdx.x == 0) *total = 0;               // clear
  if (add == Add::kAtomic || add == Add::kAtomicAfterClearing) atomicAdd(total, 1);  // atomic
}

TEST_P(GlobalFaults, OneTotalForManyThreads) {
  add_up<<<3, 64>>>(data, Add::kAtomic);
  add_up<<<1, 64>>>(data, Add::kBlockAtomic);
  add_up<<<1, 1>>>(data, Add::kPlain);
  expect_no_fault();
  EXPECT_EQ(array.read()[0], 257);
  add_up<<<2, 1>>>(data, Add::kPlain);
  expect_race(kGlobalRace, "plain add", "plain add", {"of block (", "Nothing orders two blocks"});
  add_up<<<1, 2>>>(data, Add::kPlain);
  expect_race(kGlobalRace, "plain add", "plain add", {"lanes of one warp"});
  add_up<<<2, 1>>>(data, Add::kBlockAtomic);
  expect_race(kGlobalRace, "block atomic", "block atomic", {"without _block"});
  add_up<<<2, 1>>>(data, Add::kAtomicAfterClearing);
  expect_race(kGlobalRace, "clear", "atomic", {"atomically updates"});
  add_up<<<2, 1>>>(data, Add::kVolatile);
  EXPECT_EQ(take_fault().value_or(Fault{}).kind, kGlobalRace);
}

template <typename Element>
__device__ void put(void* data, unsigned index, unsigned value) {
  static_cast<Element*>(data)[index] = static_cast<Element>(value);  // slot
}

/// Block 0 writes words, and block 1 writes the byte at @p byte.
__global__ void write_slots(int* data, unsigned byte, unsigned value) {
  if (blockIdx.x == 0) put<int>(data, threadIdx.x, 0);
  if (blockIdx.x == 1 && threadIdx.x == 0) put<char>(data, byte, value);
}

TEST_P(GlobalFaults, BlocksThatShareASlot) {
  const NamedBuffer name("scratch", data, array.bytes());
  write_slots<<<2, 32>>>(data, 128, 1);
  write_slots<<<2, 32>>>(data, 127, 0);  // The same value.
  expect_no_fault();
  write_slots<<<2, 32>>>(data, 127, 1);
  expect_race(kGlobalRace, "slot", "slot", {"byte 127 of `scratch`", "thread (31, 0, 0)"});
}

/// Each thread replaces its element with a neighbour's plus 1, or with its own if it has none.
__global__ void shift_in_place(int* data, unsigned distance, unsigned users, bool has_barrier) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  int theirs = 0;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(theirs) : "l"(&data[i ^ distance]));  // neighbour
  const int own = data[i];
  if (has_barrier) __syncthreads();
  data[i] = (i < users ? theirs : own) + 1;  // own
  if (i == 0 && users == 0 && distance != 0) printf("ran\n");
}

TEST_P(GlobalFaults, InPlaceUpdateFromANeighbour) {
  shift_in_place<<<2, 64>>>(data, 32, 128, true);
  expect_no_fault();
  shift_in_place<<<2, 64>>>(data, 32, 128, false);
  expect_race(kGlobalRace, "neighbour", "own", {"__syncthreads()"});
  shift_in_place<<<2, 64>>>(data, 64, 1, true);
  expect_race(kGlobalRace, "neighbour", "own",
              {culprit(0, 0), "thread (0, 0, 0) of block (1, 0, 0)"});
}

TEST_P(GlobalFaults, ARacyLoadThatIsIgnoredIsHarmless) {
  take_launches();
  ::testing::internal::CaptureStdout();
  shift_in_place<<<2, 64>>>(data, 64, 0, false);
  // The launch is run three times, and none of that may show.
  EXPECT_EQ(::testing::internal::GetCapturedStdout(), "ran\n");
  expect_no_fault();
  EXPECT_EQ(array.read(), tabulate(1024, [](int i) { return i < 128 ? 1 : 0; }));
  const std::vector<LaunchRecord> launches = take_launches();
  ASSERT_EQ(launches.size(), 1U);
  std::uint64_t stores = 0;
  for (const LineCount& line : launches.front().counts)
    stores += line.event == Event::kGlobalStore ? line.lanes : 0;
  EXPECT_EQ(stores, 128U);
}

/// All lanes read the first element, and a warp's sum then replaces it.
__global__ void sum_in_place(int* data) {
  const int sum = static_cast<int>(__reduce_add_sync(kFullMask, data[0] + 1U));
  if (threadIdx.x == 0) data[0] = sum;
}

TEST_P(GlobalFaults, AWarpMayOverwriteWhatItHasSummed) {
  sum_in_place<<<1, 32>>>(data);
  expect_no_fault();
  EXPECT_EQ(array.read()[0], 32);
  sum_in_place<<<1, 64>>>(data);
  EXPECT_EQ(take_fault().value_or(Fault{}).kind, kGlobalRace);
}

enum class Handover {
  kFence,
  kReleaseAndAcquire,
  kRelaxedBetweenFences,
  kNoFence,
  kBlockFence,
  kFenceTooEarly,
  kFenceTooLate,
  kFenceInAnotherThread,
  kOneBlockSkipsTheFence,
  kReleaseAlone,
  kIgnoresTheTicket,
};

/// The block that comes last adds up the others' slots, clears them and resets the counter.
__global__ void last_block_sums(volatile int* slots, unsigned* count, int* total, Handover how) {
  using enum Handover;
  __shared__ bool is_last;
  if (how == kFenceTooEarly) __threadfence();
  if (threadIdx.x == 0) slots[blockIdx.x] = static_cast<int>(blockIdx.x) + 1;  // give
  if (threadIdx.x == 1 && how == kFenceInAnotherThread) __threadfence();
  if (threadIdx.x == 0) {
    if (how == kFence || how == kRelaxedBetweenFences || how == kIgnoresTheTicket ||
        (how == kOneBlockSkipsTheFence && blockIdx.x != 1))
      __threadfence();
    if (how == kBlockFence) __threadfence_block();
    unsigned ticket = blockIdx.x;
    if (how == kReleaseAndAcquire) {  // NOLINT(bugprone-branch-clone): the asm differs.
      asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(ticket) : "l"(count) : "memory");
    } else if (how == kReleaseAlone) {
      asm volatile("atom.release.gpu.add.u32 %0, [%1], 1;" : "=r"(ticket) : "l"(count) : "memory");
    } else if (how == kRelaxedBetweenFences) {
      asm volatile("atom.relaxed.gpu.add.u32 %0, [%1], 1;" : "=r"(ticket) : "l"(count) : "memory");
    } else if (how == kIgnoresTheTicket) {
      atomicAdd(count, 1);
    } else {
      ticket = atomicInc(count, gridDim.x);
    }
    if (how == kFenceTooLate || how == kRelaxedBetweenFences) __threadfence();
    is_last = ticket == gridDim.x - 1;
  }
  __syncthreads();
  if (!is_last || threadIdx.x >= gridDim.x) return;
  atomicAdd(total, slots[threadIdx.x]);  // take
  if (threadIdx.x == 0 && how != kIgnoresTheTicket) *count = 0;
}

TEST_P(GlobalFaults, TheLastBlockNeedsAFence) {
  using enum Handover;
  const auto run = [&](Handover how) {
    clear();
    last_block_sums<<<4, 64>>>(data + 2, reinterpret_cast<unsigned*>(data + 1), data, how);
  };
  for (const Handover how : {kFence, kReleaseAndAcquire, kRelaxedBetweenFences}) {
    run(how);
    expect_no_fault();
    EXPECT_EQ(array.read()[0], 10);
  }
  for (const Handover how :
       {kNoFence, kBlockFence, kFenceTooEarly, kFenceTooLate, kFenceInAnotherThread,
        kOneBlockSkipsTheFence, kReleaseAlone, kIgnoresTheTicket}) {
    SCOPED_TRACE(static_cast<int>(how));
    run(how);
    expect_race(kGlobalRace, "give", "take", {"__threadfence()"});
  }
}

/// All threads read a factor, and the last block changes it. Block @p hasty signals before all of
/// its threads have read.
__global__ void change_after_all_have_read(int* factor, unsigned* count, int* out, unsigned hasty) {
  out[blockIdx.x * blockDim.x + threadIdx.x] = *factor;  // use
  if (blockIdx.x != hasty) __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence();
  if (atomicInc(count, gridDim.x - 1) == gridDim.x - 1) *factor = 2;  // change
}

TEST_P(GlobalFaults, EveryEarlierReaderCounts) {
  auto* const count = reinterpret_cast<unsigned*>(data + 1);
  change_after_all_have_read<<<4, 64>>>(data, count, data + 2, 4);
  expect_no_fault();
  change_after_all_have_read<<<4, 64>>>(data, count, data + 2, 2);
  expect_race(kGlobalRace, "use", "change", {culprit(2, 1)});
}

/// Block i waits for block i - 1 alone, and adds to what block 0 wrote.
__global__ void relay(volatile int* flags, int* values) {
  if (blockIdx.x > 0) {
    while (flags[blockIdx.x - 1] == 0) {
    }
    __threadfence();
  }
  values[blockIdx.x] = blockIdx.x == 0 ? 5 : values[0] + 1;
  __threadfence();
  flags[blockIdx.x] = 1;
}

__global__ void add_under_lock(int* lock, int* total, bool has_fence) {
  while (atomicCAS(lock, 0, 1) != 0) {
  }
  __threadfence();
  *total += 1;  // locked
  if (has_fence) __threadfence();
  atomicExch(lock, 0);
}

TEST_P(GlobalFaults, OrderPassesThroughFlagsAndLocks) {
  relay<<<4, 1>>>(data, data + 4);
  add_under_lock<<<3, 40>>>(data + 8, data + 9, true);
  expect_no_fault();
  EXPECT_EQ(array.read()[7], 6);
  EXPECT_EQ(array.read()[9], 120);
  add_under_lock<<<3, 1>>>(data + 8, data + 9, false);
  expect_race(kGlobalRace, "locked", "locked", {"of block ("});
}

/// An atomic multiplication, built as CUDA's guide builds one.
__global__ void double_atomically(int* product, bool looks_afterwards) {
  int seen = *product;
  int guess = 0;
  do {
    guess = seen;
    seen = atomicCAS(product, guess, guess == 0 ? 2 : 2 * guess);  // swap
  } while (seen != guess);
  if (looks_afterwards) product[1 + blockIdx.x] = *product;  // afterwards
}

TEST_P(GlobalFaults, ACompareAndSwapLoopMayStartFromAPlainLoad) {
  double_atomically<<<3, 4>>>(data, false);
  expect_no_fault();
  EXPECT_EQ(array.read()[0], 1 << 12);
  double_atomically<<<3, 1>>>(data, true);
  expect_race(kGlobalRace, "swap", "afterwards", {"atomically updates"});
}

__global__ void swap_in_pairs(int* data, bool has_barrier) {
  data[blockIdx.x] = 1;  // offer
  if (has_barrier) cluster_sync();
  data[4 + blockIdx.x] = data[blockIdx.x ^ 1];  // accept
}

TEST_P(GlobalFaults, AClusterBarrierOrdersItsOwnBlocks) {
  launch_clusters(swap_in_pairs, 4, 2, 1, data, true);
  expect_no_fault();
  launch_clusters(swap_in_pairs, 4, 2, 1, data, false);
  expect_race(kGlobalRace, "offer", "accept", {"cluster.sync()"});
  launch_clusters(swap_in_pairs, 4, 1, 1, data, true);
  expect_race(kGlobalRace, "offer", "accept", {"Nothing orders two blocks"});
}

__global__ void note_order(unsigned* count, unsigned* order) {
  order[atomicAdd(count, 1)] = blockIdx.x;
}

TEST_P(GlobalFaults, ALaunchSaysWhetherTheOrderOfBlocksCanShow) {
  auto* const words = reinterpret_cast<unsigned*>(data);
  note_order<<<3, 1>>>(words, words + 1);
  EXPECT_TRUE(take_launches().back().may_depend_on_block_order);
  EXPECT_EQ(array.read()[1], GetParam() ? 2 : 0);
  add_up<<<3, 1>>>(data, Add::kAtomic);
  EXPECT_FALSE(take_launches().back().may_depend_on_block_order);
  expect_no_fault();
}

enum class Wait { kForAll, kNone, kOnlyForReads };

/// Each block takes 32 values from @p from through shared memory to @p to, and then looks at both.
__global__ void copy_through(int* from, int* to, unsigned stride, Wait for_load, Wait for_store) {
  __shared__ alignas(16) int tile[32];
  __shared__ std::uint64_t full;
  from += std::size_t{blockIdx.x} * 32;
  to += std::size_t{blockIdx.x} * stride;
  init_barrier(&full, 1);
  expect_bytes(&full, sizeof(tile));
  bulk_load(tile, from, sizeof(tile), &full);  // bulk load
  if (for_load == Wait::kForAll) wait(&full, 0);
  from[1] = -1;  // spoil
  wait(&full, 0);
  bulk_store(to, tile, sizeof(tile));  // bulk store
  wait_for_bulk_reads();
  if (for_store == Wait::kForAll) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  if (for_store != Wait::kNone) from[0] = to[2];  // look
}

TEST_P(GlobalFaults, CopiesRaceUntilTheyAreWaitedFor) {
  using enum Wait;
  const DeviceArray<int> input(counting(64));
  copy_through<<<2, 1>>>(input.get(), data, 32, kForAll, kForAll);
  expect_no_fault();
  copy_through<<<2, 1>>>(input.get(), data, 32, kNone, kForAll);
  expect_race(kGlobalRace, "bulk load", "spoil", {"still in flight"});
  copy_through<<<2, 1>>>(input.get(), data, 32, kForAll, kOnlyForReads);
  expect_race(kGlobalRace, "bulk store", "look", {"without .read"});
  copy_through<<<2, 1>>>(input.get(), data, 28, kForAll, kNone);
  expect_race(kGlobalRace, "bulk store", "bulk store", {"of block ("});
}

enum class Use { kLoad, kLoadAndIgnore, kAtomic, kCopy };

__global__ void use_element(int* fresh, int* output, Use use) {
  __shared__ int tile[32];
  int value = 0;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(value) : "l"(&fresh[threadIdx.x]));  // fresh load
  __pipeline_memcpy_async(&tile[threadIdx.x], &fresh[threadIdx.x], sizeof(int));     // fresh copy
  __pipeline_commit();
  __pipeline_wait_prior(0);
  if (use == Use::kLoad) output[threadIdx.x] = value;
  if (use == Use::kCopy) output[threadIdx.x] = tile[threadIdx.x];
  if (use == Use::kAtomic) atomicAdd(&fresh[threadIdx.x], 1);  // fresh atomic
}

TEST(UnwrittenGlobal, IsReportedOnlyIfItIsUsed) {
  const DeviceArray<int> output(32);
  int* fresh = nullptr;
  ASSERT_EQ(cudaMalloc(&fresh, 64 * sizeof(int)), cudaSuccess);
  cudaMemset(fresh, 0, 31 * sizeof(int));
  use_element<<<1, 32>>>(fresh, output.get(), Use::kLoadAndIgnore);
  use_element<<<1, 31>>>(fresh, output.get(), Use::kLoad);
  use_element<<<1, 31>>>(fresh, output.get(), Use::kCopy);
  expect_no_fault();
  use_element<<<1, 32>>>(fresh, output.get(), Use::kLoad);
  expect_fault(kUnwrittenGlobal, "fresh load", {culprit(0, 31), "byte 124 of", "is used at"});
  use_element<<<1, 32>>>(fresh, output.get(), Use::kCopy);
  expect_fault(kUnwrittenGlobal, "fresh copy", {culprit(0, 31), "byte 124 of", "is used at"});
  use_element<<<1, 32>>>(fresh, output.get(), Use::kAtomic);
  expect_fault(kUnwrittenGlobal, "fresh atomic", {culprit(0, 31), "cudaMemsetAsync"});
  cudaFree(fresh);
}

TEST(UnwrittenGlobal, FollowsKernelsAndCopies) {
  const DeviceArray<int> output(32);
  int* fresh = nullptr;
  ASSERT_EQ(cudaMalloc(&fresh, 64 * sizeof(int)), cudaSuccess);
  write_slots<<<1, 31>>>(fresh, 0, 0);
  cudaMemcpy(fresh + 32, fresh, 32 * sizeof(int), cudaMemcpyDeviceToDevice);
  use_element<<<1, 31>>>(fresh + 32, output.get(), Use::kLoad);
  write_slots<<<1, 32>>>(fresh, 0, 0);
  use_element<<<1, 32>>>(fresh, output.get(), Use::kLoad);
  expect_no_fault();
  use_element<<<1, 32>>>(fresh + 32, output.get(), Use::kLoad);
  expect_fault(kUnwrittenGlobal, "fresh load", {culprit(0, 31)});
  mark_unwritten(fresh + 3, sizeof(int));
  use_element<<<1, 32>>>(fresh, output.get(), Use::kLoad);
  expect_fault(kUnwrittenGlobal, "fresh load", {culprit(0, 3)});
  cudaFree(fresh);

  ASSERT_EQ(cudaMallocManaged(&fresh, sizeof(int)), cudaSuccess);
  *fresh = 7;
  use_element<<<1, 1>>>(fresh, output.get(), Use::kLoad);
  expect_no_fault();
  EXPECT_EQ(output.read()[0], 7);
  cudaFree(fresh);
}

/// Threads below @p waiters wait for the kernel before this one.
__global__ void dependent(int* data, unsigned waiters, bool has_barrier) {
  if (threadIdx.x < waiters) asm volatile("griddepcontrol.wait;" ::: "memory");
  if (has_barrier) __syncthreads();
  data[threadIdx.x] += 1;  // dependent
}

TEST(DependentLaunch, WaitsBeforeItTouchesGlobalMemory) {
  const DeviceArray<int> data(64);
  const auto run = [&](int is_dependent, unsigned waiters, bool has_barrier) {
    cudaLaunchAttribute attribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = is_dependent;
    const cudaLaunchConfig_t config{1, 64, 0, nullptr, &attribute, 1};
    cudaLaunchKernelEx(&config, dependent, data.get(), waiters, has_barrier);
  };
  run(0, 0, false);
  run(1, 64, false);
  run(1, 1, true);
  expect_no_fault();
  EXPECT_EQ(data.read()[63], 3);
  run(1, 0, false);
  expect_fault(kGlobalRace, "dependent", {culprit(0, 0), "before griddepcontrol.wait"});
  run(1, 40, false);
  expect_fault(kGlobalRace, "dependent", {culprit(0, 40), "before griddepcontrol.wait"});
}

}  // namespace
}  // namespace workbook::simulator::testing::global_faults_tests
