//! Synchronizes the scheduler with other instances through the shared state blob.

use std::sync::Arc;
use std::time::Duration;

use super::dispatcher::Dispatcher;
use super::probe::Prober;
use crate::policy::{Route, SYNC_TIMEOUT};
use crate::storage::{Precondition, Store, StoreError, encode_json, keys, listing};

const CONFLICT_RETRY_DELAY: Duration = Duration::from_millis(40);

pub(super) async fn run_sync_loop(dispatcher: Arc<Dispatcher>, prober: Arc<Prober>, store: Arc<dyn Store>) {
    let context = &dispatcher.context;
    loop {
        dispatcher.wait_for_sync_due().await;
        let sync_future = sync_shared_state(&dispatcher, &*store);
        let routes_to_probe = match context.run_with_deadline(context.now() + SYNC_TIMEOUT, sync_future).await
        {
            Some(Ok(routes)) => routes,
            _ => dispatcher.update_state(|scheduler, now, _| scheduler.on_sync_failed(now)),
        };
        routes_to_probe.iter().for_each(|route| drop(prober.start_probe(route)));
    }
}

/// Returns the routes that this instance must probe.
async fn sync_shared_state(
    dispatcher: &Dispatcher,
    store: &dyn Store,
) -> Result<Vec<Arc<Route>>, StoreError> {
    loop {
        let (stored_state, version) = listing::read_shared_state(store).await?;
        let mut state = stored_state.clone();
        let pending_sync =
            dispatcher.update_without_dispatch(|scheduler, now, _| scheduler.prepare_sync(&mut state, now));
        if state != stored_state {
            let precondition = version.as_ref().map_or(Precondition::Absent, Precondition::Version);
            match store.put(keys::SHARED_STATE, encode_json(&state), "", precondition).await {
                Ok(_) => {}
                Err(StoreError::Conflict) => {
                    tokio::time::sleep(dispatcher.context.sample_jitter(CONFLICT_RETRY_DELAY)).await;
                    continue;
                }
                Err(error) => return Err(error),
            }
        }
        return Ok(
            dispatcher.update_state(|scheduler, now, _| scheduler.on_synced(&state, pending_sync, now))
        );
    }
}
