use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::runtime::Time;

/// A version 7 UUID. It contains its creation time, so storage keys sort chronologically without an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(Uuid);

impl JobId {
    pub fn new(now: Time, random_bytes: [u8; 10]) -> JobId {
        JobId(uuid::Builder::from_unix_timestamp_millis(now.0, &random_bytes).into_uuid())
    }

    pub fn get_created_at(self) -> Time {
        Time(self.0.as_u64_pair().0 >> 16)
    }
}

impl FromStr for JobId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<JobId, uuid::Error> {
        Uuid::try_parse(text).map(JobId)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
