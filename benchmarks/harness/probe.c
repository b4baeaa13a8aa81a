// Prints a line of JSON for each round: this machine's read bandwidth in bytes a second, and the
// operations a second of each multiply-add instruction that it has, for floats and 8-bit integers.
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// A vector wider than the registers would be summed through the stack, which is slower than memory.
#if defined(__AVX512F__)
#define LANES 8
#elif defined(__AVX2__)
#define LANES 4
#else
#define LANES 2
#endif
typedef long Line __attribute__((vector_size(8 * LANES)));
enum { kRounds = 5, kTries = 3 };

// Every thread runs `body`. Returns the shortest time, since whatever else runs can only add to it.
static double seconds(void (*body)(void)) {
  double best = INFINITY;
  for (int try = 0; try < kTries; try++) {
    const double start = omp_get_wtime();
#pragma omp parallel
    body();
    best = fmin(best, omp_get_wtime() - start);
  }
  return best;
}

static const size_t kBytes = 1ul << 30, kTaskBytes = 4 << 20;
static Line *lines;

static void fill_memory(void) {
  lines = aligned_alloc(1 << 21, kBytes);
  if (!lines) abort();
  madvise(lines, kBytes, MADV_HUGEPAGE);
#pragma omp parallel for schedule(static)
  for (size_t i = 0; i < kBytes / sizeof(Line); i++) lines[i] = (Line){0} + 1;
}

// Threads take tasks as they come free. A task is read as `streams` parts side by side, each
// prefetched `lead` bytes ahead.
__attribute__((always_inline)) static inline void read_memory(int streams, size_t lead) {
  enum { kStep = 64 / sizeof(Line) };
  const size_t length = kTaskBytes / sizeof(Line) / streams;
#pragma omp for schedule(dynamic) nowait
  for (size_t task = 0; task < kBytes / kTaskBytes; task++) {
    const Line *const first = lines + task * streams * length;
    Line sum = {0};
    for (const Line *at = first; at < first + length; at += kStep) {
#pragma GCC unroll 4
      for (int stream = 0; stream < streams; stream++) {
        if (lead) __builtin_prefetch((const char *)(at + stream * length) + lead, 0, 2);
#pragma GCC unroll 4
        for (int i = 0; i < kStep; i++) sum += at[stream * length + i];
      }
    }
    for (int lane = 0; lane < LANES; lane++)
      if (sum[lane] != (long)(streams * length)) abort();
  }
}

static void read_plainly(void) { read_memory(1, 0); }
static void read_ahead(void) { read_memory(1, 8 << 10); }
static void read_far_ahead(void) { read_memory(1, 128 << 10); }
static void read_four_streams(void) { read_memory(4, 2 << 10); }

// Which way is the fastest depends on the processor.
static double bandwidth(void) {
  return kBytes / fmin(fmin(seconds(read_plainly), seconds(read_ahead)),
                       fmin(seconds(read_far_ahead), seconds(read_four_streams)));
}

// The operands start as zeros, because subnormal numbers would slow some processors.
#ifdef __x86_64__
#define CLEAR "vzeroall"
#else
#define CLEAR "movi v14.16b,0\n movi v15.16b,0"
#endif

// Defines `name()`, which returns operations a second. One round of `code` does `operations`.
#define PEAK(name, rounds, operations, setup, code)                                     \
  static void run_##name(void) {                                                        \
    setup;                                                                              \
    for (long i = 0; i < rounds; i++) __asm__ volatile(code ::);                        \
  }                                                                                     \
  static double name(void) {                                                            \
    return (double)omp_get_max_threads() * rounds * (operations) / seconds(run_##name); \
  }

// Twelve independent accumulators hide the instruction's latency.
#define VECTOR_PEAK(name, operations, OP)                         \
  PEAK(name, 10000000, 12 * operations, __asm__ volatile(CLEAR), \
       OP(0) OP(1) OP(2) OP(3) OP(4) OP(5) OP(6) OP(7) OP(8) OP(9) OP(10) OP(11))

#if defined(__AVX512F__)
#define FMA(n) "vfmadd231ps %%zmm15,%%zmm14,%%zmm" #n "\n"
VECTOR_PEAK(fp32, 32, FMA)
#elif defined(__FMA__)
#define FMA(n) "vfmadd231ps %%ymm15,%%ymm14,%%ymm" #n "\n"
VECTOR_PEAK(fp32, 16, FMA)
#elif defined(__aarch64__)
#define FMA(n) "fmla v" #n ".4s,v14.4s,v15.4s\n"
VECTOR_PEAK(fp32, 8, FMA)
#else
#error "no arithmetic probe for this processor"
#endif

#if defined(__AVX512BF16__)
#define BF16_DOT(n) "vdpbf16ps %%zmm15,%%zmm14,%%zmm" #n "\n"
VECTOR_PEAK(bf16, 64, BF16_DOT)
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define BF16_DOT(n) "bfmmla v" #n ".4s,v14.8h,v15.8h\n"
VECTOR_PEAK(bf16, 32, BF16_DOT)
#endif

#if defined(__AVX512VNNI__)
#define INT8_DOT(n) "vpdpbusd %%zmm15,%%zmm14,%%zmm" #n "\n"
VECTOR_PEAK(int8, 128, INT8_DOT)
#elif defined(__AVXVNNI__)
#define INT8_DOT(n) "%{vex%} vpdpbusd %%ymm15,%%ymm14,%%ymm" #n "\n"
VECTOR_PEAK(int8, 64, INT8_DOT)
#elif defined(__AVX2__)
// Without VNNI, a dot product into 32 bits takes three instructions.
#define INT8_DOT(n)                                                         \
  "vpmaddubsw %%ymm15,%%ymm14,%%ymm12\n vpmaddwd %%ymm13,%%ymm12,%%ymm12\n" \
  "vpaddd %%ymm12,%%ymm" #n ",%%ymm" #n "\n"
VECTOR_PEAK(int8, 64, INT8_DOT)
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#define INT8_DOT(n) "smmla v" #n ".4s,v14.16b,v15.16b\n"
VECTOR_PEAK(int8, 64, INT8_DOT)
#elif defined(__ARM_FEATURE_DOTPROD)
#define INT8_DOT(n) "sdot v" #n ".4s,v14.16b,v15.16b\n"
VECTOR_PEAK(int8, 32, INT8_DOT)
#endif

#if defined(__AMX_BF16__) && defined(__AMX_INT8__)
#define AMX
// Linux lets a process use the tiles only after it has asked.
static int may_use_amx(void) {
  enum { kRequestPermission = 0x1023, kTileData = 18 };
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Gives the calling thread eight zeroed tiles of 16 rows of 64 bytes.
static void configure_tiles(void) {
  _Alignas(64) unsigned char config[64] = {1};
  for (int tile = 0; tile < 8; tile++) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
  __asm__ volatile("ldtilecfg %0" ::"m"(config));
}

// Four accumulators hide the instruction's latency. One instruction multiplies 16 x `depth` values
// by `depth` x 16.
#define AMX_PEAK(name, depth, op)                                     \
  PEAK(name, 1000000, 4 * 2 * 16 * 16 * depth, configure_tiles(),     \
       op " %%tmm6,%%tmm4,%%tmm0\n" op " %%tmm7,%%tmm4,%%tmm1\n"      \
       op " %%tmm6,%%tmm5,%%tmm2\n" op " %%tmm7,%%tmm5,%%tmm3\n")
AMX_PEAK(amx_bf16, 32, "tdpbf16ps")
AMX_PEAK(amx_int8, 64, "tdpbssd")
#endif

#define PRINT(name) printf(", \"" #name "\": %.4g", name())

static void print_round(void) {
  printf("{\"bandwidth\": %.4g", bandwidth());
  PRINT(fp32);
#ifdef BF16_DOT
  PRINT(bf16);
#endif
#ifdef INT8_DOT
  PRINT(int8);
#endif
#ifdef AMX
  if (may_use_amx()) PRINT(amx_bf16), PRINT(amx_int8);
#endif
  puts("}");
}

int main(void) {
  fill_memory();
  for (int round = 0; round < kRounds; round++) print_round();
}
