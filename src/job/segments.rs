//! The progress of a job whose request is split across several calls, derived from its attempts.

use super::{Attempt, Job, Outcome, Status};
use crate::protocol::Segment;

impl Attempt {
    /// `None` unless the call succeeded with only some of the job's inputs.
    pub fn get_completed_segment(&self) -> Option<Segment> {
        self.segment.filter(|segment| self.outcome == Outcome::Succeeded && !segment.is_whole_request())
    }
}

impl Job {
    /// In input order. Each segment's response is stored in a blob under its attempt's number.
    pub fn iter_completed_segments(&self) -> impl DoubleEndedIterator<Item = (&Attempt, Segment)> {
        self.attempts.iter().filter_map(|attempt| Some((attempt, attempt.get_completed_segment()?)))
    }

    pub fn get_last_segment(&self) -> Option<Segment> {
        self.iter_completed_segments().next_back().map(|(_, segment)| segment)
    }

    /// Whether the job ended without using the response of `attempt`, or the call returned none.
    pub fn is_discarded(&self, attempt: &Attempt) -> bool {
        let are_segments_unused =
            matches!(self.status, Status::Failed | Status::Canceled) || self.degraded.is_some();
        !matches!(attempt.outcome, Outcome::Succeeded | Outcome::Running)
            || (are_segments_unused && attempt.get_completed_segment().is_some())
    }

    /// The attempts since the last completed segment. Retry limits apply to each segment separately.
    pub fn get_current_attempts(&self) -> &[Attempt] {
        self.attempts.rsplit(|attempt| attempt.get_completed_segment().is_some()).next().unwrap_or_default()
    }
}
