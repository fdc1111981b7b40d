//! Coordination between instances that use one quota.
//!
//! The service's counters include every instance's calls, so instances share only which jobs are waiting.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::job::PriorityClass;
use crate::runtime::Time;

/// The minimum age difference at which a much larger, older job takes precedence over a smaller one.
const STARVATION_AGE: Duration = Duration::from_secs(2);

/// One instance's published use of a quota.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    /// The first job that is waiting for the quota.
    pub head: Option<QueueHead>,
    /// The fraction of the refill rate that interactive jobs have used recently.
    pub interactive_share: f64,
    pub tokens_last_minute: u64,
}

/// Ordered by precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueueHead {
    pub class: PriorityClass,
    pub created: Time,
    pub tokens: u64,
}

/// The other instances' demand.
#[derive(Clone, Debug, Default)]
pub struct Peers(pub Vec<Demand>);

impl Peers {
    fn list_heads(&self) -> impl Iterator<Item = QueueHead> {
        self.0.iter().filter_map(|demand| demand.head)
    }

    /// The number of instances, this one included, that divide the refill between their jobs of `class`.
    pub fn count_contenders(&self, class: PriorityClass) -> f64 {
        1.0 + self.list_heads().filter(|head| head.class == class).count() as f64
    }

    pub fn has_predecessor(&self, job: QueueHead) -> bool {
        self.list_heads().any(|head| head < job)
    }

    /// Bulk jobs yield to interactive jobs. Small jobs yield to a large, older job to prevent starvation.
    pub fn must_yield(&self, job: QueueHead) -> bool {
        self.list_heads().any(|head| {
            let is_starving = head.tokens / 2 > job.tokens && head.created + STARVATION_AGE < job.created;
            head.class < job.class || (head.class == job.class && is_starving)
        })
    }

    pub fn sum_interactive_share(&self) -> f64 {
        self.0.iter().map(|demand| demand.interactive_share).sum()
    }
}
