//! Handler output, violations and invocation counters from all instances of a host.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

/// The level at which the host logs a handler's line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogLevel {
    Information,
    Warning,
    Error,
}

/// Application Insights' default sampling rate.
const SAMPLED_ITEMS_PER_SECOND: usize = 20;

/// An event that a correct handler never causes. Kills requested by a test are not violations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Violation {
    FunctionTimeout {
        function: String,
    },
    /// A 2xx response with an empty or `null` body, on which the host hangs.
    EmptyResponse {
        function: String,
    },
    IdleTimeout {
        path: String,
    },
    /// `code` is `None` if a signal terminated the process.
    HandlerExited {
        code: Option<i32>,
    },
    HandlerNotReady,
    HostStopped {
        cause: String,
    },
}

/// Per-function counters. An HTTP invocation succeeds on any response, regardless of its status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InvocationCounters {
    pub started_count: u64,
    pub success_count: u64,
    pub failure_count: u64,
    /// Messages moved to the poison queue.
    pub poisoned_count: u64,
}

#[derive(Default)]
pub struct HostLog {
    should_echo_output: bool,
    should_sample_traces: bool,
    traces: Mutex<Vec<(Instant, LogLevel, String)>>,
    output_lines: Mutex<Vec<(OutputStream, String)>>,
    violations: Mutex<Vec<Violation>>,
    counters: Mutex<HashMap<String, InvocationCounters>>,
}

impl HostLog {
    pub(super) fn new(should_echo_output: bool, should_sample_traces: bool) -> HostLog {
        HostLog { should_echo_output, should_sample_traces, ..HostLog::default() }
    }

    pub fn list_lines(&self, stream: OutputStream) -> Vec<String> {
        let output_lines = self.output_lines.lock();
        output_lines
            .iter()
            .filter(|(line_stream, _)| *line_stream == stream)
            .map(|(_, line)| line.clone())
            .collect()
    }

    /// Returns the lines that reach Application Insights at `level`, after sampling.
    pub fn list_traces(&self, level: LogLevel) -> Vec<String> {
        self.traces.lock().iter().filter(|trace| trace.1 == level).map(|trace| trace.2.clone()).collect()
    }

    /// Returns the stdout and stderr of all handlers.
    pub fn get_text(&self) -> String {
        self.output_lines.lock().iter().flat_map(|(_, line)| [line, "\n"]).collect()
    }

    pub fn list_violations(&self) -> Vec<Violation> {
        self.violations.lock().clone()
    }

    pub fn get_counters(&self, function: &str) -> InvocationCounters {
        self.counters.lock().get(function).copied().unwrap_or_default()
    }

    pub(super) fn record_line(&self, pid: u32, stream: OutputStream, line: String) {
        if self.should_echo_output || stream == OutputStream::Stderr {
            eprintln!("[handler {pid}] {line}");
        }
        let level = match stream {
            OutputStream::Stdout => LogLevel::Information,
            OutputStream::Stderr if line.to_lowercase().contains("warn") => LogLevel::Warning,
            OutputStream::Stderr => LogLevel::Error,
        };
        let mut traces = self.traces.lock();
        let oldest_trace_in_window = traces.iter().nth_back(SAMPLED_ITEMS_PER_SECOND - 1);
        if !self.should_sample_traces
            || oldest_trace_in_window.is_none_or(|trace| trace.0.elapsed() >= Duration::from_secs(1))
        {
            traces.push((Instant::now(), level, line.clone()));
        }
        self.output_lines.lock().push((stream, line));
    }

    pub(super) fn record_violation(&self, violation: Violation) {
        eprintln!("[host] {violation:?}");
        self.violations.lock().push(violation);
    }

    pub(super) fn update_counters(&self, function: &str, update: impl FnOnce(&mut InvocationCounters)) {
        update(self.counters.lock().entry(function.to_owned()).or_default());
    }
}
