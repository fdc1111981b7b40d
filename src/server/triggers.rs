//! Queue and timer triggers for an app that runs without the Functions host.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::app::App;
use crate::job::PriorityClass;
use crate::runtime::Shutdown;
use crate::storage::{MAX_BATCH_SIZE, MAX_MESSAGE_DELAY, Message, select_queue};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5 * 60);
const STORAGE_RETRY_DELAY: Duration = Duration::from_secs(2);
/// After this many consecutive failures, a message is retried only after its visibility timeout.
const MAX_DELIVERY_ATTEMPTS: u32 = 3;

/// Returns the app's [`Shutdown`], which drains the queue consumers and their deliveries in progress.
pub fn start_triggers(app: &App) -> Shutdown {
    let consumer_app = app.clone();
    app.context.spawn_critical("queue consumers", async move {
        if let Err(error) = consumer_app.repository.discard_future_shared_state().await {
            tracing::warn!(%error, "could not check the shared state's timestamps");
        }
        for class in [PriorityClass::Interactive, PriorityClass::Bulk] {
            let task =
                consumer_app.context.get_shutdown().track_future(consume_queue(consumer_app.clone(), class));
            consumer_app.context.spawn_critical("queue consumer", task);
        }
    });
    let sweeper_app = app.clone();
    app.context.spawn_critical("sweep", async move {
        loop {
            sweeper_app.run_sweep().await;
            sleep(SWEEP_INTERVAL).await;
        }
    });
    app.context.get_shutdown().clone()
}

async fn consume_queue(app: App, class: PriorityClass) {
    let (app, store, queue) = (Arc::new(app.clone()), app.repository.get_store(), select_queue(class));
    let slots = Arc::new(Semaphore::new(app.settings.limits.max_concurrent_jobs));
    let visibility_timeout = (app.settings.timeouts.invocation + STORAGE_RETRY_DELAY).min(MAX_MESSAGE_DELAY);
    let shutdown = app.context.get_shutdown();
    while let Some(Ok(free_slot)) = shutdown.run_until_requested(slots.acquire()).await {
        drop(free_slot);
        let batch_size = slots.available_permits().min(MAX_BATCH_SIZE);
        let messages = match store.receive_messages(queue, batch_size, visibility_timeout).await {
            Ok(messages) => messages,
            Err(error) => {
                tracing::warn!(queue = queue.get_name(), %error, "could not read a queue");
                sleep(STORAGE_RETRY_DELAY).await;
                continue;
            }
        };
        let is_drained = messages.len() < batch_size;
        for message in messages {
            let (app, slot) = (app.clone(), slots.clone().acquire_owned().await);
            app.context.clone().spawn(shutdown.track_future(async move {
                process_message(&app, class, &message).await;
                drop(slot);
            }));
        }
        if is_drained {
            shutdown.run_until_requested(store.wait_for_message(queue)).await;
        }
    }
}

async fn process_message(app: &App, class: PriorityClass, message: &Message) {
    for _ in 0..MAX_DELIVERY_ATTEMPTS {
        if app.worker.handle_message(class, &message.text).await.is_ok() {
            // If the acknowledgment fails, the message is redelivered, which is harmless.
            let _ = app.repository.get_store().acknowledge_message(select_queue(class), message).await;
            return;
        }
        sleep(STORAGE_RETRY_DELAY).await;
    }
}
