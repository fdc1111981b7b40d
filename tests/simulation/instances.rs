//! Simulated instances, with clock skew, storage faults and random kills.

use axum::response::Response;
use http::Request;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::conversations;
use crate::runner::Simulation;
use crate::scenario::MAX_CLOCK_SKEW;
use crate::support::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Http,
    Worker,
}

pub struct Instance {
    index: usize,
    role: Role,
    test_instance: TestInstance,
    router: Router,
    kill_token: CancellationToken,
    /// The host was killed with the handler, so the instance's in-progress messages are not released.
    is_host_killed: AtomicBool,
    partitioned_until: Mutex<Instant>,
}

#[derive(Default)]
pub struct InstancePool(Mutex<Vec<Arc<Instance>>>);

impl InstancePool {
    /// Breaks the reference cycle between the instances and the simulation.
    pub fn stop_all(&self) {
        for instance in self.0.lock().drain(..) {
            instance.test_instance.kill();
            instance.test_instance.store.clear_faults();
            instance.test_instance.store.set_observer(|_| ());
        }
    }
}

pub fn start_instances(simulation: &Arc<Simulation>) {
    for (role, instance_count) in [
        (Role::Http, simulation.scenario.http_instance_count),
        (Role::Worker, simulation.scenario.worker_count),
    ] {
        for _ in 0..instance_count {
            tokio::spawn(supervise_instance(simulation.clone(), role));
        }
    }
}

/// Returns a random live instance with `role`. Waits while no such instance exists.
pub async fn choose_instance(simulation: &Simulation, role: Role) -> Arc<Instance> {
    loop {
        let is_available =
            |instance: &&Arc<Instance>| instance.role == role && !instance.kill_token.is_cancelled();
        let live_instances: Vec<_> =
            simulation.instances.0.lock().iter().filter(is_available).cloned().collect();
        if !live_instances.is_empty() {
            return simulation.choose(&live_instances);
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn supervise_instance(simulation: Arc<Simulation>, role: Role) {
    if role == Role::Worker {
        sleep(simulation.scenario.worker_start_delay).await;
    }
    loop {
        // Simulates a worker that has old settings during the rollout of a new model.
        let lacks_model =
            role == Role::Worker && simulation.scenario.has_kills && simulation.should_inject_fault(0.1);
        let instance = Instance::start(&simulation, role, lacks_model);
        if lacks_model {
            sleep(simulation.sample_uniform(Duration::from_secs(60))).await;
            instance.shut_down(&simulation).await;
        }
        while !instance.kill_token.is_cancelled() {
            if !simulation.is_fault_phase() {
                return;
            }
            let interval = simulation.sample_uniform(Duration::from_secs(30));
            instance.kill_token.run_until_cancelled(sleep(interval)).await;
            if simulation.scenario.has_kills && simulation.should_inject_fault(0.25) {
                instance.kill(&simulation);
            } else if simulation.scenario.has_kills
                && role == Role::Worker
                && simulation.should_inject_fault(0.1)
            {
                instance.shut_down(&simulation).await;
            }
            if simulation.scenario.storage_fault_rate > 0.0 && simulation.should_inject_fault(0.15) {
                *instance.partitioned_until.lock() =
                    Instant::now() + simulation.sample_uniform(Duration::from_secs(60));
            }
        }
        let max_restart_delay_ms = if instance.is_host_killed() { 20_000 } else { 200 };
        sleep(simulation.sample_uniform(Duration::from_millis(max_restart_delay_ms))).await;
    }
}

impl Instance {
    fn start(simulation: &Arc<Simulation>, role: Role, lacks_model: bool) -> Arc<Instance> {
        let clock_skew_ms = simulation.sample_uniform(MAX_CLOCK_SKEW * 2).as_millis() as i64
            - MAX_CLOCK_SKEW.as_millis() as i64;
        let mut cluster = TestCluster {
            model_transport: Arc::new(BillingTransport(simulation.clone())),
            ..simulation.cluster.clone()
        };
        if lacks_model {
            cluster.settings.deployments.clear();
        }
        let (test_instance, mut instances) =
            (cluster.start_skewed_instance(clock_skew_ms), simulation.instances.0.lock());
        let instance = Arc::new(Instance {
            index: instances.len(),
            role,
            router: outlast::server::host::build_router(test_instance.app.clone()),
            test_instance,
            kill_token: CancellationToken::new(),
            is_host_killed: AtomicBool::new(false),
            partitioned_until: Mutex::new(Instant::now()),
        });
        let (rule_instance, rule_simulation, observer_simulation, index) =
            (instance.clone(), simulation.clone(), simulation.clone(), instance.index);
        let store = &instance.test_instance.store;
        store.set_fault_rule(move |call| rule_instance.choose_store_fault(call, &rule_simulation));
        store.set_observer(move |call| observer_simulation.checker.on_call_applied(index, call));
        simulation
            .checker
            .log_event(format_args!("instance {index} starts as {role:?}, clock skew {clock_skew_ms} ms"));
        instances.push(instance.clone());
        instance
    }

    pub fn is_host_killed(&self) -> bool {
        self.is_host_killed.load(Ordering::Relaxed)
    }

    /// Returns `None` if the instance is killed before `future` completes.
    pub async fn run_until_killed<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.kill_token.cancelled() => None,
            output = future => Some(output),
        }
    }

    pub async fn handle_request(&self, request: Request<Body>) -> Option<Response> {
        self.run_until_killed(self.router.clone().oneshot(request)).await.map(Result::unwrap)
    }

    /// Runs the shutdown phases of `serve` after SIGTERM.
    async fn shut_down(&self, simulation: &Simulation) {
        let shutdown = self.test_instance.app.context.get_shutdown();
        shutdown.request();
        sleep(simulation.sample_uniform(Duration::from_secs(5))).await;
        shutdown.expire();
        sleep(Duration::from_secs(2)).await;
        simulation.checker.count_event("instance shut down");
        self.kill(simulation);
    }

    fn kill(&self, simulation: &Simulation) {
        if !self.kill_token.is_cancelled() {
            let should_kill_host = simulation.sample_bool(0.5);
            self.is_host_killed.store(should_kill_host, Ordering::Relaxed);
            self.kill_token.cancel();
            self.test_instance.kill();
            simulation.checker.count_event(if should_kill_host {
                "instance killed"
            } else {
                "handler killed"
            });
            simulation.checker.log_event(format_args!("instance {} is killed", self.index));
        }
    }

    fn choose_store_fault(self: &Arc<Self>, call: &StoreCall, simulation: &Arc<Simulation>) -> StoreFault {
        let latency = Duration::from_millis(2) + simulation.sample_log_uniform(Duration::from_millis(80));
        if self.kill_token.is_cancelled() {
            return StoreFault::REJECTED;
        }
        // Kills at random times would rarely occur within the few milliseconds around a write.
        let is_write = matches!(
            call.operation,
            StoreOperation::Put | StoreOperation::Send | StoreOperation::Append | StoreOperation::Delete
        );
        if is_write && simulation.scenario.has_kills && simulation.should_inject_fault(0.02) {
            let (instance, simulation) = (self.clone(), simulation.clone());
            tokio::spawn(async move {
                sleep(simulation.sample_uniform(latency * 2)).await;
                instance.kill(&simulation);
            });
        }
        let fault = if simulation.is_fault_phase() && Instant::now() < *self.partitioned_until.lock() {
            simulation.choose(&[StoreFault::REJECTED, StoreFault::TIMEOUT])
        } else if simulation.should_inject_fault(simulation.scenario.storage_fault_rate) {
            let delay = simulation.sample_log_uniform(Duration::from_secs(10));
            let (slow_call, lost_response) = (StoreFault::Latency(delay), StoreFault::ResponseLost(delay));
            simulation.choose(&[
                StoreFault::Rejected(delay),
                slow_call,
                lost_response,
                StoreFault::Duplicated(latency),
                StoreFault::AppliedLate(delay),
            ])
        } else {
            return StoreFault::Latency(latency);
        };
        simulation.checker.count_event("storage call failed");
        if matches!(fault, StoreFault::AppliedLate(_))
            && matches!(call.operation, StoreOperation::Put | StoreOperation::Append)
        {
            simulation.checker.record_late_write(&call.key);
        }
        fault
    }
}

/// Reports each billable model call to the invariant checker.
struct BillingTransport(Arc<Simulation>);

#[async_trait]
impl Transport for BillingTransport {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        let Simulation { checker, cluster, .. } = &*self.0;
        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default();
        if let Some(tag) = conversations::parse_tag(body) {
            let body: Value = serde_json::from_slice(body).unwrap();
            let messages = conversations::list_messages(&body["input"]);
            // A late failure is a rejection that precedes all output, including the hosted tool call.
            let region_name = request.url().host_str().unwrap().split('.').next().unwrap();
            if body["background"] == true
                && cluster.get_region(region_name).get_profile().responses.fails_late
            {
                checker.count_event("background call sent to a late-failing region");
                return cluster.simulator.send(request).await;
            }
            checker.add_admitted_calls(&tag, 1);
            let response = cluster.simulator.send(request).await?;
            // Only a generated response has `x-request-id`; a rejection inside a 200 stream does not.
            if response.headers().contains_key("x-request-id") {
                let request_id = response.headers()["apim-request-id"].to_str().unwrap().to_owned();
                checker.state.lock().messages_by_request_id.insert(request_id, messages);
            } else {
                checker.add_admitted_calls(&tag, -1);
            }
            return Ok(response);
        }
        let client_index = crate::clients::parse_client_index(body);
        checker.add_billed_calls(client_index, 1);
        let response = cluster.simulator.send(request).await?;
        if !response.status().is_success() {
            checker.add_billed_calls(client_index, -1);
        }
        Ok(response)
    }
}
