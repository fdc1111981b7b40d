//! Values that instances replicate through the shared state.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

use crate::runtime::Time;

pub type TimestampedMap<T> = BTreeMap<String, Timestamped<T>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timestamped<T> {
    #[serde(rename = "at")]
    pub updated_at: Time,
    pub value: T,
}

/// An instance's replica of a shared value. The last write wins, by write order and not by timestamp.
#[derive(Debug, Default)]
pub struct Replicated<T> {
    value: T,
    /// The value as last read from or written to the shared state.
    synced_value: T,
}

impl<T: Clone + Default + PartialEq> Replicated<T> {
    pub fn is_dirty(&self) -> bool {
        self.value != self.synced_value
    }

    /// Whether both this instance and another have changed the value since the last sync.
    pub fn conflicts_with(&self, remote_value: &T) -> bool {
        self.is_dirty() && *remote_value != self.synced_value
    }

    /// Writes the local value into `entries` if it is dirty, and otherwise adopts the remote value.
    pub fn merge(&mut self, entries: &mut TimestampedMap<T>, key: &str, now: Time) {
        match entries.get(key) {
            Some(remote_entry) if !self.is_dirty() => {
                self.value = remote_entry.value.clone();
                self.synced_value = remote_entry.value.clone();
            }
            None if self.value == T::default() => {}
            _ => _ = entries.insert(key.into(), Timestamped { updated_at: now, value: self.value.clone() }),
        }
    }

    /// Call after `entries` has been stored.
    pub fn mark_synced(&mut self, entries: &TimestampedMap<T>, key: &str) {
        let stored_value = entries.get(key).map(|entry| entry.value.clone()).unwrap_or_default();
        if !self.is_dirty() {
            self.value = stored_value.clone();
        }
        self.synced_value = stored_value;
    }
}

impl<T> Deref for Replicated<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Replicated<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
