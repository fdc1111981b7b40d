//! A deterministic in-memory backend for `outlast drill` and simulations. Supports a paused clock.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use enum_map::EnumMap;
use parking_lot::Mutex;

use super::due::DueTimes;
use super::{
    Entry, MAX_BATCH_SIZE, MAX_MESSAGE_DELAY, Message, Page, Precondition, Queue, ReadResult, Store,
    StoreError, Version, check_metadata_size, clamp_page_size,
};
use crate::runtime::{Clock, Time};

/// Clones share their contents, as instances share a storage account.
#[derive(Clone)]
pub struct MemoryStore {
    clock: Clock,
    state: Arc<Mutex<StoreState>>,
    due_times: Arc<DueTimes>,
}

#[derive(Default)]
struct StoreState {
    objects: BTreeMap<String, StoredObject>,
    queues: EnumMap<Queue, MessageQueue>,
    sequence: u64,
}

enum StoredObject {
    Blob { body: Bytes, metadata: String, version: Version },
    Log(Vec<u8>),
}

/// Keyed by visibility time, then by a sequence number that changes with each delivery.
type MessageQueue = BTreeMap<(Time, u64), QueuedMessage>;

struct QueuedMessage {
    id: u64,
    text: String,
    sent_at: Time,
}

impl StoreState {
    fn allocate_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }
}

impl MemoryStore {
    pub fn new(clock: Clock) -> MemoryStore {
        MemoryStore { clock, state: Arc::default(), due_times: Arc::new(DueTimes::new()) }
    }

    fn update_queue<T>(&self, queue: Queue, update: impl FnOnce(&mut StoreState) -> T) -> T {
        let mut state = self.state.lock();
        let result = update(&mut state);
        self.due_times.set(queue, state.queues[queue].first_key_value().map(|(&(due_at, _), _)| due_at));
        result
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn get(&self, key: &str, cached_version: Option<&Version>) -> Result<ReadResult, StoreError> {
        Ok(match self.state.lock().objects.get(key) {
            Some(StoredObject::Blob { version, .. }) if Some(version) == cached_version => {
                ReadResult::Unchanged
            }
            Some(StoredObject::Blob { body, version, .. }) => {
                ReadResult::Found(body.clone(), version.clone())
            }
            Some(StoredObject::Log(_)) | None => ReadResult::Missing,
        })
    }

    async fn put(
        &self,
        key: &str,
        body: Bytes,
        metadata: &str,
        precondition: Precondition<'_>,
    ) -> Result<Version, StoreError> {
        check_metadata_size(metadata)?;
        let mut state = self.state.lock();
        let is_satisfied = precondition.to_predicate();
        match state.objects.get(key) {
            None if is_satisfied(None) => {}
            Some(StoredObject::Blob { version, .. }) if is_satisfied(Some(version)) => {}
            _ => return Err(StoreError::Conflict),
        }
        let version = Version(state.allocate_sequence().to_string());
        let blob = StoredObject::Blob { body, metadata: metadata.into(), version: version.clone() };
        state.objects.insert(key.into(), blob);
        Ok(version)
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.state.lock().objects.remove(key);
        Ok(())
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>, limit: usize) -> Result<Page, StoreError> {
        let state = self.state.lock();
        let mut matching_entries = state
            .objects
            .range::<str, _>((Bound::Included(cursor.unwrap_or(prefix)), Bound::Unbounded))
            .take_while(|(key, _)| key.starts_with(prefix))
            .map(|(key, object)| match object {
                StoredObject::Blob { metadata, .. } => Entry { key: key.clone(), metadata: metadata.clone() },
                StoredObject::Log(_) => Entry { key: key.clone(), metadata: String::new() },
            });
        let entries = matching_entries.by_ref().take(clamp_page_size(limit)).collect();
        Ok(Page { entries, next_cursor: matching_entries.next().map(|entry| entry.key) })
    }

    async fn append_log(&self, key: &str, offset: u64, body: Bytes) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        match state.objects.get_mut(key) {
            Some(StoredObject::Log(log)) if log.len() as u64 == offset => log.extend_from_slice(&body),
            None if offset == 0 => drop(state.objects.insert(key.into(), StoredObject::Log(body.into()))),
            _ => return Err(StoreError::Conflict),
        }
        Ok(())
    }

    async fn read_log(&self, key: &str, offset: u64, max_bytes: u32) -> Result<Bytes, StoreError> {
        let state = self.state.lock();
        let Some(StoredObject::Log(log)) = state.objects.get(key) else { return Ok(Bytes::new()) };
        let remaining_bytes = usize::try_from(offset).ok().and_then(|offset| log.get(offset..));
        let remaining_bytes = remaining_bytes.unwrap_or_default();
        Ok(Bytes::copy_from_slice(&remaining_bytes[..remaining_bytes.len().min(max_bytes as usize)]))
    }

    async fn send_message(&self, queue: Queue, text: &str, delay: Duration) -> Result<(), StoreError> {
        let now = self.clock.now();
        self.update_queue(queue, |state| {
            let id = state.allocate_sequence();
            let message = QueuedMessage { id, text: text.into(), sent_at: now };
            state.queues[queue].insert((now + delay.min(MAX_MESSAGE_DELAY), id), message);
        });
        Ok(())
    }

    async fn receive_messages(
        &self,
        queue: Queue,
        limit: usize,
        visibility_timeout: Duration,
    ) -> Result<Vec<Message>, StoreError> {
        let now = self.clock.now();
        let visible_at = now + visibility_timeout.min(MAX_MESSAGE_DELAY);
        Ok(self.update_queue(queue, |state| {
            let messages = &mut state.queues[queue];
            let visible_messages = std::iter::from_fn(|| {
                messages.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
            });
            let batch: Vec<QueuedMessage> = visible_messages.take(limit.min(MAX_BATCH_SIZE)).collect();
            let deliver = |queued_message: QueuedMessage| {
                let sequence = state.allocate_sequence();
                let message = Message {
                    text: queued_message.text.clone(),
                    id: queued_message.id.to_string(),
                    receipt: format!("{}/{sequence}", visible_at.0),
                };
                state.queues[queue].insert((visible_at, sequence), queued_message);
                message
            };
            batch.into_iter().map(deliver).collect()
        }))
    }

    async fn acknowledge_message(&self, queue: Queue, message: &Message) -> Result<(), StoreError> {
        if let Some((due_at, sequence)) = message.receipt.split_once('/')
            && let (Ok(due_at), Ok(sequence)) = (due_at.parse(), sequence.parse())
        {
            self.update_queue(queue, |state| state.queues[queue].remove(&(Time(due_at), sequence)));
        }
        Ok(())
    }

    async fn peek_sent_at(&self, queue: Queue) -> Result<Option<Time>, StoreError> {
        let state = self.state.lock();
        let front_entry =
            state.queues[queue].first_key_value().filter(|((due_at, _), _)| *due_at <= self.clock.now());
        Ok(front_entry.map(|(_, message)| message.sent_at))
    }

    async fn get_queue_depth(&self, queue: Queue) -> Result<u64, StoreError> {
        Ok(self.state.lock().queues[queue].len() as u64)
    }

    async fn wait_for_message(&self, queue: Queue) {
        self.due_times.wait_until_due(queue, self.clock).await;
    }
}
