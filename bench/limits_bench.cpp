/// Usage: limits_bench THREADS BYTES
///
/// Prints what this machine can do at best, as JSON: operations a second in float32 and in int8, and bytes a second
/// from a buffer of that size.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "base/pages.hpp"

namespace {

constexpr long loops = 4'000'000;
constexpr int chains = 14;

// Clears the registers, and repeats an instruction on `chains` of them, which are `\r`, so that none waits for another.
#if defined(__x86_64__)
#define DYNAMO_CHAINS(instruction)                                                                    \
  asm volatile("vzeroall\n mov %0, %%rax\n 1:\n .irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" instruction \
               "\n.endr\n dec %%rax\n jnz 1b\n vzeroall"                                              \
               :                                                                                      \
               : "i"(loops)                                                                           \
               : "rax", "cc")
#else
#define DYNAMO_CHAINS(instruction)                                                                                 \
  asm volatile(                                                                                                    \
      ".arch armv8.2-a+dotprod\n mov x9, %0\n 1:\n .irp r,16,17,18,19,20,21,22,23,24,25,26,27,28,29\n" instruction \
      "\n.endr\n subs x9, x9, 1\n bne 1b"                                                                          \
      :                                                                                                            \
      : "r"(loops)                                                                                                 \
      : "x9", "cc")
#endif

// These two return the multiply-adds of their instruction. Their callers keep nothing in vector registers.
[[gnu::noipa]] int multiply_floats() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) {
    DYNAMO_CHAINS("vfmadd231ps %%zmm14, %%zmm15, %%zmm\\r");
    return 16;
  }
  DYNAMO_CHAINS("vfmadd231ps %%ymm14, %%ymm15, %%ymm\\r");
  return 8;
#else
  DYNAMO_CHAINS("fmla v\\r\\().4s, v30.4s, v31.4s");
  return 4;
#endif
}

[[gnu::noipa]] int multiply_bytes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni")) {
    DYNAMO_CHAINS("vpdpbusd %%zmm14, %%zmm15, %%zmm\\r");
    return 64;
  }
  if (__builtin_cpu_supports("avxvnni")) {
    DYNAMO_CHAINS("%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\r");
    return 32;
  }
  DYNAMO_CHAINS("vpmaddwd %%ymm14, %%ymm15, %%ymm\\r");
  return 16;
#else
  DYNAMO_CHAINS("sdot v\\r\\().4s, v30.16b, v31.16b");
  return 16;
#endif
}

/// The highest of several tries, of the amounts that `work(thread)` returns.
double best_rate(int threads, const std::function<double(int)>& work) {
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    std::vector<double> amounts(threads);
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> running;
      running.reserve(threads);
      for (int thread = 0; thread < threads; ++thread)
        running.emplace_back([&, thread] { amounts[thread] = work(thread); });
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, amounts.front() * threads / taken.count());
  }
  return best;
}

/// Touches each cache line of two halves side by side, which keeps more reads under way.
double read_all(const std::byte* first, std::size_t bytes) {
  constexpr int passes = 4;
  for (int pass = 0; pass < passes; ++pass) {
    for (std::size_t at = 0; at < bytes / 2; at += 64) {
      for (const auto* line : {first + at, first + at + bytes / 2}) {
        __builtin_prefetch(line + 4096);
        asm volatile("" : : "r"(*line));
      }
    }
  }
  return static_cast<double>(passes * bytes);
}

}  // namespace

int main(int count, char** words) {
  if (count != 3) {
    std::fputs("usage: limits_bench THREADS BYTES\n", stderr);
    return 2;
  }
  const int threads = std::stoi(words[1]);
  const std::size_t share = std::stoull(words[2]) / threads;
  const auto memory = dynamo::map_pages(share * threads).value();
  dynamo::prefer_huge_pages(memory, share * threads);
  std::fill_n(memory.get(), share * threads, std::byte{1});
  std::printf(R"({"float32": %.4g, "int8": %.4g, "bytes": %.4g})"
              "\n",
              best_rate(threads, [](int) { return 2.0 * loops * chains * multiply_floats(); }),
              best_rate(threads, [](int) { return 2.0 * loops * chains * multiply_bytes(); }),
              best_rate(threads, [&](int thread) { return read_all(memory.get() + thread * share, share); }));
}
