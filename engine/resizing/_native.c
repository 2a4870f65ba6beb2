// Resizes on the host with the weight tables of filters.py, bit-exactly as Pillow or OpenCV would.
//
// Pillow's resize is built from two steps that suit vector units. `combine` takes a weighted sum of rows of
// bytes, which is the vertical pass. `transpose` turns a band of lines into columns, so that the horizontal
// pass can use `combine` too. Both are plain loops of fixed length, which compilers vectorise. On x86-64
// there is a second build for AVX2, and the processor decides which runs.
//
// An image may have any strides, so a photo is turned upright, and its channels swapped, at no cost.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(PORTABLE)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#endif

enum { LANES = 32, BLOCK = 16, PILLOW_BITS = 22 };

typedef Py_ssize_t Size;

typedef struct {
  uint8_t* pixels;
  Size height, width, channels;
  Size y_step, x_step, channel_step;  // in bytes, of either sign
} Image;

// An image's channels, in a form from which the compiler can unroll a loop over them.
static inline Size channels_of(const Image* image) { return image->channels == 3 ? 3 : 1; }

// One row of a table: how to compute one line or column of the output.
typedef struct {
  int32_t first, taps, weights[];
} Filter;

static const Filter* filter_at(const Py_buffer* table, Size index) {
  return (const Filter*)((const char*)table->buf + index * table->strides[0]);
}

static Size min_size(Size a, Size b) { return a < b ? a : b; }
static Size abs_size(Size a) { return a < 0 ? -a : a; }

// out[i] is the filter's sum over rows[i], rows[i + step] and so on, for `count` bytes up to LANES.
static inline void combine_some(uint8_t* out, const uint8_t* rows, Size step, const Filter* filter,
                                int count) {
  int32_t sums[LANES];
  for (int i = 0; i < count; ++i) sums[i] = 1 << (PILLOW_BITS - 1);
  for (int tap = 0; tap < filter->taps; ++tap) {
    const uint8_t* row = rows + (filter->first + tap) * step;
    for (int i = 0; i < count; ++i) sums[i] += row[i] * filter->weights[tap];
  }
  for (int i = 0; i < count; ++i) {
    const int32_t level = sums[i] >> PILLOW_BITS;
    out[i] = level < 0 ? 0 : level > 255 ? 255 : level;
  }
}

// `combine_some` for exactly LANES bytes.
typedef void CombineLanes(uint8_t* out, const uint8_t* rows, Size step, const Filter* filter);

static void combine_lanes(uint8_t* out, const uint8_t* rows, Size step, const Filter* filter) {
  combine_some(out, rows, step, filter, LANES);
}

#ifdef AVX2
// AVX2 is quickest at multiplying pairs of narrow numbers. So a weight is split into a signed `low` of 16
// bits and a `high` of 8, which is enough while two neighbours add up to under 2. Sums of highs need only 16
// bits.
typedef struct {
  __m256i low[4], high[2];
} Sums;

AVX2 static inline void add_two_taps(Sums* sums, const uint8_t* a, const uint8_t* b, __m256i weights) {
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << 15);
  const __m256i low = _mm256_shuffle_epi8(weights, _mm256_set1_epi32(0x05040100));
  const __m256i high = _mm256_shuffle_epi8(_mm256_add_epi32(weights, half), _mm256_set1_epi16(0x0602));
  const __m256i first = _mm256_loadu_si256((const __m256i*)a), second = _mm256_loadu_si256((const __m256i*)b);
  const __m256i pairs[2] = {_mm256_unpacklo_epi8(first, second), _mm256_unpackhi_epi8(first, second)};
  for (int k = 0; k < 2; ++k) {
    __m256i* lows = &sums->low[2 * k];
    lows[0] = _mm256_add_epi32(lows[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(pairs[k], zero), low));
    lows[1] = _mm256_add_epi32(lows[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(pairs[k], zero), low));
    sums->high[k] = _mm256_add_epi16(sums->high[k], _mm256_maddubs_epi16(pairs[k], high));
  }
}

AVX2 static inline void combine_lanes_avx2(uint8_t* out, const uint8_t* rows, Size step,
                                           const Filter* filter) {
  const __m256i half = _mm256_set1_epi16(1 << (PILLOW_BITS - 17));
  Sums sums = {.high = {half, half}};
  Size tap = 0, offset = filter->first * step;
  for (; tap + 1 < filter->taps; tap += 2, offset += 2 * step) {
    const __m128i weights = _mm_loadl_epi64((const __m128i*)&filter->weights[tap]);
    add_two_taps(&sums, rows + offset, rows + offset + step, _mm256_broadcastq_epi64(weights));
  }
  if (tap < filter->taps) {
    add_two_taps(&sums, rows + offset, rows + offset, _mm256_set1_epi64x((uint32_t)filter->weights[tap]));
  }
  // Packing undoes the order in which unpacking left the lanes, and the last one clamps.
  __m256i levels[2];
  for (int k = 0; k < 2; ++k) {
    const __m256i carry = _mm256_packs_epi32(_mm256_srai_epi32(sums.low[2 * k], 16),
                                             _mm256_srai_epi32(sums.low[2 * k + 1], 16));
    levels[k] = _mm256_srai_epi16(_mm256_add_epi16(sums.high[k], carry), PILLOW_BITS - 16);
  }
  _mm256_storeu_si256((__m256i*)out, _mm256_packus_epi16(levels[0], levels[1]));
}
#endif

// `combine_some` for any number of bytes. The last vector overlaps its neighbour, so as to stay inside the
// rows.
static inline void combine(CombineLanes* lanes, uint8_t* out, const uint8_t* rows, Size step,
                           const Filter* filter, Size count) {
  if (count < LANES) {
    combine_some(out, rows, step, filter, (int)count);
    return;
  }
  for (Size done = 0; done < count; done += LANES) {
    const Size start = min_size(done, count - LANES);
    lanes(out + start, rows + start, step, filter);
  }
}

// A perfect shuffle rotates the bits of a byte's index by one, so four of them swap its row and column.
static inline void transpose_block(uint8_t* out, Size out_step, const uint8_t* in, Size in_step) {
  enum { BYTES = BLOCK * BLOCK };
  uint8_t stages[5][BYTES];
  for (int row = 0; row < BLOCK; ++row) memcpy(&stages[0][row * BLOCK], in + row * in_step, BLOCK);
#pragma GCC unroll 4
  for (int stage = 0; stage < 4; ++stage) {
    for (int i = 0; i < BYTES / 2; ++i) {
      stages[stage + 1][2 * i] = stages[stage][i];
      stages[stage + 1][2 * i + 1] = stages[stage][BYTES / 2 + i];
    }
  }
  for (int row = 0; row < BLOCK; ++row) memcpy(out + row * out_step, &stages[4][row * BLOCK], BLOCK);
}

static inline void transpose(uint8_t* out, Size out_step, const uint8_t* in, Size in_step, Size rows,
                             Size columns) {
  if (rows < BLOCK || columns < BLOCK) {
    for (Size y = 0; y < rows; ++y) {
      for (Size x = 0; x < columns; ++x) out[x * out_step + y] = in[y * in_step + x];
    }
    return;
  }
  for (Size top = 0; top < rows; top += BLOCK) {
    for (Size left = 0; left < columns; left += BLOCK) {
      const Size y = min_size(top, rows - BLOCK), x = min_size(left, columns - BLOCK);
      transpose_block(out + x * out_step + y, out_step, in + y * in_step + x, in_step);
    }
  }
}

// The memory that a run of pixels covers: `bytes` of it, from `before` bytes ahead of its first sample.
typedef struct {
  Size before, bytes;
} Span;

static Span span_of(const Image* image, Size pixels, Size step) {
  const Size along = (pixels - 1) * step, within = (image->channels - 1) * image->channel_step;
  return (Span){-min_size(along, 0) - min_size(within, 0), abs_size(along) + abs_size(within) + 1};
}

// The horizontal pass, for an image whose lines are contiguous: a band of LANES lines at a time.
static inline bool across_lines(CombineLanes* lanes, const Image* in, const Py_buffer* table,
                                const Image* out) {
  const Span line = span_of(in, in->width, in->x_step);
  uint8_t* const band = calloc(line.bytes + out->y_step, LANES);
  if (!band) return false;
  uint8_t* const resized = band + line.bytes * LANES;
  for (Size y = 0; y < in->height; y += LANES) {
    const Size top =
        y && in->height - y < BLOCK ? in->height - BLOCK : y;  // `transpose` is slow on fewer lines
    const Size lines = min_size(LANES, in->height - top);
    transpose(band, LANES, in->pixels + top * in->y_step - line.before, in->y_step, lines, line.bytes);
    for (Size x = 0; x < out->width; ++x) {
      for (Size c = 0; c < in->channels; ++c) {
        lanes(resized + (x * in->channels + c) * LANES, band + (line.before + c * in->channel_step) * LANES,
              in->x_step * LANES, filter_at(table, x));
      }
    }
    transpose(out->pixels + top * out->y_step, out->y_step, resized, LANES, out->y_step, lines);
  }
  free(band);
  return true;
}

// The horizontal pass, for a rotated image whose columns are contiguous: `combine` reads them directly.
static inline bool across_columns(CombineLanes* lanes, const Image* in, const Py_buffer* table,
                                  const Image* out) {
  const Span span = span_of(in, in->height, in->y_step);
  uint8_t* const band = malloc(BLOCK * span.bytes);  // a band of resized columns
  if (!band) return false;
  for (Size left = 0; left < out->width; left += BLOCK) {
    const Size columns = min_size(BLOCK, out->width - left);
    for (Size x = 0; x < columns; ++x) {
      combine(lanes, band + x * span.bytes, in->pixels - span.before, in->x_step, filter_at(table, left + x),
              span.bytes);
    }
    for (Size y = 0; y < in->height; ++y) {
      const uint8_t* from = band + span.before + y * in->y_step;
      uint8_t* to = out->pixels + y * out->y_step + left * out->x_step;
      for (Size x = 0; x < columns; ++x) {
        for (Size c = 0; c < channels_of(in); ++c) *to++ = from[x * span.bytes + c * in->channel_step];
      }
    }
  }
  free(band);
  return true;
}

static inline bool resize_as_pillow(CombineLanes* lanes, Image in, const Py_buffer* down,
                                    const Py_buffer* across, Image out) {
  const Size bytes = out.width * out.channels;
  const Image halfway = {
      malloc(in.height * bytes), in.height, out.width, out.channels, bytes, out.channels, 1};
  if (!halfway.pixels) return false;
  const bool done = abs_size(in.x_step) <= abs_size(in.y_step) ? across_lines(lanes, &in, across, &halfway)
                                                               : across_columns(lanes, &in, across, &halfway);
  for (Size y = 0; done && y < out.height; ++y) {
    combine(lanes, out.pixels + y * out.y_step, halfway.pixels, bytes, filter_at(down, y), bytes);
  }
  free(halfway.pixels);
  return done;
}

// OpenCV's bilinear filter always applies two weights, at an edge to the same pixel, and drops low bits as it
// goes. It reads two lines for each of the output's, so only those are resized, and the last two are kept.
static inline bool resize_as_opencv(Image in, const Py_buffer* down, const Py_buffer* across, Image out) {
  const Size samples = out.width * out.channels;
  int16_t* const kept = malloc(2 * samples * sizeof *kept);  // an even line and an odd one
  Size kept_lines[2] = {-1, -1};
  if (!kept) return false;
  for (Size y = 0; y < out.height; ++y) {
    const Filter* vertical = filter_at(down, y);
    const Size upper = vertical->first, lower = upper + vertical->taps - 1;
    for (Size line = upper; line <= lower; ++line) {
      if (kept_lines[line % 2] == line) continue;
      kept_lines[line % 2] = line;
      int16_t* to = kept + line % 2 * samples;
      for (Size x = 0; x < out.width; ++x) {
        const Filter* filter = filter_at(across, x);
        const uint8_t* left = in.pixels + line * in.y_step + filter->first * in.x_step;
        const uint8_t* right = left + (filter->taps - 1) * in.x_step;
        for (Size c = 0; c < channels_of(&in); ++c) {
          *to++ = (left[c * in.channel_step] * filter->weights[0] +
                   right[c * in.channel_step] * filter->weights[1]) >>
                  4;
        }
      }
    }
    const int16_t *a = kept + upper % 2 * samples, *b = kept + lower % 2 * samples;
    const int16_t a_weight = vertical->weights[0], b_weight = vertical->weights[1];
    uint8_t* to = out.pixels + y * out.y_step;
    for (Size i = 0; i < samples; ++i) to[i] = ((a[i] * a_weight >> 16) + (b[i] * b_weight >> 16) + 2) >> 2;
  }
  free(kept);
  return true;
}

// A function that resizes an image. It returns false if memory ran out.
typedef bool Resize(Image in, const Py_buffer* down, const Py_buffer* across, Image out, bool opencv);

static bool resize_portably(Image in, const Py_buffer* down, const Py_buffer* across, Image out,
                            bool opencv) {
  return opencv ? resize_as_opencv(in, down, across, out)
                : resize_as_pillow(combine_lanes, in, down, across, out);
}

#ifdef AVX2
AVX2 __attribute__((flatten)) static bool resize_with_avx2(Image in, const Py_buffer* down,
                                                           const Py_buffer* across, Image out, bool opencv) {
  return opencv ? resize_as_opencv(in, down, across, out)
                : resize_as_pillow(combine_lanes_avx2, in, down, across, out);
}
#endif

static Resize* fastest_resize(void) {
#ifdef AVX2
  if (__builtin_cpu_supports("avx2")) return resize_with_avx2;
#endif
  return resize_portably;
}

// What follows is the Python module. It checks every shape and every tap, so no argument can cause a stray
// access.

typedef struct {
  int dimensions;
  const char* format;
  int flags;
} Expected;

static void release(Py_buffer* views, int count) {
  while (count--) PyBuffer_Release(&views[count]);
}

static bool acquire(Py_buffer* views, PyObject** arrays, const Expected* expected, int count) {
  for (int i = 0; i < count; ++i) {
    if (PyObject_GetBuffer(arrays[i], &views[i], expected[i].flags | PyBUF_FORMAT) < 0) {
      release(views, i);
      return false;
    }
    // Windows calls a 32-bit integer a long.
    const char* format = sizeof(long) == 4 && !strcmp(views[i].format, "l") ? "i" : views[i].format;
    if (views[i].ndim != expected[i].dimensions || strcmp(format, expected[i].format) || !views[i].len) {
      release(views, i + 1);
      PyErr_Format(PyExc_ValueError, "argument %d is empty, or has the wrong type or rank", i + 1);
      return false;
    }
  }
  return true;
}

static Image image_of(const Py_buffer* view) {
  const Size *shape = view->shape, *strides = view->strides;
  return (Image){view->buf, shape[0], shape[1], shape[2], strides[0], strides[1], strides[2]};
}

static bool has_dense_lines(Image image) {
  return (image.width == 1 || image.x_step == image.channels) &&
         (image.channels == 1 || image.channel_step == 1);
}

static bool table_fits(const Py_buffer* table, Size inputs, Size outputs, bool opencv) {
  const Size most_taps = table->shape[1] - 2;
  if (table->shape[0] != outputs || (opencv ? most_taps != 2 : most_taps < 1)) return false;
  for (Size i = 0; i < outputs; ++i) {
    const Filter* filter = filter_at(table, i);
    if (filter->taps < 1 || filter->taps > most_taps) return false;
    if (filter->first < 0 || filter->first > inputs - filter->taps) return false;
  }
  return true;
}

static PyObject* resize(PyObject* module, PyObject* arguments) {
  static const Expected expected[] = {{3, "B", PyBUF_STRIDES},
                                      {2, "i", PyBUF_C_CONTIGUOUS},
                                      {2, "i", PyBUF_C_CONTIGUOUS},
                                      {3, "B", PyBUF_STRIDES | PyBUF_WRITABLE}};
  PyObject* arrays[4];
  Py_buffer views[4];
  int opencv;
  if (!PyArg_ParseTuple(arguments, "OOOOp", &arrays[0], &arrays[1], &arrays[2], &arrays[3], &opencv))
    return NULL;
  if (!acquire(views, arrays, expected, 4)) return NULL;

  const Image in = image_of(&views[0]), out = image_of(&views[3]);
  const Py_buffer *down = &views[1], *across = &views[2];
  const bool fits = (in.channels == 1 || in.channels == 3) && out.channels == in.channels &&
                    has_dense_lines(out) && table_fits(down, in.height, out.height, opencv) &&
                    table_fits(across, in.width, out.width, opencv);
  PyThreadState* thread = PyEval_SaveThread();
  const bool done = fits && fastest_resize()(in, down, across, out, opencv);
  PyEval_RestoreThread(thread);
  release(views, 4);
  if (done) Py_RETURN_NONE;
  return fits ? PyErr_NoMemory()
              : PyErr_Format(PyExc_ValueError, "the tables and images do not fit each other");
}

static PyMethodDef functions[] = {
    {"resize", resize, METH_VARARGS,
     "resize(pixels, down, across, out, opencv), by two tables with no padding."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
