// Other ways to fill one gap of a step. tests/join_skeletons.py compiles them.

// ANSWER no_pipeline: 6_mma_sync, gap 2
for (int slice = 0; slice < slices; ++slice) {
  fetch(slice);
  asm volatile("cp.async.wait_group 0;" ::: "memory");
  __syncthreads();
  multiply(sums, ring[slice % kStages], top, left);
}

// ANSWER double_buffering: 6_mma_sync, gap 2
fetch(0);
for (int slice = 0; slice < slices; ++slice) {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  fetch(slice + 1);
  multiply(sums, ring[slice % kStages], top, left);
}

// ANSWER one_lane_order_for_both: 6_mma_sync, gap 1
load_matrices(values[i], address_of(stage.inputs, top + 16 * i + lane % 16, chunk + lane / 16));
load_matrices(factors[i], address_of(stage.weights, left + 16 * i + lane % 16, chunk + lane / 16));

// ANSWER stride_in_elements: 7_wgmma, gap 1
return (shared_address(corner) / 16 & 0x3fff) | 1ULL << 16 | (kSliceDepth * 8ULL / 16) << 32 |
       1ULL << 62;

// ANSWER stride_of_16_rows: 7_wgmma, gap 1
return (shared_address(corner) / 16 & 0x3fff) | 1ULL << 16 | 128ULL << 32 | 1ULL << 62;

// ANSWER row_after_row: 9_persistent, gap 1
return {number / across * kTileRows, number % across * kTileColumns};

// ANSWER column_after_column: 9_persistent, gap 1
return {number % down * kTileRows, number / down * kTileColumns};

// ANSWER groups_of_columns: 9_persistent, gap 1
const int first = number / (8 * down) * 8;
const int width = min(8, across - first);
const int within = number % (8 * down);
return {within / width * kTileRows, (first + within % width) * kTileColumns};
