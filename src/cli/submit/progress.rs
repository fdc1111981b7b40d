//! Progress reporting on stderr.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::entry::ResultEntry;

const BAR_TEMPLATE: &str = "{wide_bar} {human_pos}/{human_len}{msg}, done in {eta}";
const SPINNER_TEMPLATE: &str = "{spinner} {human_pos}{msg}";
/// Applies when stderr is not a terminal.
const REPORT_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct SubmitSummary {
    pub succeeded_count: u64,
    pub failed_count: u64,
    reused_count: u64,
    truncated_count: u64,
    orphaned_results: Option<(usize, PathBuf)>,
}

pub(super) struct Progress {
    bar: ProgressBar,
    summary: SubmitSummary,
    last_report_at: Instant,
}

#[derive(Clone)]
pub(super) struct MessagePrinter(ProgressBar);

impl MessagePrinter {
    /// Replaces control characters, because `text` may quote the upstream and contain terminal escapes.
    pub fn print_message(&self, text: &str) {
        self.0.suspend(|| eprintln!("{}", text.replace(char::is_control, " ")));
    }
}

impl Progress {
    pub fn new(line_count: Option<u64>) -> Progress {
        let style =
            ProgressStyle::with_template(if line_count.is_some() { BAR_TEMPLATE } else { SPINNER_TEMPLATE });
        let bar = line_count.map_or_else(ProgressBar::no_length, ProgressBar::new);
        bar.set_style(style.expect("the templates are valid"));
        bar.enable_steady_tick(Duration::from_millis(500));
        Progress { bar, summary: SubmitSummary::default(), last_report_at: Instant::now() }
    }

    pub fn create_printer(&self) -> MessagePrinter {
        MessagePrinter(self.bar.clone())
    }

    pub fn record_result(&mut self, entry: &ResultEntry, is_reused: bool) {
        let summary = &mut self.summary;
        summary.reused_count += u64::from(is_reused);
        summary.truncated_count +=
            u64::from(entry.warnings.iter().any(|warning| warning.starts_with("cut_")));
        match &entry.error {
            None => summary.succeeded_count += 1,
            Some(error) => {
                summary.failed_count += 1;
                self.bar.set_message(format!(", {} failed", summary.failed_count));
                self.create_printer()
                    .print_message(&format!("line {}: {}: {}", entry.line, error.code, error.message));
            }
        }
        self.bar.inc(1);
        if is_reused {
            // A reused result takes no time and would skew the ETA.
            self.bar.reset_eta();
        } else if self.bar.is_hidden() && self.last_report_at.elapsed() >= REPORT_INTERVAL {
            self.last_report_at = Instant::now();
            let eta = HumanDuration(self.bar.eta());
            let eta_suffix = self.bar.length().map(|line_count| format!(" of {line_count}, done in {eta}"));
            eprintln!("{} lines{}", self.bar.position(), eta_suffix.unwrap_or_default());
        }
    }

    pub fn finish(self, orphaned_results: Option<(usize, PathBuf)>) -> SubmitSummary {
        self.bar.finish_and_clear();
        SubmitSummary { orphaned_results, ..self.summary }
    }
}

impl fmt::Display for SubmitSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} succeeded, {} failed", self.succeeded_count, self.failed_count)?;
        if self.reused_count > 0 {
            write!(f, " ({} from an earlier run)", self.reused_count)?;
        }
        if self.failed_count > 0 {
            f.write_str(
                "\nRun the command again with --retry-failed to send only the failed lines, and any that you change.",
            )?;
        }
        if self.truncated_count > 0 {
            let count = self.truncated_count;
            write!(f, "\n{count} response(s) were truncated by their output token limit: see `warnings`.")?;
        }
        if let Some((count, path)) = &self.orphaned_results {
            let path = path.display();
            write!(
                f,
                "\n{count} response(s) to lines that are no longer in the input were moved to {path}."
            )?;
        }
        Ok(())
    }
}
