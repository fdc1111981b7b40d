//! Faults that the demo dashboard can inject into a region.

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::{Condition, Quota, Region};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, VariantArray)]
#[serde(rename_all = "snake_case")]
pub enum InjectedFault {
    Healthy,
    Down,
    Slow,
    NoCapacity,
    LowQuota,
    #[serde(rename = "wrong_key")]
    InvalidApiKey,
}

impl InjectedFault {
    pub const DEFAULT_QUOTA: Quota = Quota::bucket(2_000_000, None);

    /// Replaces any previously injected fault.
    pub fn inject_fault(self, region: &Region) {
        let (condition, quota) = self.get_config();
        region.set_condition(condition);
        region.set_quota(Some(quota));
    }

    pub fn from_region(region: &Region) -> Option<InjectedFault> {
        let config = (region.get_condition(), region.get_profile().quota?);
        InjectedFault::VARIANTS.iter().copied().find(|fault| fault.get_config() == config)
    }

    fn get_config(self) -> (Condition, Quota) {
        let default_quota = InjectedFault::DEFAULT_QUOTA;
        match self {
            InjectedFault::Healthy => (Condition::Healthy, default_quota),
            InjectedFault::Down => (Condition::DOWN, default_quota),
            InjectedFault::Slow => (Condition::Slow(15.0), default_quota),
            InjectedFault::NoCapacity => (Condition::NoCapacity, default_quota),
            InjectedFault::LowQuota => {
                (Condition::Healthy, Quota { tpm: default_quota.tpm / 8, ..default_quota })
            }
            InjectedFault::InvalidApiKey => (Condition::InvalidApiKey, default_quota),
        }
    }
}
