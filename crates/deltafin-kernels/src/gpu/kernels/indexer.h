// K3.1's indexer. It gives positions as floats, and NaN for all those of a row that has a score of NaN.

// Whatever `chosen` is, the result lies within the cache.
FUNC uint position_of(float chosen, uint positions) { return chosen >= 0.0f && chosen < float(positions) ? uint(chosen) : 0; }

// Lets NaN through.
FUNC float rectified(float x) { return x < 0.0f ? 0.0f : x; }

// Each 32 lanes take a row.
FUNC void centred_norm(IN x, IN weight, IN shift, OUT out, CONTEXT(CentredNorm)) {
    uint row = group * (WIDE / 32) + tid / 32, lane = tid % 32;
    if (row >= p.rows) return;
    x += row * p.width, out += row * p.width;
    float sum = 0.0f, squares = 0.0f;
    for (uint i = lane; i < p.width; i += 32) sum += x[i];
    float mean = lane_sum(sum) / float(p.width);
    for (uint i = lane; i < p.width; i += 32) squares = fma(x[i] - mean, x[i] - mean, squares);
    float factor = 1.0f / sqrt(lane_sum(squares) / float(p.width) + p.eps);
    for (uint i = lane; i < p.width; i += 32) out[i] = fma(weight[i], (x[i] - mean) * factor, shift[i]);
}

// A thread has one score, and adds up its heads' products in order. The last score fills its run.
FUNC void add_heads(IN products, IN weights, OUT scores, CONTEXT(AddHeads)) {
    uint index = group * WIDE + tid, width = parts(p.seen, RANK_RUN) * RANK_RUN, row = index / width, position = index % width;
    if (row >= p.rows) return;
    products += row * p.heads * p.pitch + least(position, p.seen - 1), weights += row * p.heads;
    float sum = 0.0f;
    UNROLL_8 for (uint head = 0; head < p.heads; head++) sum = fma(weights[head], rectified(products[head * p.pitch]), sum);
    scores[row * p.pitch + position] = sum;
}

#define NAN_RANK 0xffffffffu

// Numbers that are ordered as the RANK_RUN scores from `start` on are, with both zeros equal. Positions that
// are not seen get zero, which is below every score.
FUNC void load_ranks(IN scores, uint start, uint seen, PRIVATE uint* ranks) {
    float values[RANK_RUN];
    GLOBAL const float4* from = (GLOBAL const float4*)(scores + (start < seen ? start : 0));
    UNROLL for (uint i = 0; i < RANK_RUN / 4; i++) spread(from[i], values + 4 * i);
    UNROLL for (uint i = 0; i < RANK_RUN; i++) {
        uint bits = to_bits(values[i]), size = bits & 0x7fffffffu;
        uint rank = size > 0x7f800000u ? NAN_RANK : bits >> 31 ? 0x80000000u - size : 0x80000000u + size;
        ranks[i] = start + i < seen ? rank : 0;
    }
}

// The sum of `value` over the threads before this one. `total` becomes that over all. Every thread of
// the group must call this.
FUNC uint sum_before(uint value, PRIVATE uint& total, SHARED uint* sums, uint tid) {
    uint before = 0;
    UNROLL for (uint mask = 1; mask < 32; mask *= 2) {
        uint other = SHUFFLE_XOR(value, mask);
        before += tid & mask ? other : 0, value += other;
    }
    if (tid % 32 == 0) sums[tid / 32] = value;
    BARRIER();
    total = 0;
    UNROLL for (uint i = 0; i < WIDE / 32; i++) before += i < tid / 32 ? sums[i] : 0, total += sums[i];
    BARRIER();
    return before;
}

// A group takes a row. It finds the rank of the last score to keep, eleven bits at a time, by counting
// those that match it so far. Then it writes out, in order, the positions above that and the first that tie.
FUNC void choose_positions(IN scores, OUT out, CONTEXT(ChoosePositions)) {
    const uint OWN_BINS = RANK_BINS / WIDE;
    SHARED uint* bins = (SHARED uint*)scratch;
    SHARED uint* sums = bins + RANK_BINS;
    SHARED uint* found = sums + WIDE / 32;
    scores += (ulong)group * p.pitch, out += (ulong)group * p.top_k;
    uint seen = p.first_sees + group, cut = 0, known = 0, ties = p.top_k, total, ranks[RANK_RUN];
    bool has_nan = false;
    for (uint digit = 0; digit < 3; digit++) {
        // The last digit overlaps the one before it by a bit.
        uint shift = digit == 0 ? 21 : digit == 1 ? 10 : 0;
        UNROLL for (uint i = 0; i < OWN_BINS; i++) bins[i * WIDE + tid] = 0;
        BARRIER();
        for (uint start = tid * RANK_RUN; start < seen; start += WIDE * RANK_RUN) {
            load_ranks(scores, start, seen, ranks);
            UNROLL for (uint i = 0; i < RANK_RUN; i++) {
                has_nan = has_nan || ranks[i] == NAN_RANK;
                if ((ranks[i] & known) == cut) count_one(bins + (ranks[i] >> shift) % RANK_BINS);
            }
        }
        BARRIER();
        uint top = RANK_BINS - 1 - tid * OWN_BINS, own = 0;
        UNROLL for (uint i = 0; i < OWN_BINS; i++) own += bins[top - i];
        uint above = sum_before(own, total, sums, tid);
        UNROLL for (uint i = 0; i < OWN_BINS; i++) {
            if (above < ties && ties <= above + bins[top - i]) found[0] = top - i, found[1] = ties - above;
            above += bins[top - i];
        }
        BARRIER();
        cut |= found[0] << shift, known |= (RANK_BINS - 1) << shift, ties = found[1];
    }

    sum_before(has_nan ? 1 : 0, total, sums, tid);
    if (total > 0) {
        for (uint i = tid; i < p.top_k; i += WIDE) out[i] = from_bits(0x7fc00000u);
        return;
    }
    uint all_above = 0, all_tied = 0;
    for (uint first = 0; first < seen; first += WIDE * RANK_RUN) {
        // The low half counts those above the cut, and the high half those at it.
        uint start = first + tid * RANK_RUN, own = 0;
        load_ranks(scores, start, seen, ranks);
        UNROLL for (uint i = 0; i < RANK_RUN; i++) own += ranks[i] > cut ? 1 : ranks[i] == cut ? 0x10000 : 0;
        uint before = sum_before(own, total, sums, tid), above = all_above + before % 0x10000, tied = all_tied + before / 0x10000;
        UNROLL for (uint i = 0; i < RANK_RUN; i++) {
            if (ranks[i] > cut || (ranks[i] == cut && tied < ties)) out[above + least(tied, ties)] = float(start + i);
            above += ranks[i] > cut ? 1 : 0, tied += ranks[i] == cut ? 1 : 0;
        }
        all_above += total % 0x10000, all_tied += total / 0x10000;
    }
}

#undef NAN_RANK

// Copies the entry of each chosen position, four floats to a thread.
FUNC void gather_entries(IN entries, IN chosen, OUT out, CONTEXT(GatherEntries)) {
    uint index = group * WIDE + tid;
    if (index >= p.fours) return;
    float at = chosen[index / p.entry_fours];
    float4 four = ((GLOBAL const float4*)entries)[position_of(at, p.positions) * p.entry_fours + index % p.entry_fours];
    ((GLOBAL float4*)out)[index] = at >= 0.0f ? four : FLOAT4(at, at, at, at);
}
