//! The reference counts of the whole process, by kind of object.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;
use std::{env, thread};

/// The kinds of OpenCL object that a program can leak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "these are OpenCL's names")]
pub enum ObjectKind {
    Context,
    Queue,
    Mem,
    Mapping,
    Program,
    Kernel,
    Event,
}

static REFERENCE_COUNTS: Mutex<BTreeMap<ObjectKind, isize>> = Mutex::new(BTreeMap::new());

pub(crate) fn adjust_process_count(kind: ObjectKind, delta: isize) {
    *REFERENCE_COUNTS.lock().unwrap().entry(kind).or_default() += delta;
}

pub(crate) fn start_reporting_if_enabled() {
    let Ok(seconds) = env::var("FAULT_LAYER_REPORT_SECONDS") else {
        return;
    };
    let interval = Duration::from_secs(
        seconds
            .parse()
            .expect("FAULT_LAYER_REPORT_SECONDS must be an integer"),
    );
    thread::spawn(move || {
        loop {
            thread::sleep(interval);
            eprintln!("handles: {:?}", REFERENCE_COUNTS.lock().unwrap());
        }
    });
}
