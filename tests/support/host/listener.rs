//! The queue trigger of the 5.x extension: polling, visibility renewal, retries and the poison queue.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use azure_core::time::{OffsetDateTime, to_rfc3339};
use azure_storage_queue::models::ReceivedMessage;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::instance::InstanceState;
use super::invocation::{self, encode_binding_value};
use super::{HostState, RawQueue};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct QueueListener {
    pub instance: Arc<InstanceState>,
    pub function: String,
    pub queue: RawQueue,
    pub poison_queue: RawQueue,
}

impl QueueListener {
    pub async fn run(self: Arc<QueueListener>) {
        let HostState { options, config, .. } = &*self.instance.host;
        let mut invocations = FuturesUnordered::new();
        let mut empty_poll_count = 0;
        loop {
            let result = self.queue.receive(config.queues.batch_size, options.visibility_timeout).await;
            let batch = result.inspect_err(|error| self.log_error(error)).unwrap_or_default();
            if batch.is_empty() {
                sleep(compute_poll_delay(empty_poll_count).min(config.queues.max_polling_interval)).await;
                empty_poll_count += 1;
                continue;
            }
            empty_poll_count = 0;
            for message in batch {
                let listener = self.clone();
                invocations.push(self.instance.spawn(async move {
                    let result = listener.process_message(message).await;
                    result.unwrap_or_else(|error| listener.log_error(&error));
                }));
            }
            // `invocations` includes finished invocations, for which `next` returns immediately.
            while invocations.len() > config.queues.new_batch_threshold {
                invocations.next().await;
            }
        }
    }

    async fn process_message(&self, mut message: ReceivedMessage) -> Result<()> {
        let HostState { options, config, .. } = &*self.instance.host;
        let (dequeue_count, max_dequeue_count) =
            (message.dequeue_count.unwrap_or(1), config.queues.max_dequeue_count);
        let raw_text = message.message_text.clone().unwrap_or_default();
        let message_bytes = if config.queues.uses_base64 {
            BASE64_STANDARD.decode(&raw_text).ok()
        } else {
            Some(raw_text.into_bytes())
        };
        let Some(message_bytes) = message_bytes.filter(|_| dequeue_count <= max_dequeue_count) else {
            return self.move_to_poison_queue(&message).await;
        };
        let text = String::from_utf8_lossy(&message_bytes);
        let (trigger_data, metadata) = (encode_binding_value(json!(text)), build_metadata(&message, &text));
        let mut invocation_task = self.instance.spawn({
            let (instance, function) = (self.instance.clone(), self.function.clone());
            async move { invocation::invoke_with_envelope(&instance, &function, trigger_data, metadata).await }
        });
        let invocation_result = loop {
            tokio::select! {
                invocation_result = &mut invocation_task => break invocation_result?,
                () = sleep(options.visibility_timeout / 2) => {
                    let renewal_result = self.queue.set_visibility_timeout(&mut message, options.visibility_timeout).await;
                    renewal_result.unwrap_or_else(|error| self.log_error(&error));
                }
            }
        };
        match invocation_result
            .map(|invocation_result| invocation_result.inspect_err(|error| self.log_error(error)))
        {
            None => Ok(()),
            Some(Ok(())) => self.queue.delete(&message).await,
            Some(Err(_)) if dequeue_count >= max_dequeue_count => self.move_to_poison_queue(&message).await,
            Some(Err(_)) => {
                self.queue.set_visibility_timeout(&mut message, config.queues.visibility_timeout).await
            }
        }
    }

    async fn move_to_poison_queue(&self, message: &ReceivedMessage) -> Result<()> {
        self.poison_queue.send(message.message_text.as_deref().unwrap_or_default()).await?;
        self.queue.delete(message).await?;
        self.instance.host.log.update_counters(&self.function, |counters| counters.poisoned_count += 1);
        Ok(())
    }

    fn log_error(&self, error: &anyhow::Error) {
        eprintln!("[host] {}: {error:#}", self.function);
    }
}

/// Returns 100 ms, then 100 ms + 100 ms x 2^(`empty_poll_count` - 1) with 20% jitter.
fn compute_poll_delay(empty_poll_count: u32) -> Duration {
    let backoff_factor =
        empty_poll_count.checked_sub(1).map_or(0.0, |exponent| f64::from(1 << exponent.min(20)));
    MIN_POLL_INTERVAL.mul_f64(1.0 + backoff_factor * rand::random_range(0.8..1.2))
}

fn build_metadata(message: &ReceivedMessage, text: &str) -> Value {
    let format_date =
        |time: Option<OffsetDateTime>| time.map(|time| to_rfc3339(&time).replace('Z', "+00:00"));
    let mut metadata = json!({
        "DequeueCount": encode_binding_value(json!(message.dequeue_count)),
        "Id": encode_binding_value(json!(message.message_id)),
        "PopReceipt": encode_binding_value(json!(message.pop_receipt)),
        "InsertionTime": format_date(message.insertion_time),
        "NextVisibleTime": format_date(message.time_next_visible),
        "ExpirationTime": format_date(message.expiration_time),
    });
    // The fields of a JSON message overwrite the built-in metadata fields, matched case-insensitively.
    let message_fields = serde_json::from_str::<serde_json::Map<String, Value>>(text).unwrap_or_default();
    for (name, value) in message_fields.into_iter().filter(|(_, value)| !value.is_array() && !value.is_null())
    {
        let existing_key = metadata
            .as_object()
            .and_then(|metadata_fields| metadata_fields.keys().find(|key| key.eq_ignore_ascii_case(&name)));
        let name = existing_key.cloned().unwrap_or(name);
        metadata[name] = encode_binding_value(value);
    }
    metadata
}
