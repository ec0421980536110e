// Exact integer products, as `matmul/exact` defines them, with the CPU's bits.
//
// A row of x is three planes of signed 8-bit digits, lowest first and padded with zeros to whole
// segments, and then its exponent. A byte holds the MXFP4 weights of one *window* of four exponents,
// counted down from the row's top. A kernel makes a pass for each window that its rows use, which
// is nearly always one. Two windows make a band.

#define NOT_FINITE 255u
#define NOT_A_NUMBER from_bits(0x7fc00000u)

FUNC uint most(uint a, uint b) { return a > b ? a : b; }
FUNC uint plane_of(uint depth) { return parts(depth, SEGMENT) * SEGMENT; }
FUNC uint exponent_of(BYTES digits, uint depth) { return *(INDICES)(digits + 3 * plane_of(depth)); }

// The digits of one row.
FUNC void digitise(IN x, OUT out, CONTEXT(Digitise)) {
    x += (ulong)group * p.width, out += (ulong)group * p.pitch;
    uint largest = 0, plane = plane_of(p.width) / 4;
    for (uint start = tid; start < p.width; start += AHEAD * WIDE) {
        float values[AHEAD];
        load_ahead(x, start, p.width, values);
        UNROLL for (uint i = 0; i < AHEAD; i++) largest = most(largest, to_bits(values[i]) << 1);
    }
    uint exponent = uint(group_top(float(most(largest >> 24, 32)), scratch, tid, WIDE));
    float factor = from_bits((275 - exponent) << 23);
    _Pragma("unroll 4") for (uint word = tid; word < plane; word += WIDE) {
        uint digits[3] = {0, 0, 0};
        UNROLL for (uint i = 0; i < 4; i++) {
            // Adding 1.5 · 2^23 rounds to an integer. Each digit is then taken as a byte less 128.
            float value = 4 * word + i < p.width ? x[4 * word + i] : 0.0f;
            uint bytes = (to_bits(value * factor + 12582912.0f) - 0x4b400000u + 0x808080u) ^ 0x808080u;
            UNROLL for (uint d = 0; d < 3; d++) digits[d] |= (bytes >> 8 * d & 255) << 8 * i;
        }
        UNROLL for (uint d = 0; d < 3; d++) ((GLOBAL uint*)out)[d * plane + word] = digits[d];
    }
    if (tid == 0) ((GLOBAL uint*)out)[3 * plane] = exponent;
}

// What the doubled codes of a block are multiplied by, in the window whose lowest exponent is `base`.
FUNC uint block_factor(uint exponent, uint base) { return shift_left(1, exponent - base) & 15; }
FUNC uint window_base(uint top, uint window) { return top - 4 * window - 3; }

// Four MXFP4 codes as signed bytes. Each look-up gives zeros for the codes of the other sign.
FUNC uint widen(uint codes, uint negated, uint factor) {
    uint low = 0x03020100u * factor, high = 0x0c080604u * factor;
    return (0x80808080u + pick_bytes(low, high, codes) - pick_bytes(low, high, negated)) ^ 0x80808080u;
}

FUNC void widen_word(uint codes, uint factor, PRIVATE uint* bytes) {
    uint negated = codes ^ 0x88888888u;
    bytes[0] = widen(codes, negated, factor), bytes[1] = widen(codes >> 16, negated >> 16, factor);
}

// A bit for each window that every `step`th block from `first` on uses.
FUNC ulong windows_of(BYTES scales, uint first, uint step, uint blocks, uint top) {
    ulong windows = 0;
    for (uint block = first; block < blocks; block += step) windows |= 1ul << (top - scales[block]) / 4;
    return windows;
}

FUNC ulong shuffle_long(ulong value, uint mask) {
    return SHUFFLE_XOR(uint(value), mask) | ulong(SHUFFLE_XOR(uint(value >> 32), mask)) << 32;
}

FUNC ulong lane_union(ulong bits) {
    UNROLL for (uint mask = 16; mask > 0; mask >>= 1) bits |= shuffle_long(bits, mask);
    return bits;
}

FUNC long total_of(int low, int middle, int high) { return long(low) + long(middle) * 256 + long(high) * 65536; }

// Stores an output, or adds a further band to it. `scale` is the bits of a row's scale, or its top.
template <uint FORMAT> FUNC void store_output(OUT out, long sum, uint scale, uint exponent, uint band) {
    if (FORMAT == INT8) {
        *out = float(sum) * from_bits(scale) * (exponent == NOT_FINITE ? NOT_A_NUMBER : from_bits((exponent - 21) << 23));
    } else if (scale >= 8 * band) {
        uint both = scale - 8 * band + exponent - 29;
        float value = float(sum) * from_bits(both / 2 << 23) * from_bits((both - both / 2) << 23);
        *out = (band == 0 ? 0.0f : *out) + (scale == NOT_FINITE || exponent == NOT_FINITE ? NOT_A_NUMBER : value);
    }
}

// For GPUs without int8 tensor cores, and for any shape. A team of `lanes` shares out the segments of
// four matrix rows, for up to DOT_ITEMS rows of x.
template <uint FORMAT> FUNC void dots(MATMUL_PARAMS) {
    CONSTANT Job& job = p.jobs[job_of(p, group)];
    uint place = group - job.first_group, down = parts(job.count, DOT_ITEMS), across = parts(job.outputs, p.share);
    uint first_item = place % down * DOT_ITEMS, items = job.count - first_item, batch = place / down / across;
    uint first = place / down % across * p.share + tid / p.lanes * 4, lane = tid % p.lanes;
    if (first - tid % 32 / p.lanes * 4 >= job.outputs) return;
    uint segments = parts(p.depth, SEGMENT), end = first < job.outputs ? segments : 0, rows[4], tops[4];
    BYTES weights = WEIGHTS;
    BYTES scales = SCALES;

    ulong windows = 1;
    UNROLL for (uint r = 0; r < 4; r++) {
        rows[r] = least(first + r, job.outputs - 1), tops[r] = FORMAT == INT8 ? ((INDICES)scales)[rows[r]] : 0;
        if (FORMAT == INT8) continue;
        for (uint block = lane; block < end; block += p.lanes) tops[r] = most(tops[r], scales[rows[r] * segments + block]);
        for (uint mask = p.lanes / 2; mask > 0; mask >>= 1) tops[r] = most(tops[r], SHUFFLE_XOR(tops[r], mask));
        windows |= windows_of(scales + rows[r] * segments, lane, p.lanes, end, tops[r]);
    }
    if (FORMAT == MXFP4) windows = lane_union(windows);

    for (uint band = 0; windows != 0; band++, windows >>= 2) {
        if (windows % 4 == 0) continue;
        int sums[DOT_ITEMS * 12];
        UNROLL for (uint i = 0; i < DOT_ITEMS * 12; i++) sums[i] = 0;
        _Pragma("unroll 1") for (uint lower = 0; lower < 1 + (FORMAT == MXFP4); lower++) {
            UNROLL for (uint i = 0; i < DOT_ITEMS * 12; i++) sums[i] *= 1 + 15 * lower;
            for (uint segment = lane; segment < end && (windows >> lower & 1); segment += p.lanes) {
                uint w[4][8];
                UNROLL for (uint r = 0; r < 4; r++) {
                    uint words[WORDS(FORMAT)], start = segment * 4 * WORDS(FORMAT);
                    BYTES at = weights + (ulong)rows[r] * p.row_bytes + start;
                    if (p.aligned) load_segment<FORMAT>(at, words);
                    UNROLL for (uint i = 0; i < WORDS(FORMAT); i++) {
                        if (p.aligned) continue;
                        words[i] = 0;
                        for (uint byte = 4 * i; byte < least(4 * i + 4, p.row_bytes - start); byte++) words[i] |= uint(at[byte]) << byte % 4 * 8;
                    }
                    uint factor = FORMAT == INT8 ? 0 : block_factor(scales[rows[r] * segments + segment], window_base(tops[r], 2 * band + lower));
                    UNROLL for (uint i = 0; i < WORDS(FORMAT); i++) {
                        if (FORMAT == INT8) w[r][i] = words[i];
                        else widen_word(words[i], factor, w[r] + 2 * i % 8);
                    }
                }
                UNROLL for (uint item = 0; item < DOT_ITEMS; item++) {
                    if (item >= items) continue;
                    BYTES digits = (BYTES)X_ROW(first_item + item) + segment * SEGMENT;
                    UNROLL for (uint d = 0; d < 3; d++) {
                        uint words[8];
                        load_segment<INT8>(digits + d * segments * SEGMENT, words);
                        UNROLL for (uint i = 0; i < 32; i++) {
                            PRIVATE int& sum = sums[(4 * item + i % 4) * 3 + d];
                            sum = dot4(w[i % 4][i / 4], words[i / 4], sum);
                        }
                    }
                }
            }
        }
        UNROLL for (uint i = 0; i < DOT_ITEMS * 4; i++) {
            if (i / 4 >= items) continue;
            long total = total_of(sums[3 * i], sums[3 * i + 1], sums[3 * i + 2]);
            for (uint mask = p.lanes / 2; mask > 0; mask >>= 1) total += long(shuffle_long(total, mask));
            if (lane > 0 || first + i % 4 >= job.outputs) continue;
            uint exponent = exponent_of((BYTES)X_ROW(first_item + i / 4), p.depth);
            store_output<FORMAT>(OUT_ROW(first_item + i / 4) + first + i % 4, total, tops[i % 4], exponent, band);
        }
    }
}
