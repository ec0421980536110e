// Kimi Delta Attention. A state is `S[head][value][key]`, then the last raw inputs as
// `[q, k, v][age][channel]`. The old state is only read, and is all zeros if `fresh`.

// One head of one row: convolved q, k and v, the decay and the write strength, in that order and
// each padded with zeros to whole fours.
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
    uint width = parts(p.dim, 4) * 4;
    if (tid >= width) return;

    IN bias = weights + 3 * channels * p.taps;
    float logit = tid < p.dim ? bias[channels + head] * (decay[row * channels + channel] + bias[channel]) : 0.0f;
    tokens += (ulong)group * (4 * width + 4);
    tokens[tid] = mixed[0] * (1.0f / sqrt(float(p.dim)) / sqrt(q_squares + p.eps));
    tokens[width + tid] = mixed[1] * (1.0f / sqrt(k_squares + p.eps));
    tokens[2 * width + tid] = mixed[2];
    tokens[3 * width + tid] = exponential(p.lower_bound * logistic(logit));
    if (tid == 0) tokens[4 * width] = logistic(strength[group]);
}

// What a lane of the scan needs of one row.
struct Token {
    float q[8], k[8], alpha[8], v[4], beta;
};

FUNC void load_token(PRIVATE Token& to, IN token, uint width, uint first_key, uint first_column) {
    UNROLL for (uint i = 0; i < 2; i++) {
        if (first_key + 64 * i >= width) continue;
        IN at = token + first_key + 64 * i;
        spread(*(GLOBAL const float4*)at, to.q + 4 * i);
        spread(*(GLOBAL const float4*)(at + width), to.k + 4 * i);
        spread(*(GLOBAL const float4*)(at + 3 * width), to.alpha + 4 * i);
    }
    spread(*(GLOBAL const float4*)(token + 2 * width + least(first_column, width - 4)), to.v);
    to.beta = token[4 * width];
}

// Sums four values over 16 lanes. Each lane gets the sum of the one that `lane % 4` names.
FUNC float sum_of_own(PRIVATE const float* values, uint lane) {
    bool odd = lane % 2 == 1, upper = lane % 4 >= 2;
    float a = (odd ? values[1] : values[0]) + SHUFFLE_XOR(odd ? values[0] : values[1], 1);
    float b = (odd ? values[3] : values[2]) + SHUFFLE_XOR(odd ? values[2] : values[3], 1);
    float sum = (upper ? b : a) + SHUFFLE_XOR(upper ? a : b, 2);
    sum += SHUFFLE_XOR(sum, 4);
    return sum + SHUFFLE_XOR(sum, 8);
}

// Takes in one row, and returns the output that `sum_of_own` gives this lane.
FUNC float advance(PRIVATE float (*s)[8], PRIVATE const Token& token, uint lane) {
    float sums[4];
    UNROLL for (uint c = 0; c < 4; c++) {
        sums[c] = 0.0f;
        UNROLL for (uint i = 0; i < 8; i++) s[c][i] *= token.alpha[i], sums[c] = fma(token.k[i], s[c][i], sums[c]);
    }
    UNROLL for (uint i = 0; i < 16; i++) sums[i % 4] += SHUFFLE_XOR(sums[i % 4], 1u << i / 4);
    UNROLL for (uint c = 0; c < 4; c++) {
        float delta = token.beta * (token.v[c] - sums[c]);
        sums[c] = 0.0f;
        UNROLL for (uint i = 0; i < 8; i++) s[c][i] = fma(token.k[i], delta, s[c][i]), sums[c] = fma(token.q[i], s[c][i], sums[c]);
    }
    return sum_of_own(sums, lane);
}

// The delta rule, row after row. Each 16 lanes keep four value columns of S in registers, and a lane
// two fours of their keys. The next row is on its way from memory meanwhile.
FUNC void kda_scan(IN tokens, IN before, OUT after, OUT out, CONTEXT(KdaScan)) {
    uint each = parts(p.dim, SCAN_COLUMNS), head = group / each, lane = tid % 16, width = parts(p.dim, 4) * 4;
    uint first = group % each * SCAN_COLUMNS + tid / 16 * 4, pitch = p.heads * (4 * width + 4);
    if (first - tid % 32 / 16 * 4 >= p.dim) return;
    float s[4][8];
    UNROLL for (uint i = 0; i < 32; i++) {
        uint column = first + i / 8, key = 4 * lane + i % 8 / 4 * 64 + i % 4;
        s[i / 8][i % 8] = p.fresh || column >= p.dim || key >= p.dim ? 0.0f : before[(head * p.dim + column) * p.dim + key];
    }
    tokens += head * (4 * width + 4), out += head * p.dim + first + lane;
    Token two[2] = {};
    load_token(two[0], tokens, width, 4 * lane, first);
    for (uint pair = 0; pair < p.rows; pair += 2) {
        UNROLL for (uint i = 0; i < 2; i++) {
            uint row = pair + i;
            if (row >= p.rows) break;
            if (tid == 0 && group % each == 0 && row + 8 < p.rows) prefetch((BYTES)(tokens + (row + 8) * pitch), 16 * width + 16);
            load_token(two[1 - i], tokens + least(row + 1, p.rows - 1) * pitch, width, 4 * lane, first);
            float read = advance(s, two[i], lane);
            if (lane < 4 && first + lane < p.dim) out[row * p.heads * p.dim] = read;
        }
    }
    UNROLL for (uint i = 0; i < 32; i++) {
        uint column = first + i / 8, key = 4 * lane + i % 8 / 4 * 64 + i % 4;
        if (column < p.dim && key < p.dim) after[(head * p.dim + column) * p.dim + key] = s[i / 8][i % 8];
    }
}
