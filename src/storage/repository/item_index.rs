//! Finds a stored output item by its id. An entry's key covers the owner, so no client can find another's.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

use super::threads::{History, Turn};
use super::{JobRepository, ReadError, codec, encode_json, keys};
use crate::job::{Job, LATEST_RECORD_FORMAT, TurnRef};
use crate::runtime::Time;
use crate::storage::{Precondition, ReadResult, StoreError};

const CONCURRENCY: usize = 32;

#[derive(Serialize, Deserialize)]
struct IndexEntry {
    format: u32,
    expires: Time,
    turn: TurnRef,
}

impl JobRepository {
    pub async fn index_items(
        &self,
        job: &Job,
        turn: &TurnRef,
        item_ids: &[String],
    ) -> Result<(), StoreError> {
        let expires = self.context.now() + Duration::from_millis(job.submission.retention_ms);
        let body = encode_json(&IndexEntry { format: LATEST_RECORD_FORMAT, expires, turn: turn.clone() });
        let (owner, metadata) = (job.submission.get_owner(), expires.0.to_string());
        let keys: Vec<_> = item_ids.iter().map(|id| keys::build_item_key(&owner, id)).collect();
        let put_entry = async |key: String| {
            self.store.put(&key, body.clone(), &metadata, Precondition::Unconditional).await.map(drop)
        };
        stream::iter(keys).map(put_entry).buffer_unordered(CONCURRENCY).boxed().try_collect().await
    }

    /// The turn whose output has the item `id`.
    pub async fn find_turn(&self, owner: &str, id: &str) -> Result<Option<TurnRef>, StoreError> {
        let key = keys::build_item_key(owner, id);
        let ReadResult::Found(body, _) = self.store.get(&key, None).await? else { return Ok(None) };
        let entry = codec::decode_json(&key, &body, |entry: &IndexEntry| entry.format).map(Some);
        let entry = ReadError::ignore_corrupt(entry)?.filter(|entry| self.context.now() < entry.expires);
        Ok(entry.map(|entry| entry.turn))
    }

    /// The turns that have the items `ids`, by thread in order of first use, and without their input.
    /// Stops above `max_bytes`.
    pub async fn find_items(
        &self,
        owner: &str,
        ids: IndexSet<String>,
        max_bytes: usize,
    ) -> Result<History, StoreError> {
        let lookups =
            stream::iter(ids).map(async |id| self.find_turn(owner, &id).await).buffered(CONCURRENCY);
        let mut indices_by_thread = IndexMap::<_, BTreeSet<_>>::new();
        for TurnRef { thread, index } in lookups.boxed().try_collect::<Vec<_>>().await?.into_iter().flatten()
        {
            indices_by_thread.entry(thread).or_default().insert(index);
        }

        let (permit, mut turns, mut total_bytes) = (self.response_budget.create_permit(), Vec::new(), 0);
        for (name, indices) in indices_by_thread {
            let stored_turns =
                self.read_thread(&name).await?.map(|stored| stored.thread.turns).unwrap_or_default();
            for (_, turn) in stored_turns.into_iter().enumerate().filter(|(index, _)| indices.contains(index))
            {
                total_bytes += turn.output.iter().map(|item| item.get().len()).sum::<usize>();
                turns.push(Turn { input: Vec::new(), ..turn });
            }
            if total_bytes > max_bytes {
                break;
            }
            permit.reserve(total_bytes).await?;
        }
        Ok(History { turns, _permit: Some(permit) })
    }
}
