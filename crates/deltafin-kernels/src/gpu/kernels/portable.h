// What differs between CUDA and the Metal Shading Language. No kernel that both run does.
//
// Kernels keep to what both have: a grid of one dimension, groups of 32 lanes and threadgroup
// memory. Only an explicit `fma` fuses, so the source fixes the order of every sum.
#ifdef __CUDACC__

typedef unsigned char uchar;
typedef unsigned int uint;
typedef unsigned long long ulong;

#define FUNC __device__ __forceinline__
#define GLOBAL
#define SHARED
#define PRIVATE
#define CONSTANT const
#define BARRIER() __syncthreads()
#define SHUFFLE_XOR(value, mask) __shfl_xor_sync(0xffffffffu, value, mask)
#define FLOAT4 make_float4

FUNC float from_bits(uint bits) { return __uint_as_float(bits); }
FUNC uint to_bits(float value) { return __float_as_uint(value); }

// The bits of `a` where `mask` has ones, and elsewhere those of `b`, in one instruction.
FUNC uint blend(uint mask, uint a, uint b) {
    uint bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(bits) : "r"(a), "r"(mask), "r"(b));
    return bits;
}

// Adds one to a counter in threadgroup memory that other threads add to as well.
FUNC void count_one(uint* counter) { atomicAdd(counter, 1u); }

// Needs 16-byte alignment.
FUNC uint4 load_words(const uchar* at) { return *(const uint4*)at; }

// The conversion instruction is too slow for memory's pace, so the byte goes into the mantissa of 2^23.
FUNC float signed_byte(uint word, uint index) {
    return from_bits(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7440u | index)) - 8388736.0f;
}

FUNC float half_of(uint pair, bool high) {
    float value;
    if (high) asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(pair));
    else asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(value) : "r"(pair));
    return value;
}

// From Hopper on, a kernel is set up while the one before it runs, and waits here for its results.
// Every thread must call this before it touches a buffer that any kernel writes, which weights are not.
FUNC void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A hint to bring bytes into the cache. It may be given while they are still being written.
FUNC void prefetch(const uchar* at, uint len) {
#if __CUDA_ARCH__ >= 900
    if (len >= 16) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((ulong)at & ~15ull), "r"(len & ~15u));
#endif
}

#else

#include <metal_stdlib>
using namespace metal;
#pragma clang fp contract(off)
#ifdef __METAL_VERSION__
#pragma METAL fp contract(off)
#endif

#define FUNC inline __attribute__((always_inline))
#define GLOBAL device
#define SHARED threadgroup
#define PRIVATE thread
#define CONSTANT constant
#define BARRIER() threadgroup_barrier(mem_flags::mem_threadgroup)
#define SHUFFLE_XOR(value, mask) simd_shuffle_xor(value, ushort(mask))
#define FLOAT4(a, b, c, d) float4(a, b, c, d)

FUNC float from_bits(uint bits) { return as_type<float>(bits); }
FUNC uint to_bits(float value) { return as_type<uint>(value); }

FUNC uint blend(uint mask, uint a, uint b) { return (a & mask) | (b & ~mask); }

FUNC void count_one(threadgroup uint* counter) { atomic_fetch_add_explicit((threadgroup atomic_uint*)counter, 1u, memory_order_relaxed); }

// Needs only 4-byte alignment, which experts have as they lie in a checkpoint.
FUNC uint4 load_words(device const uchar* at) { return uint4(*(device const packed_uint4*)at); }

FUNC float signed_byte(uint word, uint index) { return float(as_type<int>(word << (24 - 8 * index)) >> 24); }

FUNC float half_of(uint pair, bool high) {
    half2 both = as_type<half2>(pair);
    return float(high ? both.y : both.x);
}

FUNC void await_predecessor() {}
FUNC void prefetch(device const uchar*, uint) {}

#endif

#define UNROLL _Pragma("unroll")
#define UNROLL_8 _Pragma("unroll 8")

#define IN GLOBAL const float*
#define INDICES GLOBAL const uint*
#define OUT GLOBAL float*
#define BYTES GLOBAL const uchar*

// The last parameters of every kernel's body.
#define CONTEXT(Params) CONSTANT Params& p, SHARED float* scratch, uint group, uint tid

// Sixteen buffers, of which a kernel picks by number. An array of them would leave the registers.
#define BANK_PARAMS                                                                  \
    BYTES b0, BYTES b1, BYTES b2, BYTES b3, BYTES b4, BYTES b5, BYTES b6, BYTES b7, \
    BYTES b8, BYTES b9, BYTES b10, BYTES b11, BYTES b12, BYTES b13, BYTES b14, BYTES b15
#define ONE_OF_4(i, a, b, c, d) (((i) & 2) ? (((i) & 1) ? d : c) : (((i) & 1) ? b : a))
#define BANK(i)                                                                      \
    ONE_OF_4((i) >> 2, ONE_OF_4(i, b0, b1, b2, b3), ONE_OF_4(i, b4, b5, b6, b7),     \
             ONE_OF_4(i, b8, b9, b10, b11), ONE_OF_4(i, b12, b13, b14, b15))
