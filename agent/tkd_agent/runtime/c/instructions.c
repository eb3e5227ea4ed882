/* Asks the processor for its extensions. The tables have LLVM's names for those that it uses in numerical code
 * unasked. Others, such as the ciphers', are left out, so that a library runs on as many processors as it can. */
#include "instructions.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { YMM = 0x06, ZMM = 0xe6 }; /* the registers that the operating system must save, as XCR0 shows them */

static const struct extension {
    const char *name;
    unsigned leaf, subleaf, word, bit, saved;
} extensions[] = {
    {"sse3", 1, 0, ECX, 0, 0},           {"ssse3", 1, 0, ECX, 9, 0},          {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},        {"popcnt", 1, 0, ECX, 23, 0},        {"movbe", 1, 0, ECX, 22, 0},
    {"avx", 1, 0, ECX, 28, YMM},         {"fma", 1, 0, ECX, 12, YMM},         {"f16c", 1, 0, ECX, 29, YMM},
    {"avx2", 7, 0, EBX, 5, YMM},         {"bmi", 7, 0, EBX, 3, 0},            {"bmi2", 7, 0, EBX, 8, 0},
    {"avx512f", 7, 0, EBX, 16, ZMM},     {"avx512dq", 7, 0, EBX, 17, ZMM},    {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},    {"avx512vl", 7, 0, EBX, 31, ZMM},    {"avx512ifma", 7, 0, EBX, 21, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},   {"avx512vbmi2", 7, 0, ECX, 6, ZMM},  {"avx512vnni", 7, 0, ECX, 11, ZMM},
    {"avx512fp16", 7, 0, EDX, 23, ZMM},  {"avx512bf16", 7, 1, EAX, 5, ZMM},   {"avxvnni", 7, 1, EAX, 4, YMM},
    {"gfni", 7, 0, ECX, 8, 0},           {"lzcnt", 0x80000001, 0, ECX, 5, 0}, {"sse4a", 0x80000001, 0, ECX, 6, 0},
    {"xop", 0x80000001, 0, ECX, 11, YMM}, {"fma4", 0x80000001, 0, ECX, 16, YMM}, {"tbm", 0x80000001, 0, ECX, 21, 0},
};

static bool cpuid_has(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
           (words[word] >> bit & 1);
}

static bool has(const struct extension *extension) {
    unsigned saved = 0, high;
    if (extension->saved && cpuid_has(1, 0, ECX, 27)) __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    return (saved & extension->saved) == extension->saved &&
           cpuid_has(extension->leaf, extension->subleaf, extension->word, extension->bit);
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

static const struct extension {
    const char *name;
    unsigned long word, bit;
} extensions[] = {
    {"neon", AT_HWCAP, 1},     {"lse", AT_HWCAP, 8},      {"fullfp16", AT_HWCAP, 10}, {"rdm", AT_HWCAP, 12},
    {"dotprod", AT_HWCAP, 20}, {"sve", AT_HWCAP, 22},     {"fp16fml", AT_HWCAP, 23},  {"sve2", AT_HWCAP2, 1},
    {"i8mm", AT_HWCAP2, 13},   {"bf16", AT_HWCAP2, 14},
};

static bool has(const struct extension *extension) { return getauxval(extension->word) >> extension->bit & 1; }

#else
#error "TKD's runtime is for x86-64 and AArch64"
#endif

const char *missing_instruction(const char *wanted) {
    for (size_t n = 0; n < sizeof extensions / sizeof *extensions; n++) {
        char listed[32];
        snprintf(listed, sizeof listed, ",%s,", extensions[n].name);
        if (strstr(wanted, listed) && !has(&extensions[n])) return extensions[n].name;
    }
    return NULL;
}
