//! The `clarena` command line.

mod demo;
mod doctor;
mod pattern;
mod replay;
mod subprocess;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// A zero-copy host-arena memory manager for OpenCL.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Make the OpenCL driver fail from fragmentation, then run the same work in an arena
    Demo(demo::Args),
    /// List each device with its limits, whether it is zero-copy, and the measured speed-up
    Doctor(doctor::Args),
    /// Compute the arena capacity that a recorded workload needs
    Replay(replay::Args),
}

fn main() -> ExitCode {
    // Otherwise an arena in this process would overwrite the trace that it replays.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::remove_var("CLARENA_TRACE") };
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn")).init();
    let result = match Command::parse() {
        Command::Demo(args) => demo::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Replay(args) => replay::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader closed the pipe, as `head` does, so an error message would be noise.
        Err(error) if is_broken_pipe(&error) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {}", subprocess::format_error(&error));
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
