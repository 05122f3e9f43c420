// Runs an image program on a few images at a time, so that the intermediate values stay in cache. For a large batch, each thread takes
// whole groups of images through all the steps, with no barrier. Otherwise the threads share each step.
#ifndef QP_IMAGE_CHAIN_H
#define QP_IMAGE_CHAIN_H

namespace qp::images {

using Multiply = void (*)(const Group&, const Step&);

// Assigns each intermediate value an offset in the scratch buffer, by first fit over their lifetimes. Returns the buffer's size in vectors.
inline int64_t place_values(const Program& program, int64_t images, int64_t* offsets) {
  struct Taken { int64_t start, end, dies; };
  const auto scratch = on_heap<Taken>(program.value_count);
  Taken *const taken = scratch.get(), *end = taken;  // the live allocations, sorted by offset
  int64_t most = 0;
  for (int64_t number = 0; number < program.value_count; ++number) {
    const Value& value = program.values()[number];
    if (value.tensor >= 0) continue;
    end = std::remove_if(taken, end, [&](const Taken& other) { return other.dies < value.born; });
    const int64_t size = value.words(images) + ceil_div(images, LANES) + SLIDING_COLS;
    int64_t start = 0;
    Taken* next = taken;
    for (; next < end && next->start < start + size; ++next) start = next->end;
    std::copy_backward(next, end, end + 1), ++end;
    *next = {start, start + size, value.dies};
    offsets[number] = start, most = std::max(most, start + size);
  }
  return most;
}

inline void run_step(const Group& group, const Step& step, const Multiply* multipliers) {
  switch (step.kind) {
    case Kind::MAP: map(group, step); break;
    case Kind::CONVOLVE: multipliers[step.multiplier](group, step); break;
    case Kind::DEPTHWISE: slide<Kind::DEPTHWISE>(group, step); break;
    case Kind::MAXIMUM: slide<Kind::MAXIMUM>(group, step); break;
    case Kind::SUM: slide<Kind::SUM>(group, step); break;
    case Kind::MEAN: case Kind::MOMENTS: moments(group, step);
  }
  if (step.prepared >= 0 && group.value(step.prepared).scaling > Scaling::WINDOW) scale_images(group, step.prepared);
}

// The scratch budget for one group of images. Larger groups fill the lanes better for small images, and read the weights less often.
constexpr int64_t GROUP_BYTES = 16 << 20;

// Returns false if there is no memory for the values between the steps.
inline QP_SHARED bool run(const int64_t* numbers, void* const* tensors, const Multiply* multipliers, int threads) {
  const Program& program = *(const Program*)numbers;
  const int64_t images = program.images;
  if (images == 0) return true;
  const auto offsets = on_heap<int64_t>(program.value_count);
  const int64_t each = std::max<int64_t>(place_values(program, 1, offsets.get()), 1) * sizeof(vbits);
  const bool shares_scales = std::any_of(program.values(), program.values() + program.value_count, [](const Value& v) { return v.scaling == Scaling::BATCH; });
  const int team = threads > 0 ? threads : omp_get_max_threads();
  int64_t count = shares_scales ? 1 : ceil_div(images, std::max<int64_t>(GROUP_BYTES / each, 1));
  const bool per_thread = count >= team && each <= 2 * GROUP_BYTES && ceil_div(count, team) * team <= images;
  if (per_thread) count = ceil_div(count, team) * team;
  const int64_t words = place_values(program, ceil_div(images, count), offsets.get());
  const std::unique_ptr<vbits[]> scratch(new (std::nothrow) vbits[(per_thread ? team : 1) * words]);
  if (!scratch) return false;
  run_tasks(count, per_thread ? team : 1, [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);) {
      const int64_t first = images * task / count, last = images * (task + 1) / count;
      const Group group = {program, tensors, scratch.get() + tasks.thread * words, offsets.get(), first, last - first, per_thread ? 1 : team};
      for (int64_t i = 0; i < program.step_count; ++i) run_step(group, program.steps()[i], multipliers);
    }
  });
  return true;
}

}  // namespace qp::images
#endif
