// Stands in for `kernels/instructions.h`, which describes each function.

typedef uint uint2 __attribute__((ext_vector_type(2)));

FUNC int dot4(uint a, uint b, int sum) {
    for (uint i = 0; i < 32; i += 8) sum += int((signed char)(a >> i)) * int((signed char)(b >> i));
    return sum;
}

inline __attribute__((noinline)) uint pick_bytes(uint low, uint high, uint indices) {
    uint bytes = 0;
    for (uint i = 0; i < 4; i++) {
        uint index = indices >> 4 * i, byte = (index & 4 ? high : low) >> 8 * (index & 3) & 255;
        bytes |= (index & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    return bytes;
}

FUNC uint shift_left(uint value, uint count) { return count < 32 ? value << count : 0; }
FUNC uint4 load_once(BYTES at) { return load_words(at); }
FUNC void prefetch_line(IN) {}

FUNC void start_copy(SHARED uchar* to, BYTES from) {
    for (uint i = 0; i < 4; i++) ((SHARED uint*)to)[i] = ((INDICES)from)[i];
}

FUNC void commit_copies() {}
template <uint LEFT> FUNC void await_copies() {}

FUNC int add_word(uint a, uint b, int sum) { return dot4(a, b, sum); }

FUNC float add_word(uint a, uint b, float sum) {
    return fma(half_of(a, true), half_of(b, true), fma(half_of(a, false), half_of(b, false), sum));
}

template <class T> __attribute__((noinline)) void multiply_words(PRIVATE T* sums, uint4 a, uint b0, uint b1) {
    device const uint* lanes = host_share(a.x, a.y, a.z, a.w, b0, b1);
    uint g = host_thread() % 32 / 4, t = host_thread() % 4;
    for (uint i = 0; i < 4; i++) {
        T sum = 0;
        for (uint word = 0; word < 8; word++) {
            uint of_a = lanes[6 * (4 * g + word % 4) + word / 4 * 2 + i / 2];
            sum = add_word(of_a, lanes[6 * (4 * (2 * t + i % 2) + word % 4) + 4 + word / 4], sum);
        }
        sums[i] += sum;
    }
}

FUNC void multiply_bytes(PRIVATE int* sums, uint4 a, uint b0, uint b1) { multiply_words(sums, a, b0, b1); }
FUNC void multiply_halves(PRIVATE float* sums, uint4 a, uint b0, uint b1) { multiply_words(sums, a, b0, b1); }
FUNC uint to_halves(float low, float high) { return as_type<uint>(half2{half(low), half(high)}); }
FUNC uint shrink_halves(uint pair) { return to_halves(half_of(pair, false) / 2048, half_of(pair, true) / 2048); }
