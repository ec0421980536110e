//! The `deltafin` command.

fn main() -> std::process::ExitCode {
    deltafin_cli::main(std::env::args_os().collect())
}
