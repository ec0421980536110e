// Operations in which each row stands alone. In a sum over a row, thread t takes the elements
// t, t + WIDE and so on, in order.

// Loads are issued this many at a time, since a lone row leaves nothing else to hide their delay.
#define AHEAD 16

FUNC void load_ahead(IN row, uint start, uint width, PRIVATE float* values) {
    UNROLL for (uint i = 0; i < AHEAD; i++) values[i] = start + i * WIDE < width ? row[start + i * WIDE] : 0.0f;
}

// Each 32 lanes take a run as short as a head.
FUNC void short_rms_norm(IN x, IN weight, OUT out, CONTEXT(ShortRmsNorm)) {
    uint run = group * (WIDE / 32) + tid / 32, lane = tid % 32;
    if (run >= p.runs) return;
    x += run * p.width, out += run * p.width;
    float values[SHORT_RUN / 32], squares = 0.0f;
    UNROLL for (uint i = 0; i < SHORT_RUN / 32; i++) values[i] = lane + 32 * i < p.width ? x[lane + 32 * i] : 0.0f;
    UNROLL for (uint i = 0; i < SHORT_RUN / 32; i++) squares = fma(values[i], values[i], squares);
    float factor = 1.0f / sqrt(lane_sum(squares) / float(p.width) + p.eps);
    UNROLL for (uint i = 0; i < SHORT_RUN / 32; i++) {
        if (lane + 32 * i < p.width) out[lane + 32 * i] = weight[lane + 32 * i] * (values[i] * factor);
    }
}

FUNC void rms_norm(IN x, IN weight, OUT out, CONTEXT(RmsNorm)) {
    x += (ulong)group * p.width, out += (ulong)group * p.width;
    float values[AHEAD], weights[AHEAD], squares = 0.0f;
    for (uint start = tid; start < p.width; start += AHEAD * WIDE) {
        load_ahead(x, start, p.width, values);
        UNROLL for (uint i = 0; i < AHEAD; i++) squares = fma(values[i], values[i], squares);
    }
    float factor = 1.0f / sqrt(group_sum(squares, scratch, tid, WIDE) / float(p.width) + p.eps);
    for (uint start = tid; start < p.width; start += AHEAD * WIDE) {
        load_ahead(x, start, p.width, values);
        load_ahead(weight, start, p.width, weights);
        UNROLL for (uint i = 0; i < AHEAD; i++) {
            if (start + i * WIDE < p.width) out[start + i * WIDE] = weights[i] * (values[i] * factor);
        }
    }
}

// AttnRes, first half: `query · unit(v)` for one row of one of the bank's inputs.
FUNC void mix_scores(BANK_PARAMS, IN query, OUT scores, CONTEXT(MixScores)) {
    IN v = (IN)BANK(group % p.inputs) + (ulong)(group / p.inputs) * p.width;
    float values[AHEAD], weights[AHEAD], squares = 0.0f, along = 0.0f;
    for (uint start = tid; start < p.width; start += AHEAD * WIDE) {
        load_ahead(v, start, p.width, values);
        load_ahead(query, start, p.width, weights);
        UNROLL for (uint i = 0; i < AHEAD; i++) {
            squares = fma(values[i], values[i], squares);
            along = fma(values[i], weights[i], along);
        }
    }
    squares = group_sum(squares, scratch, tid, WIDE);
    along = group_sum(along, scratch + WIDE / 32, tid, WIDE);
    if (tid == 0) scores[group] = along * (1.0f / sqrt(squares / float(p.width) + p.eps));
}

// AttnRes, second half: the inputs, weighted by the softmax of their scores.
FUNC void mix_inputs(BANK_PARAMS, IN scores, OUT out, CONTEXT(MixInputs)) {
    uint index = group * WIDE + tid;
    if (index >= p.len) return;
    float shares[BANK_SIZE], values[BANK_SIZE], top = MINUS_INFINITY, total = 0.0f, sum = 0.0f;
    UNROLL for (uint i = 0; i < BANK_SIZE; i++) {
        shares[i] = i < p.inputs ? scores[index / p.width * p.inputs + i] : MINUS_INFINITY;
        values[i] = i < p.inputs ? ((IN)BANK(i))[index] : 0.0f;
    }
    UNROLL for (uint i = 0; i < BANK_SIZE; i++) top = shares[i] > top ? shares[i] : top;
    UNROLL for (uint i = 0; i < BANK_SIZE; i++) {
        if (i >= p.inputs) break;
        float share = exponential(shares[i] - top);
        total += share, sum = fma(share, values[i], sum);
    }
    out[index] = sum / total;
}

FUNC void add(IN a, IN b, OUT out, CONTEXT(Elementwise)) {
    uint index = group * WIDE + tid;
    if (index < p.len) out[index] = a[index] + b[index];
}

FUNC void sigmoid_gate(IN x, IN gate, OUT out, CONTEXT(Elementwise)) {
    uint index = group * WIDE + tid;
    if (index < p.len) out[index] = x[index] * logistic(gate[index]);
}

// Joins a gated MLP's branches, which lie one after the other. Caps of zero mean SiLU.
FUNC void join(IN branches, OUT out, CONTEXT(Join)) {
    uint index = group * WIDE + tid;
    if (index >= p.len) return;
    float gate = branches[index], up = branches[p.len + index];
    if (p.gate_cap == 0.0f) out[index] = gate * logistic(gate) * up;
    else out[index] = p.gate_cap * hyperbolic_tangent(gate / p.gate_cap) * logistic(gate) * (p.up_cap * hyperbolic_tangent(up / p.up_cap));
}

// Turns the last `2 · pairs` values of each head: neighbours if `adjacent`, and otherwise halves.
FUNC void turn(IN x, IN turns, OUT out, CONTEXT(Turn)) {
    uint index = group * WIDE + tid, kept = p.head - 2 * p.pairs;
    if (index >= p.len) return;
    if (index % p.head < kept) {
        out[index] = x[index];
        return;
    }
    uint at = index % p.head - kept, pair = p.adjacent ? at / 2 : at % p.pairs, apart = p.adjacent ? 1 : p.pairs;
    turns += index / p.width * 2 * p.pairs;
    float cosine = turns[pair], sine = turns[p.pairs + pair];
    bool second = p.adjacent ? at % 2 == 1 : at >= p.pairs;
    out[index] = second ? x[index - apart] * sine + x[index] * cosine : x[index] * cosine - x[index + apart] * sine;
}

// Copies runs of `width` values between two spacings.
FUNC void copy_runs(IN from, OUT to, CONTEXT(CopyRuns)) {
    uint index = group * WIDE + tid, run = index / p.width, at = index % p.width;
    if (index < p.len) to[p.to_at + run * p.to_stride + at] = from[p.from_at + run * p.from_stride + at];
}

// Turns one query's scores into weights, and those of positions that it cannot see into zeros.
FUNC void softmax(OUT scores, CONTEXT(Softmax)) {
    scores += (ulong)group * p.stride;
    uint seen = p.first_sees + group / p.heads * p.causal;
    float top = MINUS_INFINITY, total = 0.0f;
    UNROLL_8 for (uint i = tid; i < seen; i += WIDE) top = scores[i] * p.scale > top ? scores[i] * p.scale : top;
    top = group_top(top, scratch, tid, WIDE);
    UNROLL_8 for (uint i = tid; i < seen; i += WIDE) total += exponential(scores[i] * p.scale - top);
    total = group_sum(total, scratch + WIDE / 32, tid, WIDE);
    UNROLL_8 for (uint i = tid; i < p.stride; i += WIDE) scores[i] = i < seen ? exponential(scores[i] * p.scale - top) / total : 0.0f;
}

FUNC void add_spans(IN spans, OUT out, CONTEXT(AddSpans)) {
    uint index = group * WIDE + tid;
    if (index >= p.len) return;
    float sum = 0.0f;
    UNROLL_8 for (uint span = 0; span < p.spans; span++) sum += spans[(ulong)span * p.len + index];
    out[index] = sum;
}

// A row's weighted sum of its experts' outputs. `terms` has a place and a weight for each.
FUNC void add_experts(IN outputs, INDICES terms, OUT out, CONTEXT(AddExperts)) {
    uint index = group * WIDE + tid;
    if (index >= p.len) return;
    terms += p.terms_at + index / p.width * 2 * p.top_k;
    float sum = 0.0f;
    _Pragma("unroll 16") for (uint i = 0; i < p.top_k; i++) {
        sum = fma(from_bits(terms[2 * i + 1]), outputs[(ulong)terms[2 * i] * p.width + index % p.width], sum);
    }
    out[index] = sum;
}

// A row's best experts: their ids as floats, then their weights. The lower id wins a tie.
FUNC void route(IN logits, IN bias, OUT out, CONTEXT(Route)) {
    logits += (ulong)group * p.experts, out += (ulong)group * 2 * p.top_k;
    // Keys are ordered as the scores are. Zero marks an expert that is taken.
    SHARED uint* keys = (SHARED uint*)scratch;
    SHARED uint* chosen = keys + MOST_EXPERTS;
    SHARED float* weights = scratch + MOST_EXPERTS + WIDE;
    for (uint i = tid; i < p.experts; i += WIDE) {
        uint bits = to_bits((p.sigmoid ? logistic(logits[i]) + bias[i] : logits[i]) + 0.0f);
        uint key = bits >> 31 ? ~bits : bits | 0x80000000u;
        keys[i] = key == 0 ? 1 : key;
    }
    BARRIER();
    if (tid < 32) {
        for (uint rank = 0; rank < p.top_k; rank++) {
            uint best = 0, id = 0;
            UNROLL_8 for (uint i = tid; i < p.experts; i += 32) {
                uint key = keys[i];
                id = key > best ? i : id, best = key > best ? key : best;
            }
            UNROLL for (uint mask = 16; mask > 0; mask >>= 1) {
                uint other = SHUFFLE_XOR(best, mask), other_id = SHUFFLE_XOR(id, mask);
                if (other > best || (other == best && other_id < id)) best = other, id = other_id;
            }
            if (id % 32 == tid) keys[id] = 0, chosen[rank] = id;
        }
    }
    BARRIER();
    if (tid < p.top_k) {
        float logit = logits[chosen[tid]];
        weights[tid] = p.sigmoid ? logistic(logit) : exponential(logit - logits[chosen[0]]);
    }
    BARRIER();
    if (tid >= p.top_k) return;
    float sum = 0.0f;
    for (uint i = 0; i < p.top_k; i++) sum += weights[i];
    out[tid] = float(chosen[tid]);
    out[p.top_k + tid] = weights[tid] / (sum + 1e-20f) * p.total;
}
