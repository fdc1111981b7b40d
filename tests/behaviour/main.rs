//! End-to-end tests of the handlers and the worker, in-process on a paused clock.

#[path = "../support/mod.rs"]
mod support;

mod field_reports;
mod forwarded_headers;
mod idempotency;
mod input;
mod leases;
mod output_limits;
mod overload;
mod record_format;
mod retries;
mod settings;
mod shutdown;
mod storage_faults;
mod sweep;
mod termination;
mod uploads;
mod urls_and_access;

mod prelude {
    pub use crate::support::prelude::*;

    pub fn get_job_id(job: &Value) -> JobId {
        job["id"].as_str().unwrap().parse().unwrap()
    }

    /// Delivers the queue message of `job` like the Functions host. The task returns `true` on success.
    pub fn deliver_message(instance: &TestInstance, job: &Value) -> tokio::task::JoinHandle<Option<bool>> {
        let (worker, message) = (instance.app.worker.clone(), build_queue_message(job));
        instance.app.context.spawn(async move {
            worker.handle_message(outlast::job::PriorityClass::Interactive, &message).await.is_ok()
        })
    }

    /// Deletes the visible messages of `queue` and returns their count.
    pub async fn drain_queue(cluster: &TestCluster, queue: Queue) -> usize {
        let mut message_count = 0;
        while let [message] =
            &cluster.memory_store.receive_messages(queue, 1, Duration::from_secs(60)).await.unwrap()[..]
        {
            cluster.memory_store.acknowledge_message(queue, message).await.unwrap();
            message_count += 1;
        }
        message_count
    }

    pub async fn get_queue_depth(cluster: &TestCluster) -> u64 {
        cluster.memory_store.get_queue_depth(Queue::Interactive).await.unwrap()
    }

    /// Pads `prompt` so that the request is stored in a separate blob from the job record.
    pub fn build_large_request(prompt: &str) -> Value {
        build_chat_request(&format!("{prompt}{}", " ".repeat(20_000)))
    }

    /// Asserts that `job` failed with `code` and returns its error message.
    #[track_caller]
    pub fn assert_failed<'a>(job: &'a Value, code: &str) -> &'a str {
        assert_eq!((&job["status"], &job["error"]["code"]), (&json!("failed"), &json!(code)), "{job}");
        job["error"]["message"].as_str().unwrap()
    }
}
