// What the kernels that turn a batch of photos into crops share. Their grids are (work, photos), and each
// finds all that it needs in its photo, so the host does nothing for one but copy it and place its memory.
#pragma once

using Byte = unsigned char;

// `Header` in engine/pictures.py, which documents it. Pixels or a `Jpeg` follow.
struct Axis {
  int length, resized, corner, outputs;
  int start, reach, taps;
};

struct Header {
  int nbytes, scratch, decoder_scratch, scan_bytes;
  int channels, opencv, cubic, fill;
  Axis down, across;
};

struct Job {
  const Header* picture;
  Byte* scratch;  // zeros at first, if the picture is a JPEG
  Byte* crop;
  int* status;  // likewise
};

struct Params {
  const Job* jobs;
  int step;  // for a kernel that is launched more than once
};

__device__ int clamp(int value, int low, int high) { return min(max(value, low), high); }
