//! The instance counts that Flex Consumption would scale to. The emulator does not autoscale.

use anyhow::Result;

use super::{Host, RawQueue};

impl Host {
    /// Returns 0 if no message is visible. Otherwise delayed and in-progress messages also count.
    pub async fn get_queue_instance_target(&self, queue: &RawQueue) -> Result<u64> {
        let queue_config = &self.state.config.queues;
        let queue_depth = if queue.has_visible_message().await? { queue.get_depth().await? } else { 0 };
        Ok(queue_depth.div_ceil(queue_config.batch_size as u64 + queue_config.new_batch_threshold as u64))
    }

    /// Only requests in progress count, so a request that the handler sheds never causes scale-out.
    pub fn get_http_instance_target(&self, per_instance_concurrency: usize) -> usize {
        self.state.http_instances.lock().count_outstanding_requests().div_ceil(per_instance_concurrency)
    }
}
