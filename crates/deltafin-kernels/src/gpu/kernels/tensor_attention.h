// Fused softmax attention on tensor cores.
//
// Each operand is the sum of two 16-bit floats, which hold 22 bits, and three of the four products
// are kept. The second float of a key or value is 2^11 times too large, so that small entries keep
// their precision. An operand beyond 65,504 makes the result NaN.
//
// Each ATTENTION_SPAN positions, counted from the first, have a softmax of their own, and the spans
// are merged in order. A group does that as it goes, or else takes one span and leaves the rest to
// `merge_spans`. Both give the same bits.

#define LOWEST_FLOAT from_bits(0xff7fffffu)

// The highest score so far and the total of the weights.
struct Running {
    float top, total;
};

// Takes in a span. Returns the factor for what was summed before, and sets that for the span.
FUNC float merge(PRIVATE Running& running, PRIVATE const Running& span, PRIVATE float& gain) {
    float top = span.top > running.top ? span.top : running.top, fade = exponential(running.top - top);
    gain = exponential(span.top - top);
    running.top = top, running.total = fma(span.total, gain, running.total * fade);
    return fade;
}

FUNC uint split(float a, float b, float factor, PRIVATE uint& rest) {
    uint pair = to_halves(a, b);
    rest = to_halves((a - half_of(pair, false)) * factor, (b - half_of(pair, true)) * factor);
    return pair;
}

// Four terms of a key or a value, as the `b` of its first floats and then that of its second.
FUNC uint4 split_entry(float a, float b, float c, float d) {
    uint first, second, x = split(a, b, 2048.0f, first), y = split(c, d, 2048.0f, second);
    return uint4{x, y, first, second};
}

// An `a` as its first floats and its second.
struct Operand {
    uint4 high, low;
};

FUNC void split_pairs(PRIVATE Operand& to, PRIVATE const float* values) {
    uint high[4], low[4];
    UNROLL for (uint i = 0; i < 4; i++) high[i] = split(values[2 * i], values[2 * i + 1], 1.0f, low[i]);
    to.high = uint4{high[0], high[1], high[2], high[3]}, to.low = uint4{low[0], low[1], low[2], low[3]};
}

// Adds the products of one `a` and the eight `b` that lie 32 apart to `sums`.
FUNC void multiply_eight(PRIVATE float (*sums)[4], uint4 high, uint4 low, SHARED uint4* entries) {
    uint4 b[8], small = {shrink_halves(high.x), shrink_halves(high.y), shrink_halves(high.z), shrink_halves(high.w)};
    UNROLL for (uint n = 0; n < 8; n++) b[n] = entries[32 * n];
    UNROLL for (uint n = 0; n < 8; n++) multiply_halves(sums[n], low, b[n].x, b[n].y);
    UNROLL for (uint n = 0; n < 8; n++) multiply_halves(sums[n], small, b[n].z, b[n].w);
    UNROLL for (uint n = 0; n < 8; n++) multiply_halves(sums[n], high, b[n].x, b[n].y);
}

// Keys and values pass through two stages of 4,096 terms. While one is multiplied, the other is filled,
// and what comes after that is on its way from memory. No branch parts the three, so they overlap.
// Beyond the edges the last terms are repeated, whose weights are zero or whose results are dropped.
#define LOAD(to, at) spread(*(GLOBAL const float4*)(at), to)
#define NEXT_STAGE() BARRIER(), turn ^= 1024

// The scores of a lane's two `queries` for 128 keys, 32 columns at a time. Its `rows` are keys `tid / 4`
// and 64 further on, from column `tid % 4 * 4`. Threads without `works` only help to fill the stages.
FUNC void score(PRIVATE float (*scores)[4], IN PRIVATE const* queries, IN PRIVATE const* rows, uint width, bool works,
                SHARED uint4* stages, PRIVATE uint& turn, uint tid) {
    float terms[4][4], own[4][4];
    Operand a[2];
#define FETCH(column)                                                              \
    UNROLL for (uint i = 0; i < 4; i++) {                                          \
        LOAD(terms[i], rows[i % 2] + least(column, width - 32) + i / 2 * 16);      \
    }
#define FETCH_QUERIES(column)                                                      \
    UNROLL for (uint i = 0; i < 4; i++) {                                          \
        LOAD(own[i], queries[i % 2] + least(column, width - 32) + i / 2 * 16);     \
    }
#define STAGE(column)                                                              \
    {                                                                              \
        UNROLL for (uint i = 0; i < 4; i++) stages[(turn ^ 1024) + 256 * i + tid] = split_entry(terms[i][0], terms[i][1], terms[i][2], terms[i][3]); \
        FETCH((column) + 32)                                                       \
    }
    FETCH(0)
    FETCH_QUERIES(0)
    STAGE(0)
    NEXT_STAGE();
    _Pragma("unroll 1") for (uint column = 0; column < width; column += 32) {
        if (works) {
            UNROLL for (uint side = 0; side < 2; side++) {
                float pairs[8];
                UNROLL for (uint i = 0; i < 8; i++) pairs[i] = own[2 * side + i / 2 % 2][i / 4 * 2 + i % 2];
                split_pairs(a[side], pairs);
            }
            FETCH_QUERIES(column + 32)
            UNROLL for (uint eight = 0; eight < 2; eight++) {
                // A tensor core rounds its sums toward zero. In a long chain that would add up, and the
                // softmax would magnify it.
                float chains[8][4] = {};
                UNROLL for (uint side = 0; side < 2; side++) {
                    multiply_eight(chains, a[side].high, a[side].low, stages + turn + 512 * side + 256 * eight + tid % 32);
                }
                UNROLL for (uint i = 0; i < 32; i++) scores[8 * eight + i / 4][i % 4] += chains[i / 4][i % 4];
                if (eight == 0) STAGE(column + 32)
            }
        } else STAGE(column + 32)
        NEXT_STAGE();
    }
#undef FETCH
#undef FETCH_QUERIES
#undef STAGE
}

// Each 32 lanes take 16 queries of one group of heads, and a lane has two of them. If it GATHERS, a group's
// queries are of one row, whose `chosen` entries it reads where they lie, as if they were the whole cache.
template <bool GATHERS> FUNC void attend(IN q, IN entries, IN chosen, OUT out, OUT softmaxes, CONTEXT(Attend)) {
    SHARED uint4* stages = (SHARED uint4*)scratch;
    // Sixteen places for what this thread has no registers for: the scores of the first half of a span,
    // and then the second floats of its weights.
    SHARED uint4* parked = stages + 2048 + tid;
    // Where each chosen entry of the span starts.
    SHARED uint* starts = (SHARED uint*)(stages + 2048 + 16 * WIDE);
    uint tiles = parts(p.queries, p.tile), lane = tid % 32, t = tid % 4, turn = 0;
    // Late rows see the most, so they go first.
    uint first = (tiles - 1 - group % tiles) * p.tile, last = least(first + p.tile, p.queries) - 1;
    uint heads = group / tiles % p.groups, own_span = group / tiles / p.groups, pitch = p.groups * p.stride;
    uint end = p.first_sees + last / p.sharing * p.causal, flat[2], sees[2];
    bool works = first + tid / 32 * 16 <= last, exists[2], is_split = p.spans > 1;
    UNROLL for (uint r = 0; r < 2; r++) {
        uint wanted = first + tid / 32 * 16 + 8 * r + lane / 4, query = least(wanted, last);
        flat[r] = (query / p.sharing * p.groups + heads) * p.sharing + query % p.sharing;
        sees[r] = p.first_sees + query / p.sharing * p.causal, exists[r] = wanted <= last;
    }
    if (is_split) end = least(end, (own_span + 1) * ATTENTION_SPAN);
    entries += heads * p.stride, out += (ulong)own_span * p.queries * p.groups * p.value_width;
    Running running[2] = {{LOWEST_FLOAT, 0.0f}, {LOWEST_FLOAT, 0.0f}};

    for (uint start = own_span * ATTENTION_SPAN; start < end; start += ATTENTION_SPAN) {
        float factor = p.scale;
        if (GATHERS) {
            float at = chosen[first / p.sharing * p.first_sees + least(start + tid, end - 1)];
            // A position that is NaN makes the scores so.
            starts[tid] = position_of(at, p.positions) * pitch, factor = fma(at, 0.0f, factor);
            BARRIER();
        }
        float scores[16][4];
        Running span[2] = {{LOWEST_FLOAT, 0.0f}, {LOWEST_FLOAT, 0.0f}};
        _Pragma("unroll 1") for (uint from = start; from < start + ATTENTION_SPAN; from += 128) {
            IN queries[2] = {q + (flat[0] * p.key_width + 4 * t), q + (flat[1] * p.key_width + 4 * t)};
            UNROLL for (uint i = 0; i < 64; i++) scores[i / 4][i % 4] = 0.0f;
            if (from < end) {
                IN rows[2];
                UNROLL for (uint i = 0; i < 2; i++) {
                    uint key = from + tid / 4 + 64 * i;
                    rows[i] = entries + ((GATHERS ? starts[key - start] : least(key, end - 1) * p.groups * p.stride) + tid % 4 * 4);
                }
                score(scores, queries, rows, p.key_width, works, stages, turn, tid);
            }
            UNROLL for (uint i = 0; i < 64; i++) {
                uint r = i / 2 % 2;
                float value = from + i / 4 * 8 + 2 * t + i % 2 < sees[r] ? scores[i / 4][i % 4] * factor : MINUS_INFINITY;
                scores[i / 4][i % 4] = value, span[r].top = value > span[r].top ? value : span[r].top;
            }
            if (from > start) break;
            UNROLL for (uint n = 0; n < 16; n++) *(SHARED float4*)(parked + WIDE * n) = FLOAT4(scores[n][0], scores[n][1], scores[n][2], scores[n][3]);
        }

        // A stage of values is 64 columns of a quarter of the span.
        float terms[4][4];
        uint position = least(start + tid / 64 * 16 + 2 * t, end - 1), own_position = position * pitch, to_last = (end - 1 - position) * pitch;
        IN values = entries + p.value_start;
#define FETCH(column, quarter)                                                                   \
    UNROLL for (uint i = 0; i < 4; i++) {                                                        \
        uint left = least((column) + tid % 64 / 4 * 4, p.value_width - 4), at = left + own_position; \
        uint further = 64 * (quarter) + i / 2 * 8 + i % 2;                                       \
        LOAD(terms[i], values + (GATHERS ? left + starts[tid / 64 * 16 + 2 * t + further] : least(at + further * pitch, at + to_last))); \
    }
#define STAGE(column, quarter)                                                                   \
    {                                                                                            \
        UNROLL for (uint i = 0; i < 4; i++) stages[(turn ^ 1024) + (tid / 32 * 4 + i) * 32 + lane] = split_entry(terms[0][i], terms[1][i], terms[2][i], terms[3][i]); \
        FETCH((column) + ((quarter) + 1) / 4 * 64, ((quarter) + 1) % 4)                          \
    }
        FETCH(0, 0)
        UNROLL for (uint i = 0; i < 4; i++) {
            float other = SHUFFLE_XOR(span[i % 2].top, 1 + i / 2);
            span[i % 2].top = other > span[i % 2].top ? other : span[i % 2].top;
        }
        // Weights are 2^14 times too large, which the total undoes.
        uint4 high[16];
        UNROLL for (uint j = 0; j < 16; j++) {
            float weights[8];
            UNROLL for (uint i = 0; i < 2 && j < 8; i++) spread(*(SHARED float4*)(parked + WIDE * (2 * j + i)), weights + 4 * i);
            UNROLL for (uint i = 0; i < 8; i++) {
                weights[i] = exponential((j < 8 ? weights[i] : scores[j % 8 * 2 + i / 4][i % 4]) - span[i / 2 % 2].top) * 16384.0f;
                span[i / 2 % 2].total += weights[i];
            }
            Operand both;
            split_pairs(both, weights);
            high[j] = both.high, parked[WIDE * j] = both.low;
        }
        float fades[2], gains[2], inverses[2];
        UNROLL for (uint r = 0; r < 2; r++) {
            UNROLL for (uint mask = 1; mask < 4; mask *= 2) span[r].total += SHUFFLE_XOR(span[r].total, mask);
            fades[r] = merge(running[r], span[r], gains[r]);
            inverses[r] = start + ATTENTION_SPAN >= end && !is_split ? 1.0f / running[r].total : 1.0f;
            if (is_split && exists[r] && t < 2) softmaxes[2 * (own_span * p.queries * p.groups + flat[r]) + t] = t == 0 ? span[r].top : span[r].total;
        }

        STAGE(0, 0)
        NEXT_STAGE();
        _Pragma("unroll 1") for (uint column = 0; column < p.value_width; column += 64) {
            // A lane has four neighbouring columns in each four of its sums.
#define COLUMN(i) (column + (i) % 4 / 2 * 32 + 8 * t + (i) % 2 * 4)
#define IS_OURS(i) (exists[(i) / 4] && COLUMN(i) < p.value_width)
#define OUTPUTS(i) (out + flat[(i) / 4] * p.value_width + 8 * t + column + ((i) % 4 / 2 * 32 + (i) % 2 * 4))
            float sums[8][4] = {}, all[8][4] = {};
            bool adds = start > 0 && !is_split;
            UNROLL for (uint i = 0; i < 8; i += 2) {
                if (adds && IS_OURS(i)) prefetch_line(OUTPUTS(i));
            }
            UNROLL for (uint quarter = 0; quarter < 4; quarter++) {
                if (works) {
                    UNROLL for (uint j = 0; j < 4; j++) {
                        multiply_eight(sums, high[4 * quarter + j], parked[WIDE * (4 * quarter + j)], stages + turn + 256 * j + lane);
                        if (j == 2) STAGE(column + (quarter + 1) / 4 * 64, (quarter + 1) % 4)
                    }
                } else STAGE(column + (quarter + 1) / 4 * 64, (quarter + 1) % 4)
                NEXT_STAGE();
            }
            UNROLL for (uint i = 0; i < 8; i++) {
                if (adds && IS_OURS(i)) LOAD(all[i], OUTPUTS(i));
            }
            UNROLL for (uint i = 0; i < 8; i++) {
                // Hidden positions add zeros, which can only change the sign of a zero. The last term undoes that.
                UNROLL for (uint j = 0; j < 4; j++) all[i][j] = fma(fma(sums[i % 4 / 2 * 4 + j][i / 4 * 2 + i % 2], gains[i / 4], all[i][j] * fades[i / 4]), inverses[i / 4], 0.0f);
                if (IS_OURS(i)) *(GLOBAL float4*)OUTPUTS(i) = FLOAT4(all[i][0], all[i][1], all[i][2], all[i][3]);
            }
        }
    }
#undef FETCH
#undef STAGE
#undef COLUMN
#undef IS_OURS
#undef OUTPUTS
}

#undef LOAD
#undef NEXT_STAGE

// A thread has one output, and merges the spans that its query sees.
FUNC void merge_spans(IN spans, IN softmaxes, OUT out, CONTEXT(MergeSpans)) {
    uint index = group * WIDE + tid, query = index / p.width, queries = p.len / p.width;
    if (index >= p.len) return;
    Running running = {LOWEST_FLOAT, 0.0f};
    float sum = 0.0f, gain;
    UNROLL_8 for (uint span = 0; span < parts(p.first_sees + query / p.heads * p.causal, ATTENTION_SPAN); span++) {
        IN softmax = softmaxes + 2 * (span * queries + query);
        Running next = {softmax[0], softmax[1]};
        float fade = merge(running, next, gain);
        sum = fma(spans[(ulong)span * p.len + index], gain, sum * fade);
    }
    out[index] = fma(sum, 1.0f / running.total, 0.0f);
}
