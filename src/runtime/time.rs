//! Timestamps, and the system and simulated clocks.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// A stored timestamp that is further than this in the future was written before the clock was set back.
pub const CLOCK_STEP_THRESHOLD: Duration = Duration::from_secs(60);

/// Milliseconds since the Unix epoch. Arithmetic saturates, as clocks differ and step backwards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Time = Time(u64::MAX);

    /// Zero if `earlier` is after `self`.
    pub fn duration_since(self, earlier: Time) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

pub fn to_millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(to_millis(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;

    fn sub(self, duration: Duration) -> Time {
        Time(self.0.saturating_sub(to_millis(duration)))
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Time {
        Time(0) + time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }
}

/// RFC 3339, in UTC.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timestamp = i64::try_from(self.0).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
        write!(f, "{:.3}", timestamp.unwrap_or(jiff::Timestamp::MAX))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Clock {
    System,
    /// Follows tokio's clock, so that a paused runtime can skip long waits.
    Simulated {
        epoch: Time,
        start_instant: tokio::time::Instant,
    },
}

impl Clock {
    pub fn from_epoch(epoch: Time) -> Clock {
        Clock::Simulated { epoch, start_instant: tokio::time::Instant::now() }
    }

    pub fn now(&self) -> Time {
        match self {
            Clock::System => SystemTime::now().into(),
            Clock::Simulated { epoch, start_instant } => *epoch + start_instant.elapsed(),
        }
    }

    pub async fn sleep_until(&self, deadline: Time) {
        tokio::time::sleep(deadline.duration_since(self.now())).await;
    }
}
