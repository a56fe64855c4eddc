/**
 * @file
 * @brief Tensor maps: what the driver refuses, and where each element of a box goes.
 */
#include <cuda.h>

#include <array>
#include <functional>

#include "../device_array.h"
#include "../pipeline.cuh"
#include "../tensor_maps.h"

namespace workbook::simulator::testing::tensor_map_tests {
namespace {

using Element = std::uint16_t;
constexpr int kMaxElements = 2048;
constexpr int kThreads = 32;
constexpr Element kStale = 0xffff;

/// A box, and where it lies in a shared array that is aligned to 1,024 bytes.
struct Place {
  int corner[5] = {};
  int offset = 0;  // In elements.
};

#define LOAD(RANK, COORDINATES)                                                             \
  asm volatile("cp.async.bulk.tensor." RANK                                                 \
               ".shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], "           \
               "[%1, {" COORDINATES "}], [%2];" ::"r"(near),                                \
               "l"(&map), "r"(shared_address(&landed)), "r"(at[0]), "r"(at[1]), "r"(at[2]), \
               "r"(at[3]), "r"(at[4])                                                       \
               : "memory")
#define STORE(RANK, COORDINATES)                                                                \
  asm volatile("cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group [%1, {" COORDINATES \
               "}], [%0];" ::"r"(near),                                                         \
               "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])            \
               : "memory")

/// Loads a box, and shows the shared array as it then is.
__global__ void load_box(const __grid_constant__ CUtensorMap map, int rank, int bytes, Place place,
                         Element* image) {
  __shared__ alignas(1024) Element staged[kMaxElements];
  __shared__ std::uint64_t landed;
  for (unsigned i = threadIdx.x; i < kMaxElements; i += kThreads) staged[i] = kStale;
  if (threadIdx.x == 0) init_barrier(&landed, 1);
  fence_async_proxy();
  __syncthreads();
  if (threadIdx.x == 0) {
    const unsigned near = shared_address(staged + place.offset);
    const int* at = place.corner;
    expect_bytes(&landed, bytes);
    if (rank == 1) LOAD("1d", "%3");
    if (rank == 2) LOAD("2d", "%3, %4");
    if (rank == 3) LOAD("3d", "%3, %4, %5");
    if (rank == 4) LOAD("4d", "%3, %4, %5, %6");
    if (rank == 5) LOAD("5d", "%3, %4, %5, %6, %7");
  }
  wait(&landed, 0);
  for (unsigned i = threadIdx.x; i < kMaxElements; i += kThreads) image[i] = staged[i];
}

/// Stores a box from a shared array whose elements hold their own indices.
__global__ void store_box(const __grid_constant__ CUtensorMap map, int rank, Place place) {
  __shared__ alignas(1024) Element staged[kMaxElements];
  for (unsigned i = threadIdx.x; i < kMaxElements; i += kThreads) staged[i] = i;
  fence_async_proxy();
  __syncthreads();
  if (threadIdx.x != 0) return;
  const unsigned near = shared_address(staged + place.offset);
  const int* at = place.corner;
  if (rank == 1) STORE("1d", "%2");
  if (rank == 2) STORE("2d", "%2, %3");
  if (rank == 3) STORE("3d", "%2, %3, %4");
  if (rank == 4) STORE("4d", "%2, %3, %4, %5");
  if (rank == 5) STORE("5d", "%2, %3, %4, %5, %6");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/// The elements that a copy moves along @p axis.
int side_of(const MapSpec& spec, int axis) {
  return static_cast<int>((spec.box[axis] - 1) / spec.element_strides[axis] + 1);
}

int box_elements(const MapSpec& spec) {
  int elements = 1;
  for (int axis = 0; axis < spec.rank; ++axis) elements *= side_of(spec, axis);
  return elements;
}

/// Calls @p visit with each element's index in shared memory, and in the tensor (-1 if outside).
void for_each_element(const MapSpec& spec, const Place& place,
                      const std::function<void(int, int)>& visit) {
  constexpr int kSwizzledBits[] = {0, 0x10, 0x30, 0x70};  // By CUtensorMapSwizzle.
  for (int element = 0; element < box_elements(spec); ++element) {
    int far = 0;
    bool is_inside = true;
    for (int axis = 0, rest = element; axis < spec.rank; ++axis) {
      const int side = side_of(spec, axis);
      const int step = static_cast<int>(spec.element_strides[axis]);
      const int index = place.corner[axis] + rest % side * step;
      is_inside = is_inside && index >= 0 && index < static_cast<int>(spec.sizes[axis]);
      far += index * (axis == 0 ? 1 : static_cast<int>(spec.strides[axis - 1]) / 2);
      rest /= side;
    }
    const int address = 2 * (place.offset + element);
    visit((address ^ (address >> 3 & kSwizzledBits[spec.swizzle])) / 2, is_inside ? far : -1);
  }
}

constexpr int kTensorElements = 16384;

void expect_load(MapSpec spec, const Place& place) {
  const auto values = tabulate(kTensorElements, [](int i) { return static_cast<Element>(i + 1); });
  const DeviceArray<Element> tensor(values);
  const DeviceArray<Element> image(kMaxElements);
  spec.address = tensor.get();
  CUtensorMap map;
  ASSERT_EQ(encode(map, spec), CUDA_SUCCESS);
  load_box<<<1, kThreads>>>(map, spec.rank, 2 * box_elements(spec), place, image.get());
  std::vector<Element> expected(kMaxElements, kStale);
  for_each_element(spec, place,
                   [&](int near, int far) { expected[near] = far < 0 ? 0 : values[far]; });
  EXPECT_EQ(image.read(), expected);
}

void expect_store(MapSpec spec, const Place& place) {
  std::vector<Element> expected(kTensorElements, kStale);
  const DeviceArray<Element> tensor(expected);
  spec.address = tensor.get();
  CUtensorMap map;
  ASSERT_EQ(encode(map, spec), CUDA_SUCCESS);
  store_box<<<1, kThreads>>>(map, spec.rank, place);
  for_each_element(spec, place, [&](int near, int far) {
    if (far >= 0) expected[far] = near;
  });
  const std::vector<Element> actual = tensor.read();
  for (int i = 0; i < kTensorElements; ++i) ASSERT_EQ(actual[i], expected[i]) << "element " << i;
}

/// A tensor of 40 x 5 x 3 x 3 x 3 with gaps after its rows, or its first @p rank axes.
MapSpec gapped(int rank) {
  return {.rank = rank,
          .sizes = {40, 5, 3, 3, 3},
          .strides = {96, 480, 1440, 4320},
          .box = {16, 3, 2, 2, 2}};
}

TEST(TensorMap, BoxesOfEachRankInsideAndOverTheEnd) {
  for (int rank = 1; rank <= 5; ++rank) {
    SCOPED_TRACE(rank);
    for (const Place& place : {Place{{8, 1, 0, 1, 0}}, Place{{32, 3, 2, 2, 2}}, Place{{48}}}) {
      expect_load(gapped(rank), place);
      expect_store(gapped(rank), place);
    }
  }
}

TEST(TensorMap, LoadsBeforeTheStartGiveZeros) { expect_load(gapped(3), {{-8, -1, -1}}); }

TEST(TensorMap, ElementStridesSkipRows) {
  MapSpec spec = gapped(3);
  spec.box = {16, 5, 4};
  spec.element_strides = {1, 2, 2};
  expect_load(spec, {{8, -1, 0}});
  expect_load(spec, {{8, 2, -1}});
  expect_store(spec, {{8, 1, 0}});
}

TEST(TensorMap, LoadOfARowThatEndsWithinAChunk) {
  MapSpec spec = gapped(2);
  spec.sizes[0] = 35;
  expect_load(spec, {{24, 1}});
}

void expect_swizzles(int offset) {
  for (const auto swizzle :
       {CU_TENSOR_MAP_SWIZZLE_32B, CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B}) {
    SCOPED_TRACE(swizzle);
    const MapSpec spec{
        .sizes = {72, 30}, .strides = {160}, .box = {8U << swizzle, 24}, .swizzle = swizzle};
    for (const Place& place : {Place{{8, 3}, offset}, Place{{64, 17}, offset}}) {
      expect_load(spec, place);
      expect_store(spec, place);
    }
  }
}

TEST(TensorMap, Swizzles) { expect_swizzles(0); }

TEST(TensorMap, SwizzlesFollowTheSharedAddress) { expect_swizzles(3 * 64); }

TEST(TensorMap, TheDriverRefusesBadArguments) {
  const DeviceArray<Element> tensor(kTensorElements);
  const auto status_with = [&](const std::function<void(MapSpec&)>& change) {
    MapSpec spec = gapped(2);
    spec.address = tensor.get();
    change(spec);
    CUtensorMap map;
    return encode(map, spec);
  };
  constexpr CUresult kRefused = CUDA_ERROR_INVALID_VALUE;
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.box[1] = 256; }), CUDA_SUCCESS);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.box[1] = 257; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.box[1] = 0; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.box[0] = 12; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.rank = 0; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.rank = 6; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.sizes[1] = 0; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.sizes[1] = (1ULL << 32) + 1; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.strides[0] = 88; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.strides[0] = 1ULL << 40; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) { spec.element_strides[1] = 9; }), kRefused);
  EXPECT_EQ(status_with([&](MapSpec& spec) { spec.address = tensor.get() + 4; }), kRefused);
  EXPECT_EQ(status_with([](MapSpec& spec) {
              spec.box[0] = 24;
              spec.swizzle = CU_TENSOR_MAP_SWIZZLE_32B;
            }),
            kRefused);
}

}  // namespace
}  // namespace workbook::simulator::testing::tensor_map_tests
