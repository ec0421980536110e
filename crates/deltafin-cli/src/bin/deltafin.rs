//! The `deltafin` command.

fn main() -> std::process::ExitCode {
    // SAFETY: nothing has started a thread.
    unsafe { deltafin_cli::main(std::env::args_os().collect()) }
}
