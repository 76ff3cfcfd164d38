//! Runs work in a child process, so that a driver that aborts does not terminate this process.
//!
//! The child prints one JSON [`Envelope`] per line. This module has both the writer and the reader.

use std::io::{self, Write};
use std::process::{self, Command, Output};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The usual stack size of a main thread. Kernel compilers recurse deeply.
const STACK_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
enum Envelope<T> {
    Message(T),
    Passed,
    Failed(String),
}

/// The messages that a child sent before it exited, and its error if it failed or crashed.
pub struct ProcessResult<T> {
    pub messages: Vec<T>,
    pub failure: Option<String>,
}

/// Creates a command that runs the current executable.
pub fn create_command() -> Result<Command> {
    Ok(Command::new(env::current_exe()?))
}

/// Runs `command` to completion and parses the messages on its standard output.
pub fn run_child<T: DeserializeOwned>(command: &mut Command) -> Result<ProcessResult<T>> {
    let output = command.output().context("cannot start a child process")?;
    let mut messages = Vec::new();
    let mut failure = Some(describe_crash(&output));
    // Lines that do not parse are the driver's own output, and are skipped.
    let lines = output.stdout.split(|&byte| byte == b'\n');
    for envelope in lines.flat_map(serde_json::from_slice) {
        match envelope {
            Envelope::Message(message) => messages.push(message),
            Envelope::Passed => failure = None,
            Envelope::Failed(error) => failure = Some(error),
        }
    }
    Ok(ProcessResult { messages, failure })
}

/// Formats `error` with its causes, omitting those that the text already contains.
pub fn format_error(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| {
        if text.contains(&cause) {
            text
        } else {
            format!("{text}: {cause}")
        }
    })
}

fn describe_crash(output: &Output) -> String {
    let summary = format!(
        "the child process terminated without a result ({})",
        output.status
    );
    match String::from_utf8_lossy(&output.stderr).trim() {
        "" => summary,
        stderr_text => format!("{summary}; its standard error:\n{stderr_text}"),
    }
}

/// Runs `work` in the child and reports its result. `work` sends data with [`send_message`].
pub fn run_as_child(work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    #[cfg(target_os = "linux")]
    // SAFETY: `PR_SET_DUMPABLE` takes no pointer. It only stops an abort from dumping core.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong);
    }
    // Uses a new thread, since `AddressWindow::confine` stops the main thread's stack from growing.
    let result = thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(work)?
        .join()
        .map_err(|_| anyhow!("the child process's worker thread panicked"))?;
    write_envelope::<()>(&match result {
        Ok(()) => Envelope::Passed,
        Err(error) => Envelope::Failed(format_error(&error)),
    })
}

/// Sends `message` to the parent immediately, so that it survives an abort.
pub fn send_message(message: impl Serialize) -> Result<()> {
    write_envelope(&Envelope::Message(message))
}

/// Aborts the child if it is still running after `timeout`.
pub fn start_watchdog(timeout: Duration) {
    thread::spawn(move || {
        thread::sleep(timeout);
        let _ = write_envelope::<()>(&Envelope::Failed(format!("timed out after {timeout:?}")));
        // `exit` would run the destructors of a driver that may be hanging.
        process::abort();
    });
}

fn write_envelope<T: Serialize>(envelope: &Envelope<T>) -> Result<()> {
    let line = serde_json::to_string(envelope)?;
    Ok(writeln!(io::stdout(), "{line}")?)
}
