// Prints this machine's read bandwidth and peak arithmetic as JSON. Its one argument is the number of threads.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define X86(name) _mm512_##name
#define VECTOR_REGISTER "+v"
constexpr int kBytes = 64, kSums = 16;
#elif defined(__AVX2__)
#include <immintrin.h>
#define X86(name) _mm256_##name
#define VECTOR_REGISTER "+x"
constexpr int kBytes = 32, kSums = 12;
#elif defined(__aarch64__)
#include <arm_neon.h>
#define VECTOR_REGISTER "+w"
constexpr int kBytes = 16, kSums = 24;
#else
#error "The probe needs AVX2, AVX-512 or NEON."
#endif

using Floats = float __attribute__((vector_size(kBytes)));
using Bits = long long __attribute__((vector_size(kBytes)));

// The compiler must take the value as both used and changed, so it can neither drop nor hoist work on it.
#define OPAQUE(value) asm volatile("" : VECTOR_REGISTER(value))

static int threads;

// Runs work(thread) on all threads at once, and gives the shortest of several tries.
template <class Work>
double best_seconds(int tries, Work work) {
  double best = 1e9;
  while (tries--) {
    auto started = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 1; thread < threads; ++thread) team.emplace_back(work, thread);
    work(0);
    for (auto& member : team) member.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  return best;
}

// One core keeps more loads in flight when it follows several runs of memory at once.
template <int kStreams>
double read_rate(const char* memory, size_t share) {
  const size_t run = (share / kStreams / 4096 - 1) * 4096 + 320;  // staggered, so that runs use different cache sets
  return threads * kStreams * run / best_seconds(3, [=](int thread) {
    Bits seen{};
    for (const char *line = memory + thread * share, *end = line + run; line < end; line += 64)
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(line + stream * run + 4096 / kStreams);
        for (int byte = 0; byte < 64; byte += kBytes) seen ^= *(const Bits*)(line + stream * run + byte);
      }
    OPAQUE(seen);
  });
}

double bandwidth() {
  constexpr size_t kHugePage = 2 << 20;
  const size_t share = std::max<size_t>(384 / threads, 32) * kHugePage;  // together, far more than any cache
  char* memory = static_cast<char*>(std::aligned_alloc(kHugePage, threads * share));
  if (!memory) std::perror("Cannot allocate the probe's memory"), std::exit(1);
#ifdef MADV_HUGEPAGE
  madvise(memory, threads * share, MADV_HUGEPAGE);
#endif
  best_seconds(1, [=](int thread) { std::memset(memory + thread * share, 1, share); });
  return std::max({read_rate<1>(memory, share), read_rate<2>(memory, share), read_rate<4>(memory, share),
                   read_rate<8>(memory, share)});
}

// Operations per second, where step(sum, a, b) multiplies and adds elements of this many bytes.
template <class Step>
double peak(int element_bytes, Step step) {
  constexpr int kRounds = 2'000'000;
  return 2.0 * kBytes / element_bytes * kSums * kRounds * threads / best_seconds(10, [=](int) {
    Bits sums[kSums]{}, a = Bits(Floats{} + 1e-3f), b = a;
    OPAQUE(b);
    for (int round = 0; round < kRounds; ++round)
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i) {
        OPAQUE(a);
        Bits sum = Bits(step(sums[i], a, b));
        OPAQUE(sum);  // or the compiler keeps each sum in two types, and runs out of registers
        sums[i] = sum;
      }
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) a ^= sums[i];
    OPAQUE(a);
  });
}

// Zero where the processor has no such instruction.
double bfloat16_peak() {
#if defined(__AVX512BF16__)
  return peak(2, [](Bits sum, Bits a, Bits b) { return _mm512_dpbf16_ps(__m512(sum), __m512bh(a), __m512bh(b)); });
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return peak(2, [](Bits sum, Bits a, Bits b) {
    return vbfdotq_f32(float32x4_t(sum), bfloat16x8_t(a), bfloat16x8_t(b));
  });
#else
  return 0;
#endif
}

double int8_peak() {
  return peak(1, [](Bits sum, Bits a, Bits b) {
#if defined(__AVX512VNNI__)
    return _mm512_dpbusd_epi32(sum, a, b);
#elif defined(__AVXVNNI__)
    return _mm256_dpbusd_avx_epi32(sum, a, b);
#elif defined(X86)
    return X86(add_epi32)(sum, X86(madd_epi16)(X86(maddubs_epi16)(a, b), X86(set1_epi16)(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b));
#else
    int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(a)), vget_low_s8(int8x16_t(b)));
    return vpadalq_s16(int32x4_t(sum), vmlal_high_s8(low, int8x16_t(a), int8x16_t(b)));
#endif
  });
}

// Zero where the kernels do not use it.
double int16_peak() {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  return peak(2, [](Bits sum, Bits a, Bits b) { return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)); });
#else
  return 0;
#endif
}

int main(int, char** arguments) {
  threads = std::atoi(arguments[1]);
  const double read = bandwidth();
  const double float32 = peak(4, [](Bits sum, Bits a, Bits b) { return Floats(sum) + Floats(a) * Floats(b); });
  std::printf("{\"read_gb_s\": %.1f, \"float32_gflops\": %.1f, \"bfloat16_gflops\": %.1f, \"int8_gops\": %.1f, "
              "\"int16_gops\": %.1f}\n",
              read / 1e9, float32 / 1e9, bfloat16_peak() / 1e9, int8_peak() / 1e9, int16_peak() / 1e9);
}
