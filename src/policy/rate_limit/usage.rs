//! One instance's charges against a quota in the last minute.

use std::collections::BTreeMap;
use std::time::Duration;

use enum_map::EnumMap;

use crate::job::PriorityClass;
use crate::protocol::QuotaDimension;
use crate::runtime::Time;

pub const MINUTE: Duration = Duration::from_secs(60);

pub type Cost = EnumMap<QuotaDimension, f64>;

/// Summed by second, so that a query's cost does not grow with the traffic.
#[derive(Debug, Default)]
pub struct UsageLog(BTreeMap<(u64, PriorityClass), Cost>);

impl UsageLog {
    /// A negative `cost` is a refund of the call that was sent at `sent_at`.
    pub fn record(&mut self, sent_at: Time, class: PriorityClass, cost: Cost) {
        self.0.retain(|&(second, _), _| second >= (sent_at - MINUTE).0 / 1000);
        let total = self.0.entry((sent_at.0 / 1000, class)).or_default();
        *total = total.map(|dimension, amount| amount + cost[dimension]);
    }

    /// The total cost since `start` for `class`, or for all classes if `class` is `None`.
    pub fn sum_since(&self, start: Time, class: Option<PriorityClass>) -> Cost {
        let entries = self.0.range((start.0.div_ceil(1000), PriorityClass::Interactive)..);
        let entries = entries.filter(|((_, entry_class), _)| class.is_none_or(|class| class == *entry_class));
        entries.fold(Cost::default(), |sum, (_, cost)| sum.map(|dimension, amount| amount + cost[dimension]))
    }
}
