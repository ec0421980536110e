//! Runs the real `deltafin` binary. One module a topic, and one test binary to keep linking short.

mod tokenize;
mod usage;

use deltafin_tests::Sandbox;

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_deltafin"))
}
