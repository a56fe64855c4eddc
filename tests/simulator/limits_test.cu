/**
 * @file
 * @brief A leak or an endless printf is refused before it can fill the host's memory.
 */
#include <cstdio>

#include "device_array.h"
#include "reports.h"

namespace workbook::simulator::testing::limits_tests {
namespace {

/// Expects that the last allocation was refused, in a way that a program cannot overlook.
void expect_refusal(cudaError_t status) {
  EXPECT_EQ(status, cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorMemoryAllocation);
  const Fault fault = take_fault().value_or(Fault{});
  EXPECT_EQ(fault.kind, FaultKind::kLimit);
  EXPECT_NE(fault.message.find("at most 1 GiB in 10000 allocations"), std::string::npos)
      << fault.message;
}

TEST(Limits, BytesOfAllKindsOfAllocation) {
  constexpr std::size_t kLimit = std::size_t{1} << 30;
  const DeviceArray<char> held(1);
  void* data = nullptr;
  expect_refusal(cudaMalloc(&data, kLimit));
  expect_refusal(cudaMallocAsync(&data, kLimit, nullptr));
  expect_refusal(cudaMallocManaged(&data, kLimit));
  expect_refusal(cudaMallocHost(&data, kLimit));
  expect_refusal(cudaHostAlloc(&data, kLimit, 0));
  EXPECT_EQ(data, nullptr);
}

TEST(Limits, NumberOfAllocations) {
  std::vector<void*> leaked(10'000);
  for (void*& data : leaked) ASSERT_EQ(cudaMalloc(&data, 1), cudaSuccess);
  void* another = nullptr;
  expect_refusal(cudaMalloc(&another, 1));
  for (void* data : leaked) cudaFree(data);
  EXPECT_EQ(cudaMalloc(&another, 1), cudaSuccess);
  cudaFree(another);
}

__global__ void chatter(int lines) {
  for (int line = 0; line < lines; ++line) printf("%1023d\n", line);  // chatter
}

TEST(Limits, PrintfOfOneLaunch) {
  ::testing::internal::CaptureStdout();
  chatter<<<1024, 32>>>(1000);
  EXPECT_EQ(::testing::internal::GetCapturedStdout().size(), std::size_t{16} << 20);
  expect_fault(FaultKind::kLimit, "chatter", {"more than 16 MiB"});
}

}  // namespace
}  // namespace workbook::simulator::testing::limits_tests
