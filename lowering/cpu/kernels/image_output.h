// The epilogue of the steps on images. It runs a step's pointwise instructions, and stores the result as floats, as the next quantized
// convolution's input, or both.
#ifndef QP_IMAGE_OUTPUT_H
#define QP_IMAGE_OUTPUT_H

namespace qp::images {

struct Register { vfloat of[PANEL_COLS]; };

template <auto FUNCTION>
inline void on_columns(Register* registers, const Instruction& instruction, int cols) {
  vfloat* const out = registers[instruction.target].of;
  const vfloat *const a = registers[instruction.operands[0]].of, *const b = registers[instruction.operands[1]].of, *const c = registers[instruction.operands[2]].of;
  QP_LOOP for (int first = 0; first < cols; first += 4) QP_UNROLL for (int i = first; i < first + 4; ++i)
    if constexpr (std::is_invocable_v<decltype(FUNCTION), vfloat>) out[i] = FUNCTION(a[i]);
    else if constexpr (std::is_invocable_v<decltype(FUNCTION), vfloat, vfloat>) out[i] = (vfloat)FUNCTION(a[i], b[i]);
    else out[i] = FUNCTION((vint)a[i], b[i], c[i]);
}

template <auto... FUNCTIONS>
inline constexpr void (*ON_COLUMNS[])(Register*, const Instruction&, int) = {on_columns<FUNCTIONS>...};

QP_INLINE vfloat hardswish(vfloat v) { return v * (clamped(v, 3) + 3) * (1.f / 6); }

inline void execute(Register* registers, const Instruction& instruction, int cols) {
  using namespace step;
  ON_COLUMNS<step::abs, add, step::erf, step::exp, step::expm1, ge, gt, le, step::log, step::log1p, lt, maximum, minimum, mul, neg, reciprocal, relu,
             sigmoid, sub, step::tanh, truediv, where, hardswish, qp::silu>[instruction.step](registers, instruction, cols);
}

// One thread's epilogue for a step. At most BLOCK_M pixels may be in progress, and their channels must arrive in order from a multiple of 64.
class Output {
  const Group& group;
  const Step& step;
  const Slice* const slices = group.program.slices() + step.first_slice;
  const Instruction* const instructions = group.program.instructions() + step.first_instruction;
  const std::unique_ptr<Register[]> registers{new Register[step.registers]()};
  const std::unique_ptr<Images[]> operands = on_heap<Images>(step.slices);
  const Value* const next = step.prepared < 0 ? nullptr : &group.value(step.prepared);
  vbits* const prepared = next ? group.words(step.prepared) : nullptr;
  const int64_t blocks = ceil_div(step.channels, 64);
  Images floats = {};
  bool is_direct;
  std::unique_ptr<Held[]> waiting;  // With a static scale, buffers a block's first 32 channels until the other 32 arrive.

 public:
  QP_SHARED Output(const Group& group, const Step& step) : group(group), step(step) {
    for (int i = 0; i < step.slices; ++i) operands[i] = group.images(slices[i].value);
    for (int i = 0; i < step.constants; ++i) std::fill_n(registers[instructions[i].target].of, PANEL_COLS, (vfloat)(vbits{} + uint32_t(instructions[i].operands[0])));
    if (step.floats >= 0) floats = group.images(step.floats);
    if (next && next->type == Type::CODES) waiting = on_heap<Held>(BLOCK_M / LANES);
    is_direct = next && next->type != Type::ROTATED && next->rotates && next->pre_scale < 0 && step.slices + step.instructions == 0;
    is_direct &= step.floats < 0 || (floats.vector_words && floats.type == Type::BF16);
  }

  vfloat* columns() const { return registers[0].of; }

  QP_SHARED void read_slices(const Pixels& at, int64_t n, int cols) {
    for (int i = 0; i < step.slices; ++i) {
      const Slice& own = slices[i];
      const int64_t start = std::max(n, own.column), end = std::min(n + cols, own.column + own.count);
      if (start < end) operands[i].read(at, own.first + start - own.column, end - start, registers[own.target].of + (start - n));
    }
  }

  // The epilogue for channels n:n + cols, where compute(c) returns BATCH channels of the op's result from n + c on. If there are no instructions
  // and only bf16 and rotated int8 inputs are wanted (is_direct), whole blocks are stored straight from the CPU's registers.
  template <class Compute>
  QP_INLINE void finish(const Pixels& at, int64_t n, int cols, const Compute& compute) {
    if (!is_direct || n / 64 * 64 + 64 > step.channels) {
      vfloat* const y = columns();
      QP_LOOP for (int c = 0; c < cols; c += BATCH) {
        const Batch<vfloat> batch = compute(c);
        QP_UNROLL for (int i = 0; i < BATCH; ++i) y[c + i] = batch.of[i];
      }
      return finish(at, n, cols);
    }
    vbits* const pairs = step.floats < 0 ? nullptr : floats.tile(at.first) + n / 2;
    if (pairs) floats.prefetch_tile(at, n, PANEL_COLS);
    hold<true>(at.first / LANES, n, [&](int c) QP_LAMBDA {
      Batch<vfloat> batch = compute(c);
      if (pairs) QP_UNROLL for (int i = 0; i < BATCH; i += 2) Images::put_pair(pairs[(c + i) / 2], batch.of[i], batch.of[i + 1]);
      return batch;
    });
  }

  QP_SHARED void finish(const Pixels& at, int64_t n, int cols) {
    read_slices(at, n, cols);
    for (int i = step.constants; i < step.instructions; ++i) execute(registers.get(), instructions[i], cols);
    vfloat* const y = registers[step.result].of;
    if (step.floats >= 0) floats.write(at, n, cols, y);
    if (!next) return;
    if (const float* const factors = group.tensor<float>(next->pre_scale, n)) for (int c = 0; c < cols; ++c) y[c] *= factors[c];
    std::fill(y + cols, y + PANEL_COLS, vfloat{});
    prepare(at.first / LANES, n, y);
    if (n % 64 == 0 && n + cols == step.channels) std::fill_n(y, PANEL_COLS, vfloat{}), prepare(at.first / LANES, n + PANEL_COLS, y);
  }

 private:
  vbits* block_at(int64_t vector, int64_t n) const { return prepared + (vector * blocks + n / 64) * block_words(next->type); }

  QP_SHARED void prepare(int64_t vector, int64_t n, const vfloat* y) {
    const auto batch = [y](int first) QP_LAMBDA {
      Batch<vfloat> result;
      QP_UNROLL for (int i = 0; i < BATCH; ++i) result.of[i] = y[first + i];
      return result;
    };
    if (next->type != Type::ROTATED) return next->rotates ? hold<true>(vector, n, batch) : hold<false>(vector, n, batch);
    vfloat* const block = (vfloat*)block_at(vector, n);
    std::copy_n(y, PANEL_COLS, block + n % 64);
    if (n % 64) complete_floats(block, next->rotates);
  }

  template <bool ROTATE, class Columns>
  QP_INLINE void hold(int64_t vector, int64_t n, const Columns& columns) {
    vbits* const block = block_at(vector, n);
    Held& held = waiting ? waiting[vector % (BLOCK_M / LANES)] : *(Held*)block;
    if (!waiting && n % 64 == 0) prefetch<sizeof(Held)>((const char*)block, 4 * blocks * sizeof(Held));
    held.put<ROTATE>(n, nullptr, columns);
    if (waiting && n % 64) held.round<true>(splat(1 / *group.tensor<float>(next->static_scale)), (int8_t*)block), block[16] = (vbits)held.amax;
  }

  static void complete_floats(vfloat* block, bool rotates) {
    for (int c = 0; rotates && c < 64; ++c) block[c] *= 0.125f;
    for (int gap = 1; rotates && gap < 64; gap *= 4)
      for (vfloat* v = block; v < block + 64; v += 4 * gap)
        for (int c = 0; c < gap; ++c) butterfly(v[c], v[c + gap], v[c + 2 * gap], v[c + 3 * gap]);
    block[64] = (vfloat)std::accumulate(block, block + 64, vint{}, [](vint amax, vfloat v) { return larger_magnitude(amax, v); });
  }
};

// Cuts a step that needs no GEMM into tasks. A task is a block of pixels by a span of `width` channels.
struct Strips {
  const Step& step;
  int64_t rows, width;
  RowBlocks blocks = RowBlocks::of_at_most(BLOCK_M, rows);
  int64_t spans = ceil_div(step.channels, width);

  // `cost` is the work for one output element, in multiply-adds.
  void run_tasks(double cost, int threads, Callback<Tasks&> body) const {
    qp::run_tasks(blocks.count * spans, team_for(cost * rows * step.channels, threads), body);
  }

  // For each vector of pixels in this thread's tasks, calls start(at), and then visit(at, n, cols) for each PANEL_COLS channels.
  template <class Start, class Visit>
  QP_INLINE void each(Tasks& tasks, const Start& start, const Visit& visit) const {
    for (int64_t task; tasks.take(task);) {
      const int64_t end = blocks.start(task / spans + 1), first = task % spans * width, last = std::min(first + width, step.channels);
      for (int64_t m = blocks.start(task / spans); m < end; m += LANES) {
        const Pixels at = {m, int(std::min<int64_t>(LANES, end - m)), step.pixels()};
        start(at);
        for (int64_t n = first; n < last; n += PANEL_COLS) visit(at, n, int(std::min<int64_t>(PANEL_COLS, last - n)));
      }
    }
  }
};

inline void map(const Group& group, const Step& step) {
  const Strips strips = {step, group.count * step.pixels(), 64};
  strips.run_tasks(PREPARE_COST, group.threads, [&](Tasks& tasks) {
    Output output(group, step);
    strips.each(tasks, [](const Pixels&) {}, [&](const Pixels& at, int64_t n, int cols) { output.finish(at, n, cols); });
  });
}

// Runs once a convolution's input is complete. Computes each image's scale, and rounds HELD values to int8 codes in place.
inline QP_SHARED void scale_images(const Group& group, int64_t number) {
  const Value& value = group.value(number);
  const int64_t rows = group.count * value.pixels(), blocks = value.blocks(), words = block_words(value.type);
  const auto pixels_of = [&](int64_t m) { return Pixels{m, int(std::min<int64_t>(LANES, rows - m)), value.pixels()}; };
  vbits* const data = group.words(number);
  const auto amaxes = on_heap<vint>(group.count);
  std::fill_n(amaxes.get(), group.count, vint{});
  for (int64_t m = 0; m < rows; m += LANES) {
    vint amax = {};
    for (int64_t block = 1; block <= blocks; ++block) amax = larger_magnitude(amax, (vfloat)data[(m / LANES * blocks + block) * words - 1]);
    pixels_of(m).each_image([&](int64_t image, int64_t, int lane, int length) QP_LAMBDA {
      vint& own = amaxes[value.scaling == Scaling::BATCH ? 0 : image];
      own = (vbits)(lane_numbers() - lane) < uint32_t(length) ? larger_magnitude(own, (vfloat)amax) : own;
    });
  }
  float* const scales = group.scales(number);
  for (int64_t image = 0; image < group.count; ++image) {
    const vint amax = vint{} + lane_max(amaxes[value.scaling == Scaling::BATCH ? 0 : image]);
    scales[image] = scales_for(value.type == Type::ROTATED ? amax : held_magnitude(amax), value.largest_code,
                                   group.tensor<float>(value.static_scale))[0];
  }
  if (value.type != Type::HELD) return;
  run_tasks(ceil_div(rows, 4 * LANES), team_for(double(rows) * value.channels * PREPARE_COST / 4, group.threads), [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);)
      for (int64_t m = task * 4 * LANES; m < std::min(rows, (task + 1) * 4 * LANES); m += LANES) {
        const vfloat inverse = 1 / pixels_of(m).spread(scales);
        for (Held *held = (Held*)data + m / LANES * blocks, *const end = held + blocks; held < end; ++held) {
          vbits codes[16];
          held->round<false>(inverse, (int8_t*)codes);
          QP_UNROLL for (int word = 0; word < 16; ++word) held->pairs[word] = codes[word];
        }
      }
  });
}

}  // namespace qp::images
#endif
