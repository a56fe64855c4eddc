/**
 * @file
 * @brief Element types, and the arithmetic of single threads.
 */
#include <climits>
#include <cmath>
#include <cstdint>
#include <vector>

#include "arrays.h"
#include "device/codes.cuh"
#include "device/divisor.cuh"
#include "device/elements.cuh"
#include "device/fast_math.cuh"
#include "device/predicated.cuh"
#include "device/registers.cuh"

namespace workbook::elements_tests {
namespace {

TEST(Elements, EachDTypeFindsItsOwnType) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    const cudaError_t status = with_element_type(dtype, [&]<typename T>() {
      return ElementTraits<T>::kDType == dtype ? cudaSuccess : cudaErrorUnknown;
    });
    EXPECT_EQ(status, cudaSuccess) << name_of(dtype);
  }
}

TEST(Elements, ADTypeThatIsNotListedIsRefused) {
  const auto succeed = [&]<typename T>() { return cudaSuccess; };
  EXPECT_EQ((with_one_of<__nv_bfloat16, __half>(DType::kFloat32, succeed)), cudaErrorInvalidValue);
}

__global__ void pack_kernel(float first, float second, std::uint32_t* words) {
  words[0] = ElementTraits<__nv_bfloat16>::pack(first, second);
  words[1] = ElementTraits<__half>::pack(first, second);
}

TEST(Elements, PackRoundsToNearestAndPutsTheFirstLow) {
  const DeviceArray<std::uint32_t> words(2);
  pack_kernel<<<1, 1>>>(1.0F + 3.0F / 512, -2.0F, words.get());
  EXPECT_EQ(words.read(), (std::vector<std::uint32_t>{0xc0003f81, 0xc0003c06}));
}

__global__ void pack_saturated_kernel(const int* integers, std::uint32_t* words) {
  const int* const x = integers + std::size_t{4} * threadIdx.x;
  words[threadIdx.x] = pack_saturated(x[0], x[1], x[2], x[3]);
}

TEST(Codes, PackSaturatedClampsEachByteAndPutsTheFirstLow) {
  const std::vector<int> integers = {1,       2,       3,        4,     // The order.
                                     -1,      256,     0,        255,   // Just beyond, and within.
                                     INT_MAX, INT_MIN, 128,      -128,  // The bytes are unsigned.
                                     127,     0x10001, -0x10000, 0x100};  // No bit is just cut off.
  const DeviceArray<std::uint32_t> words(4);
  pack_saturated_kernel<<<1, 4>>>(DeviceArray(integers).get(), words.get());
  EXPECT_EQ(words.read(),
            (std::vector<std::uint32_t>{0x04030201, 0xff00ff00, 0x008000ff, 0xff00ff7f}));
}

__global__ void fast_math_kernel(const float* inputs, float3* results) {
  const float x = inputs[threadIdx.x];
  results[threadIdx.x] = {fast_reciprocal(x), fast_exp2(x), fast_tanh(x)};
}

TEST(FastMath, StaysWithinItsStatedErrors) {
  const auto inputs = tabulate(64, [](int i) { return (static_cast<float>(i) - 31.5F) / 7; });
  const DeviceArray<float3> results(inputs.size());
  fast_math_kernel<<<1, 64>>>(DeviceArray(inputs).get(), results.get());
  const auto got = results.read();
  for (int i = 0; i < 64; ++i) {
    const double x = inputs[i];
    EXPECT_NEAR(got[i].x * x, 1.0, 0x1p-23);
    EXPECT_NEAR(got[i].y / std::exp2(x), 1.0, 0x1p-22);
    EXPECT_NEAR(got[i].z / std::tanh(x), 1.0, 0x1p-11);
  }
}

__global__ void multiply_kernel(float factor, float* results) {
  float value = uniform(factor + 1.0F);
  keep_in_register(value);
  multiply_if(fresh_lane() % 2 == 1, value, factor);
  results[threadIdx.x] = value;
}

TEST(Registers, ValuesSurviveAndOnlyChosenLanesMultiply) {
  const DeviceArray<float> results(32);
  multiply_kernel<<<1, 32>>>(3.0F, results.get());
  EXPECT_EQ(results.read(), tabulate(32, [](int i) { return i % 2 == 1 ? 12.0F : 4.0F; }));
}

TEST(Divisor, AgreesWithDivisionRoundEveryKindOfMultiple) {
  constexpr std::uint32_t kLast = Divisor::kLimit - 1;
  for (const std::uint32_t value : {1U, 2U, 3U, 7U, 641U, 4096U, 65537U, kLast}) {
    const Divisor divisor(value);
    const std::uint32_t multiple = kLast / value * value;
    for (const std::uint32_t number : {0U, value - 1, value, multiple - 1, multiple, kLast}) {
      EXPECT_EQ(divisor.quotient(number), number / value) << number << " / " << value;
      EXPECT_EQ(divisor.remainder(number), number % value) << number << " % " << value;
    }
  }
}

}  // namespace
}  // namespace workbook::elements_tests
