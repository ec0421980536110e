// NVIDIA's instructions that the integer and tensor-core kernels use. `host/instructions.h` does the
// same on the processor.

// `sum` plus the products of four pairs of signed bytes.
FUNC int dot4(uint a, uint b, int sum) { return __dp4a((int)a, (int)b, sum); }

// For each of the low four nibbles of `indices`, a byte of `low` and `high`. A nibble whose top bit is
// set gives that byte's sign in every bit.
FUNC uint pick_bytes(uint low, uint high, uint indices) {
    uint bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(indices));
    return bytes;
}

// Zero from 32 on.
FUNC uint shift_left(uint value, uint count) { return __funnelshift_lc(0, value, count); }

#if __CUDA_ARCH__ >= 800

// For weights, which would only push the digits out of L1.
FUNC uint4 load_once(const uchar* at) {
    uint4 v;
    asm("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at));
    return v;
}

FUNC void prefetch_line(const float* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Starts copying 16 bytes into threadgroup memory.
FUNC void start_copy(uchar* to, const uchar* from) {
    uint address = (uint)__cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from));
}

FUNC void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until only this thread's last LEFT commits are under way.
template <uint LEFT> FUNC void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }

// 32 lanes add the product of a 16-row matrix `a` and an 8-column matrix `b` to `sums`. Lane 4g + t holds:
//   of `a`, words t (`x` and `y`) and 4 + t (`z` and `w`) of rows g (`x` and `z`) and g + 8,
//   of `b`, words t and 4 + t of column g,
//   of `sums`, columns 2t and 2t + 1 of row g, and then of row g + 8.
FUNC void multiply_bytes(int* sums, uint4 a, uint b0, uint b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same for words of two 16-bit floats.
FUNC void multiply_halves(float* sums, uint4 a, uint b0, uint b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

FUNC uint to_halves(float low, float high) {
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Both halves times 2^-11. It is volatile so that the results are made where they are used, and
// are not all kept in registers.
FUNC uint shrink_halves(uint pair) {
    asm volatile("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x10001000u));
    return pair;
}

#endif
