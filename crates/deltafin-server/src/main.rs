//! The server alone, with automatic settings. `deltafin serve` has every flag.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use deltafin_engine::Engine;
use deltafin_model::Model;
use deltafin_server::{Options, Server};

/// Serve a model with OpenAI's protocol. `deltafin serve` does the same, with more choices.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// A checkpoint, store or upstream install
    #[arg(long, value_name = "DIR")]
    model: PathBuf,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,

    /// The key that clients must send
    #[arg(long, value_name = "KEY", env = "DELTAFIN_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// Serve other machines without a key
    #[arg(long)]
    no_api_key: bool,
}

fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    match run(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("deltafin-server: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: Args) -> Result<()> {
    let mut options = match &args.api_key {
        Some(key) => Options::default().api_key(key),
        None if args.no_api_key => Options::default().waive_api_key(),
        None => Options::default(),
    };
    let listener = options.bind(&args.host, args.port)?;
    if args.api_key.is_some() && !listener.local_addr()?.ip().is_loopback() {
        options = options.allow_host("*");
    }
    let model = Model::builder(&args.model).on_plan(|plan| eprintln!("{plan}")).open()?;
    Ok(Server::new(Engine::builder(&model).start()?, options)?.run(listener)?)
}
