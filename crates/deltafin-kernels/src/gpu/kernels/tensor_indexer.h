// The indexer's scores on tensor cores, with the products of `tensor_attention.h`.
//
// A group takes 128 positions for `together` rows, and each 32 lanes take 16 heads of one of them. The
// heads are added in one order wherever a row lies in its group. The last score fills its run.
FUNC void index_scores(IN q, IN weights, IN keys, OUT out, CONTEXT(IndexScores)) {
    SHARED uint4* stages = (SHARED uint4*)scratch;
    SHARED float* sums = scratch + 2 * 4096;
    uint teams = parts(p.heads, 16), down = parts(p.rows, p.together), team = tid / 32, t = tid % 4, turn = 0;
    uint first = group % down * p.together, count = least(p.together, p.rows - first), start = group / down * 128;
    IN queries[2];
    IN rows[2];
    float factors[2], products[16][4] = {};
    UNROLL for (uint r = 0; r < 2; r++) {
        uint head = team % teams * 16 + 8 * r + tid % 32 / 4;
        uint flat = (first + least(team / teams, count - 1)) * p.heads + least(head, p.heads - 1);
        queries[r] = q + (flat * p.key_width + 4 * t), factors[r] = head < p.heads ? weights[flat] : 0.0f;
        rows[r] = keys + (least(start + tid / 4 + 64 * r, p.seen - 1) * p.stride + 4 * t);
    }
    bool works = team / teams < count;
    score(products, queries, rows, p.key_width, works, stages, turn, tid);
    if (works) {
        UNROLL for (uint i = 0; i < 32; i++) {
            float sum = fma(factors[1], rectified(products[i / 2][2 + i % 2]), factors[0] * rectified(products[i / 2][i % 2]));
            UNROLL for (uint mask = 4; mask < 32; mask *= 2) sum += SHUFFLE_XOR(sum, mask);
            if (tid % 32 < 4) sums[128 * team + i / 2 * 8 + 2 * t + i % 2] = sum;
        }
    }
    BARRIER();
    for (uint i = tid; i < 128 * count; i += WIDE) {
        float sum = 0.0f;
        for (uint part = 0; part < teams; part++) sum += sums[128 * (i / 128 * teams + part) + i % 128];
        if (start + i % 128 < parts(p.seen, RANK_RUN) * RANK_RUN) out[(first + i / 128) * p.pitch + start + i % 128] = sum;
    }
}
