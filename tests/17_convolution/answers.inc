// Other ways to fill one gap of a step. tests/join_skeletons.py compiles them.

// ANSWER measures_before_rounding: 5_fused_epilogue, gap 2
for (int i = 0; i < 4 * kMTiles; ++i) {
  const WelfordState one{1.0F, acc[i / 4][first + i % 4]};
  if (Place(tile, i / 4, first + i % 4).is_inside(args)) state = merge(state, one);
}
for (const int distance : {1, 4, 8, 16}) {
  const auto partners = [=](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
  state = merge(state, {partners(state.count), partners(state.mean), partners(state.m2)});
}

// ANSWER folds_in_bf16: 6_upsampling, gap 1
const std::int64_t out = global_thread_index() / args.in_channels;
const std::int64_t in = global_thread_index() % args.in_channels;
if (out >= args.out_channels) return;
const auto* const taps = static_cast<const Bf16*>(args.weight.data) + out * 9 * args.in_channels;
auto* const folded = static_cast<Bf16*>(args.workspace) + out * kFoldedTaps * args.in_channels;
for (int i = 0; i < kFoldedTaps; ++i) {
  Bf16 sum = 0.0F;
  for (int tap = 0; tap < 9; ++tap) {
    const int target = 2 * (tap / 3 > i / 8) + (tap % 3 > i / 4 % 2);
    if (target == i % 4) sum += taps[tap * args.in_channels + in];
  }
  folded[i * args.in_channels + in] = sum;
}
