// Apple's matmuls, on its 8 by 8 `simdgroup_matrix`. They are a library of their own, which the
// start-up check compares with the kernels of `matmul.h`.
//
// A product of two such matrices is a chain of fused multiply-adds, so four in a row from zero are one
// segment, and the bits are those of `matmul.h`. Each of 32 lanes holds two neighbours in a row.

typedef simdgroup_float8x8 Fragment;

FUNC uint lane_row(uint tid) { return tid % 32 / 16 * 4 + tid / 2 % 4; }
FUNC uint lane_column(uint tid) { return tid / 8 % 2 * 4 + tid % 2 * 2; }

FUNC void set_pair(PRIVATE Fragment& to, float left, float right) {
    to.thread_elements()[0] = left;
    to.thread_elements()[1] = right;
}

// Adds one segment to the first DOWN of a simdgroup's 4 by 2 fragments, which lie 16 items and 8
// outputs apart. The pointers are at this lane's values in the first of them.
template <uint FORMAT, bool TRANSPOSED, uint DOWN>
FUNC void add_fragments(SHARED float* items, SHARED float* outputs, SHARED float* scales, PRIVATE float* totals) {
    const uint TO_OUTPUT = TRANSPOSED ? 1 : SIDE_PITCH, TO_COLUMN = TRANSPOSED ? SIDE + 4 : 1;
    Fragment sums[DOWN * 2], x, w[2];
    UNROLL for (uint i = 0; i < DOWN * 2; i++) set_pair(sums[i], 0.0f, 0.0f);
    UNROLL for (uint column = 0; column < SEGMENT; column += 8) {
        UNROLL for (uint j = 0; j < 2; j++) {
            SHARED float* at = outputs + 8 * j * TO_OUTPUT + column * TO_COLUMN;
            set_pair(w[j], at[0], at[TO_OUTPUT]);
        }
        UNROLL for (uint i = 0; i < DOWN; i++) {
            SHARED float* at = items + 16 * i * SIDE_PITCH + column;
            set_pair(x, at[0], at[1]);
            UNROLL for (uint j = 0; j < 2; j++) simdgroup_multiply_accumulate(sums[2 * i + j], x, w[j], sums[2 * i + j]);
        }
    }
    UNROLL for (uint i = 0; i < DOWN * 4; i++) {
        float sum = sums[i / 2].thread_elements()[i % 2];
        totals[i] += FORMAT == MXFP4 ? sum * scales[i % 4 / 2 * 8 + i % 2] : sum;
    }
}

// As `gemm`, for SIDE items by SIDE outputs. A thread holds 16 totals, 16 sums and 6 operands, and up
// to 17 values of the next segment, so 24 simdgroups fit in a core's registers and threadgroup memory.
template <uint FORMAT, bool TRANSPOSED> FUNC void tile(MATMUL_PARAMS) {
    SHARED float* tile_x = scratch;
    SHARED float* tile_w = tile_x + SIDE * SIDE_PITCH;
    SHARED float* tile_scales = tile_w + SIDE * SIDE_PITCH;

    CONSTANT Job& job = p.jobs[job_of(p, group)];
    uint place = group - job.first_group, down = parts(job.count, SIDE), across = parts(job.outputs, SIDE);
    uint first_item = place % down * SIDE, first_output = place / down % across * SIDE;
    uint batch = place / down / across % p.batches, span = place / down / across / p.batches;
    uint begin = span * p.span, end = least(begin + p.span, p.depth), items = least(job.count - first_item, SIDE);

    // A thread fetches eight neighbours of each side. Beyond the edges it repeats the last, whose
    // results are dropped.
    uint line = tid / 4, eight = tid % 4 * 8;
    uint output = TRANSPOSED ? least(first_output + tid % 8 * 8, job.outputs - 8) : least(first_output + line, job.outputs - 1);
    BYTES weights = WEIGHTS + (TRANSPOSED ? output / 8 * WORDS(FORMAT) : output * p.row_bytes + eight / 8 * WORDS(FORMAT));
    BYTES scales = SCALES;
    IN row_of_x = X_ROW(first_item + least(line, items - 1)) + eight;
    uint words[WORDS(FORMAT) / 4], scale = 0;
    float4 xs[2];
#define FETCH(column)                                                                                          \
    {                                                                                                          \
        uint row = least((column) + tid / 8, end - 1);                                                         \
        INDICES from = (INDICES)(weights + (TRANSPOSED ? row * p.row_bytes : (column) / 8 * WORDS(FORMAT)));   \
        UNROLL for (uint i = 0; i < WORDS(FORMAT) / 4; i++) words[i] = from[i];                                \
        if (FORMAT == MXFP4) scale = scales[(output * p.depth + (column)) / SEGMENT];                          \
        if (FORMAT == INT8 && TRANSPOSED) scale = ((INDICES)scales)[row];                                      \
        UNROLL for (uint i = 0; i < 2; i++) xs[i] = ((GLOBAL const float4*)(row_of_x + (column)))[i];          \
    }

    // The two halves of the group take every other eight items, so that a tile with few is less work for both.
    uint top = tid / 128 * 8, left = tid / 32 % 4 * 16;
    uint fragments = items > top && first_output + left < job.outputs ? parts(items - top, 16) : 0;
    top += lane_row(tid), left += lane_column(tid);
    SHARED float* my_x = tile_x + top * SIDE_PITCH + lane_column(tid);
    SHARED float* my_w = tile_w + (TRANSPOSED ? lane_row(tid) * (SIDE + 4) + left : left * SIDE_PITCH + lane_row(tid));
    float totals[16];
    UNROLL for (uint i = 0; i < 16; i++) totals[i] = 0.0f;

    FETCH(begin)
    for (uint column = begin; column < end; column += SEGMENT) {
        SHARED float4* to = (SHARED float4*)(tile_w + (TRANSPOSED ? tid / 8 * (SIDE + 4) + tid % 8 * 8 : line * SIDE_PITCH + eight));
        UNROLL for (uint i = 0; i < 2; i++) {
            float w[4];
            UNROLL for (uint j = 0; j < 4; j++) {
                w[j] = weight_at<FORMAT>(words, 4 * i + j);
                if (FORMAT == INT8 && TRANSPOSED) w[j] *= from_bits(scale);
            }
            to[i] = FLOAT4(w[0], w[1], w[2], w[3]);
            ((SHARED float4*)(tile_x + line * SIDE_PITCH + eight))[i] = xs[i];
        }
        if (FORMAT == MXFP4 && eight == 0) tile_scales[line] = segment_scale(scale);
        BARRIER();
        if (column + SEGMENT < end) FETCH(column + SEGMENT)

        if (fragments == 4) add_fragments<FORMAT, TRANSPOSED, 4>(my_x, my_w, tile_scales + left, totals);
        else if (fragments == 3) add_fragments<FORMAT, TRANSPOSED, 3>(my_x, my_w, tile_scales + left, totals);
        else if (fragments == 2) add_fragments<FORMAT, TRANSPOSED, 2>(my_x, my_w, tile_scales + left, totals);
        else if (fragments == 1) add_fragments<FORMAT, TRANSPOSED, 1>(my_x, my_w, tile_scales + left, totals);
        BARRIER();
    }
#undef FETCH

    UNROLL for (uint i = 0; i < 16; i++) {
        uint item = top + i / 4 * 16, at = first_output + left + i % 4 / 2 * 8 + i % 2;
        if (item >= items || at >= job.outputs) continue;
        float factor = FORMAT == INT8 && !TRANSPOSED ? ((IN)scales)[at] : 1.0f;
        (OUT_ROW(first_item + item) + (ulong)span * p.out_span)[at] = totals[i] * factor;
    }
}

// The weights in columns `column` and `column + 1` of the eight that `words` hold.
template <uint FORMAT> FUNC void decode_pair(PRIVATE Fragment& to, PRIVATE const uint* words, uint column) {
    uint word = FORMAT == MXFP4 ? words[0] >> 4 * column
              : FORMAT == INT8  ? (column < 4 ? words[0] : words[1]) >> 8 * (column % 4)
                                : ONE_OF_4(column / 2, words[0], words[1], words[2], words[3]);
    set_pair(to, weight_in(FORMAT, word, 0), weight_in(FORMAT, word, 1));
}

// For up to eight rows of x. Each simdgroup goes along eight matrix rows, and decodes each weight once,
// straight into a fragment. The group keeps STRIP_COLUMNS of x in `scratch`, as `[column][item]`.
template <uint FORMAT> FUNC void strip(MATMUL_PARAMS) {
    const uint AT_ONCE = FORMAT == BF16 ? 2 : 4;
    CONSTANT Job& job = p.jobs[job_of(p, group)];
    uint place = group - job.first_group, across = parts(job.outputs, NARROW / 4), batch = place / across;
    uint at = place % across * (NARROW / 4) + tid / 32 * 8 + lane_row(tid), output = least(at, job.outputs - 1);
    uint segments = p.depth / SEGMENT, pair = lane_column(tid);
    BYTES weights = WEIGHTS + output * p.row_bytes;
    BYTES scales = SCALES;
    IN row_of_x = X_ROW(least(tid % 8, job.count - 1));

    float totals[2] = {0.0f, 0.0f};
    for (uint start = 0; start < p.depth; start += STRIP_COLUMNS) {
        uint columns = least(STRIP_COLUMNS, p.depth - start);
        for (uint column = tid / 8 * 4; column < columns; column += NARROW / 2) {
            float four[4];
            spread(*(GLOBAL const float4*)(row_of_x + start + column), four);
            UNROLL for (uint i = 0; i < 4; i++) scratch[(column + i) * 8 + tid % 8] = four[i];
        }
        BARRIER();
        for (uint column = 0; column < columns; column += AT_ONCE * SEGMENT) {
            uint words[AT_ONCE][WORDS(FORMAT)], exponents[AT_ONCE];
            UNROLL for (uint s = 0; s < AT_ONCE; s++) {
                uint segment = least((start + column) / SEGMENT + s, segments - 1);
                load_segment<FORMAT>(weights + segment * (4 * WORDS(FORMAT)), words[s]);
                exponents[s] = FORMAT == MXFP4 ? scales[output * segments + segment] : 0;
            }
            UNROLL for (uint s = 0; s < AT_ONCE; s++) {
                if (column + s * SEGMENT >= columns) break;
                Fragment sums, w, x;
                set_pair(sums, 0.0f, 0.0f);
                UNROLL for (uint i = 0; i < 4; i++) {
                    SHARED float* items = scratch + (column + s * SEGMENT + 8 * i + lane_row(tid)) * 8 + pair;
                    decode_pair<FORMAT>(w, words[s] + i * (WORDS(FORMAT) / 4), pair);
                    set_pair(x, items[0], items[1]);
                    simdgroup_multiply_accumulate(sums, w, x, sums);
                }
                UNROLL for (uint i = 0; i < 2; i++) {
                    float sum = sums.thread_elements()[i];
                    totals[i] += FORMAT == MXFP4 ? sum * segment_scale(exponents[s]) : sum;
                }
            }
        }
        BARRIER();
    }
    UNROLL for (uint i = 0; i < 2; i++) {
        if (at >= job.outputs || pair + i >= job.count) continue;
        OUT_ROW(pair + i)[at] = FORMAT == INT8 ? totals[i] * ((IN)scales)[at] : totals[i];
    }
}
