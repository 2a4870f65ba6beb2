// Turns a JPEG's samples into the upright pixels that the crop reads: libjpeg's chroma upsampling and colour
// conversion, then the EXIF rotation, and Pillow's conversion to the model's channels. A thread owns a pixel.
#include "jpeg.cuh"

// One component's samples, which lie in blocks among those of the others.
struct Plane {
  const Block* first;
  int log_across, log_down, row_pitch, mcu_pitch, top, left;

  int at(int y, int x) const {
    const int row = y >> 3, column = x >> 3;
    const int mcu = ((row >> log_down) - top) * row_pitch + ((column >> log_across) - left) * mcu_pitch;
    const int block = (row & ((1 << log_down) - 1)) << log_across | (column & ((1 << log_across) - 1));
    return reinterpret_cast<const Byte*>(first + mcu + block)[(y & 7) * 8 + (x & 7)];
  }
};

// A component's value at a pixel. At half resolution this is libjpeg's "fancy" upsampling: 3/4 of the nearest
// sample and 1/4 of the next, with alternating rounding. Other ratios and very narrow images repeat samples.
__device__ int upsampled(const Jpeg& jpeg, const Block* blocks, int index, int y, int x) {
  const Component& c = jpeg.components[index];
  const Plane plane = {
      blocks + c.first_block, c.log_across,    c.log_down,      jpeg.window_width * jpeg.mcu_blocks,
      jpeg.mcu_blocks,        jpeg.window_top, jpeg.window_left};
  const int wider = jpeg.log_across - c.log_across, taller = jpeg.log_down - c.log_down;
  const int last_row = (jpeg.height - 1) >> taller, last_column = (jpeg.width - 1) >> wider;
  const int row = y >> taller, column = x >> wider, near = plane.at(row, column);
  if ((wider | taller) != 1 || (wider && last_column < 2)) return near;

  const int next_row = taller ? clamp(row + (y & 1 ? 1 : -1), 0, last_row) : row;
  const int next_column = wider ? clamp(column + (x & 1 ? 1 : -1), 0, last_column) : column;
  const int far = plane.at(next_row, next_column);
  if (wider != taller) return (3 * near + far + 1 + ((wider ? x : y) & 1)) >> 2;
  return (9 * near + 3 * (plane.at(next_row, column) + plane.at(row, next_column)) + far + 8 - (x & 1)) >> 4;
}

INLINE void make_pixel(const Photo& photo, unsigned index) {
  const Header& header = *photo.picture;
  const Jpeg& jpeg = jpeg_of(photo);
  const int line = header.down.start + index / header.across.reach;
  const int column = header.across.start + index % header.across.reach;
  const int turn = jpeg.orientation;
  int y = turn < 5 ? line : column, x = turn < 5 ? column : line;
  if (turn == 3 || turn == 4 || turn == 6 || turn == 7) y = jpeg.height - 1 - y;
  if (turn == 2 || turn == 3 || turn == 7 || turn == 8) x = jpeg.width - 1 - x;

  const Block* blocks = blocks_of(photo);
  int red = upsampled(jpeg, blocks, 0, y, x), green = red, blue = red;
  if (!jpeg.grey) green = upsampled(jpeg, blocks, 1, y, x), blue = upsampled(jpeg, blocks, 2, y, x);
  if (jpeg.ycc) {
    const int luma = red, cb = green - 128, cr = blue - 128;
    red = clamp(luma + ((91881 * cr + 32768) >> 16), 0, 255);
    green = clamp(luma + ((32768 - 22554 * cb - 46802 * cr) >> 16), 0, 255);
    blue = clamp(luma + ((116130 * cb + 32768) >> 16), 0, 255);
  }
  store_pixel(photo, index, jpeg.bgr, red, green, blue);
}

extern "C" __global__ void jpeg_colour(const __grid_constant__ Params p) {
  const Photo photo = p.photos[blockIdx.y];
  if (!photo.picture || *photo.status != ENDED) return;
  for_each_index(photo.picture->down.reach * photo.picture->across.reach,
                 [&](unsigned i) { make_pixel(photo, i); });
}
