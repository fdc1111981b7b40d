//! One simulation run: a fault phase, then a fault-free phase until storage is empty.

use std::cell::Cell;
use std::sync::Once;

use outlast::upstream::simulator::{ResponsesProfile, StreamFailure};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::instances::{self, InstancePool};
use crate::invariants::{InvariantChecker, SimulationReport};
use crate::scenario::{FAULT_PHASE_DURATION, JOB_RETENTION, Scenario};
use crate::support::prelude::*;
use crate::{clients, conversation_checks, conversations, final_checks, host};

/// The default deadline, plus time for the sweep to detect its expiry.
const MAX_JOB_DURATION: Duration = Duration::from_hours(8);

pub struct Simulation {
    pub scenario: Scenario,
    pub cluster: TestCluster,
    pub checker: InvariantChecker,
    pub instances: InstancePool,
    rng: Mutex<StdRng>,
    faults_end_at: Instant,
}

impl Simulation {
    pub fn record_violation(&self, message: String) {
        self.checker.record_violation(message);
    }

    /// Checks that the request or stream `name`, started at `started_at`, ended within `functionTimeout`.
    pub fn check_function_timeout(&self, started_at: Instant, name: impl std::fmt::Debug) {
        check!(
            self,
            started_at.elapsed() < self.scenario.function_timeout,
            "{name:?} exceeded functionTimeout"
        );
    }

    pub fn is_fault_phase(&self) -> bool {
        Instant::now() < self.faults_end_at
    }

    pub fn sample_bool(&self, probability: f64) -> bool {
        self.rng.lock().random_bool(probability)
    }

    /// Always false after the fault phase.
    pub fn should_inject_fault(&self, probability: f64) -> bool {
        self.is_fault_phase() && self.sample_bool(probability)
    }

    pub fn choose<T: Clone>(&self, choices: &[T]) -> T {
        choices.choose(&mut *self.rng.lock()).unwrap().clone()
    }

    pub fn sample_uniform(&self, max_duration: Duration) -> Duration {
        max_duration.mul_f64(self.rng.lock().random())
    }

    /// Log-uniform, so that milliseconds are as likely as seconds.
    pub fn sample_log_uniform(&self, max_duration: Duration) -> Duration {
        Duration::from_millis((max_duration.as_millis() as f64).powf(self.rng.lock().random()) as u64)
    }
}

thread_local!(static PANIC_COUNT: Cell<u32> = const { Cell::new(0) });

pub fn run_seed(seed: u64, is_verbose: bool) -> SimulationReport {
    // The runtime catches task panics and the app recovers, so only a panic hook can count the panics.
    static INSTALL_PANIC_HOOK: Once = Once::new();
    INSTALL_PANIC_HOOK.call_once(|| {
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic_info| {
            PANIC_COUNT.set(PANIC_COUNT.get() + 1);
            default_hook(panic_info);
        }));
    });
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let result = runtime.block_on(async { tokio::spawn(run_simulation(seed, is_verbose)).await });
    let mut report = result.unwrap_or_default();
    if PANIC_COUNT.take() > 0 {
        report.violations.push("a task panicked".to_owned());
    }
    report
}

async fn run_simulation(seed: u64, is_verbose: bool) -> SimulationReport {
    let mut rng = StdRng::seed_from_u64(seed);
    let scenario = Scenario::generate(&mut rng);
    let cluster = scenario.create_app_builder(seed).build_cluster();
    assert_eq!(cluster.settings.validation_errors, [""; 0]);
    let checker = InvariantChecker::new(cluster.clock, is_verbose);
    checker.log_event(format_args!("{scenario:?}"));
    let (rng, faults_end_at) = (Mutex::new(rng), Instant::now() + FAULT_PHASE_DURATION);
    let simulation = Arc::new(Simulation {
        scenario,
        cluster,
        checker,
        instances: InstancePool::default(),
        rng,
        faults_end_at,
    });

    instances::start_instances(&simulation);
    host::start_triggers(&simulation);
    tokio::spawn(inject_external_faults(simulation.clone()));
    let client_tasks: JoinSet<_> = (0..simulation.scenario.client_count)
        .map(|index| clients::run_client(simulation.clone(), index))
        .collect();
    let conversation_tasks: JoinSet<_> = (0..simulation.scenario.conversation_count)
        .map(|index| conversations::run_conversation(simulation.clone(), index))
        .collect();
    let (clients, conversations) = timeout(
        MAX_JOB_DURATION,
        futures::future::join(client_tasks.join_all(), conversation_tasks.join_all()),
    )
    .await
    .expect("a client did not finish within MAX_JOB_DURATION");
    let turn_requests: Vec<_> = conversations.into_iter().flatten().collect();

    // After this sleep, every visibility timeout that started in the fault phase has expired.
    tokio::time::sleep_until(faults_end_at + Duration::from_mins(25)).await;
    final_checks::check_erasures(&simulation, &clients).await;
    conversation_checks::check_erasures(&simulation, &turn_requests).await;
    let cleanup_deadline = Instant::now() + MAX_JOB_DURATION + JOB_RETENTION + Duration::from_hours(1);
    while Instant::now() < cleanup_deadline
        && !final_checks::list_remaining_data(&simulation).await.is_empty()
    {
        sleep(Duration::from_hours(1)).await;
    }
    final_checks::check_final_state(&simulation, &clients).await;
    conversation_checks::check_final_state(&simulation, &turn_requests);
    simulation.instances.stop_all();
    simulation.checker.take_report()
}

#[derive(Clone, Copy, PartialEq)]
enum ResponsesFault {
    LateFailure,
    QueueStall,
    InStreamFailure,
}

const RESPONSES_FAULTS: [Option<ResponsesFault>; 5] = [
    None,
    None,
    Some(ResponsesFault::LateFailure),
    Some(ResponsesFault::QueueStall),
    Some(ResponsesFault::InStreamFailure),
];

/// Replaces the fault that affects only the Responses calls of `region`.
fn set_responses_fault(simulation: &Simulation, region: &Region, fault: Option<ResponsesFault>) {
    let responses = ResponsesProfile {
        fails_late: fault == Some(ResponsesFault::LateFailure),
        queue_time: Duration::from_hours(u64::from(fault == Some(ResponsesFault::QueueStall))),
        ..simulation.scenario.responses_profile
    };
    region.set_profile(Profile { responses, ..region.get_profile() });
    let stream_failure = (fault == Some(ResponsesFault::InStreamFailure)).then(|| {
        MockResponse::from_stream_failure(simulation.choose(&[
            StreamFailure::FailedThenRateLimitError,
            StreamFailure::FailedWithRateLimit,
            StreamFailure::NoCapacityError,
            StreamFailure::FailedWithoutError,
            StreamFailure::MissingTerminalEvent,
        ]))
    });
    region.set_hook(move |call| stream_failure.clone().filter(|_| call.responses.is_some() && call.stream));
}

/// Makes regions and the webhook receiver fail and recover at random.
async fn inject_external_faults(simulation: Arc<Simulation>) {
    let conditions = [
        Condition::Healthy,
        Condition::Healthy,
        Condition::DOWN,
        Condition::Down { retry_after: Some(70) },
        Condition::Hung,
        Condition::Slow(20.0),
        Condition::NoCapacity,
        Condition::Flaky(0.5),
        Condition::Truncating(0.5),
    ];
    let regions = simulation.cluster.simulator.list_regions();
    while simulation.scenario.has_region_faults && simulation.is_fault_phase() {
        simulation.choose(regions).set_condition(simulation.choose(&conditions));
        if simulation.sample_bool(0.2) {
            let slow_failure = MockResponse::from_error(504, "Timeout", "Gateway timeout")
                .with_delay(Duration::from_secs(35));
            simulation.choose(regions).enqueue_responses([slow_failure]);
        }
        if simulation.sample_bool(0.2) {
            let rejection = MockResponse::from_error(simulation.choose(&[429, 503]), "m", "m")
                .with_header("retry-after", 86_400);
            simulation.choose(regions).enqueue_responses([rejection]);
        }
        let responses_fault = simulation.choose(&RESPONSES_FAULTS);
        set_responses_fault(&simulation, &simulation.choose(regions), responses_fault);
        *simulation.cluster.webhook_receiver.rejection_status.lock() = simulation.choose(&[None, Some(500)]);
        sleep(simulation.sample_uniform(Duration::from_secs(30))).await;
    }
    for region in regions {
        region.set_condition(Condition::Healthy);
        set_responses_fault(&simulation, region, None);
    }
    *simulation.cluster.webhook_receiver.rejection_status.lock() = None;
}
