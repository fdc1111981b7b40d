//! Stores the items of Responses conversations, each item once.
//!
//! A thread is one blob of consecutive turns. A turn is appended to its parent's thread if that is small and
//! ends with the parent; otherwise it starts a thread that refers to the parent. A thread expires no earlier
//! than any thread that descends from it, so a conversation outlives the records of its first responses.

use std::borrow::Cow;
use std::time::Duration;

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{JobRepository, ReadError, codec, encode_json, keys, listing};
use crate::job::{Job, JobId, LATEST_RECORD_FORMAT, TurnRef};
use crate::protocol::responses::items::{self, Item};
use crate::runtime::Time;
use crate::storage::{MAX_PAGE_SIZE, Precondition, ReadPermit, ReadResult, StoreError, Version};

/// Bounds the bytes that one turn rewrites.
const MAX_THREAD_BYTES: usize = 256 << 10;
/// Expiry times are rounded up to this fraction of the retention, so that few turns must extend their ancestors.
const EXPIRY_STEP_COUNT: u64 = 30;
/// A thread that expires within this time may be deleted before it has been extended.
const EXPIRY_MARGIN: Duration = Duration::from_mins(1);

#[derive(Clone, Serialize, Deserialize)]
pub struct Turn {
    pub job: JobId,
    pub attempt_number: u32,
    /// The key of the route that produced `output`.
    pub route: String,
    /// The call succeeded with the portable form of the earlier items.
    pub is_portable: bool,
    pub is_erased: bool,
    /// `input` starts with the client's copy of the previous turn's output.
    pub replaces_parent_output: bool,
    pub input: Vec<Box<RawValue>>,
    pub output: Vec<Box<RawValue>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Thread {
    format: u32,
    expires: Time,
    parent: Option<TurnRef>,
    pub turns: Vec<Turn>,
}

pub(super) struct StoredThread {
    name: String,
    pub thread: Thread,
    version: Version,
    size: usize,
    _permit: ReadPermit,
}

/// A conversation's turns, oldest first.
#[derive(Default)]
pub struct History {
    pub turns: Vec<Turn>,
    /// The memory reservation for `turns`.
    pub(super) _permit: Option<ReadPermit>,
}

impl History {
    /// The input of the last turn, as its client sent it.
    pub fn list_input(&self) -> Vec<&RawValue> {
        let mut input = Vec::new();
        for (index, turn) in self.turns.iter().enumerate() {
            let output = if index + 1 < self.turns.len() { self.get_output(index) } else { &[] };
            input.extend(turn.input.iter().chain(output).map(AsRef::as_ref));
        }
        input
    }

    fn get_output(&self, index: usize) -> &[Box<RawValue>] {
        let is_replaced = self.turns.get(index + 1).is_some_and(|next| next.replaces_parent_output);
        if is_replaced { &[] } else { &self.turns[index].output }
    }

    /// The input of the next turn. Items that a portable conversion has removed are not sent again.
    pub fn list_items(&self) -> Vec<Item<'_>> {
        let portable_end = self.turns.iter().rposition(|turn| turn.is_portable);
        let mut history = Vec::new();
        for (index, turn) in self.turns.iter().enumerate() {
            history.extend(turn.input.iter().map(|item| Cow::Borrowed(&**item)));
            if Some(index) == portable_end {
                history = items::to_portable_items(history);
            }
            history.extend(self.get_output(index).iter().map(|item| Cow::Borrowed(&**item)));
        }
        history
    }
}

impl JobRepository {
    /// Accounts for the earlier turns that have been added to a request.
    pub async fn reserve_memory(&self, byte_count: usize) -> Result<ReadPermit, StoreError> {
        let permit = self.response_budget.create_permit();
        permit.reserve(byte_count).await.map(|()| permit)
    }

    /// The turns up to and including `last`. `None` if one is missing, or they exceed `max_bytes`.
    pub async fn read_history(
        &self,
        last: &TurnRef,
        max_bytes: usize,
    ) -> Result<Option<History>, StoreError> {
        let (mut history, mut next, mut total_bytes) = (History::default(), Some(last.clone()), 0);
        let permit = self.response_budget.create_permit();
        while let Some(TurnRef { thread, index }) = next {
            let Some(StoredThread { mut thread, size, .. }) = self.read_thread(&thread).await? else {
                return Ok(None);
            };
            total_bytes += size;
            if index >= thread.turns.len() || total_bytes > max_bytes.saturating_add(MAX_THREAD_BYTES) {
                return Ok(None);
            }
            permit.reserve(total_bytes).await?;
            history.turns.extend(thread.turns.drain(..=index).rev());
            next = thread.parent;
        }
        history.turns.reverse();
        history._permit = Some(permit);
        Ok(Some(history))
    }

    /// Stores `turn`, whose `input` is the whole expanded input of `job`. Idempotent.
    pub async fn store_turn(&self, job: &Job, mut turn: Turn) -> Result<TurnRef, StoreError> {
        let (now, retention_ms) = (self.context.now(), job.submission.retention_ms);
        let expiry_ms = (now + EXPIRY_MARGIN * 2).0 + retention_ms;
        let expires = Time(expiry_ms.next_multiple_of((retention_ms / EXPIRY_STEP_COUNT).max(1)));
        let context = job.submission.response.as_ref();
        let mut parent = context.and_then(|context| context.parent.clone());
        let mut parent_thread = match &parent {
            Some(parent) => self.extend_expiry(&parent.thread, expires).await?,
            None => None,
        };
        // If an ancestor has expired meanwhile, the turn keeps the whole conversation.
        parent.take_if(|_| parent_thread.is_none());
        if let (Some(_), Some(context)) = (&parent, context) {
            turn.replaces_parent_output = context.replaces_parent_output;
            turn.input.drain(..context.history_length.min(turn.input.len()));
        }

        while let (Some(TurnRef { thread, index }), Some(mut stored)) = (parent.clone(), parent_thread) {
            let location = TurnRef { thread, index: index + 1 };
            match stored.thread.turns.get(location.index) {
                Some(next) if (next.job, next.attempt_number) == (turn.job, turn.attempt_number) => {
                    return Ok(location);
                }
                None if stored.size < MAX_THREAD_BYTES => stored.thread.turns.push(turn.clone()),
                _ => break,
            }
            stored.thread.expires = stored.thread.expires.max(expires);
            if self.replace_thread(&stored).await? {
                return Ok(location);
            }
            drop(stored);
            parent_thread = self.read_thread(&location.thread).await?;
        }
        let name = format!("{}-{}", turn.job, turn.attempt_number);
        let thread = Thread { format: LATEST_RECORD_FORMAT, expires, parent, turns: vec![turn] };
        match self.write_thread(&name, &thread, Precondition::Absent).await {
            Ok(()) | Err(StoreError::Conflict) => Ok(TurnRef { thread: name, index: 0 }),
            Err(error) => Err(error),
        }
    }

    /// Removes the items that any attempt of `job` has stored. Later turns keep their own.
    pub async fn erase_turns(&self, job: &Job) -> Result<(), StoreError> {
        let Some(context) = job.submission.response.as_ref().filter(|_| job.submission.metadata.is_stored)
        else {
            return Ok(());
        };
        let prefix = keys::build_thread_key(&job.id.to_string());
        let entries: Vec<_> =
            listing::list_entries(&*self.store, &prefix, MAX_PAGE_SIZE).try_collect().await?;
        let own_threads = entries.iter().filter_map(|entry| entry.key.strip_prefix(keys::THREADS_PREFIX));
        let names: Vec<&str> =
            own_threads.chain(context.parent.as_ref().map(|parent| &*parent.thread)).collect();
        for name in names {
            while let Some(mut stored) = self.read_thread(name).await? {
                let Some(turn) =
                    stored.thread.turns.iter_mut().find(|turn| turn.job == job.id && !turn.is_erased)
                else {
                    break;
                };
                (turn.input, turn.output, turn.is_erased) = (Vec::new(), Vec::new(), true);
                if self.replace_thread(&stored).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Makes thread `name` and its ancestors last until `expires`, and returns it. `None` if one has expired.
    async fn extend_expiry(&self, name: &str, expires: Time) -> Result<Option<StoredThread>, StoreError> {
        let (mut threads_to_extend, mut next) = (Vec::new(), Some(name.to_owned()));
        while let Some(name) = next {
            let stored = self.read_thread(&name).await?;
            let Some(stored) =
                stored.filter(|stored| stored.thread.expires > self.context.now() + EXPIRY_MARGIN)
            else {
                return Ok(None);
            };
            match stored.thread.expires >= expires {
                true if threads_to_extend.is_empty() => return Ok(Some(stored)),
                true => break,
                false => next = stored.thread.parent.map(|parent| parent.thread),
            }
            threads_to_extend.push(name);
        }
        // Oldest first, so that an interruption leaves no thread that outlives its parent.
        for name in threads_to_extend.iter().rev() {
            while let Some(mut stored) =
                self.read_thread(name).await?.filter(|stored| stored.thread.expires < expires)
            {
                stored.thread.expires = expires;
                if self.replace_thread(&stored).await? {
                    break;
                }
            }
        }
        self.read_thread(name).await
    }

    /// `None` if the thread is missing or corrupt.
    pub(super) async fn read_thread(&self, name: &str) -> Result<Option<StoredThread>, StoreError> {
        let (key, permit) = (keys::build_thread_key(name), self.internal_budget.create_permit());
        let ReadResult::Found(body, version) = self.get_record_blob(&key, None, &permit, None).await? else {
            return Ok(None);
        };
        let thread = ReadError::ignore_corrupt(
            codec::decode_json(&key, &body, |thread: &Thread| thread.format).map(Some),
        )?;
        Ok(thread.map(|thread| StoredThread {
            name: name.to_owned(),
            thread,
            version,
            size: body.len(),
            _permit: permit,
        }))
    }

    /// Returns false if the thread has changed since it was read.
    async fn replace_thread(&self, stored: &StoredThread) -> Result<bool, StoreError> {
        match self.write_thread(&stored.name, &stored.thread, Precondition::Version(&stored.version)).await {
            Err(StoreError::Conflict) => Ok(false),
            result => result.map(|()| true),
        }
    }

    async fn write_thread(
        &self,
        name: &str,
        thread: &Thread,
        precondition: Precondition<'_>,
    ) -> Result<(), StoreError> {
        let metadata = thread.expires.0.to_string();
        self.store
            .put(&keys::build_thread_key(name), encode_json(thread), &metadata, precondition)
            .await
            .map(drop)
    }
}
