//! `deltafin serve` under a name of its own.

fn main() -> std::process::ExitCode {
    let mut args: Vec<_> = std::env::args_os().collect();
    // The version is the program's, and no command's.
    if !args.get(1).is_some_and(|first| first == "--version" || first == "-V") {
        args.insert(args.len().min(1), "serve".into());
    }
    deltafin_cli::main(args)
}
