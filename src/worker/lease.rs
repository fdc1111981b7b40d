//! Keeps a job's lease, and the attempts in its record, up to date during a model call.

use std::time::Duration;

use tokio::sync::SetOnce;

use super::hedged_call::HedgedCall;
use super::job_handle::JobHandle;
use super::stream_buffer::StreamBuffer;
use crate::job::{Attempt, Job, LEASE_DURATION, LEASE_RENEWAL_INTERVAL, Outcome};
use crate::runtime::{RuntimeContext, Time};

const RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) struct LeaseRenewer<'a> {
    pub context: &'a RuntimeContext,
    pub lease_holder: u64,
    pub hedged_call: &'a HedgedCall<'a>,
    pub stream_buffer: Option<&'a StreamBuffer>,
    /// The OpenAI routes read a call's response headers from the record when they send its first chunk.
    pub headers_recorded: SetOnce<()>,
}

impl LeaseRenewer<'_> {
    /// A successful call is listed as `Running`, because its result is lost if the worker crashes before saving it.
    fn list_unsaved_attempts(&self) -> Vec<Attempt> {
        let mark_running = |attempt: Attempt| match attempt.outcome {
            Outcome::Succeeded => Attempt { outcome: Outcome::Running, ended: None, ..attempt },
            _ => attempt,
        };
        self.hedged_call.list_attempts().into_iter().map(mark_running).collect()
    }

    /// Records the headers of a call that ended before its first chunk was published.
    pub async fn record_headers(&self, handle: &mut JobHandle<'_>) {
        let (lease_holder, attempts) = (self.lease_holder, self.list_unsaved_attempts());
        // If the write fails, the client only misses the headers.
        let _ = handle
            .repository
            .update_job(&mut handle.record, |job, now| job.renew_lease(lease_holder, &attempts, now))
            .await;
    }

    /// Renews the lease periodically, and at the first output unless `headers_recorded` is set.
    /// Returns when the lease is lost. While storage is unavailable, no other worker can acquire the lease.
    pub async fn run_renewal_loop(&self, handle: &mut JobHandle<'_>) {
        let LeaseRenewer { context, lease_holder, hedged_call, stream_buffer, ref headers_recorded } = *self;
        let repository = handle.repository;
        // With a single-process store, a notification reports cancellation before the next renewal.
        let mut subscription =
            (!repository.get_store().is_shared()).then(|| repository.subscribe(handle.record.job.id));
        // Computed from the lease's expiry, because storing the claim may have been slow.
        let mut renew_at = handle
            .record
            .job
            .lease
            .map_or(Time(0), |lease| lease.until - LEASE_DURATION + LEASE_RENEWAL_INTERVAL);
        while handle.record.job.is_leased_by(lease_holder) {
            let change_future = async {
                match &mut subscription {
                    Some(subscription) => subscription.wait_for_change().await,
                    None => std::future::pending().await,
                }
            };
            let first_output = async {
                match stream_buffer.filter(|_| !headers_recorded.initialized()) {
                    Some(stream_buffer) => stream_buffer.wait_for_streaming_attempt().await,
                    None => std::future::pending().await,
                }
            };
            // Without the id of a background call, another worker would have to repeat the call.
            let new_background_call = async {
                match handle.record.job.background_call {
                    None => _ = hedged_call.get_background_call().wait().await,
                    Some(_) => std::future::pending().await,
                }
            };
            let change = tokio::select! {
                biased;
                () = new_background_call => None,
                () = first_output => None,
                change = context.run_with_deadline(renew_at.min(handle.record.job.get_timeout_at()), change_future) => change,
            };
            let result = match change {
                Some(()) => repository.refresh_job(&mut handle.record).await,
                None => {
                    let has_output = stream_buffer.and_then(StreamBuffer::get_streaming_attempt).is_some();
                    renew_at = context.now() + LEASE_RENEWAL_INTERVAL;
                    let renew_job_lease = |job: &mut Job, now| {
                        let is_renewed = job.renew_lease(lease_holder, &self.list_unsaved_attempts(), now);
                        if is_renewed {
                            job.background_call = hedged_call.get_background_call().get().cloned();
                        }
                        job.expire_if_due(now) || is_renewed
                    };
                    let update_result = repository.update_job(&mut handle.record, renew_job_lease).await;
                    if has_output {
                        let _ = headers_recorded.set(());
                    }
                    update_result.map(drop)
                }
            };
            if result.is_err() {
                tokio::time::sleep(RENEWAL_RETRY_DELAY).await;
                renew_at = context.now();
            }
        }
    }
}
