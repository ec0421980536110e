// The CPU's own functions, operation for operation, and sums over a group.

#define MINUS_INFINITY from_bits(0xff800000u)

FUNC uint least(uint a, uint b) { return a < b ? a : b; }
FUNC uint parts(uint count, uint each) { return (count + each - 1) / each; }

// Lets NaN through, so that damaged weights are noticed.
FUNC float within(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// Returns e^r - 1 and sets `power` to 2^n, where x = n ln 2 + r.
FUNC float split_exp(float x, PRIVATE float& power) {
    float shifted = fma(x, 1.44269504f, 12582912.0f);
    float n = shifted - 12582912.0f;
    float r = fma(n, 2.1219444e-4f, fma(n, -355.0f / 512.0f, x));
    float series = fma(1.0f / 5040.0f, r, 1.0f / 720.0f);
    series = fma(fma(series, r, 1.0f / 120.0f), r, 1.0f / 24.0f);
    series = fma(fma(series, r, 1.0f / 6.0f), r, 0.5f);
    power = from_bits((to_bits(shifted) + 127) << 23);
    return fma(series, r * r, r);
}

FUNC float exponential(float x) {
    float power;
    float rest = split_exp(within(x, -87.0f, 88.0f), power);
    return x < -87.0f ? 0.0f : fma(power, rest, power);
}

FUNC float logistic(float x) { return 1.0f / (1.0f + exponential(-x)); }

FUNC float hyperbolic_tangent(float x) {
    float power;
    float rest = split_exp(within(2.0f * from_bits(to_bits(x) & 0x7fffffffu), 0.0f, 40.0f), power);
    float grown = fma(power, rest, power - 1.0f);
    return from_bits(to_bits(grown / (grown + 2.0f)) | (to_bits(x) & 0x80000000u));
}

// Joins a gated MLP's branches. Caps of zero mean SiLU.
FUNC float joined(float gate, float up, float gate_cap, float up_cap) {
    if (gate_cap == 0.0f) return gate * logistic(gate) * up;
    return gate_cap * hyperbolic_tangent(gate / gate_cap) * logistic(gate) * (up_cap * hyperbolic_tangent(up / up_cap));
}

FUNC float lane_sum(float value) {
    UNROLL for (uint mask = 16; mask > 0; mask >>= 1) value += SHUFFLE_XOR(value, mask);
    return value;
}

// Every thread of the group must call this, and gets the sum. It takes a float of `scratch` for
// each 32 threads, which no later call may use.
FUNC float group_sum(float value, SHARED float* scratch, uint tid, uint threads) {
    value = lane_sum(value);
    if (tid % 32 == 0) scratch[tid / 32] = value;
    BARRIER();
    float sum = 0.0f;
    for (uint i = 0; i < threads / 32; i++) sum += scratch[i];
    return sum;
}

// As `group_sum`, for the largest value.
FUNC float group_top(float value, SHARED float* scratch, uint tid, uint threads) {
    UNROLL for (uint mask = 16; mask > 0; mask >>= 1) {
        float other = SHUFFLE_XOR(value, mask);
        value = other > value ? other : value;
    }
    if (tid % 32 == 0) scratch[tid / 32] = value;
    BARRIER();
    for (uint i = 0; i < threads / 32; i++) value = scratch[i] > value ? scratch[i] : value;
    return value;
}
