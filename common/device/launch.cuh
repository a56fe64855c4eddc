/**
 * @file
 * @brief Programmatic dependent launch (PDL), which starts a kernel's blocks while the kernel
 * before it is still ending. Chapter 3, step 6 explains why.
 */
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <set>
#include <utility>

#include "device/architecture.cuh"

namespace workbook {

/**
 * @brief Waits until the earlier kernels on the stream have finished and their writes are visible.
 *
 * A kernel started by launch_pdl() must call this before it touches global memory.
 */
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  // The next kernel's blocks may now take the places that ours leave, and wait there.
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Sets @p count to the multiprocessors of the current device, which a persistent grid fills.
inline cudaError_t count_multiprocessors(int& count) {
  int device = 0;
  const cudaError_t status = cudaGetDevice(&device);
  if (status != cudaSuccess) return status;
  return cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
}

/// Whether the code that the current card runs has PDL, and with it clusters.
static inline bool has_clusters() { return loaded_code_is_at_least<900>(); }

/// Whether a block on the current card can have @p bytes of shared memory in all, if it asks.
static inline bool has_shared_memory(std::size_t bytes) {
  // One piece of code serves every card before the H100, so it keeps to what all of them have.
  constexpr std::size_t kOnEveryCard = std::size_t{99} * 1024;
  int device = 0;
  int limit = 0;
  return bytes <= kOnEveryCard ||
         (has_clusters() && cudaGetDevice(&device) == cudaSuccess &&
          cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) ==
              cudaSuccess &&
          bytes <= static_cast<std::size_t>(limit));
}

/// Lets @p kernel have @p bytes of dynamic shared memory, which must be the same in every call.
/// The driver remembers it, so each thread tells it only once for each card.
template <typename Args>
static cudaError_t allow_shared_bytes(void (*kernel)(Args), int bytes) {
  static thread_local std::set<std::pair<int, std::uintptr_t>> allowed;
  std::pair key{0, reinterpret_cast<std::uintptr_t>(kernel)};
  if (const cudaError_t status = cudaGetDevice(&key.first)) return status;
  if (allowed.contains(key)) return cudaSuccess;
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  if (status == cudaSuccess) allowed.insert(key);
  return status;
}

/**
 * @brief Like `kernel<<<blocks, threads, 0, stream>>>(args)`, but its blocks may start early.
 * @param cluster_blocks If it is not 0, the blocks form clusters of this size (chapter 9, step 3).
 *        That needs has_clusters().
 * @param shared_bytes The dynamic shared memory of each block.
 */
template <typename Args>
cudaError_t launch_pdl(void (*kernel)(Args), std::int64_t blocks, dim3 threads, cudaStream_t stream,
                       const Args& args, unsigned cluster_blocks = 0,
                       std::size_t shared_bytes = 0) {
  if (blocks > std::numeric_limits<int>::max()) return cudaErrorInvalidValue;
  const bool is_recent = has_clusters();
  if (cluster_blocks > 1 && !is_recent) return cudaErrorInvalidClusterSize;
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {cluster_blocks, 1, 1};
  const unsigned count = cluster_blocks == 0 ? 1 : 2;
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(blocks)),
                                  .blockDim = threads,
                                  .dynamicSmemBytes = shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = is_recent ? count : 0U};
  return cudaLaunchKernelEx(&config, kernel, args);
}

}  // namespace workbook
