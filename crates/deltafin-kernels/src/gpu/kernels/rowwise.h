// Operations in which each row stands alone. In a sum over a row, thread t takes the elements
// t, t + WIDE and so on, in order.

// Loads are issued this many at a time, since a lone row leaves nothing else to hide their delay.
#define AHEAD 16

FUNC void load_ahead(IN row, uint start, uint width, PRIVATE float* values) {
    UNROLL for (uint i = 0; i < AHEAD; i++) values[i] = start + i * WIDE < width ? row[start + i * WIDE] : 0.0f;
}

// Each 32 lanes take a run as short as a head. If `gated`, it is then multiplied by σ(gate).
FUNC void short_rms_norm(IN x, IN weight, IN gate, OUT out, CONTEXT(ShortRmsNorm)) {
    uint run = group * (WIDE / 32) + tid / 32, lane = tid % 32;
    if (run >= p.runs) return;
    x += run * p.width, gate += run * p.width, out += run * p.width;
    float values[SHORT_RUN / 32], squares = 0.0f;
    UNROLL for (uint i = 0; i < SHORT_RUN / 32; i++) values[i] = lane + 32 * i < p.width ? x[lane + 32 * i] : 0.0f;
    UNROLL for (uint i = 0; i < SHORT_RUN / 32; i++) squares = fma(values[i], values[i], squares);
    float factor = 1.0f / sqrt(lane_sum(squares) / float(p.width) + p.eps);
    UNROLL for (uint i = 0; i < SHORT_RUN / 32; i++) {
        uint at = lane + 32 * i;
        if (at < p.width) out[at] = weight[at] * (values[i] * factor) * (p.gated ? logistic(gate[at]) : 1.0f);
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

// With this many loads at a time, a row of K3's width is a single round.
#define MIX_AHEAD 28
#define EACH_AHEAD(at) UNROLL for (uint i = 0, at = start; i < MIX_AHEAD; i++, at += WIDE)
#define MIX_INPUT(n) (p.adds && (n) + 1 == p.inputs ? (IN)sum : (IN)BANK(n) + row)

// AttnRes and the norm after it: the bank's inputs, weighted by the softmax of `query · unit(v)`. If it
// `adds`, `addend` is first added to the last input, and that goes to `sum`. A thread reads back only
// what it has written itself.
FUNC void mix_norm(BANK_PARAMS, IN addend, IN query, IN weight, OUT sum, OUT out, CONTEXT(MixNorm)) {
    const uint TEAMS = WIDE / 32;
    ulong row = (ulong)group * p.width;
    addend += row, sum += row, out += row;
    float values[MIX_AHEAD], others[MIX_AHEAD];
    for (uint start = tid; p.adds && start < p.width; start += MIX_AHEAD * WIDE) {
        IN last = (IN)BANK(p.inputs - 1) + row;
        EACH_AHEAD(at) values[i] = at < p.width ? last[at] + addend[at] : 0.0f;
        EACH_AHEAD(at) if (at < p.width) sum[at] = values[i];
    }

    SHARED float* scores = scratch + 2 * TEAMS * (BANK_SIZE + 1);
    for (uint input = 0; input < p.inputs; input++) {
        IN v = MIX_INPUT(input);
        float squares = 0.0f, along = 0.0f;
        for (uint start = tid; start < p.width; start += MIX_AHEAD * WIDE) {
            EACH_AHEAD(at) values[i] = at < p.width ? v[at] : 0.0f, others[i] = at < p.width ? query[at] : 0.0f;
            EACH_AHEAD(at) squares = fma(values[i], values[i], squares), along = fma(values[i], others[i], along);
        }
        squares = lane_sum(squares), along = lane_sum(along);
        if (tid % 32 == 0) scratch[2 * TEAMS * input + tid / 32] = squares, scratch[2 * TEAMS * input + TEAMS + tid / 32] = along;
    }
    BARRIER();
    if (tid < p.inputs) {
        float squares = 0.0f, along = 0.0f;
        for (uint i = 0; i < TEAMS; i++) squares += scratch[2 * TEAMS * tid + i], along += scratch[2 * TEAMS * tid + TEAMS + i];
        scores[tid] = along * (1.0f / sqrt(squares / float(p.width) + p.eps));
    }
    BARRIER();

    float top = MINUS_INFINITY, squares = 0.0f;
    for (uint input = 0; input < p.inputs; input++) top = scores[input] > top ? scores[input] : top;
    for (uint start = tid; start < p.width; start += MIX_AHEAD * WIDE) {
        float total = 0.0f;
        EACH_AHEAD(at) others[i] = 0.0f;
        for (uint input = 0; input < p.inputs; input++) {
            IN v = MIX_INPUT(input);
            EACH_AHEAD(at) values[i] = at < p.width ? v[at] : 0.0f;
            float share = exponential(scores[input] - top);
            total += share;
            EACH_AHEAD(at) others[i] = fma(share, values[i], others[i]);
        }
        EACH_AHEAD(at) others[i] /= total, squares = fma(others[i], others[i], squares);
        EACH_AHEAD(at) if (at < p.width) out[at] = others[i];
    }
    float factor = 1.0f / sqrt(group_sum(squares, scratch + 2 * TEAMS * BANK_SIZE, tid, WIDE) / float(p.width) + p.eps);
    for (uint start = tid; start < p.width; start += MIX_AHEAD * WIDE) {
        EACH_AHEAD(at) values[i] = at < p.width ? weight[at] * (out[at] * factor) : 0.0f;
        EACH_AHEAD(at) if (at < p.width) out[at] = values[i];
    }
}

FUNC void add(IN a, IN b, OUT out, CONTEXT(Elementwise)) {
    uint index = group * WIDE + tid;
    if (index < p.len) out[index] = a[index] + b[index];
}

FUNC void add_sum(IN x, IN a, IN b, OUT out, CONTEXT(Elementwise)) {
    uint index = group * WIDE + tid;
    if (index < p.len) out[index] = x[index] + (a[index] + b[index]);
}

FUNC void scale(IN x, OUT out, CONTEXT(Scale)) {
    uint index = group * WIDE + tid;
    if (index < p.len) out[index] = x[index] * p.factor;
}

FUNC void sigmoid_gate(IN x, IN gate, OUT out, CONTEXT(Elementwise)) {
    uint index = group * WIDE + tid;
    if (index < p.len) out[index] = x[index] * logistic(gate[index]);
}

// The CPU's two forms of u·Φ(u), operation for operation.
FUNC void gelu_tanh(IN x, OUT out, CONTEXT(Elementwise)) {
    uint index = group * WIDE + tid;
    if (index >= p.len) return;
    float u = x[index];
    out[index] = u * logistic(u * fma(u * u, 0.071354814f, 1.5957692f));
}

FUNC void gelu_erf(IN x, OUT out, CONTEXT(Elementwise)) {
    uint index = group * WIDE + tid;
    if (index >= p.len) return;
    float u = x[index], t = 1.0f / fma(u < 0.0f ? -u : u, 0.23164189f, 1.0f);
    float series = fma(fma(1.0614054f, t, -1.4531521f), t, 1.4214138f);
    series = fma(fma(series, t, -0.28449672f), t, 0.2548296f);
    float tail = 0.5f * series * t * exponential(-0.5f * u * u);
    out[index] = u * (u < 0.0f ? tail : 1.0f - tail);
}

// Joins a gated MLP's branches, which lie one after the other.
FUNC void join(IN branches, OUT out, CONTEXT(Join)) {
    uint index = group * WIDE + tid;
    if (index < p.len) out[index] = joined(branches[index], branches[p.len + index], p.gate_cap, p.up_cap);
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

FUNC void gather_rows(IN from, INDICES rows, OUT to, CONTEXT(GatherRows)) {
    uint index = group * WIDE + tid;
    if (index < p.len) to[index] = from[rows[index / p.width] * p.width + index % p.width];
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
