//! `deltafin serve` under a name of its own.

fn main() -> std::process::ExitCode {
    let mut args: Vec<_> = std::env::args_os().collect();
    // The version belongs to no command, and the help shows this one.
    if !args
        .get(1)
        .is_some_and(|first| ["--version", "-V", "serve"].iter().any(|word| first == word))
    {
        args.insert(args.len().min(1), "serve".into());
    }
    // SAFETY: nothing has started a thread.
    unsafe { deltafin_cli::main(args) }
}
