//! Handles one delivery of a job's queue message, until the job is terminal or requeued.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use super::admission::{AdmissionResult, acquire_call_permit};
use super::job_handle::JobHandle;
use super::{Worker, background, background_cleanup, run, segments};
use crate::job::{Job, JobError, Status, WaitReason, Waiting};
use crate::policy::{CallRequest, retry};
use crate::storage::StoreError;

const SETTINGS_RETRY_DELAY: Duration = Duration::from_secs(30);
/// Keeps duplicate messages from being redelivered simultaneously, or just before the lease expires.
const MAX_REDELIVERY_JITTER: Duration = Duration::from_secs(1);

pub(super) struct JobRunner<'a> {
    worker: &'a Worker,
    handle: JobHandle<'a>,
}

impl<'a> JobRunner<'a> {
    pub async fn run(worker: &'a Worker, handle: JobHandle<'a>) -> Result<(), StoreError> {
        let mut runner = JobRunner { worker, handle };
        while runner.run_step().await?.is_continue() {}
        Ok(())
    }

    async fn run_step(&mut self) -> Result<ControlFlow<()>, StoreError> {
        let Worker { settings, context, .. } = self.worker;
        let (job, now) = (self.handle.get_job(), context.now());
        let background_attempt = job.get_background_attempt();
        if let (Some(call), None) = (&job.background_call, background_attempt) {
            let call = call.clone();
            background_cleanup::clean_up_call(self.worker, &mut self.handle, call).await.map(Continue)
        } else if job.status.is_terminal() {
            self.finish_job().await.map(Break)
        } else if let Some(lease_expiry) = job.get_lease_expiry(now) {
            // If the lease holder has crashed, this is the job's only message.
            self.handle
                .requeue_job(lease_expiry + context.sample_jitter(MAX_REDELIVERY_JITTER))
                .await
                .map(Break)
        } else if now >= job.get_timeout_at() {
            self.handle.update_job(Job::expire_if_due).await.map(|_| Continue(()))
        } else if job.status == Status::Running {
            self.handle.update_job(Job::interrupt).await.map(|_| Continue(()))
        } else if let Some((call, attempt)) = job.background_call.clone().zip(background_attempt.cloned()) {
            background_cleanup::retry_deletions(self.worker, &mut self.handle).await?;
            background::poll_call(self.worker, &mut self.handle, call, attempt).await
        } else if job.get_last_segment().is_some_and(|segment| segment.remaining_tokens == 0) {
            segments::merge_responses(self.worker, &mut self.handle).await.map(Continue)
        } else if !settings.validation_errors.is_empty() {
            self.defer_for_settings(SETTINGS_RETRY_DELAY).await.map(Break)
        } else {
            self.plan_call().await
        }
    }

    /// Sends a terminal job's webhook, erases its content if that is due, and deletes its calls at the service.
    async fn finish_job(&mut self) -> Result<(), StoreError> {
        let (worker @ Worker { context, repository, webhook_sender, .. }, handle) =
            (self.worker, &mut self.handle);
        webhook_sender.send_webhook(handle).await?;
        if handle.get_job().get_erase_time().is_some_and(|erase_at| context.now() >= erase_at) {
            handle.commit_job(Job::erase).await?;
        }
        let job = handle.get_job();
        if job.erased {
            // Content may remain after an interrupted deletion, or after a worker's late write.
            handle.retry_storage(|| repository.delete_content(job)).await?;
        }
        let erase_at = job.get_erase_time().filter(|_| !job.erased);
        let delete_at = background_cleanup::retry_deletions(worker, handle).await?;
        // A pending webhook already has a queue message.
        match delete_at.into_iter().chain(erase_at).min().filter(|_| handle.get_job().webhook.is_none()) {
            Some(due_at) => handle.requeue_job(due_at).await,
            None => Ok(()),
        }
    }

    async fn plan_call(&mut self) -> Result<ControlFlow<()>, StoreError> {
        let Worker { settings, context, catalog, .. } = self.worker;
        let (job, now) = (self.handle.get_job(), context.now());
        let routes = catalog.list_routes(&job.submission.model, job.submission.api);
        if routes.iter().all(|route| route.is_fallback)
            && let Some(delay) = retry::get_missing_model_delay(job, now)
        {
            self.handle.update_job(Job::record_missing_model).await?;
            return self.defer_for_settings(delay).await.map(Break);
        }
        match retry::build_call_request(
            job,
            routes,
            settings.limits.max_attempts,
            settings.timeouts.fallback_after,
        ) {
            Err(error) => self.fail_job(error).await.map(Continue),
            Ok(_) if now >= self.handle.budget.start_deadline || context.get_shutdown().is_requested() => {
                self.handle.requeue_job(now).await.map(Break)
            }
            Ok(call_request) => self.schedule_run(&call_request).await,
        }
    }

    async fn schedule_run(&mut self, call_request: &CallRequest) -> Result<ControlFlow<()>, StoreError> {
        let (worker @ Worker { context, quarantine, .. }, job) = (self.worker, self.handle.get_job());
        let deadline = self.handle.budget.start_deadline.min(job.get_timeout_at());
        let Some(_permit) = context.run_until_shutdown(deadline, quarantine.acquire_permit(job)).await else {
            return Ok(Continue(()));
        };
        let admission_future = acquire_call_permit(worker, &mut self.handle, call_request);
        match context.get_shutdown().run_until_requested(admission_future).await.transpose()? {
            Some(AdmissionResult::Granted(admission)) => {
                run::run_attempt(worker, &mut self.handle, call_request, *admission).await.map(Continue)
            }
            Some(AdmissionResult::Rejected(error)) => self.fail_job(error).await.map(Continue),
            Some(AdmissionResult::JobChanged) | None => Ok(Continue(())),
            Some(AdmissionResult::Deferred) => Ok(Break(())),
        }
    }

    /// Defers the job, so that an instance with other settings can receive it.
    async fn defer_for_settings(&mut self, delay: Duration) -> Result<(), StoreError> {
        let now = self.worker.context.now();
        let due_at = now + delay + self.worker.context.sample_jitter(delay);
        self.handle.defer_job(Waiting { reason: WaitReason::Settings, until: due_at }, now, due_at).await
    }

    async fn fail_job(&mut self, error: JobError) -> Result<(), StoreError> {
        if error.code.is_client_error()
            || !self.worker.response_cache.serve_response(&mut self.handle).await?
        {
            let run_count = self.handle.get_job().runs;
            self.handle.update_job(|job, now| job.runs == run_count && job.fail(error.clone(), now)).await?;
        }
        Ok(())
    }
}
