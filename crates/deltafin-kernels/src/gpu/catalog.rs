//! The one description of each kernel: its buffers, parameters, grid and threadgroup memory.
//!
//! [`source`](super::source) writes every entry point from it, and drivers bind by it, so that
//! buffer `n` here is argument `n` everywhere. The parameters follow the last buffer.

use bytemuck::{Pod, Zeroable};

use super::Arithmetic;

/// Defines numbers that the kernels' source knows by the same names.
macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub(super) const $name: usize = $value;)*
        pub(super) const CONSTANTS: &[(&str, usize)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    BF16 = 0;
    INT8 = 1;
    MXFP4 = 2;
    F32 = 3;
    /// The two sizes of a group, in threads.
    NARROW = 128;
    WIDE = 256;
    /// Buffers in a [`Role::Bank`].
    BANK_SIZE = 16;
    /// Matmuls in a launch.
    JOBS = 32;
    /// Matrix rows that a team of the GEMV kernel takes between two barriers.
    ROUND_ROWS = 16;
    TILE_ITEMS = 64;
    TILE_OUTPUTS = 128;
    /// Padded, so that a column of a tile lies in different banks.
    TILE_PITCH = TILE_OUTPUTS + 4;
    ITEM_PITCH = TILE_ITEMS + 4;
    /// Items and outputs in a group of Apple's `tile`, and the floats from one to the next.
    SIDE = 64;
    SIDE_PITCH = SEGMENT + 4;
    /// Columns of x that a group of Apple's `strip` keeps at once.
    STRIP_COLUMNS = 256;
    /// Rows of x that a group of the `dots` kernel takes, and matrix rows for one of `few`.
    DOT_ITEMS = 8;
    FEW_OUTPUTS = 32;
    /// Rows of x that a group of `many` takes. Decoding MXFP4 leaves registers for fewer.
    INT8_ITEMS = 64;
    MXFP4_ITEMS = 48;
    ATTENTION_SPAN = 256;
    /// For `choose_positions`: the scores that a thread takes at once, and the values of a digit.
    RANK_RUN = 16;
    RANK_BINS = 2048;
    SCAN_COLUMNS = NARROW / 16 * 4;
    MOST_EXPERTS = 4096;
    SHORT_RUN = 128;
}

/// Columns that are summed in one chain.
pub(super) const SEGMENT: usize = 32;

/// The longest MXFP4 rows that tensor cores take, since `many` keeps a factor for each block.
pub(super) const MOST_TENSOR_COLUMNS: usize = 4096;

/// What a kernel does with an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Reads floats.
    In,
    /// Reads 32-bit integers.
    Indices,
    /// Writes floats, and may read them.
    Out,
    /// Reads any of [`BANK_SIZE`] buffers.
    Bank,
}

/// Kernels that are compiled together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Library {
    Plain,
    /// Faster ones with the same bits, which Metal does without if they fail.
    Tuned,
}

pub(super) struct Kernel {
    /// Its place in [`KERNELS`].
    pub(super) index: usize,
    /// The name of its entry point.
    pub(super) name: &'static str,
    /// The function that the entry point calls.
    pub(super) body: &'static str,
    pub(super) roles: &'static [Role],
    pub(super) params: &'static str,
    pub(super) params_bytes: usize,
    pub(super) threads: usize,
    /// The groups that each processor must have registers for.
    pub(super) resident_groups: usize,
    /// Its threadgroup memory, which the entry point declares.
    pub(super) scratch_floats: usize,
    /// The GPUs that have it.
    pub(super) arithmetics: &'static [Arithmetic],
    pub(super) library: Library,
}

/// The plain kernels that a GPU has.
pub(super) fn kernels(arithmetic: Arithmetic) -> impl Iterator<Item = &'static Kernel> {
    let plain = KERNELS.iter().copied().filter(|kernel| kernel.library == Library::Plain);
    plain.filter(move |kernel| kernel.arithmetics.contains(&arithmetic))
}

pub(super) fn tuned_kernels() -> impl Iterator<Item = &'static Kernel> {
    KERNELS.iter().copied().filter(|kernel| kernel.library == Library::Tuned)
}

impl Kernel {
    /// The name of its function, without the arguments of a template.
    pub(super) fn family(&self) -> &'static str {
        self.body.split_once('<').map_or(self.body, |(family, _)| family)
    }

    /// The role of each buffer, in the order of their indices.
    pub(super) fn buffers(&self) -> impl Iterator<Item = Role> + '_ {
        let count = |role| if role == Role::Bank { BANK_SIZE } else { 1 };
        self.roles.iter().flat_map(move |&role| std::iter::repeat_n(role, count(role)))
    }
}

/// A kernel's parameters, from which its grid follows.
pub(super) trait Params: Pod {
    const NAME: &str;

    fn groups(&self) -> usize;

    /// Roughly how long it takes, in multiply-adds.
    fn work(&self) -> u64 {
        floats(&[self.groups() as u32, 4 * WIDE as u32])
    }
}

/// The multiply-adds that take as long as a byte of memory does.
const BYTE: u32 = 16;

/// The work of going through as many floats as the product of `counts`.
fn floats(counts: &[u32]) -> u64 {
    counts.iter().chain(&[4 * BYTE]).map(|&count| u64::from(count)).product()
}

/// Defines structs that have one layout in Rust and in the kernels' source.
macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $field:ident: $type:ty),* $(,)? }
       $(groups |$p:ident| $groups:expr $(, work $work:expr)?)?;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub(super) struct $name { $($(#[$about])* pub(super) $field: $type),* }
            // SAFETY: every field is a `Field`, made of 4-byte numbers, so there is no padding.
            unsafe impl Zeroable for $name {}
            // SAFETY: as for `Zeroable`.
            unsafe impl Pod for $name {}
            $(impl Params for $name {
                const NAME: &str = stringify!($name);

                fn groups(&self) -> usize {
                    let $p = self;
                    $groups as usize
                }

                $(fn work(&self) -> u64 {
                    let $p = self;
                    $work
                })?
            })?
        )*
        /// Each struct's name, and the type and name of its fields.
        pub(super) const STRUCTS: &[(&str, &[(&str, &str)])] =
            &[$((stringify!($name), &[$((<$type as Field>::TYPE, stringify!($field))),*])),*];
    };
}

trait Field {
    const TYPE: &str;
}

impl Field for u32 {
    const TYPE: &str = "uint {}";
}

impl Field for f32 {
    const TYPE: &str = "float {}";
}

impl Field for [Job; JOBS] {
    const TYPE: &str = "Job {}[JOBS]";
}

const EACH: u32 = WIDE as u32;

structs! {
    /// One matrix times `count` rows of x. Offsets into weights and scales are in bytes.
    Job {
        /// Ascending, and `u32::MAX` in the unused jobs.
        first_group: u32,
        weights: u32, weights_at: u32, scales: u32, scales_at: u32,
        outputs: u32, first_x: u32, count: u32, out_at: u32, out_stride: u32,
    };
    Matmul {
        format: u32, transposed: u32,
        /// Terms in a sum.
        depth: u32,
        row_bytes: u32, x_stride: u32,
        /// Whether rows of x are found through a table.
        gathers: u32,
        /// Each job is repeated this often, a step further on in x and the output. The weights
        /// take a step after every `sharing`.
        batches: u32,
        sharing: u32, weights_batch: u32, scales_batch: u32, x_batch: u32, out_batch: u32,
        /// Each `span` terms are summed into an output of their own, `out_span` further on.
        span: u32,
        out_span: u32,
        /// Whether rows of weights are whole segments that can be read as words.
        aligned: u32,
        /// For `gemv` and `dots`: threads in a team, and matrix rows in a group.
        lanes: u32, share: u32,
        /// For `gemv`: teams in a group.
        teams: u32,
        /// See `pair_rows`.
        zero: u32,
        /// For `gemv`: whether jobs come in pairs, a gate and an up matrix, whose outputs are joined.
        gated: u32, gate_cap: f32, up_cap: f32,
        all_groups: u32, jobs: [Job; JOBS],
    } groups |p| p.all_groups,
      work p.jobs.iter().map(|job| u64::from(job.outputs) * u64::from(job.count.max(BYTE))).sum::<u64>()
        * u64::from(p.depth) * u64::from(p.batches);
    /// `pitch` is the words of a row of digits.
    Digitise { rows: u32, width: u32, pitch: u32 } groups |p| p.rows;
    Attend {
        /// Those of each group of heads, and of those the ones that a group of threads takes.
        queries: u32, tile: u32,
        /// One if a group of threads takes them all.
        spans: u32,
        groups: u32, sharing: u32, key_width: u32, value_start: u32, value_width: u32, stride: u32,
        first_sees: u32, causal: u32, scale: f32,
        /// Those of the cache, among which the chosen ones lie.
        positions: u32,
    } groups |p| p.queries.div_ceil(p.tile) * p.groups * p.spans;
    MergeSpans { len: u32, width: u32, heads: u32, first_sees: u32, causal: u32 } groups |p| p.len.div_ceil(EACH);
    CentredNorm { rows: u32, width: u32, eps: f32 } groups |p| p.rows.div_ceil(EACH / 32);
    /// `stride` is the floats from one key to the next, and `pitch` from one row of scores to the next.
    IndexScores { rows: u32, together: u32, heads: u32, key_width: u32, stride: u32, seen: u32, pitch: u32 }
        groups |p| p.rows.div_ceil(p.together) * p.seen.div_ceil(128);
    AddHeads { rows: u32, heads: u32, seen: u32, pitch: u32 }
        groups |p| (p.rows * p.seen.next_multiple_of(RANK_RUN as u32)).div_ceil(EACH),
        work floats(&[p.rows, p.heads, p.seen]);
    ChoosePositions { rows: u32, first_sees: u32, top_k: u32, pitch: u32 }
        groups |p| p.rows, work floats(&[p.rows, 4 * p.pitch]);
    GatherEntries { fours: u32, entry_fours: u32, positions: u32 }
        groups |p| p.fours.div_ceil(EACH), work floats(&[p.fours, 8]);
    RmsNorm { runs: u32, width: u32, eps: f32 } groups |p| p.runs, work floats(&[p.runs, 2 * p.width]);
    ShortRmsNorm { runs: u32, width: u32, eps: f32, gated: u32 } groups |p| p.runs.div_ceil(EACH / 32);
    MixNorm { rows: u32, inputs: u32, width: u32, eps: f32, adds: u32 }
        groups |p| p.rows, work floats(&[p.rows, p.inputs + 3, p.width]);
    Scale { len: u32, factor: f32 } groups |p| p.len.div_ceil(EACH);
    GatherRows { len: u32, width: u32 } groups |p| p.len.div_ceil(EACH);
    Elementwise { len: u32 } groups |p| p.len.div_ceil(EACH);
    Join { len: u32, gate_cap: f32, up_cap: f32 } groups |p| p.len.div_ceil(EACH);
    Turn { len: u32, width: u32, head: u32, pairs: u32, adjacent: u32 }
        groups |p| p.len.div_ceil(EACH);
    CopyRuns { len: u32, width: u32, from_at: u32, from_stride: u32, to_at: u32, to_stride: u32 }
        groups |p| p.len.div_ceil(EACH);
    Softmax { queries: u32, heads: u32, stride: u32, first_sees: u32, causal: u32, scale: f32 }
        groups |p| p.queries, work floats(&[p.queries, 2 * p.stride]);
    AddSpans { len: u32, spans: u32 } groups |p| p.len.div_ceil(EACH), work floats(&[p.len, p.spans]);
    AddExperts { len: u32, width: u32, top_k: u32, terms_at: u32 }
        groups |p| p.len.div_ceil(EACH), work floats(&[p.len, p.top_k]);
    Route { rows: u32, experts: u32, top_k: u32, sigmoid: u32, total: f32 } groups |p| p.rows;
    KdaPrepare { rows: u32, heads: u32, dim: u32, taps: u32, fresh: u32, lower_bound: f32, eps: f32 }
        groups |p| p.rows * p.heads;
    KdaScan { rows: u32, heads: u32, dim: u32, fresh: u32 }
        groups |p| p.heads * p.dim.div_ceil(SCAN_COLUMNS as u32),
        work floats(&[p.rows, p.heads, p.dim * p.dim / 4]);
}

macro_rules! kernels {
    ($($arithmetics:ident in $library:ident {
        $($name:ident = $body:literal($roles:expr, $params:ident), $threads:expr, $resident:expr, $scratch:expr;)*
    })*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Index { $($($name,)*)* }
        $($(pub(super) const $name: &Kernel = &Kernel {
            index: Index::$name as usize,
            name: concat!("deltafin_", stringify!($name)),
            body: $body,
            roles: &$roles,
            params: <$params as Params>::NAME,
            params_bytes: size_of::<$params>(),
            threads: $threads,
            resident_groups: $resident,
            scratch_floats: $scratch,
            arithmetics: $arithmetics,
            library: Library::$library,
        };)*)*
        pub(super) const KERNELS: &[&Kernel] = &[$($($name,)*)*];
    };
}

use Role::{Bank, In, Indices, Out};

const MATMUL: [Role; 4] = [Bank, In, Indices, Out];
const ROUND: usize = (ROUND_ROWS + 1) * WIDE;
const TILES: usize = SEGMENT * (TILE_PITCH + ITEM_PITCH) + TILE_OUTPUTS;
const SIDES: usize = 2 * SIDE * SIDE_PITCH + SIDE;
/// Two sums over a group.
const SUMS: usize = 2 * WIDE / 32;

/// A nibble for each block of each row.
const FACTORS: usize = NARROW * MOST_TENSOR_COLUMNS / SEGMENT / 8;

/// Each thread's eight sums, the windows and the rows' scales.
const fn few(threads: usize) -> usize {
    16 * threads + 16 + FEW_OUTPUTS
}

/// Stages with this many bytes of each matrix row, the windows, the rows' scales and the exponents.
/// Two groups fit in the 100 KB of an RTX 3090's processor.
const fn many(row_bytes: usize, items: usize, stages: usize) -> usize {
    stages * (NARROW * row_bytes + items * 3 * 64) / 4 + 16 + NARROW + items
}

const ALL: &[Arithmetic] = &[Arithmetic::Floats, Arithmetic::Dp4a, Arithmetic::TensorCores];
const FLOATS: &[Arithmetic] = &[Arithmetic::Floats];
const INTEGERS: &[Arithmetic] = &[Arithmetic::Dp4a, Arithmetic::TensorCores];
const TENSOR_CORES: &[Arithmetic] = &[Arithmetic::TensorCores];

// Name = body(buffers, parameters), threads in a group, resident groups, floats of threadgroup memory.
kernels! {
    ALL in Plain {
        GEMV_BF16 = "gemv<BF16>"(MATMUL, Matmul), WIDE, 2, ROUND;
        GEMV_F32 = "gemv<F32>"(MATMUL, Matmul), WIDE, 2, ROUND;
        GEMM_BF16 = "gemm<BF16, false>"(MATMUL, Matmul), NARROW, 2, TILES;
        GEMM_F32 = "gemm<F32, false>"(MATMUL, Matmul), NARROW, 2, TILES;
        TRANSPOSED_BF16 = "gemm<BF16, true>"(MATMUL, Matmul), NARROW, 2, TILES;
        TRANSPOSED_INT8 = "gemm<INT8, true>"(MATMUL, Matmul), NARROW, 2, TILES;
        TRANSPOSED_F32 = "gemm<F32, true>"(MATMUL, Matmul), NARROW, 2, TILES;
        PLAIN = "plain"(MATMUL, Matmul), NARROW, 2, 0;
        RMS_NORM = "rms_norm"([In, In, Out], RmsNorm), WIDE, 2, SUMS;
        SHORT_RMS_NORM = "short_rms_norm"([In, In, In, Out], ShortRmsNorm), WIDE, 2, 0;
        MIX_NORM = "mix_norm"([Bank, In, In, In, Out, Out], MixNorm), WIDE, 2, (BANK_SIZE + 1) * SUMS + BANK_SIZE;
        ADD = "add"([In, In, Out], Elementwise), WIDE, 2, 0;
        ADD_SUM = "add_sum"([In, In, In, Out], Elementwise), WIDE, 2, 0;
        SCALE = "scale"([In, Out], Scale), WIDE, 2, 0;
        GATHER_ROWS = "gather_rows"([In, Indices, Out], GatherRows), WIDE, 2, 0;
        SIGMOID_GATE = "sigmoid_gate"([In, In, Out], Elementwise), WIDE, 2, 0;
        GELU_TANH = "gelu_tanh"([In, Out], Elementwise), WIDE, 2, 0;
        GELU_ERF = "gelu_erf"([In, Out], Elementwise), WIDE, 2, 0;
        JOIN = "join"([In, Out], Join), WIDE, 2, 0;
        TURN = "turn"([In, In, Out], Turn), WIDE, 2, 0;
        COPY_RUNS = "copy_runs"([In, Out], CopyRuns), WIDE, 2, 0;
        SOFTMAX = "softmax"([Out], Softmax), WIDE, 2, SUMS;
        ADD_SPANS = "add_spans"([In, Out], AddSpans), WIDE, 2, 0;
        CENTRED_NORM = "centred_norm"([In, In, In, Out], CentredNorm), WIDE, 2, 0;
        ADD_HEADS = "add_heads"([In, In, Out], AddHeads), WIDE, 2, 0;
        CHOOSE_POSITIONS = "choose_positions"([In, Out], ChoosePositions), WIDE, 2, RANK_BINS + WIDE / 32 + 2;
        GATHER_ENTRIES = "gather_entries"([In, In, Out], GatherEntries), WIDE, 2, 0;
        ADD_EXPERTS = "add_experts"([In, Indices, Out], AddExperts), WIDE, 2, 0;
        KDA_PREPARE = "kda_prepare"([In, In, In, In, In, In, In, Out, Out], KdaPrepare), NARROW, 2, SUMS;
        KDA_SCAN = "kda_scan"([In, In, Out, Out], KdaScan), NARROW, 3, 0;
    }
    FLOATS in Plain {
        GEMV_INT8 = "gemv<INT8>"(MATMUL, Matmul), WIDE, 2, ROUND;
        GEMV_MXFP4 = "gemv<MXFP4>"(MATMUL, Matmul), WIDE, 3, ROUND;
        GEMM_INT8 = "gemm<INT8, false>"(MATMUL, Matmul), NARROW, 2, TILES;
        GEMM_MXFP4 = "gemm<MXFP4, false>"(MATMUL, Matmul), NARROW, 2, TILES;
    }
    FLOATS in Tuned {
        TILE_BF16 = "tile<BF16, false>"(MATMUL, Matmul), WIDE, 3, SIDES;
        TILE_INT8 = "tile<INT8, false>"(MATMUL, Matmul), WIDE, 3, SIDES;
        TILE_MXFP4 = "tile<MXFP4, false>"(MATMUL, Matmul), WIDE, 3, SIDES;
        TILE_F32 = "tile<F32, false>"(MATMUL, Matmul), WIDE, 3, SIDES;
        TRANSPOSED_TILE_BF16 = "tile<BF16, true>"(MATMUL, Matmul), WIDE, 3, SIDES;
        TRANSPOSED_TILE_INT8 = "tile<INT8, true>"(MATMUL, Matmul), WIDE, 3, SIDES;
        TRANSPOSED_TILE_F32 = "tile<F32, true>"(MATMUL, Matmul), WIDE, 3, SIDES;
        STRIP_BF16 = "strip<BF16>"(MATMUL, Matmul), NARROW, 6, 8 * STRIP_COLUMNS;
        STRIP_INT8 = "strip<INT8>"(MATMUL, Matmul), NARROW, 6, 8 * STRIP_COLUMNS;
        STRIP_MXFP4 = "strip<MXFP4>"(MATMUL, Matmul), NARROW, 6, 8 * STRIP_COLUMNS;
    }
    INTEGERS in Plain {
        ROUTE = "route"([In, In, Out], Route), WIDE, 2, MOST_EXPERTS + 2 * WIDE;
        DIGITISE = "digitise"([In, Out], Digitise), WIDE, 2, SUMS;
        DOTS_INT8 = "dots<INT8>"(MATMUL, Matmul), NARROW, 2, 0;
        DOTS_MXFP4 = "dots<MXFP4>"(MATMUL, Matmul), NARROW, 2, 0;
    }
    TENSOR_CORES in Plain {
        ATTEND = "attend<false>"([In, In, In, Out, Out], Attend), WIDE, 1, 2 * 4096 + 64 * WIDE;
        ATTEND_CHOSEN = "attend<true>"([In, In, In, Out, Out], Attend), WIDE, 1, 2 * 4096 + 64 * WIDE + ATTENTION_SPAN;
        INDEX_SCORES = "index_scores"([In, In, In, Out], IndexScores), WIDE, 1, 2 * 4096 + WIDE / 32 * 128;
        MERGE_SPANS = "merge_spans"([In, In, Out], MergeSpans), WIDE, 2, 0;
        FEW_INT8 = "few<INT8, WIDE>"(MATMUL, Matmul), WIDE, 2, few(WIDE);
        FEW_MXFP4 = "few<MXFP4, 64>"(MATMUL, Matmul), 64, 8, few(64);
        MANY_INT8 = "many<INT8, INT8_ITEMS, 2>"(MATMUL, Matmul), NARROW, 2, many(64, INT8_ITEMS, 2);
        MANY_MXFP4 = "many<MXFP4, MXFP4_ITEMS, 3>"(MATMUL, Matmul), NARROW, 2, many(32, MXFP4_ITEMS, 3) + FACTORS;
    }
}
