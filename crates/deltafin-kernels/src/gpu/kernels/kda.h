// Kimi Delta Attention. A state is `S[head][value][key]`, then the last raw inputs as
// `[q, k, v][age][channel]`. The old state is only read, and is all zeros if `fresh`.

// One head of one row: convolved q, k and v, the decay and the write strength, in that order.
// `weights` is the taps as `[head][q, k, v][tap][channel]`, the decay's bias, and each head's rate.
FUNC void kda_prepare(IN q, IN k, IN v, IN decay, IN strength, IN weights, IN before, OUT after, OUT tokens, CONTEXT(KdaPrepare)) {
    uint row = group / p.heads, head = group % p.heads, channels = p.heads * p.dim, past = p.taps - 1;
    uint channel = head * p.dim + tid;
    float mixed[3] = {0.0f, 0.0f, 0.0f};
    if (tid < p.dim) {
        UNROLL for (uint part = 0; part < 3; part++) {
            IN raw = part == 0 ? q : part == 1 ? k : v;
            uint history = channels * p.dim + part * past * channels + channel;
            float sum = 0.0f;
            _Pragma("unroll 4") for (uint tap = 0; tap < p.taps; tap++) {
                uint at = row + tap;
                float input = at >= past ? raw[(at - past) * channels + channel] : p.fresh ? 0.0f : before[history + at * channels];
                sum = fma(weights[((head * 3 + part) * p.taps + tap) * p.dim + tid], input, sum);
                if (row + 1 == p.rows && tap > 0) after[history + (tap - 1) * channels] = input;
            }
            mixed[part] = sum * logistic(sum);
        }
    }
    float q_squares = group_sum(mixed[0] * mixed[0], scratch, tid, NARROW);
    float k_squares = group_sum(mixed[1] * mixed[1], scratch + NARROW / 32, tid, NARROW);
    if (tid >= p.dim) return;

    IN bias = weights + 3 * channels * p.taps;
    float logit = bias[channels + head] * (decay[row * channels + channel] + bias[channel]);
    tokens += (ulong)group * (4 * p.dim + 1);
    tokens[tid] = mixed[0] * (1.0f / sqrt(float(p.dim)) / sqrt(q_squares + p.eps));
    tokens[p.dim + tid] = mixed[1] * (1.0f / sqrt(k_squares + p.eps));
    tokens[2 * p.dim + tid] = mixed[2];
    tokens[3 * p.dim + tid] = exponential(p.lower_bound * logistic(logit));
    if (tid == 0) tokens[4 * p.dim] = logistic(strength[group]);
}

// The delta rule, row after row. Each 32 lanes keep four value columns of S in registers, a lane
// holding every 32nd key.
FUNC void kda_scan(IN tokens, IN before, OUT after, OUT out, CONTEXT(KdaScan)) {
    uint each = parts(p.dim, SCAN_COLUMNS), head = group / each, lane = tid % 32;
    uint first = group % each * SCAN_COLUMNS + tid / 32 * 4;
    if (first >= p.dim) return;
    float s[4][4];
    UNROLL for (uint i = 0; i < 16; i++) {
        uint column = first + i / 4, key = lane + i % 4 * 32;
        s[i / 4][i % 4] = p.fresh || column >= p.dim || key >= p.dim ? 0.0f : before[(head * p.dim + column) * p.dim + key];
    }
    for (uint row = 0; row < p.rows; row++) {
        IN token = tokens + (ulong)(row * p.heads + head) * (4 * p.dim + 1);
        float q[4], k[4], v[4], alpha[4], read[4], beta = token[4 * p.dim];
        UNROLL for (uint i = 0; i < 4; i++) {
            uint key = lane + 32 * i;
            q[i] = key < p.dim ? token[key] : 0.0f;
            k[i] = key < p.dim ? token[p.dim + key] : 0.0f;
            v[i] = token[2 * p.dim + least(first + i, p.dim - 1)];
            alpha[i] = key < p.dim ? token[3 * p.dim + key] : 0.0f;
        }
        UNROLL for (uint c = 0; c < 4; c++) {
            float recalled = 0.0f;
            UNROLL for (uint i = 0; i < 4; i++) s[c][i] *= alpha[i], recalled = fma(k[i], s[c][i], recalled);
            float delta = beta * (v[c] - lane_sum(recalled)), sum = 0.0f;
            UNROLL for (uint i = 0; i < 4; i++) s[c][i] = fma(k[i], delta, s[c][i]), sum = fma(q[i], s[c][i], sum);
            read[c] = lane_sum(sum);
        }
        if (lane < 4 && first + lane < p.dim) out[(row * p.heads + head) * p.dim + first + lane] = ONE_OF_4(lane, read[0], read[1], read[2], read[3]);
    }
    UNROLL for (uint i = 0; i < 16; i++) {
        uint column = first + i / 4, key = lane + i % 4 * 32;
        if (column < p.dim && key < p.dim) after[(head * p.dim + column) * p.dim + key] = s[i / 4][i % 4];
    }
}
