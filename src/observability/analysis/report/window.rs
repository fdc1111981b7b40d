//! The time window of a report.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use crate::config::parse_duration;
use crate::job::ApiTimestamp;
use crate::runtime::Time;

pub const DEFAULT_SINCE: &str = "2h";

#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
pub struct Window {
    pub since: ApiTimestamp,
    pub until: ApiTimestamp,
}

impl Window {
    /// `since` and `until` are each a duration before `now`, or a date or timestamp (UTC by default).
    pub fn parse(since: &str, until: Option<&str>, now: Time) -> Result<Window, String> {
        let since = parse_time("since", since, now)?;
        let until = until.map_or(Ok(now), |until| parse_time("until", until, now))?;
        if since >= until {
            return Err(format!("since ({since}) must be earlier than until ({until})"));
        }
        Ok(Window { since: ApiTimestamp(since), until: ApiTimestamp(until) })
    }

    pub(super) fn get_duration(&self) -> Duration {
        self.until.0.duration_since(self.since.0)
    }

    pub(super) fn overlaps(&self, start: Time, end: Option<Time>) -> bool {
        start <= self.until.0 && end.is_none_or(|end| end >= self.since.0)
    }
}

fn parse_time(parameter_name: &str, text: &str, now: Time) -> Result<Time, String> {
    let text = text.trim();
    // Excludes `09:30:00`, which could be either a time of day or a duration.
    let relative_time =
        parse_duration(text).ok().filter(|_| !text.contains(':')).map(|duration| now - duration);
    let parse_timestamp =
        || ["", "Z", "T00:00Z"].iter().find_map(|suffix| format!("{text}{suffix}").parse::<Timestamp>().ok());
    let time =
        relative_time.or_else(|| Some(Time(parse_timestamp()?.as_millisecond().try_into().unwrap_or(0))));
    time.ok_or_else(|| {
        format!(
            "{parameter_name} must be a duration before now (30m, 2h, 3d) or a timestamp (2027-01-04T09:30Z)"
        )
    })
}
