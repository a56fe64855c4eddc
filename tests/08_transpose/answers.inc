// Other ways to fill one gap of a step. tests/join_skeletons.py compiles them.

// ANSWER with_printf: 4_swizzle, gap 2
if (blockIdx.x == 0 && line == 0 && first < 16) {
  printf("row %d of %d starts with %f, or %f\n", first, rows,
         __bfloat162float(tile[first][0]), __bfloat162float(input[0]));
}
assert(!__hisnan(input[threadIdx.x % columns]));
if (first >= rows) return;
for (int column = line; column < columns; column += kLines) {
  Vector<__nv_bfloat16> gathered;
#pragma unroll
  for (int i = 0; i < kSize; ++i) gathered[i] = tile[first + i][swizzled(first + i, column)];
  store_vector(output + column * args.output.row_stride + first, gathered);
}

// ANSWER with_printf_and_a_local_array: 4_swizzle, gap 2
if (blockIdx.x == 0 && threadIdx.x == 0) printf("%d rows\n", rows);
if (first >= rows) return;
for (int column = line; column < columns; column += kLines) {
  Vector<__nv_bfloat16> gathered;
#pragma unroll 1
  for (int i = 0; i < kSize; ++i) gathered[i] = tile[first + i][swizzled(first + i, column)];
  store_vector(output + column * args.output.row_stride + first, gathered);
}
