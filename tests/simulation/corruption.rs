//! Corrupts a job's record and its dedup entry in storage.

use crate::clients::send_with_retry;
use crate::runner::Simulation;
use crate::support::prelude::*;

/// Returns the storage key of the dedup entry, if the job has one.
pub async fn corrupt_job(simulation: &Simulation, id: JobId, job: &Value) -> Option<String> {
    let store = &simulation.cluster.memory_store;
    let listing_entry = store.list(&keys::build_job_key(id), None, 1).await.unwrap().entries.remove(0);
    store
        .put(&listing_entry.key, "{".into(), &listing_entry.metadata, Precondition::Unconditional)
        .await
        .unwrap();
    let dedup_name =
        simulation.checker.state.lock().job_histories[&id].latest_record.submission.dedup_key.clone();
    let dedup_key = dedup_name.as_deref().map(keys::build_dedup_key);
    if let Some(key) = &dedup_key {
        store.put(key, "{".into(), "", Precondition::Unconditional).await.unwrap();
    }
    simulation.checker.count_event("record corrupted");

    let response = send_with_retry(simulation, "GET", get_status_url(job)).await;
    let is_reported =
        (response.status, response.get_header("x-ms-error-code")) == (424, Some("record_corrupt"));
    check!(simulation, is_reported, "corrupt job {id} returned {response:?}");
    dedup_key
}
