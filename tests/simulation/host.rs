//! The simulated host: queue triggers that duplicate, drop and poison messages, and the hourly timer.

use std::collections::BTreeMap;

use outlast::storage::{MAX_BATCH_SIZE, Message};

use crate::instances::{self, Role};
use crate::runner::Simulation;
use crate::support::prelude::*;

const VISIBILITY_TIMEOUT: Duration = Duration::from_mins(10);

enum InvocationResult {
    Succeeded,
    Failed,
    /// The host was killed with the handler, so the message stays invisible.
    Unknown,
}

struct QueueTrigger {
    simulation: Arc<Simulation>,
    function_path: &'static str,
    queue: Queue,
    poison_queue: Queue,
    /// Keyed by message text.
    failure_counts: Mutex<BTreeMap<String, u32>>,
}

pub fn start_triggers(simulation: &Arc<Simulation>) {
    let triggers = [
        ("/worker", Queue::Interactive, Queue::InteractivePoison),
        ("/bulk", Queue::Bulk, Queue::BulkPoison),
    ];
    for (function_path, queue, poison_queue) in triggers {
        let trigger = QueueTrigger {
            simulation: simulation.clone(),
            function_path,
            queue,
            poison_queue,
            failure_counts: Mutex::default(),
        };
        tokio::spawn(Arc::new(trigger).poll_queue());
    }
    let simulation = simulation.clone();
    tokio::spawn(async move {
        loop {
            // The sweep runs more often during the fault phase, so that sweeps encounter every fault.
            let is_fault_phase = simulation.is_fault_phase();
            sleep(if is_fault_phase {
                simulation.sample_uniform(Duration::from_mins(2))
            } else {
                Duration::from_hours(1)
            })
            .await;
            invoke_function(&simulation, "/sweep", "").await;
        }
    });
}

impl QueueTrigger {
    async fn poll_queue(self: Arc<Self>) {
        let (simulation, store) = (&self.simulation, &self.simulation.cluster.memory_store);
        loop {
            store.wait_for_message(self.queue).await;
            sleep(simulation.sample_uniform(simulation.cluster.settings.host.queues.max_polling_interval))
                .await;
            for message in
                store.receive_messages(self.queue, MAX_BATCH_SIZE, VISIBILITY_TIMEOUT).await.unwrap()
            {
                while simulation.should_inject_fault(simulation.scenario.message_duplication_rate / 2.0) {
                    simulation.checker.count_event("message duplicated");
                    let (trigger, text) = (self.clone(), message.text.clone());
                    tokio::spawn(async move {
                        sleep(trigger.simulation.sample_log_uniform(Duration::from_secs(40))).await;
                        invoke_function(&trigger.simulation, trigger.function_path, &text).await;
                    });
                }
                tokio::spawn(self.clone().process_message(message));
            }
        }
    }

    async fn process_message(self: Arc<Self>, message: Message) {
        let (simulation, store, text) =
            (&self.simulation, &self.simulation.cluster.memory_store, &message.text);
        let invocation_result = if simulation.should_inject_fault(simulation.scenario.message_loss_rate) {
            simulation.checker.count_event("message dropped");
            InvocationResult::Succeeded
        } else {
            invoke_function(simulation, self.function_path, text).await
        };
        let failure_count = self.failure_counts.lock().remove(text).unwrap_or(0) + 1;
        match invocation_result {
            InvocationResult::Unknown => return,
            InvocationResult::Succeeded => {}
            InvocationResult::Failed if failure_count >= simulation.scenario.max_dequeue_count => {
                simulation.checker.count_event("message poisoned");
                store.send_message(self.poison_queue, text, Duration::ZERO).await.unwrap();
            }
            InvocationResult::Failed => {
                self.failure_counts.lock().insert(text.clone(), failure_count);
                let delay = simulation.cluster.settings.host.queues.visibility_timeout;
                store.send_message(self.queue, text, delay).await.unwrap();
            }
        }
        store.acknowledge_message(self.queue, &message).await.unwrap();
    }
}

async fn invoke_function(simulation: &Simulation, function_path: &str, message: &str) -> InvocationResult {
    let instance = instances::choose_instance(simulation, Role::Worker).await;
    let (envelope, started_at) = (json!({"Data": {"job": message}}).to_string(), Instant::now());
    let response = instance.handle_request(build_request("POST", function_path, &[], envelope)).await;
    simulation.check_function_timeout(started_at, (function_path, message));
    match response {
        Some(response) if response.status().is_success() => InvocationResult::Succeeded,
        None if instance.is_host_killed() => InvocationResult::Unknown,
        _ => InvocationResult::Failed,
    }
}
