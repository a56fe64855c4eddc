"""The sizes below which our kernels cannot win, so that the stock code runs."""

from .._operators.library import DEVICE_TYPE

TOO_SMALL = "it is too small to gain from our kernel"

#: Up to this M (rows of the input) a GEMM is memory-bound, and our kernel reads the weight faster.
SMALL_M = 8
#: With a smaller M, or fewer multiply-accumulates (M * N * K), our tiles leave many SMs idle.
MIN_M = 512
MIN_MACS = 2**32
#: A tall GEMM fills the SMs with fewer, if it has this M and this many outputs (M * N).
MIN_TALL_M = 2048
MIN_TALL_OUTPUTS = 2**20
#: With a K in this range and at least such an N, even few tiles end within microseconds. Our launch
#: then saves the host more time than cuBLAS's kernel would save the GPU.
SHORT_K = range(320, 1281)
#: With a shorter N or K, quantising the input costs more than the 8-bit product saves.
MIN_QUANTISED_SIDE = 128
#: With fewer queries in a head, much of a tile would be idle.
MIN_QUERIES = 256
#: A smaller head is padded to 64, so at least half of our products would be of zeros.
MIN_HEAD_SIZE = 40
#: With fewer queries or keys, quantising the heads costs more than the 8-bit products save.
MIN_INT8_TOKENS = 3072
#: With fewer, a row has too few blocks to pay for choosing among them.
MIN_SPARSE_TOKENS = 4096
#: With fewer tiles of 256 pixels by 96 channels, a convolution leaves many SMs idle.
MIN_CONVOLUTION_TILES = 50
#: From so many output channels on, cuDNN does better with few pixels. Ours needs more tiles.
WIDE_CONVOLUTION, WIDE_CONVOLUTION_FACTOR = 1024, 2.7
#: With a smaller share of its patches inside the image, it spends too much on the rest.
MIN_PATCH_FILL = 0.65
#: GroupNorm finds fewer elements in L2, so it gains nothing from a convolution's statistics.
MIN_STATISTICS_ELEMENTS = 2**22

#: What fusing saves a block grows with its input. With fewer elements, that is less than our Python
#: costs in training, or where there is no plan. The simulator takes no time.
MIN_UNPLANNED_ELEMENTS = 3 * 2**21 if DEVICE_TYPE == "cuda" else 0
#: With fewer elements of latents for each transformer block, the CPU limits a UNet without plans.
MIN_UNPLANNED_LATENTS_PER_BLOCK = 4500 if DEVICE_TYPE == "cuda" else 0

# A lone layer is one that stock code calls. It has no plan, so our checks cost it some 30 us of
# Python on each call. These sizes give the GPU about that much work to hide them behind.
MIN_LONE_ATTENTION_FLOPS = 2**34
#: To find the call in an attention module, we see each of its calls of torch: some 300 us in all.
MIN_INTERCEPTED_ATTENTION_FLOPS = 3 * 2**36
#: For wider heads torch has only a kernel of less than half our speed, which pays for that.
MAX_CUDNN_HEAD_SIZE = 256
#: For a norm or an activation that is one kernel in torch too. The simulator takes no time.
MIN_LONE_ELEMENTS = 2**25 if DEVICE_TYPE == "cuda" else 0
#: Of a convolution's input.
MIN_LONE_CONVOLVED = 2**22
#: The share of its tiles' rows that a Linear fills. With no epilogue, ours gains no more than this.
MIN_LONE_ROW_FILL = 0.975
#: Of a Linear's weight, with at most SMALL_M rows. Our quicker launch then pays for our checks.
MIN_LONE_WEIGHTS = 2**19
