// Matmuls in `f32`: all of them on Metal, and on CUDA those that `exact.h` does not take.
//
// An output is the sum, in order, of its segments. A segment is a chain of fused multiply-adds over
// 32 consecutive columns, starting from zero. `gemv` gives each segment to a thread, `gemm` gives
// each thread whole outputs, and `plain` takes any shape. All three give the same bits.

#define SEGMENT 32
// The 32-bit words that hold a segment's weights.
#define WORDS(format) ((format) == MXFP4 ? 4 : (format) == INT8 ? 8 : (format) == BF16 ? 16 : 32)
#define MATMUL_PARAMS BANK_PARAMS, IN x, INDICES gather, OUT out, CONTEXT(Matmul)

// The weight at `index` of those that `word` holds. An MXFP4 code's bits are moved into a 16-bit
// float as they are, which makes it 2^14 times too small.
FUNC float weight_in(uint format, uint word, uint index) {
    if (format == BF16) return from_bits(index == 1 ? word & 0xffff0000u : word << 16);
    if (format == INT8) return signed_byte(word, index);
    if (format == F32) return from_bits(word);
    uint bytes = index % 2 == 1 ? blend(0x80808080u, word, word >> 3) : blend(0x80808080u, word << 4, word << 1);
    return half_of((index % 4 < 2 ? bytes << 8 : bytes) & 0x8e008e00u, index >= 4);
}

// What an MXFP4 segment is multiplied by. Weights beyond 2^113 come out as infinite.
FUNC float segment_scale(uint exponent) { return from_bits(least(exponent + 14, 255) << 23); }

template <uint FORMAT> FUNC void load_segment(BYTES at, PRIVATE uint* words) {
    UNROLL for (uint i = 0; i < WORDS(FORMAT); i += 4) {
        uint4 four = load_words(at + 4 * i);
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
}

template <uint FORMAT> FUNC float weight_at(PRIVATE const uint* words, uint column) {
    const uint each = SEGMENT / WORDS(FORMAT);
    return weight_in(FORMAT, words[column / each], column % each);
}

FUNC void spread(float4 four, PRIVATE float* to) { to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w; }

FUNC uint job_of(CONSTANT Matmul& p, uint group) {
    uint job = 0;
    UNROLL for (uint step = JOBS / 2; step > 0; step /= 2) job += p.jobs[job + step].first_group <= group ? step : 0;
    return job;
}

// These use the names that all matmul kernels share.
#define WEIGHTS (BANK(job.weights) + job.weights_at + (ulong)(batch / p.sharing) * p.weights_batch)
#define SCALES (BANK(job.scales) + job.scales_at + (ulong)(batch / p.sharing) * p.scales_batch)
#define X_ROW(item) \
    (x + (ulong)(p.gathers ? gather[job.first_x + (item)] : job.first_x + (item)) * p.x_stride + batch * p.x_batch)
#define OUT_ROW(item) (out + job.out_at + (ulong)(item) * job.out_stride + batch * p.out_batch)

// For a few rows of x. A thread keeps one segment of x in registers and takes it down the group's
// share of the matrix. `lanes` neighbours form a team that reads whole matrix rows. After each
// round, a thread for each of its rows adds up the segments. If `gated`, each round is run on the next
// job too, and the two results are joined.
template <uint FORMAT> FUNC void gemv(MATMUL_PARAMS) {
    const uint AT_ONCE = FORMAT == MXFP4 ? 4 : 32 / WORDS(FORMAT);
    uint number = job_of(p, group);
    CONSTANT Job& job = p.jobs[number];
    uint place = group - job.first_group, shares = parts(job.outputs, p.share);
    uint item = place % job.count, batch = place / job.count / shares;
    uint first = place / job.count % shares * p.share, end = least(first + p.share, job.outputs);
    uint segments = p.depth / SEGMENT, team = tid / p.lanes, lane = tid % p.lanes, pitch = p.lanes | 1;
    BYTES weights = WEIGHTS;
    BYTES scales = SCALES;
#define PREFETCH_ROWS(from, count)                                                   \
    if ((from) < end) {                                                              \
        uint rows = least(count, end - (from));                                      \
        prefetch(weights + (from) * p.row_bytes, rows * p.row_bytes);                \
        if (FORMAT == MXFP4) prefetch(scales + (from) * segments, rows * segments);  \
    }

    // Weights do not depend on the kernel before, so memory can be busy while that ends.
    if (tid == 0 && item == 0) PREFETCH_ROWS(first, p.teams * AT_ONCE)
    await_predecessor();
    GLOBAL const float4* row_of_x = (GLOBAL const float4*)X_ROW(item);

    float xs[SEGMENT];
    float gate = 0.0f;
    for (uint top = first, branch = 0; top < end;) {
        uint height = least(p.teams * ROUND_ROWS, end - top);
        if (p.gated) {
            CONSTANT Job& job = p.jobs[number + branch];
            weights = WEIGHTS, scales = SCALES;
        }
        float total = 0.0f;
        for (uint start = 0; start < segments; start += p.lanes) {
            uint segment = start + lane;
            if (team < p.teams && segment < segments) {
                if (top == first || segments > p.lanes) {
                    UNROLL for (uint i = 0; i < SEGMENT / 4; i++) spread(row_of_x[segment * (SEGMENT / 4) + i], xs + 4 * i);
                }
                BYTES my_weights = weights + segment * (4 * WORDS(FORMAT));
                BYTES my_scales = scales + segment;
                for (uint row = team * AT_ONCE; row < height; row += p.teams * AT_ONCE) {
                    uint words[AT_ONCE][WORDS(FORMAT)], exponents[AT_ONCE];
                    UNROLL for (uint r = 0; r < AT_ONCE; r++) {
                        uint at = least(top + row + r, end - 1);
                        load_segment<FORMAT>(my_weights + (ulong)at * p.row_bytes, words[r]);
                        exponents[r] = FORMAT == MXFP4 ? my_scales[(ulong)at * segments] : 0;
                    }
                    // Only if a team spans the row: longer ones would crowd the cache.
                    if (lane + 1 == segments && item == 0) PREFETCH_ROWS(top + row + p.teams * AT_ONCE, AT_ONCE)
                    UNROLL for (uint r = 0; r < AT_ONCE; r++) {
                        float sum = 0.0f;
                        UNROLL for (uint i = 0; i < SEGMENT; i++) sum = fma(weight_at<FORMAT>(words[r], i), xs[i], sum);
                        scratch[(row + r) * pitch + lane] = FORMAT == MXFP4 ? sum * segment_scale(exponents[r]) : sum;
                    }
                }
            }
            BARRIER();
            if (tid < height) {
                uint count = least(p.lanes, segments - start);
                _Pragma("unroll 16") for (uint i = 0; i < count; i++) total += scratch[tid * pitch + i];
            }
            BARRIER();
        }
        if (FORMAT == INT8 && tid < height) total *= ((IN)scales)[top + tid];
        if (branch < p.gated) {
            gate = total, branch = 1;
            continue;
        }
        if (tid < height) OUT_ROW(item)[top + tid] = p.gated ? joined(gate, total, p.gate_cap, p.up_cap) : total;
        top += p.teams * ROUND_ROWS, branch = 0;
    }
#undef PREFETCH_ROWS
}

// Where a tile of x keeps column `4 * four + k`. Eight lanes that store one `k` hit eight banks.
#define ITEM_ROW(four, k) ((8 * (k) + (four)) * ITEM_PITCH)

// Adds one segment to the first ITEMS of a thread's 8 by 8 `totals`. Its items lie in two fours, 32
// apart, and its outputs in two that are 16 apart.
template <uint FORMAT, uint ITEMS>
FUNC void add_segment(SHARED float* items, SHARED float* outputs, SHARED float* scales, PRIVATE float* totals) {
    float sums[ITEMS * 8], a[8], w[8];
    UNROLL for (uint i = 0; i < ITEMS * 8; i++) sums[i] = 0.0f;
    // Unrolled further, the loop outgrows the instruction cache.
    _Pragma("unroll 4") for (uint four = 0; four < SEGMENT / 4; four++) {
        UNROLL for (uint k = 0; k < 4; k++) {
            UNROLL for (uint side = 0; side < 2; side++) {
                if (4 * side < ITEMS) spread(*(SHARED float4*)(items + ITEM_ROW(four, k) + 32 * side), a + 4 * side);
                spread(*(SHARED float4*)(outputs + (4 * four + k) * TILE_PITCH + 16 * side), w + 4 * side);
            }
            UNROLL for (uint n = 0; n < ITEMS * 8; n++) {
                uint i = n / 8 % 2 == 1 ? n ^ 7 : n;  // To and fro, so that each step keeps an operand.
                sums[i] = fma(w[i % 8], a[i / 8], sums[i]);
            }
        }
    }
    if (FORMAT == MXFP4) {
        UNROLL for (uint side = 0; side < 2; side++) spread(*(SHARED float4*)(scales + 16 * side), w + 4 * side);
    }
    UNROLL for (uint i = 0; i < ITEMS * 8; i++) totals[i] += FORMAT == MXFP4 ? sums[i] * w[i % 8] : sums[i];
}

// For many rows of x. A group computes TILE_ITEMS by TILE_OUTPUTS, and a thread 8 by 8 of them. One
// segment of both sides is decoded into `scratch` while the next is on its way from memory.
// If TRANSPOSED, the sum runs down the matrix's columns, and x is padded with zeros to whole segments.
template <uint FORMAT, bool TRANSPOSED> FUNC void gemm(MATMUL_PARAMS) {
    SHARED float* tile_w = scratch;
    SHARED float* tile_x = tile_w + SEGMENT * TILE_PITCH;
    SHARED float* tile_scales = tile_x + SEGMENT * ITEM_PITCH;

    CONSTANT Job& job = p.jobs[job_of(p, group)];
    uint place = group - job.first_group, down = parts(job.count, TILE_ITEMS), across = parts(job.outputs, TILE_OUTPUTS);
    uint first_item = place % down * TILE_ITEMS, first_output = place / down % across * TILE_OUTPUTS;
    uint batch = place / down / across % p.batches, span = place / down / across / p.batches;
    uint begin = span * p.span, end = least(begin + p.span, p.depth);

    // What this thread fetches. Beyond the edges it repeats the last row, whose results are dropped.
    uint output = TRANSPOSED ? least(first_output + tid / 32 * SEGMENT, job.outputs - SEGMENT)
                             : least(first_output + tid, job.outputs - 1);
    BYTES weights = WEIGHTS + (TRANSPOSED ? output / SEGMENT * (4 * WORDS(FORMAT)) : output * p.row_bytes);
    BYTES scales = SCALES;
    // A thread's items are every eighth, so that a tile with few is less work for all threads alike.
    IN rows_of_x[4];
    UNROLL for (uint i = 0; i < 4; i++) {
        rows_of_x[i] = X_ROW(least(first_item + tid / 8 % 8 + 8 * i + tid / 64 * 32, job.count - 1)) + tid % 8 * 4;
    }
    uint words[WORDS(FORMAT)], scale = 0;
    float xs[16];
#define FETCH(column)                                                                                   \
    {                                                                                                   \
        uint row = least((column) + tid % 32, end - 1);                                                 \
        load_segment<FORMAT>(weights + (TRANSPOSED ? row * p.row_bytes : (column) / 8 * WORDS(FORMAT)), words); \
        if (FORMAT == MXFP4) scale = scales[(output * p.depth + (column)) / SEGMENT];                   \
        if (FORMAT == INT8 && TRANSPOSED) scale = ((INDICES)scales)[row];                               \
        UNROLL for (uint i = 0; i < 4; i++) spread(*(GLOBAL const float4*)(rows_of_x[i] + (column)), xs + 4 * i); \
    }

    // What it computes. Neighbouring lanes share either their items or their outputs, which halves
    // the time of their reads from `scratch`.
    uint item = tid / 2 % 2 + tid % 32 / 8 * 2, left = tid / 32 * 32 + (tid % 2 + tid / 4 % 2 * 2) * 4;
    uint items = job.count - first_item;
    float totals[64];
    UNROLL for (uint i = 0; i < 64; i++) totals[i] = 0.0f;

    FETCH(begin)
    for (uint column = begin; column < end; column += SEGMENT) {
        if (TRANSPOSED) {
            SHARED float4* to = (SHARED float4*)(tile_w + tid % 32 * TILE_PITCH + tid / 32 * SEGMENT);
            UNROLL for (uint i = 0; i < SEGMENT / 4; i++) {
                float w[4];
                UNROLL for (uint j = 0; j < 4; j++) {
                    w[j] = weight_at<FORMAT>(words, 4 * i + j);
                    if (FORMAT == INT8) w[j] *= from_bits(scale);
                }
                to[i] = FLOAT4(w[0], w[1], w[2], w[3]);
            }
        } else {
            UNROLL for (uint i = 0; i < SEGMENT; i++) tile_w[i * TILE_PITCH + tid] = weight_at<FORMAT>(words, i);
        }
        UNROLL for (uint k = 0; k < 4; k++) {
            *(SHARED float4*)(tile_x + ITEM_ROW(tid % 8, k) + tid / 8 * 4) = FLOAT4(xs[k], xs[4 + k], xs[8 + k], xs[12 + k]);
        }
        if (FORMAT == MXFP4) tile_scales[tid] = segment_scale(scale);
        BARRIER();
        if (column + SEGMENT < end) FETCH(column + SEGMENT)

        if (items > 48) add_segment<FORMAT, 8>(tile_x + 4 * item, tile_w + left, tile_scales + left, totals);
        else if (items > 32) add_segment<FORMAT, 6>(tile_x + 4 * item, tile_w + left, tile_scales + left, totals);
        else if (items > 16) add_segment<FORMAT, 4>(tile_x + 4 * item, tile_w + left, tile_scales + left, totals);
        else add_segment<FORMAT, 2>(tile_x + 4 * item, tile_w + left, tile_scales + left, totals);
        BARRIER();
    }
#undef FETCH

    UNROLL for (uint j = 0; j < 8; j++) {
        uint at = first_output + left + j / 4 * 16 + j % 4;
        if (at >= job.outputs) continue;
        float factor = FORMAT == INT8 && !TRANSPOSED ? ((IN)scales)[at] : 1.0f;
        UNROLL for (uint i = 0; i < 8; i++) {
            if (item + 8 * i < items) (OUT_ROW(first_item + item + 8 * i) + (ulong)span * p.out_span)[at] = totals[8 * i + j] * factor;
        }
    }
}

// For shapes that are not whole segments, and weights that are not aligned. A thread has one output.
FUNC void plain(MATMUL_PARAMS) {
    CONSTANT Job& job = p.jobs[job_of(p, group)];
    uint place = group - job.first_group, each = parts(job.count * job.outputs, NARROW);
    uint index = place % each * NARROW + tid, batch = place / each % p.batches, span = place / each / p.batches;
    uint item = index / job.outputs, output = index % job.outputs, end = least(span * p.span + p.span, p.depth);
    if (item >= job.count) return;
    BYTES weights = WEIGHTS;
    BYTES scales = SCALES;
    IN row_of_x = X_ROW(item);

    uint bits = WORDS(p.format);
    float total = 0.0f;
    for (uint start = span * p.span; start < end; start += SEGMENT) {
        float sum = 0.0f;
        for (uint k = start; k < least(start + SEGMENT, end); k++) {
            uint row = p.transposed ? k : output, column = p.transposed ? output : k, word = 0;
            for (uint byte = 0; byte < parts(bits, 8); byte++) word |= uint(weights[row * p.row_bytes + column * bits / 8 + byte]) << 8 * byte;
            float weight = weight_in(p.format, word, p.format == MXFP4 ? column % 2 : 0);
            if (p.format == INT8 && p.transposed) weight *= ((IN)scales)[row];
            sum = fma(weight, row_of_x[k], sum);
        }
        total += p.format == MXFP4 ? sum * segment_scale(scales[(output * p.depth + start) / SEGMENT]) : sum;
    }
    if (p.format == INT8 && !p.transposed) total *= ((IN)scales)[output];
    (OUT_ROW(item) + (ulong)span * p.out_span)[output] = total;
}
