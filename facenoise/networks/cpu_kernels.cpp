// Batch norm and PReLU over `rows` × `width` numbers, where a column is a channel. cpu_kernels.py is the caller.
// z = x·gain + shift, and y = z, or z·slope where z is not positive. No header is included, so it compiles quickly.

struct bfloat16 {
  unsigned short bits;
  bfloat16(float value) {  // Round to the nearest value, with ties to even.
    unsigned wide = __builtin_bit_cast(unsigned, value);
    bits = value == value ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : 0x7fc0;
  }
  operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

struct Shape {
  long rows, width, parts, threads;
};

// Each part has separate sums, so that no result depends on the number of threads.
template <class Work>
static void each(Shape shape, Work work) {
#pragma omp parallel for firstprivate(work) num_threads(shape.threads)
  for (long part = 0; part < shape.parts; part++)
    for (long row = part * shape.rows / shape.parts, end = (part + 1) * shape.rows / shape.parts; row < end; row++)
#pragma omp simd
      for (long c = 0; c < shape.width; c++) work(row * shape.width + c, c, part * shape.width + c);
}

using In = const NUMBER*;
using Channels = const float*;

extern "C" void forward(Shape shape, In x, Channels gain, Channels shift, Channels slope, NUMBER* y) {
  each(shape, [=](long i, long c, long) {
    float z = x[i] * gain[c] + shift[c], bent = z * slope[c];
    y[i] = z > 0 ? z : bent;
  });
}

extern "C" void backward_sums(Shape shape, In x, Channels gain, Channels shift, Channels slope, In to_y, Channels mean,
                              float* to_bias, float* moment, float* to_slope) {
  each(shape, [=](long i, long c, long sum) {
    float z = x[i] * gain[c] + shift[c], incoming = to_y[i], bent = incoming * slope[c], to_z = z > 0 ? incoming : bent;
    to_bias[sum] += to_z;
    moment[sum] += to_z * (x[i] - mean[c]);
    to_slope[sum] += incoming * (z > 0 ? 0 : z);
  });
}

extern "C" void backward(Shape shape, In x, Channels gain, Channels shift, Channels slope, In to_y, Channels pull,
                         Channels offset, NUMBER* to_x) {
  each(shape, [=](long i, long c, long) {
    float z = x[i] * gain[c] + shift[c], incoming = to_y[i], bent = incoming * slope[c], to_z = z > 0 ? incoming : bent;
    to_x[i] = to_z * gain[c] + x[i] * pull[c] + offset[c];
  });
}
