//! The metrics of a drill and their thresholds.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// `Median`, `Mean` and `P95` are end-to-end latencies of completed interactive jobs, in seconds.
    Median,
    Mean,
    P95,
    /// Seconds from the start of the drill to the last complete response.
    LastCompletion,
    /// Calls rejected with 429.
    Throttled,
    /// Calls that failed with another error or were truncated.
    Failed,
    /// Calls that the regions processed in excess of one per job, as a percentage of the job count.
    ExtraCalls,
    /// Bulk usage while interactive jobs arrive, as a percentage of the quota unused by interactive jobs.
    BulkShare,
}

#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    AtMost(Metric, f64),
    AtLeast(Metric, f64),
}

impl Metric {
    pub fn format_value(self, prefix: &str, value: f64) -> String {
        match self {
            Metric::Median => format!("median {prefix}{value:.2} s"),
            Metric::Mean => format!("mean {prefix}{value:.2} s"),
            Metric::P95 => format!("p95 {prefix}{value:.1} s"),
            Metric::LastCompletion => format!("last {prefix}{value:.1} s"),
            Metric::Throttled => format!("{prefix}{value} throttled"),
            Metric::Failed => format!("{prefix}{value} failed calls"),
            Metric::ExtraCalls => format!("{prefix}{value:.1}% extra calls"),
            Metric::BulkShare => format!("bulk {prefix}{value:.0}%"),
        }
    }
}

impl Threshold {
    pub fn get_metric(self) -> Metric {
        let (Threshold::AtMost(metric, _) | Threshold::AtLeast(metric, _)) = self;
        metric
    }

    pub fn describe(thresholds: &[Threshold]) -> String {
        let format_threshold = |threshold: &Threshold| match *threshold {
            Threshold::AtMost(metric, max_value) => metric.format_value("≤ ", max_value),
            Threshold::AtLeast(metric, min_value) => metric.format_value("≥ ", min_value),
        };
        thresholds.iter().map(format_threshold).fold("all".to_owned(), |text, item| text + ", " + &item)
    }
}
