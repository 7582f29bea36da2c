// The gather/scatter kernel: one launch copies a list of pieces of any length
// and alignment. `make kernels` compiles it into gather.fatbin.
#include <stdint.h>

// Piece, Args and the list entries match the Go types of those names.
struct Piece {
  uint64_t src, dst, len;
};

struct Args {
  const ulonglong2 *list;  // Entries, in pinned host memory; null to cut `whole` by `grain`
  Piece whole;
  uint64_t grain;
  unsigned *arrived;       // device memory, zero between launches
  volatile unsigned *flag; // pinned host memory; takes `seq` when all has landed
  unsigned seq;
  unsigned count;          // pieces
  unsigned team;           // threads to a piece: 8, 16 or 32
  bool inward;             // the list's pieces go from remote to local
};

constexpr int kThreads = 512;

__device__ Piece piece(const Args &a, unsigned i) {
  if (a.list) {
    ulonglong2 e = a.list[i];
    uint64_t low = e.x >> 56, y = e.y - (low << 48), local = e.x << 8 >> 8, remote = y << 8 >> 8;
    return {a.inward ? remote : local, a.inward ? local : remote, y >> 56 << 8 | low};
  }
  uint64_t at = i * a.grain;
  return {a.whole.src + at, a.whole.dst + at, min(a.grain, a.whole.len - at)};
}

// The 16 bytes that start `shift` bytes (1 to 15) into the words a and b.
__device__ ulonglong2 shifted(ulonglong2 a, ulonglong2 b, unsigned shift) {
  uint64_t x = shift < 8 ? a.x : a.y, y = shift < 8 ? a.y : b.x, z = shift < 8 ? b.x : b.y;
  unsigned bits = shift % 8 * 8;
  if (bits == 0) return {x, y};
  return {x >> bits | y << (64 - bits), y >> bits | z << (64 - bits)};
}

// Stores `words` 16-byte words. Each thread issues the loads for kDepth of them
// before it uses any, which lets a few SMs fill a link.
template <bool kShifted>
__device__ void stream(ulonglong2 *dst, const ulonglong2 *src, unsigned words, unsigned shift, unsigned lane, unsigned team) {
  constexpr int kDepth = kShifted ? 6 : 8; // what the registers hold
  for (unsigned i = lane; i < words; i += kDepth * team) {
    ulonglong2 a[kDepth], b[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; k++)
      if (i + k * team < words) a[k] = src[i + k * team], b[k] = src[i + k * team + kShifted];
#pragma unroll
    for (int k = 0; k < kDepth; k++)
      if (i + k * team < words) dst[i + k * team] = kShifted ? shifted(a[k], b[k], shift) : a[k];
  }
}

// Every load and store stays inside the piece.
__device__ void copy(const Piece &p, unsigned lane, unsigned team) {
  const char *src = reinterpret_cast<const char *>(p.src);
  char *dst = reinterpret_cast<char *>(p.dst);
  __builtin_assume(__isGlobal(src));
  __builtin_assume(__isGlobal(dst));
  unsigned len = p.len, shift = (p.src - p.dst) % 16;
  unsigned margin = shift ? 16 : 0; // shifted() reads on both sides of its result
  unsigned head = min(len, unsigned(-p.dst % 16) + margin);
  unsigned words = (len - head - min(len - head, margin)) / 16;

  auto *from = reinterpret_cast<const ulonglong2 *>(src + head - shift);
  auto *to = reinterpret_cast<ulonglong2 *>(dst + head);
  if (shift == 0) stream<false>(to, from, words, shift, lane, team);
  else stream<true>(to, from, words, shift, lane, team);
  for (unsigned i = lane; i < len - 16 * words; i += team) {
    unsigned at = i < head ? i : i + 16 * words;
    dst[at] = src[at];
  }
}

// A block takes one piece for each of its teams at a time, so that it reads the
// list in whole lines, and all blocks stay at about the same place in it.
extern "C" __global__ void __launch_bounds__(kThreads) ferry_gather(const Args a) {
  __shared__ Piece pieces[kThreads / 8];
  unsigned teams = kThreads / a.team, first = blockIdx.x * teams, t = threadIdx.x;
  Piece next;
  if (t < teams && first + t < a.count) next = piece(a, first + t);
  while (first < a.count) {
    bool has_piece = first + t / a.team < a.count;
    if (t < teams) pieces[t] = next;
    __syncthreads();
    first += gridDim.x * teams;
    if (t < teams && first + t < a.count) next = piece(a, first + t); // crosses PCIe during the copy
    if (has_piece) copy(pieces[t / a.team], t % a.team, a.team);
    __syncthreads();
  }
  if (t != 0) return;
  __threadfence_system();
  if (gridDim.x > 1) {
    if (atomicInc(a.arrived, gridDim.x - 1) != gridDim.x - 1) return;
    __threadfence_system(); // orders the flag after the arrivals seen, and so after the other blocks' stores
  }
  *a.flag = a.seq;
}
