//! The kernels' source, with entry points written from the [catalog](super::catalog).

use super::catalog::{CONSTANTS, KERNELS, Kernel, Role, STRUCTS};

const PORTABLE: &str = include_str!("kernels/portable.h");
const BODIES: [&str; 4] = [
    include_str!("kernels/math.h"),
    include_str!("kernels/matmul.h"),
    include_str!("kernels/rowwise.h"),
    include_str!("kernels/kda.h"),
];

/// CUDA C++, to be compiled without fused contractions.
pub(super) fn cuda() -> String {
    whole(|kernel| {
        let Kernel { name, params, threads, .. } = kernel;
        let resident = kernel.resident_groups();
        let wait = if kernel.is_gemv() { "" } else { "    await_predecessor();\n" };
        format!(
            "extern \"C\" __global__ void __launch_bounds__({threads}, {resident}) {name}(\
             {}const __grid_constant__ {params} p) {{\n{wait}{}}}\n",
            each_buffer(kernel, |index, kind| format!("{kind} a{index}, ")),
            call(kernel, "__shared__", "blockIdx.x, threadIdx.x"),
        )
    })
}

/// The Metal Shading Language, to be compiled with safe maths.
pub(super) fn metal() -> String {
    whole(|kernel| {
        let Kernel { name, params, .. } = kernel;
        format!(
            "kernel void {name}({}constant {params}& p [[buffer({})]], \
             uint group [[threadgroup_position_in_grid]], \
             uint tid [[thread_index_in_threadgroup]]) {{\n{}}}\n",
            each_buffer(kernel, |index, kind| format!("{kind} a{index} [[buffer({index})]], ")),
            kernel.buffers().count(),
            call(kernel, "threadgroup", "group, tid"),
        )
    })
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

fn call(kernel: &Kernel, space: &str, position: &str) -> String {
    format!(
        "    {space} float4 scratch[{}];\n    {}({}p, (SHARED float*)scratch, {position});\n",
        kernel.scratch_floats.div_ceil(4).max(1),
        kernel.body,
        each_buffer(kernel, |index, _| format!("a{index}, ")),
    )
}

fn whole(entry: impl Fn(&Kernel) -> String) -> String {
    let mut source = PORTABLE.to_owned();
    source.extend(CONSTANTS.iter().map(|(name, value)| format!("#define {name} {value}u\n")));
    for (name, fields) in STRUCTS {
        let fields = fields.iter().map(|(kind, field)| kind.replace("{}", field) + "; ");
        source += &format!("struct {name} {{ {}}};\n", fields.collect::<String>());
    }
    source.extend(BODIES);
    for kernel in KERNELS {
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
        let (metal, cuda) = (metal(), cuda());
        for (place, kernel) in KERNELS.iter().enumerate() {
            assert_eq!(kernel.index, place);
            let (metal, cuda) = (arguments(&metal, kernel), arguments(&cuda, kernel));
            let count = kernel.buffers().count();
            assert_eq!((metal.len(), cuda.len()), (count + 3, count + 1));
            for (index, role) in kernel.buffers().enumerate() {
                assert_eq!(metal[index], format!("{} [[buffer({index})]]", cuda[index]));
                assert_eq!(metal[index].starts_with("OUT"), role == Role::Out);
            }
            assert!(metal[count].ends_with(&format!("{}& p [[buffer({count})]]", kernel.params)));
        }
    }

    #[test]
    fn every_kernel_is_within_apples_limits() {
        for kernel in KERNELS {
            assert!(kernel.buffers().count() < 31, "{}: 31 buffers in all", kernel.name);
            assert!(kernel.params_bytes <= 4096, "{}: setBytes takes 4 KiB", kernel.name);
            assert!(kernel.scratch_floats * 4 <= 32 << 10, "{}: 32 KiB", kernel.name);
            assert!(kernel.threads <= 256 && kernel.threads.is_multiple_of(32), "{}", kernel.name);
        }
        // Only entry points can declare threadgroup memory, so the catalog accounts for all of it.
        assert!(BODIES.iter().all(|body| !body.contains("threadgroup") && !body.contains("[[")));
    }
}
