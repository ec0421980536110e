//! The kernels' source, with entry points written from the [catalog](super::catalog).

use super::Arithmetic;
use super::catalog::{CONSTANTS, Kernel, Library, Role, STRUCTS, kernels, tuned_kernels};

const PORTABLE: &str = include_str!("kernels/portable.h");
const BODIES: [&str; 5] = [
    include_str!("kernels/math.h"),
    include_str!("kernels/matmul.h"),
    include_str!("kernels/rowwise.h"),
    include_str!("kernels/indexer.h"),
    include_str!("kernels/kda.h"),
];
const SIMDGROUP: &str = include_str!("kernels/simdgroup.h");
const INSTRUCTIONS: &str = include_str!("kernels/instructions.h");

/// What needs NVIDIA's instructions. The first needs no tensor cores.
const NVIDIA_BODIES: [&str; 4] = [
    include_str!("kernels/exact.h"),
    include_str!("kernels/tensor_matmul.h"),
    include_str!("kernels/tensor_attention.h"),
    include_str!("kernels/tensor_indexer.h"),
];

/// CUDA C++, to be compiled without fused contractions. A launch says how large `scratch` is.
pub(super) fn cuda(arithmetic: Arithmetic) -> String {
    let bodies = match arithmetic {
        Arithmetic::Floats => 0,
        Arithmetic::Dp4a => 1,
        Arithmetic::TensorCores => NVIDIA_BODIES.len(),
    };
    whole(&[INSTRUCTIONS, &NVIDIA_BODIES[..bodies].concat()], kernels(arithmetic), |kernel| {
        let Kernel { name, params, threads, resident_groups, .. } = kernel;
        // These have work to do before they await their predecessor.
        let is_early = ["gemv", "few"].contains(&kernel.family());
        format!(
            "extern \"C\" __global__ void __launch_bounds__({threads}, {resident_groups}) {name}(\
             {}const __grid_constant__ {params} p) {{\n    extern __shared__ float4 scratch[];\n{}{}}}\n",
            each_buffer(kernel, |index, kind| format!("{kind} a{index}, ")),
            if is_early { "" } else { "    await_predecessor();\n" },
            call(kernel, "blockIdx.x, threadIdx.x"),
        )
    })
}

/// The Metal Shading Language, to be compiled with safe maths.
pub(super) fn metal(library: Library) -> String {
    match library {
        Library::Plain => whole(&[], kernels(Arithmetic::Floats), metal_entry),
        Library::Tuned => whole(&[SIMDGROUP], tuned_kernels(), metal_entry),
    }
}

/// The same with every kernel, for the host run, which has `instructions` in place of NVIDIA's.
pub(super) fn emulated(instructions: &str) -> String {
    whole(
        &[SIMDGROUP, instructions, &NVIDIA_BODIES.concat()],
        super::catalog::KERNELS.iter().copied(),
        metal_entry,
    )
}

/// A long launch is cut into pieces, each of which is told its `first` group.
fn metal_entry(kernel: &Kernel) -> String {
    let (Kernel { name, params, .. }, count) = (kernel, kernel.buffers().count());
    format!(
        "kernel void {name}({}constant {params}& p [[buffer({count})]], \
         constant uint& first [[buffer({})]], \
         uint group [[threadgroup_position_in_grid]], \
         uint tid [[thread_index_in_threadgroup]]) {{\n    threadgroup float4 scratch[{}];\n{}}}\n",
        each_buffer(kernel, |index, kind| format!("{kind} a{index} [[buffer({index})]], ")),
        count + 1,
        kernel.scratch_floats.div_ceil(4).max(1),
        call(kernel, "first + group, tid"),
    )
}

/// Joins what `write` makes of each buffer's index and pointer type.
pub(super) fn each_buffer(kernel: &Kernel, write: impl Fn(usize, &str) -> String) -> String {
    let kind = |role| match role {
        Role::In => "IN",
        Role::Indices => "INDICES",
        Role::Out => "OUT",
        Role::Bank => "BYTES",
    };
    kernel.buffers().enumerate().map(|(index, role)| write(index, kind(role))).collect()
}

fn call(kernel: &Kernel, position: &str) -> String {
    let buffers = each_buffer(kernel, |index, _| format!("a{index}, "));
    format!("    {}({buffers}p, (SHARED float*)scratch, {position});\n", kernel.body)
}

fn whole(
    further_bodies: &[&str],
    kernels: impl Iterator<Item = &'static Kernel>,
    entry: impl Fn(&Kernel) -> String,
) -> String {
    let mut source = PORTABLE.to_owned();
    source.extend(CONSTANTS.iter().map(|(name, value)| format!("#define {name} {value}u\n")));
    for (name, fields) in STRUCTS {
        let fields = fields.iter().map(|(kind, field)| kind.replace("{}", field) + "; ");
        source += &format!("struct {name} {{ {}}};\n", fields.collect::<String>());
    }
    source.extend(BODIES.iter().chain(further_bodies).copied());
    for kernel in kernels {
        let Kernel { params, params_bytes, .. } = kernel;
        source += &format!("static_assert(sizeof({params}) == {params_bytes}, \"layout\");\n");
        source += &entry(kernel);
    }
    source
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The declarations between the brackets of an entry point.
    fn arguments(source: &str, kernel: &Kernel) -> Vec<String> {
        let (_, rest) = source.split_once(&format!(" {}(", kernel.name)).unwrap();
        rest.split_once(") {").unwrap().0.split(", ").map(str::to_owned).collect()
    }

    #[test]
    fn both_languages_take_the_buffers_at_the_indices_that_drivers_bind() {
        let (metal, cuda) = (metal(Library::Plain), cuda(Arithmetic::Floats));
        for kernel in kernels(Arithmetic::Floats) {
            let (metal, cuda) = (arguments(&metal, kernel), arguments(&cuda, kernel));
            let count = kernel.buffers().count();
            assert_eq!((metal.len(), cuda.len()), (count + 4, count + 1));
            for (index, role) in kernel.buffers().enumerate() {
                assert_eq!(metal[index], format!("{} [[buffer({index})]]", cuda[index]));
                assert_eq!(metal[index].starts_with("OUT"), role == Role::Out);
            }
            assert!(metal[count].ends_with(&format!("{}& p [[buffer({count})]]", kernel.params)));
        }
    }

    #[test]
    fn every_kernel_fits_the_shared_memory_of_an_rtx_3090() {
        assert!(
            kernels(Arithmetic::TensorCores).all(|kernel| kernel.scratch_floats * 4 <= 99 << 10)
        );
        assert!(kernels(Arithmetic::Dp4a).all(|kernel| kernel.scratch_floats * 4 <= 48 << 10));
    }

    #[test]
    fn every_kernel_of_metal_is_within_apples_limits() {
        for kernel in kernels(Arithmetic::Floats).chain(tuned_kernels()) {
            assert!(kernel.buffers().count() + 2 <= 31, "{}: 31 buffers in all", kernel.name);
            assert!(kernel.params_bytes <= 4096, "{}: setBytes takes 4 KiB", kernel.name);
            assert!(kernel.scratch_floats * 4 <= 32 << 10, "{}: 32 KiB", kernel.name);
            assert!(kernel.threads <= 256 && kernel.threads.is_multiple_of(32), "{}", kernel.name);
        }
        // Only entry points can declare threadgroup memory, so the catalog accounts for all of it.
        let lines = BODIES.iter().chain([&SIMDGROUP]).flat_map(|body| body.lines());
        let mut code = lines.filter(|line| !line.starts_with("//"));
        assert!(code.all(|line| !line.contains("threadgroup") && !line.contains("[[")));
    }
}
