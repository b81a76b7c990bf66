// Sums of products of bytes, in 32-bit lanes. They are exact, so every form gives the same bits.
//
// A lane of `codes` is a word: four terms of one column, each its weight plus 128. Inputs are from
// -127 to 127. Instructions that only some CPUs of a backend have are written in assembly, so that
// the compiler cannot use them anywhere else.
#pragma once

typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

enum dots {
    WIDENED_DOTS, // through 16 bits, on any CPU
    NATIVE_DOTS,  // four products in one instruction: VNNI, or NEON's dot product
};

INLINE ints splat_word(const void *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return (ints){0} + word;
}

// For an instruction that is spelled in numbers, so that it asks nothing of the assembler: symbols
// for the registers of operands 0 to 2, whose names begin with `prefix`.
#define REGISTER_NUMBERS(prefix)                                                                   \
    ".irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31" \
    "; .ifc %0," prefix "\\i; .set .Lsum,\\i; .endif"                                              \
    "; .ifc %1," prefix "\\i; .set .Lweights,\\i; .endif"                                          \
    "; .ifc %2," prefix "\\i; .set .Lx,\\i; .endif\n\t.endr\n\t"

#ifdef __aarch64__
#define DOT_EXTENSION NEON_DOT

enum { CODE_BIAS = 0 }; // which `operand` leaves in a code

// A word of codes meets its inputs in so many steps, each with a word of them.
INLINE int dot_steps(enum dots dots) { return (void)dots, 1; }

INLINE ints operand(enum dots dots, ints codes, int step) {
    return (void)dots, (void)step, codes ^ (int32_t)0x80808080;
}

INLINE ints add_dots(enum dots dots, ints sum, ints weights, ints x) {
    if (dots == NATIVE_DOTS) { // sdot. An .arch directive would undo CFLAGS' for all that follows.
        __asm__(REGISTER_NUMBERS("v") ".inst 0x4E809400 + (.Lx << 16) + (.Lweights << 5) + .Lsum"
                : "+w"(sum)
                : "w"(weights), "w"(x));
        return sum;
    }
    const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)x; // two products fit in 16 bits
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    return (ints)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, vmull_high_s8(a, b)));
}

#else
#if LANES == 16
#define DOT_EXTENSION AVX512_VNNI
#elif LANES == 8
#define DOT_EXTENSION AVX_VNNI
#else
#define DOT_EXTENSION 0
#endif

enum { CODE_BIAS = 128 };

// pmaddubsw would saturate. So terms 0 and 2 meet 16-bit inputs, and then terms 1 and 3.
INLINE int dot_steps(enum dots dots) { return dots == NATIVE_DOTS ? 1 : 2; }

INLINE ints operand(enum dots dots, ints codes, int step) {
    if (dots == NATIVE_DOTS) return codes;
    return step ? (ints)((shorts)codes >> 8) : codes & 0x00FF00FF;
}

#if defined(EMULATED) || !defined(__x86_64__)
// In plain C. Inlined into every tile, it would be slow to compile.
static __attribute__((noinline)) ints plain_dots(int width, bits weights, bits x) {
    ints sum = {0};
    for (int top = 32 - width; top >= 0; top -= width)
        sum += (ints)(weights << top >> (32 - width)) * ((ints)(x << top) >> (32 - width));
    return sum;
}
#endif

INLINE ints add_dots(enum dots dots, ints sum, ints weights, ints x) {
#if defined(EMULATED) || !defined(__x86_64__)
    sum += plain_dots(8 * dot_steps(dots), (bits)weights, (bits)x);
#elif LANES == 4
    (void)dots;
    __asm__("pmaddwd %1, %0" : "+x"(x) : "x"(weights));
    sum += x;
#else
    ints products;
    if (dots == WIDENED_DOTS)
        __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                         : "+v"(sum), "=&v"(products)
                         : "v"(weights), "v"(x));
    else if (LANES == 16)
        __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    else // its VEX form, which has 16 registers, and which binutils knows only from 2.36 on
        __asm__ volatile(REGISTER_NUMBERS("%%ymm") // whose top bits the prefix has, inverted
                         ".byte 0xC4, 0xE2 - .Lsum / 8 * 128 - .Lx / 8 * 32\n\t"
                         ".byte 0x7D - .Lweights * 8, 0x50, 0xC0 + (.Lsum & 7) * 8 + (.Lx & 7)"
                         : "+x"(sum)
                         : "x"(weights), "x"(x));
#endif
    return sum;
}
#endif
