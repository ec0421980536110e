// The exact products of `exact.h` on int8 tensor cores. Rows are whole multiples of 128 columns.
//
// An exact sum leaves the order of the columns free. So a lane takes any 16 neighbouring columns of
// both sides, and nothing has to be transposed.

// Sixteen columns of two matrix rows, as the `a` of two multiplications. Words that come straight
// from a load would be moved into place anew for every multiplication, unless they have passed
// through an operation. So they are given a `zero` that the compiler cannot see.
FUNC void pair_rows(PRIVATE const uint* upper, PRIVATE const uint* lower, uint zero, PRIVATE uint4* a) {
    UNROLL for (uint i = 0; i < 2; i++) a[i] = uint4{upper[2 * i] ^ zero, lower[2 * i] ^ zero, upper[2 * i + 1] ^ zero, lower[2 * i + 1] ^ zero};
}

FUNC void spread(uint4 four, PRIVATE uint* to) { to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w; }

// Puts the scale or the top of each of a group's ROWS into `tops`, and returns the windows that they
// use. `unions` has a place for each 32 threads.
template <uint FORMAT, uint ROWS, uint THREADS>
FUNC ulong survey(BYTES scales, uint first, uint outputs, uint blocks, SHARED uint* tops, SHARED ulong* unions, uint tid) {
    const uint LANES = THREADS / ROWS;
    uint row = least(first + tid / LANES, outputs - 1), top = 0, bottom = 255;
    if (FORMAT == INT8) {
        if (tid % LANES == 0) tops[tid / LANES] = ((INDICES)scales)[row];
        return 1;
    }
    _Pragma("unroll 14") for (uint word = tid % LANES; word < blocks / 4; word += LANES) {
        uint four = ((INDICES)scales)[row * (blocks / 4) + word];
        UNROLL for (uint i = 0; i < 32; i += 8) top = most(top, four >> i & 255), bottom = least(bottom, four >> i & 255);
    }
    UNROLL for (uint mask = LANES / 2; mask > 0; mask >>= 1) top = most(top, SHUFFLE_XOR(top, mask));
    if (tid % LANES == 0) tops[tid / LANES] = top;
    ulong windows = top > bottom + 3 ? windows_of(scales + row * blocks, 0, 1, blocks, top) : 1;
    windows = lane_union(windows);
    if (tid % 32 == 0) unions[tid / 32] = windows;
    BARRIER();
    UNROLL for (uint i = 0; i < THREADS / 32; i++) windows |= unions[i];
    return windows;
}

// For a few rows of x. A group takes FEW_OUTPUTS matrix rows and eight of x, and each 32 of its threads
// take their own columns.
template <uint FORMAT, uint THREADS> FUNC void few(MATMUL_PARAMS) {
    const uint AHEAD_BYTES = FORMAT == INT8 ? 1024 : 512;
    SHARED long* partial = (SHARED long*)scratch;
    SHARED ulong* unions = (SHARED ulong*)(partial + 8 * THREADS);
    SHARED uint* tops = (SHARED uint*)(unions + 8);

    CONSTANT Job& job = p.jobs[job_of(p, group)];
    uint place = group - job.first_group, down = parts(job.count, 8), across = parts(job.outputs, FEW_OUTPUTS);
    uint first_item = place % down * 8, first = place / down % across * FEW_OUTPUTS, batch = place / down / across;
    uint items = least(job.count - first_item, 8), g = tid % 32 / 4, t = tid % 4, blocks = p.depth / SEGMENT;
    BYTES weights = WEIGHTS;
    BYTES scales = SCALES;

    // Weights do not depend on the kernel before, so memory can be busy while that ends.
    if (tid < least(FEW_OUTPUTS, job.outputs - first) && first_item == 0) prefetch(weights + (first + tid) * p.row_bytes, least(p.row_bytes, AHEAD_BYTES));
    ulong windows = survey<FORMAT, FEW_OUTPUTS, THREADS>(scales, first, job.outputs, blocks, tops, unions, tid);
    await_predecessor();
    BYTES digits = (BYTES)X_ROW(first_item + least(g, items - 1)) + (FORMAT == INT8 ? 16 : 32) * t;
    uint rows[4];
    UNROLL for (uint r = 0; r < 4; r++) rows[r] = least(first + 8 * r + g, job.outputs - 1);

    for (uint band = 0; windows != 0; band++, windows >>= 2) {
        if (windows % 4 == 0) continue;
        int sums[2][3][4] = {};
        _Pragma("unroll 1") for (uint lower = 0; lower < 1 + (FORMAT == MXFP4); lower++) {
            UNROLL for (uint i = 0; i < 24; i++) sums[i / 12][i / 4 % 3][i % 4] *= 1 + 15 * lower;
            uint bases[4];
            UNROLL for (uint r = 0; r < 4; r++) bases[r] = FORMAT == INT8 ? 0 : window_base(tops[8 * r + g], 2 * band + lower);
            for (uint column = tid / 32 * 128; column < p.depth && (windows >> lower & 1); column += 4 * THREADS) {
                uint words[4][WORDS(FORMAT)], factors[4];
                UNROLL for (uint r = 0; r < 4; r++) {
                    BYTES at = weights + (rows[r] * p.row_bytes + column / 8 * WORDS(FORMAT) + 16 * t);
                    UNROLL for (uint i = 0; i < WORDS(FORMAT) / 4; i++) spread(load_once(at + 64 * i), words[r] + 4 * i);
                    factors[r] = FORMAT == INT8 ? 0 : block_factor(scales[rows[r] * blocks + column / SEGMENT + t], bases[r]);
                }
                UNROLL for (uint side = 0; side < 2; side++) {
                    uint4 b[3], a[2];
                    UNROLL for (uint d = 0; d < 3; d++) b[d] = load_words(digits + d * p.depth + column + (FORMAT == INT8 ? 64 : 16) * side);
                    uint w[4][4];
                    UNROLL for (uint i = 0; i < 16; i++) {
                        if (FORMAT == INT8) w[i / 4][i % 4] = words[i / 4][(4 * side + i % 4) % WORDS(FORMAT)];
                        else if (i % 2 == 0) widen_word(words[i / 4][2 * side + i % 4 / 2], factors[i / 4], w[i / 4] + i % 4);
                    }
                    UNROLL for (uint m = 0; m < 2; m++) {
                        pair_rows(w[2 * m], w[2 * m + 1], FORMAT == INT8 ? p.zero : 0, a);
                        UNROLL for (uint d = 0; d < 3; d++) multiply_bytes(sums[m][d], a[0], b[d].x, b[d].y);
                        UNROLL for (uint d = 0; d < 3; d++) multiply_bytes(sums[m][d], a[1], b[d].z, b[d].w);
                    }
                }
            }
        }
        if (band > 0) BARRIER();
        UNROLL for (uint i = 0; i < 8; i++) {
            uint m = i / 4, c = i % 4, item = 2 * t + c % 2;
            if (item < items) partial[(tid / 32 * 8 + item) * 32 + 16 * m + c / 2 * 8 + g] = total_of(sums[m][0][c], sums[m][1][c], sums[m][2][c]);
        }
        BARRIER();
        for (uint item = tid / 32; item < items && first + tid % 32 < job.outputs; item += THREADS / 32) {
            uint exponent = exponent_of((BYTES)X_ROW(first_item + item), p.depth);
            long total = 0;
            UNROLL for (uint i = 0; i < THREADS / 32; i++) total += partial[(i * 8 + item) * 32 + tid % 32];
            store_output<FORMAT>(OUT_ROW(first_item + item) + first + tid % 32, total, tops[tid % 32], exponent, band);
        }
    }
}

// For many rows of x. A group takes NARROW matrix rows, 32 for each 32 lanes, and ITEMS rows of x. STAGES
// of 64 columns of both sides are on their way through `scratch` at a time.
template <uint FORMAT, uint ITEMS, uint STAGES> FUNC void many(MATMUL_PARAMS) {
    // A stage is each row's weights, in pieces of 16 bytes, and then `[digit][item][64]`.
    const uint PIECES = FORMAT == INT8 ? 4 : 2, DIGITS_AT = NARROW * 16 * PIECES, STAGE = DIGITS_AT + 3 * ITEMS * 64;
    const uint EIGHTS = ITEMS / 8, TOGETHER = 1024 / ITEMS + 1;
    SHARED uchar* stages = (SHARED uchar*)scratch;
    SHARED ulong* unions = (SHARED ulong*)(stages + STAGES * STAGE);
    SHARED uint* tops = (SHARED uint*)(unions + 8);
    SHARED uint* exponents = tops + NARROW;
    // For MXFP4, the factors of this pass as `[step][row]`: a nibble for each of the step's two blocks.
    SHARED uchar* factors = (SHARED uchar*)(exponents + ITEMS);

    // Groups that run at once share both sides in L2: about 1,024 rows of x go through the matrix together.
    CONSTANT Job& job = p.jobs[job_of(p, group)];
    uint down = parts(job.count, ITEMS), across = parts(job.outputs, NARROW), place = (group - job.first_group) % (down * across);
    uint batch = (group - job.first_group) / (down * across), earlier = place / (TOGETHER * across) * TOGETHER;
    uint together = least(TOGETHER, down - earlier), within = place - earlier * across;
    uint first_item = (earlier + within % together) * ITEMS, first = within / together * NARROW;
    uint items = least(job.count - first_item, ITEMS), rows = job.outputs - first, blocks = p.depth / SEGMENT, steps = p.depth / 64;
    uint lane = tid % 32, top_row = tid - lane;

    // What this thread fetches. Beyond the edges a stage keeps old bytes, whose results are dropped.
    BYTES weights = WEIGHTS + (first + tid / PIECES) * p.row_bytes + tid % PIECES * 16;
    BYTES digits[2];
    UNROLL for (uint i = 0; i < 2; i++) {
        uint item = (tid + i * NARROW) / 4;
        digits[i] = (BYTES)X_ROW(first_item + least(item, items - 1));
        if (tid % 4 == 0 && item < items) exponents[item] = exponent_of(digits[i], p.depth);
        digits[i] += tid % 4 * 16;
    }
#define FETCH(step, stage)                                                                                   \
    if ((step) < steps) {                                                                                    \
        SHARED uchar* to = stages + (stage) * STAGE + 16 * tid;                                              \
        UNROLL for (uint i = 0; i < NARROW * PIECES; i += NARROW) {                                          \
            if ((tid + i) / PIECES < rows) start_copy(to + 16 * i, weights + (i / PIECES * p.row_bytes + (step) * 16 * PIECES)); \
        }                                                                                                    \
        UNROLL for (uint i = 0; i < 6; i++) {                                                                \
            SHARED uchar* plane = to + DIGITS_AT + i % 3 * ITEMS * 64 + i / 3 * 16 * NARROW;                 \
            if ((tid + i / 3 * NARROW) / 4 < items) start_copy(plane, digits[i / 3] + (i % 3 * p.depth + (step) * 64)); \
        }                                                                                                    \
    }                                                                                                        \
    commit_copies();
#define MULTIPLY(has_all)                                                                                    \
    UNROLL for (uint n = 0; n < EIGHTS; n++) {                                                               \
        if (!(has_all) && 8 * n >= items) break;                                                             \
        uint4 b[3];                                                                                          \
        UNROLL for (uint d = 0; d < 3; d++) b[d] = ((SHARED uint4*)(stage + DIGITS_AT))[(d * ITEMS + 8 * n) * 4 + lane]; \
        UNROLL for (uint i = 0; i < 6; i++) multiply_bytes(sums[n][i % 2][i / 2], a[i % 2][0], b[i / 2].x, b[i / 2].y); \
        UNROLL for (uint i = 0; i < 6; i++) multiply_bytes(sums[n][i % 2][i / 2], a[i % 2][1], b[i / 2].z, b[i / 2].w); \
    }

    ulong windows = survey<FORMAT, NARROW, NARROW>(SCALES, first, job.outputs, blocks, tops, unions, tid);
    for (uint band = 0; windows != 0; band++, windows >>= 2) {
        if (windows % 4 == 0) continue;
        int sums[EIGHTS][2][3][4] = {};
        _Pragma("unroll 1") for (uint lower = 0; lower < 1 + (FORMAT == MXFP4); lower++) {
            UNROLL for (uint i = 0; i < EIGHTS * 24; i++) sums[i / 24][i / 12 % 2][i / 4 % 3][i % 4] *= 1 + 15 * lower;
            if ((windows >> lower & 1) == 0) continue;
            if (FORMAT == MXFP4) BARRIER();
            UNROLL for (uint step = 0; step + 1 < STAGES; step++) { FETCH(step, step) }
            if (FORMAT == MXFP4) {
                INDICES scales = (INDICES)(SCALES + (first + least(tid, rows - 1)) * blocks);
                uint base = window_base(tops[tid], 2 * band + lower);
                _Pragma("unroll 7") for (uint step = 0; step < steps; step += 2) {
                    uint four = scales[step / 2], all = 0;
                    UNROLL for (uint i = 0; i < 4; i++) all |= block_factor(four >> 8 * i & 255, base) << 4 * i;
                    factors[step * NARROW + tid] = uchar(all), factors[(step + 1) * NARROW + tid] = uchar(all >> 8);
                }
            }
            _Pragma("unroll 1") for (uint step = 0, turn = 0; step < steps; step++, turn = turn + 1 == STAGES ? 0 : turn + 1) {
                await_copies<STAGES - 2>();
                BARRIER();
                SHARED uchar* stage = stages + turn * STAGE;
                uint w[4][4];
                UNROLL for (uint r = 0; r < 4; r++) {
                    uint top = top_row + 8 * r;
                    if (FORMAT == INT8) {
                        spread(((SHARED uint4*)stage)[4 * top + lane], w[r]);
                    } else {
                        uint2 codes = ((SHARED uint2*)stage)[4 * top + lane];
                        uint factor = factors[step * NARROW + top + lane / 4] >> 2 * (lane & 2) & 15;
                        widen_word(codes.x, factor, w[r]), widen_word(codes.y, factor, w[r] + 2);
                    }
                }
                uint4 a[2][2];
                UNROLL for (uint m = 0; m < 2; m++) pair_rows(w[2 * m], w[2 * m + 1], FORMAT == INT8 ? p.zero : 0, a[m]);
                FETCH(step + STAGES - 1, turn == 0 ? STAGES - 1 : turn - 1)
                if (items > ITEMS - 8) { MULTIPLY(true) } else { MULTIPLY(false) }
            }
        }
        UNROLL for (uint i = 0; i < 2 * EIGHTS; i++) {
            uint n = i / 2, item = 8 * n + lane % 4 * 2 + i % 2;
            if (item >= items) continue;
            OUT outputs = OUT_ROW(first_item + item) + first;
            UNROLL for (uint r = 0; r < 4; r++) {
                uint m = r / 2, c = r % 2 * 2 + i % 2, row = top_row + 8 * r + lane / 4;
                long total = total_of(sums[n][m][0][c], sums[n][m][1][c], sums[n][m][2][c]);
                if (row < rows) store_output<FORMAT>(outputs + row, total, tops[row], exponents[item], band);
            }
        }
    }
#undef FETCH
#undef MULTIPLY
}
