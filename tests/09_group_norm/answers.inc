// Other ways to fill one gap of a step. tests/join_skeletons.py compiles them.

// ANSWER no_butterfly: 5_channel_rms, gap 1
of_part[thread] = sums;
__syncthreads();
sums = {};
for (int part = 0; part < columns; ++part) {
  for (int turn = 0; turn < kPixels; ++turn) sums[turn] += of_part[row * columns + part][turn];
}
