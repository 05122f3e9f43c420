// The program of an image chain: a table of numbers that runtime/image_program.py writes and these kernels interpret, so that one build
// serves every network. Each field is an int64. Values and tensors are named by their indices, and -1 stands for none.
#ifndef QP_IMAGE_PROGRAM_H
#define QP_IMAGE_PROGRAM_H

namespace qp::images {

// Which inputs of a convolution share a scale.
enum class Scaling : int64_t { NONE, WINDOW, IMAGE, BATCH, STATIC };

struct Value {
  Type type;
  int64_t channels, sizes[3];
  int64_t tensor, strides[3];  // If tensor is -1, this is an intermediate, live in scratch memory from step `born` to step `dies`.
  Scaling scaling;
  int64_t largest_code, rotates, pre_scale, static_scale;
  int64_t born, dies;

  int64_t pixels() const { return sizes[0] * sizes[1] * sizes[2]; }
  int64_t blocks() const { return ceil_div(channels, 64); }
  // The vectors that LANES pixels take. For floats the count is made odd, so that a window's rows do not evict one another from L1.
  int64_t vector_words() const { return type >= Type::HELD ? blocks() * block_words(type) : ceil_div(channels, type == Type::BF16 ? 2 : 1) | 1; }
  int64_t words(int64_t images) const { return ceil_div(images * pixels(), LANES) * vector_words(); }
};

// Loads channels first:first + count of `value` into register `target`, as the step's channels from `column` on.
struct Slice {
  int64_t value, first, count, target, column;
};

// One pointwise operation on registers, from runtime/instructions.py. An instruction that loads a constant has the fp32 bits in operands[0].
struct Instruction {
  int64_t step, target, operands[3];
};

enum class Kind : int64_t { MAP, CONVOLVE, DEPTHWISE, MAXIMUM, SUM, MEAN, MOMENTS };

// One op and its epilogue. The op's result goes to register 0, the slices are loaded into their registers, and the instructions run. Register
// `result` is then stored as floats to the value `floats`, and as the next quantized convolution's input to the value `prepared`.
struct Step {
  Kind kind;
  int64_t channels, sizes[3];
  int64_t floats, prepared;
  int64_t source, first_word, words;  // the value that the windows read, and which 32-bit words of each pixel
  Axis axes[3];
  int64_t multiplier, depth, weights, scales, bias, first_row;
  int64_t residual, has_relu;  // A convolution adds the value `residual` (tiled bf16) and applies ReLU in registers, which saves two passes.
  int64_t groups, eps;  // For MEAN and MOMENTS: the number of channel groups, and epsilon as fp32 bits.
  int64_t first_slice, slices, first_instruction, constants, instructions, registers, result;

  int64_t pixels() const { return sizes[0] * sizes[1] * sizes[2]; }
};

struct Program {
  int64_t images, value_count, step_count, slice_count;

  const Value* values() const { return (const Value*)(this + 1); }
  const Step* steps() const { return (const Step*)(values() + value_count); }
  const Slice* slices() const { return (const Slice*)(steps() + step_count); }
  const Instruction* instructions() const { return (const Instruction*)(slices() + slice_count); }
};

// Images first:first + count of the batch, which go through all the steps together, and their scratch buffer.
struct Group {
  const Program& program;
  void* const* tensors;
  vbits* scratch;
  const int64_t* offsets;  // where each intermediate value starts in `scratch`, in vectors
  int64_t first, count;
  int threads;

  template <class T>
  T* tensor(int64_t number, int64_t offset = 0) const { return number < 0 ? nullptr : (T*)tensors[number] + offset; }
  const Value& value(int64_t number) const { return program.values()[number]; }
  vbits* words(int64_t number) const { return scratch + offsets[number]; }
  // A value's quantization scales, one for each image. They are stored right after its data.
  float* scales(int64_t number) const { return (float*)(words(number) + value(number).words(count)); }

  Images images(int64_t number) const {
    const Value& own = value(number);
    if (own.tensor < 0) return {words(number), own.type, own.pixels(), 0, own.channels > 1, 0, own.vector_words()};
    char* const data = tensor<char>(own.tensor, first * own.strides[0] * (own.type == Type::FP32 ? 4 : 2));
    return {data, own.type, own.pixels(), own.strides[0], own.strides[1], own.strides[2], 0};
  }

  Windows windows(const Step& step) const {
    const Value& source = value(step.source);
    return {step.axes, source.sizes, step.sizes, words(step.source) + step.first_word, source.vector_words(), (count * source.pixels() - 1) / LANES};
  }
};

}  // namespace qp::images
#endif
