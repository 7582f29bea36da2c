// The kernel for symmetric memory: it sums, or copies, a range that every rank
// has at the same offset. `make kernels` compiles it into combine.fatbin.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

constexpr int kThreads = 512, kMaxRanks = 32;

// Args and the element types match CombineArgs and Element in Go.
enum { kBytes, kFloat32, kBFloat16, kFloat16 };
struct Args {
  char *from[kMaxRanks], *to[kMaxRanks];
  char *multicast; // if not null, it stands for all of `to`, and in a sum for all of `from`
  uint64_t begin, end;
  unsigned sources, targets, element;
};

// V is one T or a whole word of them. Sums are made in float, in the order of the ranks.
template <class T, class V>
__device__ void by_peers(const Args &a, uint64_t at) {
  constexpr int n = sizeof(V) / sizeof(T);
  V v = *reinterpret_cast<const V *>(a.from[0] + at);
  if (a.sources > 1) {
    float sum[n];
    for (int i = 0; i < n; i++) sum[i] = reinterpret_cast<T *>(&v)[i];
#pragma unroll 4
    for (unsigned r = 1; r < a.sources; r++) {
      V more = *reinterpret_cast<const V *>(a.from[r] + at);
      for (int i = 0; i < n; i++) sum[i] += float(reinterpret_cast<T *>(&more)[i]);
    }
    for (int i = 0; i < n; i++) reinterpret_cast<T *>(&v)[i] = T(sum[i]);
  }
  for (unsigned r = 0; r < a.targets; r++) *reinterpret_cast<V *>(a.to[r] + at) = v;
}

#define LOAD_SUM(type) \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0,%1,%2,%3}, [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(a.multicast + at) : "memory")

// The switch sums and fans out.
__device__ void by_multicast(const Args &a, uint64_t at) {
#if __CUDA_ARCH__ >= 900
  uint4 v;
  if (a.element == kFloat32) LOAD_SUM(".v4.f32");
  else if (a.element == kBFloat16) LOAD_SUM(".acc::f32.v4.bf16x2");
  else if (a.element == kFloat16) LOAD_SUM(".acc::f32.v4.f16x2");
  else v = *reinterpret_cast<const uint4 *>(a.from[0] + at);
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%4], {%0,%1,%2,%3};"
               :: "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(a.multicast + at) : "memory");
#endif
}

template <class T>
__device__ void combine(const Args &a) {
  uint64_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  uint64_t first = min((a.begin + 15) & ~uint64_t(15), a.end), last = max(a.end & ~uint64_t(15), first);
  for (uint64_t at = first + 16 * thread; at < last; at += 16 * threads) {
    if (a.multicast) by_multicast(a, at);
    else by_peers<T, uint4>(a, at);
  }
  // The elements before and after the whole words.
  if (a.begin + thread * sizeof(T) < first) by_peers<T, T>(a, a.begin + thread * sizeof(T));
  if (last + thread * sizeof(T) < a.end) by_peers<T, T>(a, last + thread * sizeof(T));
}

extern "C" __global__ void __launch_bounds__(kThreads) ferry_combine(const __grid_constant__ Args a) {
  if (a.element == kFloat32) combine<float>(a);
  else if (a.element == kBFloat16) combine<__nv_bfloat16>(a);
  else if (a.element == kFloat16) combine<__half>(a);
  else combine<unsigned char>(a);
  __threadfence_system();
}
